"""The one kind of exception that users see."""


class SpecdecError(Exception):
    """A failure whose message is one line with the cause and, where there is one, the remedy."""


class OutOfMemory(SpecdecError):
    """llama.cpp could not make a context or run a pass. It does not say why, but that is the usual cause."""


class DeviceLost(SpecdecError):
    """A device failed in a way that leaves it unusable for the rest of this process."""


class ServerLost(DeviceLost):
    """An RPC server is out of reach, which says nothing about the model."""


class ContextFull(SpecdecError):
    """Memory holds no more of this sequence."""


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
