"""The hosts and origins that are allowed, in the forms that people also write in OLLAMA_ORIGINS.

A `*` stands for a whole part of an address, never for the rest of a name. So `https://good.com*` admits
any port of good.com, and not good.com.evil.org.
"""

import ipaddress
import re
from collections.abc import Iterable, Iterator

from ..base.errors import SpecdecError
from ..base.wording import Option

NOTHING = re.compile("(?!)")
_ADDRESS = re.compile(
    r"(?:(?P<scheme>\*|[a-z][a-z0-9+.-]*)://)?"
    r"(?P<name>\[[0-9a-f:.]+\]|\*(?!\.)|(?:\*\.)?[\w.-]*)"
    r"(?::(?P<port>\*|[0-9]+)|(?P<star>\*))?"
    r"(?:/\*?)?"
)
_LABEL = r"[\w-]+"
_ANY_PORT = r"(?::\d+)?"
_DEFAULT_PORTS = {("http", "80"), ("https", "443")}  # A browser leaves these out.


def allowed_origins(values: Iterable[str]) -> re.Pattern[str]:
    examples = "https://example.com, https://*.example.com, http://localhost:* or chrome-extension://*"
    patterns = []
    for entry in _entries(values):
        pattern = _origin_pattern(entry)
        if pattern is None:
            raise SpecdecError(t"{Option('allow_origin')} cannot take {entry!r}", f"write it like {examples}")
        patterns.append(pattern)
    return _any_of(patterns)


def allowed_hosts(values: Iterable[str]) -> re.Pattern[str]:
    """The result matches a name without its port, since a proxy or a container may change that."""
    patterns = []
    for entry in _entries(values):
        is_bare_ipv6 = ":" in entry and _is_ip_address(entry)
        address = _ADDRESS.fullmatch(f"[{entry}]" if is_bare_ipv6 else entry)
        # Any name at all would include those that a web page points at this machine.
        pattern = _name_pattern(address) if address and address["name"] not in ("", "*") else None
        if pattern is None:
            remedy = "write it like example.com, *.example.com or 192.168.1.5"
            raise SpecdecError(t"{Option('allow_host')} cannot take {entry!r}", remedy)
        patterns.append(pattern.removeprefix(r"\[").removesuffix(r"\]"))
    return _any_of(patterns)


def _entries(values: Iterable[str]) -> Iterator[str]:
    for value in values:
        for part in value.lower().replace(",", " ").split():
            entry = part.strip("\"'")
            if entry:
                yield entry


def _origin_pattern(entry: str) -> str | None:
    """Return a regular expression for the origins that an entry stands for, or None if it is malformed."""
    if entry == "*":
        return ".*"
    if entry == "null":  # what a browser sends for a local file or a sandboxed frame
        return entry
    address = _ADDRESS.fullmatch(entry)
    if not (address and address["scheme"]):
        return None
    scheme = "[a-z][a-z0-9+.-]*" if address["scheme"] == "*" else re.escape(address["scheme"])
    if not address["name"]:
        return "file://" if entry in ("file://", "file:///") else None
    name = _name_pattern(address)
    if name is None:
        return None
    port = address["port"]
    if port == "*" or address["star"] or (address["name"] == "*" and not port):
        return f"{scheme}://{name}{_ANY_PORT}"
    if not port:
        return f"{scheme}://{name}"
    if (address["scheme"], port) in _DEFAULT_PORTS:
        return f"{scheme}://{name}(?::{port})?"
    return f"{scheme}://{name}:{port}"


def _name_pattern(address: re.Match[str]) -> str | None:
    name = address["name"]
    if name == "*":
        return "[^/]*"
    if name.startswith("["):
        return re.escape(f"[{ipaddress.ip_address(name[1:-1])}]") if _is_ip_address(name[1:-1]) else None
    subdomains = rf"(?:{_LABEL}\.)+" if name.startswith("*.") else ""
    try:
        name = name.removeprefix("*.").encode("idna").decode()
    except UnicodeError:
        return None
    if not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name):
        return None
    # These look like the start of a longer name, which would never be matched.
    if address["star"] and "." not in name and name != "localhost":
        return None
    if re.fullmatch(r"[0-9.]+", name) and (subdomains or not _is_ip_address(name)):
        return None
    return subdomains + re.escape(name)


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _any_of(patterns: list[str]) -> re.Pattern[str]:
    return re.compile(f"(?ai){'|'.join(patterns)}") if patterns else NOTHING
