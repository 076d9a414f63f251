"""Putting the server together, and running it until a signal or a failure ends it."""

import ipaddress
import logging
import os
import signal
import socket
import sys
from dataclasses import replace
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from ..api.request import Request
from ..api.session import Session
from .app import Routes
from .engine_thread import EngineThread
from .guard import Access
from .log import Log, MalformedRequests
from .service import Service
from .watchdog import watchdog

_CACHE_MIB = 2048
_MOST_KEPT_CELLS = 32768  # llama.cpp walks over every cell in each pass
_GRACE_SECONDS = 2  # for clients to take their last bytes
_LAST_WORK_SECONDS = 1.0  # for each of the last pass, the last checks and the log
# A pass takes the GIL many times, and each time waits this long for a thread that is checking a request.
_SWITCH_SECONDS = 1e-4


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service
        self.interrupted = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit = self.should_exit
        self.should_exit = True
        self.interrupted = sig == signal.SIGINT
        self._service.engine_thread.stop()

    async def on_tick(self, counter: int) -> bool:
        """Return whether the server must end. Replies under way then get an error, so that none delays it."""
        must_end = await super().on_tick(counter) or self._service.engine_thread.failure is not None
        if must_end:
            self._service.end()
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
    """Serve until a signal or a failure. This handles all signals, and ends the process if a thread hangs."""
    # Without this, a request's random seed would take the place of the Modelfile's.
    defaults = defaults.with_options_of(session.target.file.modelfile)
    kept_cells = _kept_cells(session, cache_mib)
    pool = session.open_pool(
        defaults, parallel, reuse=session.target.sizing.survives_resizing, kept_cells=kept_cells
    )
    engine_thread = EngineThread(session, pool, _trial_request(defaults))
    is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    service = Service(name, defaults, session, engine_thread, is_local)
    routes = Routes(service)
    app = log.recording(access.guarding(routes.app()), routes.paths)
    server = _Server(_uvicorn_config(app), service)
    _divert_library_logs(log)
    sys.setswitchinterval(_SWITCH_SECONDS)
    with watchdog():
        try:
            engine_thread.start()
            log.write(f"Serving {name} at {_base_url(listener)}")
            server.run([listener])
        except KeyboardInterrupt:
            server.interrupted = True
        finally:
            _wind_down(service, log, server.interrupted)
    if engine_thread.failure:
        raise engine_thread.failure
    if server.interrupted:
        raise KeyboardInterrupt


def _trial_request(defaults: Request) -> Request:
    """Return a short request that any working model answers. It is raw, as a model may have no template."""
    needs_template = defaults.system or defaults.chat_template
    return replace(defaults, prompt="Hello", max_tokens=4, seed=0, raw=not needs_template)


def _base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}/v1"


def _uvicorn_config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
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


def _wind_down(service: Service, log: Log, interrupted: bool) -> None:
    """Stop the threads. If one goes on, end the process here, since a model in use cannot be closed."""
    engine_thread = service.engine_thread
    engine_thread.stop()
    is_idle = engine_thread.join(_LAST_WORK_SECONDS) and service.threads.join(_LAST_WORK_SECONDS)
    if engine_thread.failure and not is_idle:
        log.warn(engine_thread.failure)
    if log.close(_LAST_WORK_SECONDS) and is_idle:
        return
    if engine_thread.failure:
        os._exit(1)
    os._exit(128 + signal.SIGINT if interrupted else 0)


def _divert_library_logs(log: Log) -> None:
    """Silence uvicorn and asyncio. Their tracebacks could quote a user, and writing could block the loop."""
    for name in ("uvicorn.error", "asyncio"):
        logger = logging.getLogger(name)
        logger.handlers = [MalformedRequests(log)]
        logger.propagate = False


def _kept_cells(session: Session, cache_mib: int | None) -> int:
    """Return how many cells of cache to keep for earlier conversations."""
    models = [model for model in (session.target, session.draft) if model]
    cell_bytes = sum(model.fit.footprint.cell_bytes(long=False) for model in models)
    if cache_mib is None:
        cache_mib = _CACHE_MIB
    cells = cache_mib * 2**20 // round(cell_bytes)
    return min(cells, session.target.sizing_for(2).comfortable_cells, _MOST_KEPT_CELLS)
