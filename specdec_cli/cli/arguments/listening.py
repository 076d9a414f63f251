"""Where the server listens, and who may use it."""

from dataclasses import dataclass
from typing import Annotated

import typer

from ...base.limits import LIMITS
from .kinds import number

_Host = Annotated[
    str,
    typer.Option(
        help="Listen on this address. One that other machines can reach needs --api-key.", metavar="ADDRESS"
    ),
]
_Port = Annotated[int, number(LIMITS["port"], "Listen on this port; 0 takes a free one. Default: 8080.")]
_ApiKey = Annotated[
    str | None,
    typer.Option(
        help="Answer only clients that send this key. Set SPECDEC_API_KEY instead to keep it out of `ps`.",
        metavar="KEY",
    ),
]
_AllowHost = Annotated[
    list[str] | None,
    typer.Option(help="Let clients reach the server by this name too. You can repeat this.", metavar="NAME"),
]
_AllowOrigin = Annotated[
    list[str] | None,
    typer.Option(help="Let web pages from this origin use the server. You can repeat this.", metavar="URL"),
]


@dataclass
class Listening:
    host: _Host = "127.0.0.1"
    port: _Port = 8080
    api_key: _ApiKey = None
    allow_host: _AllowHost = None
    allow_origin: _AllowOrigin = None
