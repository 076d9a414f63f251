"""How the library tells its caller what is going on. It never prints."""

from .wording import Option, Words, in_python, worded


class Reporter:
    """Shows nothing. Subclass it to show progress and notices, which always arrive as plain strings."""

    def progress(self, activity: str, done: float = 0, total: float = 0) -> None:
        """Say how far an activity has got. `total` is 0 when it is not known."""

    def long_progress(self, activity: str, done: float = 0, total: float = 0) -> None:
        """Like `progress`, for an activity that takes long enough to deserve a line in a log."""
        self.progress(activity, done, total)

    def notice(self, message: str) -> None:
        """Say something that the user should know, such as that a draft was dropped."""

    def remark(self, message: str) -> None:
        """Mention a choice that was made for the user, where nothing is amiss. By default it is a notice."""
        self.notice(message)

    def confirm(self, question: str) -> bool:
        return True

    def spell_option(self, option: Option) -> str:
        """How this reporter's user would write an option."""
        return in_python(option)

    def worded(self, words: Words) -> str:
        """The text of a message that mentions options, ready for `notice` or `remark`."""
        return worded(words, self.spell_option) or ""


SILENT = Reporter()
