"""Putting the server together, and running it until a signal ends it."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import FrameType

import uvicorn

from ..api.request import Request
from ..api.session import Session
from ..base.reporting import Reporter
from .app import Service
from .guard import Access
from .worker import Worker

_CACHE_MIB = 2048
_MOST_KEPT_CELLS = 32768  # llama.cpp walks over every cell in each pass
_GRACE_SECONDS = 5


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, worker: Worker) -> None:
        super().__init__(config)
        self._worker, self.interrupted = worker, False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Replies under way end with an error, rather than keep the process alive."""
        self.force_exit, self.should_exit, self.interrupted = self.should_exit, True, sig == signal.SIGINT
        self._worker.stop()

    async def on_tick(self, counter: int) -> bool:
        """True ends the server."""
        return await super().on_tick(counter) or bool(self._worker.failure)


def run_server(
    session: Session,
    name: str,
    listener: socket.socket,
    access: Access,
    defaults: Request,
    parallel: int | None,
    cache_mib: int | None,
    reporter: Reporter,
) -> None:
    pool = session.open_pool(
        defaults, parallel, session.target.sizing.portable, _kept_cells(session, cache_mib)
    )
    raw = not (defaults.system or defaults.chat_template)  # a model with no template can still complete text
    warm_up = pool.prepare(replace(defaults, prompt="Hello", max_tokens=4, raw=raw))
    worker = Worker(pool, reporter.notice)
    with worker.working(warm_up), ThreadPoolExecutor(1, "preparer") as preparer:
        config = uvicorn.Config(
            access.guarding(Service(name, defaults, pool, worker, preparer).app()),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",  # a traceback could quote a user's text
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        host, port = listener.getsockname()[:2]
        reporter.remark(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        (server := _Server(config, worker)).run([listener])
    if worker.failure:
        raise worker.failure
    if server.interrupted:
        raise KeyboardInterrupt


def _kept_cells(session: Session, cache_mib: int | None) -> int:
    size = sum(each.fit.footprint.cell_bytes(long=False) for each in (session.target, session.draft) if each)
    cells = ((_CACHE_MIB if cache_mib is None else cache_mib) << 20) // round(size)
    return min(cells, session.target.sizing_for(2).comfortable_cells, _MOST_KEPT_CELLS)
