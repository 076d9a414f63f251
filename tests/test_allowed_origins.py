"""`--allow-origin` and `--allow-host`, in the forms that people copy from Ollama's settings."""

import pytest

from specdec_cli import SpecdecError
from specdec_cli.server.patterns import allowed_hosts, allowed_origins


@pytest.mark.parametrize(
    ("written", "admitted", "refused"),
    [
        ("app://obsidian.md*", "app://obsidian.md", "app://obsidian.md.evil.org"),
        ("https://good.com*", "https://good.com:8443", "https://good.com.evil.org"),
        ("https://Good.com/", "https://good.com", "https://goodxcom"),
        ("https://good.com/*", "https://good.com", "http://good.com"),
        ("https://good.com:443", "https://good.com", "https://good.com:4430"),
        ("https://*.good.com", "https://a.b.good.com", "https://evilgood.com"),
        ("http://localhost:*", "http://localhost:3000", "http://localhost.evil.org:3000"),
        ("http://localhost*", "http://localhost", "http://localhostx"),
        ("chrome-extension://*", "chrome-extension://abc", "https://abc"),
        ("*://good.com", "app://good.com", "https://evil.org"),
        ("file://*", "file://", "null"),
        ("http://[::1]:*", "http://[::1]:80", "http://[::2]:80"),
        ('"https://a.com, https://b.com,"', "https://b.com", "https://c.com"),
        ("https://bücher.de", "https://xn--bcher-kva.de", "https://bucher.de"),
    ],
)
def test_an_origin_matches_what_was_meant(written, admitted, refused):
    origins = allowed_origins([written])
    assert origins.fullmatch(admitted) and not origins.fullmatch(refused)


@pytest.mark.parametrize(
    "written",
    [
        *("good.com", "https://", "https://good.com/page", "https://*good.com", "https://good.*"),
        *("https://good*", "http://192.168.1.*", "http://192.168*", "http://localhost:3*", "https://a@b.com"),
    ],
)
def test_an_origin_that_would_never_match_is_refused(written):
    with pytest.raises(SpecdecError, match="allow_origin cannot take"):
        allowed_origins([written])


def test_hosts():
    hosts = allowed_hosts(["Box:8080,*.lan", "http://my.host/", "[fd00::1]:80", "fd00::2"])
    assert all(hosts.fullmatch(name) for name in ("box", "a.lan", "my.host", "fd00::1", "fd00::2"))
    assert not any(hosts.fullmatch(name) for name in ("box.evil.org", "lan", "evillan", ""))
    for written in ("*", "box*", "192.168.*", "box/path"):
        with pytest.raises(SpecdecError, match="allow_host cannot take"):
            allowed_hosts([written])
