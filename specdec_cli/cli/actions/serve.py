"""The work of `specdec serve`."""

import signal
import sys

from ...api.request import Request
from ...api.session import open_session
from ...models.discovery import name_of
from ...server.guard import Access
from ...server.log import Log
from ...server.patterns import allowed_hosts, allowed_origins
from ...server.running import run_server
from ..arguments.listening import Listening
from ..arguments.options import Machine
from ..error_wording import as_flag
from ..terminal.console import reporting


def serve(
    models: tuple[str | None, str | None],
    plain: bool,
    listening: Listening,
    parallel: int | None,
    cache_mib: int | None,
    defaults: Request,
    machine: Machine,
) -> None:
    access = Access(
        listening.host,
        (listening.api_key or "").strip(),
        allowed_hosts(listening.allow_host or ()),
        allowed_origins(listening.allow_origin or ()),
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # while loading; the server has its own handler
    with (
        access.listen(listening.port) as listener,
        reporting(machine.verbose) as reporter,
        open_session(*models, plain=plain, reporter=reporter, **machine.setup) as session,
    ):
        file = session.target.file
        defaults = defaults.with_options_of(file.modelfile)
        name = name_of(file)
        if name == str(file.path):  # No client should learn a path.
            name = file.path.name
        run_server(session, name, listener, access, defaults, parallel, cache_mib, Log(reporter, as_flag))
