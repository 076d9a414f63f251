"""The one kind of exception that users see."""

from .wording import Spelling, Words, in_python, worded


class SpecdecError(Exception):
    """A failure whose message is one line: its cause, and then whatever could be done about it."""

    def __init__(self, cause: Words, *remedies: Words) -> None:
        self.cause = cause
        self.remedies = remedies
        super().__init__(self.worded(in_python))

    def worded(self, spell: Spelling) -> str:
        """Return the message for one interface, without the remedies that need an option which it lacks."""
        cause = worded(self.cause, lambda option: spell(option) or in_python(option))
        remedies = [worded(remedy, spell) for remedy in self.remedies]
        advice = ", or ".join(remedy for remedy in remedies if remedy)
        return f"{cause}; {advice}" if advice else str(cause)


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
    """The prompt does not fit into the context."""


class BadFile(SpecdecError):
    """A file that is no usable model."""

    def __init__(self, path: object, problem: str) -> None:
        """`problem` completes a sentence whose subject is the file."""
        super().__init__(f"{path} {problem}")
        self.problem = problem


def gist(message: str) -> str:
    """Shorten a library's message to one line, so that it fits into one of ours."""
    return " ".join(message.split())[:300]
