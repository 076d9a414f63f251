"""The one kind of exception that users see."""

from .wording import Spelling, Words, in_python, worded


class SpecdecError(Exception):
    """A failure whose message is one line: its cause, and then whatever could be done about it."""

    def __init__(self, cause: Words, *remedies: Words) -> None:
        self.cause = cause
        self.remedies = remedies
        super().__init__(self.worded(in_python))

    def worded(self, spell: Spelling) -> str:
        """The message for one interface. A remedy is left out if it needs an option that is not there."""
        cause = worded(self.cause, lambda option: spell(option) or in_python(option))
        remedies = ", or ".join(filter(None, (worded(remedy, spell) for remedy in self.remedies)))
        return f"{cause}; {remedies}" if remedies else str(cause)


class OutOfMemory(SpecdecError):
    """llama.cpp could not make a context. It does not say why, but lack of memory is the usual cause."""


class Fatal(SpecdecError):
    """A failure after which the loaded models can answer nothing more. A server ends on it."""


class ModelChanged(Fatal):
    """A model's file was overwritten or cut short while it was loaded."""


class DeviceLost(Fatal):
    """A device failed in a way that leaves it unusable for the rest of this process."""


class ServerLost(DeviceLost):
    """An RPC server is out of reach, which says nothing about the model."""


class ContextFull(SpecdecError):
    """Memory holds no more of this sequence."""


class EmptyPrompt(SpecdecError):
    """There is nothing to answer."""


class CheckKilled(SpecdecError):
    """The first-use check was stopped from outside, which says nothing about the model."""


class PromptTooLong(SpecdecError):
    """For the context."""


class BadFile(SpecdecError):
    """A file that is no usable model."""

    def __init__(self, path: object, problem: str) -> None:
        """`problem` completes a sentence whose subject is the file."""
        super().__init__(f"{path} {problem}")
        self.problem = problem


def gist(message: str) -> str:
    """A library's message, cut to fit in one of ours."""
    return " ".join(message.split())[:300]
