"""The Hub's protocol on loopback, as far as huggingface-hub uses it for models."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "0123456789" * 4


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).strip("/").split("/")
        hub.requests.append((self.command, self.path))
        listing = parts[0] == "api"
        repo, name = "/".join(parts[2 * listing :][:2]), "/".join(parts[4:])
        if repo not in hub.repos:
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        if listing:
            files = [
                {"type": "file", "path": each, "size": len(data), "oid": "0"}
                for each, data in hub.repos[repo].items()
            ]
            return self.answer(200, json.dumps(files).encode(), {})
        if "gated" in repo:
            return self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        data = hub.repos[repo][name]
        return self.answer(
            200, data, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        )

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:1000])
            self.server.flowing.wait(30) if len(body) > 100_000 else None
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[1000:])

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(repos):
    """Clear `flowing` to stall large downloads."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.repos, hub.requests, hub.flowing = repos, [], threading.Event()
        hub.flowing.set()
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.flowing.set()
            hub.shutdown()
