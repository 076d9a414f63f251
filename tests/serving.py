"""`specdec serve` in a process of its own on loopback, with the usual clients and bare HTTP to reach it."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path

import openai
from processes import COMMAND, wait_for
lazy import anthropic

CHAT = "/v1/chat/completions"
GO = [{"role": "user", "content": "Go"}]
SCRIPTS = Path(__file__).parent.parent / "scripts"
FAULTY = [sys.executable, SCRIPTS / "faulty_server.py"]


class Server:
    def __init__(self, *arguments, key="none", command=COMMAND):
        self._key = key
        self._resources = contextlib.ExitStack()
        self._log = Path(self._resources.enter_context(tempfile.TemporaryDirectory())) / "log"
        with self._log.open("wb") as log:
            words = [*map(str, (*command, "serve", "--port", 0, *arguments))]
            self.process = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
            )
        self._resources.enter_context(self.process)
        wait_for(lambda: "/v1\n" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.port = int(re.search(r":(\d+)/v1", self.log)[1])
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1", api_key=key, max_retries=0, http_client=direct
        )
        self._resources.enter_context(self.client)

    @cached_property
    def anthropic(self):
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        address = f"http://127.0.0.1:{self.port}"
        client = anthropic.Anthropic(base_url=address, api_key=self._key, max_retries=0, http_client=direct)
        return self._resources.enter_context(client)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def chat(self, messages=GO, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def send(self, path, body=None, headers=None, method=None):
        """Return the connection without waiting for an answer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        self._resources.callback(connection.close)
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def open(self, *request):
        connection = self.send(*request)
        response = self._resources.enter_context(connection.getresponse())

        def hang_up():
            response.close()
            connection.close()

        response.hang_up = hang_up
        return response

    def close(self):
        self.process.kill()
        self._resources.close()


def serving(*arguments, **options):
    return contextlib.closing(Server(*arguments, **options))
