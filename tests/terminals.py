"""The command line in a pseudo-terminal with an emulated screen."""

import os

import pexpect
import pyte
from processes import COMMAND

ANSWERED = r"\d tokens · [\d.]+ tokens/s\S*\r\n".encode()  # the line after an answer in a chat


class Terminal:
    def __init__(self, *arguments, rows=30, columns=120, **environment):
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self.raw = b""
        self._stream = pyte.ByteStream(self.screen)
        inherited = {
            name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "COLUMNS", "LINES")
        }
        self.child = pexpect.spawn(
            COMMAND[0],
            [*COMMAND[1:], *map(str, arguments)],
            dimensions=(rows, columns),
            env=inherited | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"} | environment,
            timeout=30,
        )
        self.child.logfile_read = self

    def write(self, data):
        self.raw += data
        self._stream.feed(data)

    def flush(self):
        pass

    def type(self, line, expected):
        """Wait for the editor, enter a line, and return what was printed up to the expected text."""
        self.child.expect_exact("\x1b[?2004h")
        self.child.send(line + "\r")
        self.child.expect(expected)
        return self.child.before.decode(errors="replace") + self.child.after.decode(errors="replace")

    def finish(self):
        self.child.expect(pexpect.EOF)
        self.child.close()
        return self.child.exitstatus

    @property
    def lines(self):
        scrolled = [
            "".join(row[column].data for column in range(self.screen.columns))
            for row in self.screen.history.top
        ]
        return [line.rstrip() for line in scrolled + self.screen.display if line.strip()]
