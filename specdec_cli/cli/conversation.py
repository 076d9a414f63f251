"""The turns of a conversation, for `chat` and `run`, kept in a file if there is one."""

from dataclasses import replace
from pathlib import Path

from ..api.request import Request
from ..base.errors import SpecdecError
from ..text.conversation_file import SessionFile, with_system, without_ending
from ..text.messages import Message


class Conversation:
    def __init__(self, path: Path | None) -> None:
        self.file = SessionFile(path) if path else None
        self._messages: list[Message] = []  # With a file, these are only the ones not saved yet.
        self._withdrawn: list[Message] = []  # An exchange in the file that has since been answered anew.
        self.latest = _last_exchange(self.messages(None))  # Other commands may since have added later ones.

    @property
    def unsaved(self) -> bool:
        return bool(self.file and self._messages)

    def messages(self, system: str | None, again: bool = False) -> list[Message]:
        """The messages so far. For answering `again`, they end before the latest exchange."""
        stored = without_ending(self.file.read(), self._withdrawn) if self.file else []
        messages = [*stored, *self._messages]
        if again:
            messages = without_ending(messages, self.latest)
        return with_system(messages, system)

    def request(self, options: Request, text: str, again: bool = False) -> Request:
        """The request for the next turn. It is numbered, so that one seed samples each turn differently."""
        messages = self.messages(options.system, again)
        answers = [message for message in messages if message["role"] == "assistant"]
        number = max(len(answers), options.reply_number)
        system = "" if options.system == "" else None  # An empty one also removes a Modelfile's.
        prompt = [*messages, self._question(text, again)]
        return replace(options, prompt=prompt, system=system, reply_number=number)

    def add(self, text: str, answer: str, system: str | None, again: bool = False) -> None:
        """Add an exchange and save it. If the file cannot be written, it is saved with the next one."""
        if again and self._messages:
            self._messages = without_ending(self._messages, self.latest)
        elif again:
            self._withdrawn = self.latest
        self.latest = [self._question(text, again), {"role": "assistant", "content": answer}]
        self._messages += self.latest
        if self.file:
            self.file.add(self._messages, system, self._withdrawn)
            self._messages = []
            self._withdrawn = []

    def undo(self) -> list[Message]:
        """Remove the latest exchange, and return it."""
        undone = self.latest
        if not undone:
            raise SpecdecError("There is nothing to undo.")
        if self._messages:
            self._messages = without_ending(self._messages, undone)
            if not self._messages:  # If it was to replace an answer in the file, that answer stays.
                self._withdrawn = []
        elif self.file and not self.file.remove_ending(undone):
            raise SpecdecError(f"Another command has changed {self.file.path} since, so nothing is undone.")
        self.latest = _last_exchange(self.messages(None))
        return undone

    @staticmethod
    def of(messages: list[Message]) -> Conversation:
        """A conversation that starts with these messages and has no file."""
        conversation = Conversation(None)
        conversation._messages = messages
        conversation.latest = _last_exchange(messages)
        return conversation

    def _question(self, text: str, again: bool) -> Message:
        """A message that is answered again stays as it is, with any keys that other programs gave it."""
        return self.latest[0] if again else {"role": "user", "content": text}


def _last_exchange(messages: list[Message]) -> list[Message]:
    """The user's last message, and all that follows it."""
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    return messages[questions[-1] :] if questions else []
