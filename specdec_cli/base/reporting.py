"""How the library tells its caller what is going on. It never prints."""


class Reporter:
    """Silent. Subclass it to show progress and notices."""

    def progress(self, activity: str, done: float = 0, total: float = 0) -> None:
        """`total` is 0 when it is not known."""

    def notice(self, message: str) -> None:
        """Something that the user should know, such as a draft being dropped."""

    def remark(self, message: str) -> None:
        """A choice that was made for the user, where nothing is amiss. By default it is a notice too."""
        self.notice(message)

    def confirm(self, question: str) -> bool:
        return True


SILENT = Reporter()
