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
from ..base.wording import Option
from .errors import ApiError
from .patterns import NOTHING

_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(:\d+)?", re.ASCII)


@dataclass(frozen=True)
class Access:
    host: str
    api_key: str | None = None
    hosts: re.Pattern[str] = NOTHING
    origins: re.Pattern[str] = NOTHING

    def listen(self, port: int) -> socket.socket:
        try:
            found = socket.getaddrinfo(self.host, port, type=socket.SOCK_STREAM)
            ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
            family, *_, address = (ipv4 or found)[0]
            if not (self.api_key or ipaddress.ip_address(address[0]).is_loopback):
                raise SpecdecError(
                    t"other machines can reach {self.host}, "
                    t"so it needs {Option('api_key')} or SPECDEC_API_KEY"
                )
            listener = socket.create_server(address, family=family, backlog=512)
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (")[0]
            raise SpecdecError(
                f"cannot listen on {self.host}:{port}: {cause}",
                t"change {Option('host')} or {Option('port')}",
            ) from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        return listener

    def guarding(self, app: ASGIApp) -> ASGIApp:
        """Wrap an app so that a request's Host and Origin are checked first, and then its API key."""

        async def keyed(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["path"] == "/health" or self._has_key(Headers(scope=scope)):
                return await app(scope, receive, send)
            message = "send the API key as `Authorization: Bearer KEY` or as `x-api-key: KEY`"
            refusal = ApiError(401, message, code="invalid_api_key", cause="the API key is missing or wrong")
            return await refusal.respond(scope, receive, send)

        # A browser's preflight has no key, so it is answered before that is asked for.
        inner = CORSMiddleware(
            keyed, allow_origin_regex=self.origins.pattern, allow_methods=["GET", "POST"], allow_headers=["*"]
        )

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = self._refusal_of_address(Headers(scope=scope))
            if refusal:
                await refusal.respond(scope, receive, send)
            else:
                await inner(scope, receive, send)

        return guarded

    def _has_key(self, headers: Headers) -> bool:
        if not self.api_key:
            return True
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        sent = [headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
        return any(hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode()) for key in sent)

    def _refusal_of_address(self, headers: Headers) -> ApiError | None:
        """A web page can point a name of its own at this machine, so Host is checked as well as Origin."""
        host = headers.get("host", "").lower()
        origin = headers.get("origin")
        found = _HOST.fullmatch(host)
        if not (found and self._is_ours(found["ipv6"] or found["name"])):
            return _not_allowed("Host", Option("allow_host"), "--allow-host")
        if not (origin is None or origin.lower() == f"http://{host}" or self.origins.fullmatch(origin)):
            return _not_allowed("Origin", Option("allow_origin"), "--allow-origin")
        return None

    def _is_ours(self, name: str) -> bool:
        if name in ("localhost", self.host.lower()) or self.hosts.fullmatch(name):
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return False
        listens_everywhere = self.host in ("0.0.0.0", "::")
        return address.is_loopback or (listens_everywhere and bool(self.api_key))


def _not_allowed(header: str, option: Option, flag: str) -> ApiError:
    message = f"this {header} is not allowed; whoever starts the server can allow it with {flag}"
    return ApiError(403, message, cause=t"its {header} is not allowed; {option} admits one")
