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
        hub = self.server
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        hub.requests.append((self.command, self.path))
        listing = parts[0] == "api"
        # The path is api/models/OWNER/REPO/tree/REVISION, or OWNER/REPO/resolve/REVISION/NAME.
        repo = "/".join(parts[2:4] if listing else parts[:2])
        name = "/".join(parts[4:])
        if repo not in hub.repos:
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        if listing:
            files = [
                {"type": "file", "path": path, "size": len(data), "oid": "0"}
                for path, data in hub.repos[repo].items()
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
            if len(body) > 100_000:
                self.server.flowing.wait(30)
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[1000:])

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(repos):
    """Clear `flowing` to stall large downloads."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.repos = repos
        hub.requests = []
        hub.flowing = threading.Event()
        hub.flowing.set()
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.flowing.set()
            hub.shutdown()
