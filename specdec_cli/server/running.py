"""Putting the server together, and running it until a signal or a failure ends it."""

import logging
import os
import signal
import socket
import sys
from dataclasses import replace
from types import FrameType

import uvicorn

from ..api.request import Request
from ..api.session import Session
from .answerer import Answerer
from .app import Service
from .guard import Access
from .log import Log, MalformedRequests
from .watchdog import watchdog
from .worker import Worker

_CACHE_MIB = 2048
_MOST_KEPT_CELLS = 32768  # llama.cpp walks over every cell in each pass
_GRACE_SECONDS = 2  # for clients to take their last bytes
_LAST_WORK_SECONDS = 1.0  # for each of the last pass, the last checks and the log
# A pass takes the GIL many times, and each time waits this long for a thread that is checking a request.
_SWITCH_SECONDS = 1e-4


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, answerer: Answerer) -> None:
        super().__init__(config)
        self._answerer = answerer
        self.interrupted = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit = self.should_exit
        self.should_exit = True
        self.interrupted = sig == signal.SIGINT
        self._answerer.worker.stop()

    async def on_tick(self, counter: int) -> bool:
        """True ends the server. Replies under way get an error, rather than keep the process alive."""
        must_end = await super().on_tick(counter) or self._answerer.worker.failure is not None
        if must_end:
            self._answerer.end()
        return must_end


def run_server(
    session: Session,
    name: str,
    listener: socket.socket,
    access: Access,
    defaults: Request,
    parallel: int | None,
    cache_mib: int | None,
    log: Log,
) -> None:
    """It takes over the process: its signals, and its end if a thread is stuck."""
    defaults = defaults.with_options_of(session.target.file.modelfile)  # Or a random seed would hide its own.
    pool = session.open_pool(
        defaults, parallel, session.target.sizing.portable, _kept_cells(session, cache_mib)
    )
    raw = not (defaults.system or defaults.chat_template)  # a model with no template can still complete text
    worker = Worker(session, pool, replace(defaults, prompt="Hello", max_tokens=4, seed=0, raw=raw))
    answerer = Answerer(name, defaults, session, worker)
    config = uvicorn.Config(
        log.recording(access.guarding(Service(answerer).app())),
        interface="asgi3",
        loop="asyncio",  # uvloop would take the descriptor for signals from the watchdog.
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = _Server(config, answerer)
    _divert_library_logs(log)
    sys.setswitchinterval(_SWITCH_SECONDS)
    with watchdog():
        try:
            worker.start()
            host, port = listener.getsockname()[:2]
            log.write(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
            server.run([listener])
        except KeyboardInterrupt:
            server.interrupted = True
        finally:
            _wind_down(answerer, log, server.interrupted)
    if worker.failure:
        raise worker.failure
    if server.interrupted:
        raise KeyboardInterrupt


def _wind_down(answerer: Answerer, log: Log, interrupted: bool) -> None:
    """A model cannot be closed under a thread that still uses it, so then the process ends here."""
    worker = answerer.worker
    worker.stop()
    is_idle = worker.join(_LAST_WORK_SECONDS) and answerer.threads.join(_LAST_WORK_SECONDS)
    if worker.failure and not is_idle:
        log.warn(worker.failure)
    if log.close(_LAST_WORK_SECONDS) and is_idle:
        return
    if worker.failure:
        os._exit(1)
    os._exit(128 + signal.SIGINT if interrupted else 0)


def _divert_library_logs(log: Log) -> None:
    """Their tracebacks could quote a user's text, and writing them could block the event loop."""
    for name in ("uvicorn.error", "asyncio"):
        logger = logging.getLogger(name)
        logger.handlers = [MalformedRequests(log)]
        logger.propagate = False


def _kept_cells(session: Session, cache_mib: int | None) -> int:
    models = filter(None, (session.target, session.draft))
    size = sum(model.fit.footprint.cell_bytes(long=False) for model in models)
    cells = ((_CACHE_MIB if cache_mib is None else cache_mib) << 20) // round(size)
    return min(cells, session.target.sizing_for(2).comfortable_cells, _MOST_KEPT_CELLS)
