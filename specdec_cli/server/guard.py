"""Who may use the server: where it listens, and the checks that come before any route."""

import hmac
import ipaddress
import re
import socket
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ..base.errors import SpecdecError
from .errors import ApiError

_HOST = re.compile(r"(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(:\d+)?", re.ASCII)


@dataclass(frozen=True)
class Access:
    host: str
    api_key: str | None = None
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()

    def listen(self, port: int) -> socket.socket:
        try:
            found = socket.getaddrinfo(self.host, port, type=socket.SOCK_STREAM)
            family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
            if not (self.api_key or ipaddress.ip_address(address[0]).is_loopback):
                raise SpecdecError(
                    f"other machines can reach {self.host}, so it needs --api-key or SPECDEC_API_KEY"
                )
            listener = socket.create_server(address, family=family, backlog=512)
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (")[0]
            raise SpecdecError(
                f"cannot listen on {self.host}:{port}: {cause}; change --host or --port"
            ) from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        return listener

    def guarding(self, app: ASGIApp) -> ASGIApp:
        async def keyed(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["path"] == "/health" or self._has_key(Headers(scope=scope)):
                return await app(scope, receive, send)
            refusal = ApiError(401, "send the API key as `Authorization: Bearer KEY`", code="invalid_api_key")
            return await refusal.response()(scope, receive, send)

        # A browser's preflight has no key, so it is answered before that is asked for.
        inner = CORSMiddleware(keyed, self.origins, allow_methods=["GET", "POST"], allow_headers=["*"])

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = self._foreign(Headers(scope=scope))
            await (ApiError(403, refusal).response() if refusal else inner)(scope, receive, send)

        return guarded

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        sent = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        return not self.api_key or hmac.compare_digest(sent, self.api_key.encode())

    def _foreign(self, headers: Headers) -> str | None:
        """A page can point a name of its own at this machine, so the name counts as well as the origin."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not ((found := _HOST.fullmatch(host)) and self._is_ours(found["six"] or found["name"])):
            return "this Host is not allowed; --allow-host admits one"
        if origin is not None and not {origin.lower(), "*"} & {*self.origins, f"http://{host}"}:
            return "this Origin is not allowed; --allow-origin admits one"
        return None

    def _is_ours(self, name: str) -> bool:
        if name in ("localhost", self.host.lower(), *self.hosts):
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or bool(
                self.api_key and self.host in ("0.0.0.0", "::")
            )
        except ValueError:
            return False
