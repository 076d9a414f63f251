"""The turns of a conversation, for `chat` and `run`, kept in a file if there is one."""

from dataclasses import replace
from pathlib import Path

from ..api.request import Request
from ..text.conversation_file import SessionFile, with_system, without_ending
from ..text.messages import Message


class Conversation:
    def __init__(self, path: Path | None) -> None:
        self.file = SessionFile(path) if path else None
        self._messages: list[Message] = []  # with a file, only those that it could not take yet
        self._latest: list[Message] = []  # the last exchange of this command
        self._withdrawn: list[Message] = []  # an exchange in the file that was since answered anew

    @property
    def unsaved(self) -> bool:
        return bool(self.file and self._messages)

    def messages(self, system: str | None, again: bool = False) -> list[Message]:
        """For answering `again`, they end before the latest exchange."""
        stored = without_ending(self.file.read(), self._withdrawn) if self.file else []
        messages = [*stored, *self._messages]
        return with_system(without_ending(messages, self._latest) if again else messages, system)

    def request(self, options: Request, text: str, again: bool = False) -> Request:
        """The next turn. Its number gives it other noise than the turns before it had."""
        messages = self.messages(options.system, again)
        answers = [message for message in messages if message["role"] == "assistant"]
        number = max(len(answers), options.reply_number)
        system = "" if options.system == "" else None  # An empty one also removes a Modelfile's.
        prompt = [*messages, {"role": "user", "content": text}]
        return replace(options, prompt=prompt, system=system, reply_number=number)

    def add(self, text: str, answer: str, system: str | None, again: bool = False) -> None:
        """If the file cannot be written, the exchange is tried again with the next one."""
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
        conversation = Conversation(None)
        conversation._messages = messages
        return conversation
