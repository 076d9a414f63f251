"""The turns of a conversation, for `chat` and `run`, kept in a file if there is one."""

from dataclasses import replace
from pathlib import Path

from ..api.request import Request
from ..text.conversation_file import SessionFile, with_system, without_ending
from ..text.messages import Message


class Conversation:
    def __init__(self, path: Path | None) -> None:
        self.file = SessionFile(path) if path else None
        self._messages: list[Message] = []  # With a file, these are only the ones not saved yet.
        self._latest: list[Message] = []  # The last exchange of this command.
        self._withdrawn: list[Message] = []  # An exchange in the file that has since been answered anew.

    @property
    def unsaved(self) -> bool:
        return bool(self.file and self._messages)

    def messages(self, system: str | None, again: bool = False) -> list[Message]:
        """The messages so far. For answering `again`, they end before the latest exchange."""
        stored = without_ending(self.file.read(), self._withdrawn) if self.file else []
        messages = [*stored, *self._messages]
        if again:
            messages = without_ending(messages, self._latest)
        return with_system(messages, system)

    def request(self, options: Request, text: str, again: bool = False) -> Request:
        """The request for the next turn. It is numbered, so that one seed samples each turn differently."""
        messages = self.messages(options.system, again)
        answers = [message for message in messages if message["role"] == "assistant"]
        number = max(len(answers), options.reply_number)
        system = "" if options.system == "" else None  # An empty one also removes a Modelfile's.
        prompt = [*messages, {"role": "user", "content": text}]
        return replace(options, prompt=prompt, system=system, reply_number=number)

    def add(self, text: str, answer: str, system: str | None, again: bool = False) -> None:
        """Add an exchange and save it. If the file cannot be written, it is saved with the next one."""
        if again and self._messages:
            self._messages = without_ending(self._messages, self._latest)
        elif again:
            self._withdrawn = self._latest
        self._latest = [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]
        self._messages += self._latest
        if self.file:
            self.file.add(self._messages, system, self._withdrawn)
            self._messages = []
            self._withdrawn = []

    @staticmethod
    def of(messages: list[Message]) -> Conversation:
        """A conversation that starts with these messages and has no file."""
        conversation = Conversation(None)
        conversation._messages = messages
        return conversation
