"""The rules for what follows a call's arguments: the end of the calls, or the next call."""

from collections.abc import Mapping

from ..text.calls.format import CallFormat
from .lark import Rules, one_of

_MOST_QUOTED_EXITS = 1024  # Each is a regex of its own, which takes time to compile.


class Exits:
    def __init__(self, rules: Rules, call_format: CallFormat, arguments: Mapping[str, str]) -> None:
        """`arguments` has the rule for the arguments of each tool, by its name."""
        self._rules = rules
        self._format = call_format
        self._arguments = arguments
        self._after_quotes: dict[tuple[str, ...], str] = {}

    def after(self, start: str) -> str:
        """Return the rule that begins with this end of the arguments."""
        choices = [f"{self._rules.fixed(text)} {rest}" for text, rest in self._exits(start).items()]
        return self._rules.named(one_of(choices))

    def after_string(self, quote: str, conditions: list[str]) -> str:
        """Return the rule for a last argument that is a string, whose quote counts only if an exit follows.

        Every set of conditions needs a regex for every tool. Past a limit, they are left to the validator.
        """
        key = (quote, *conditions)
        if key not in self._after_quotes:
            if conditions and len(self._after_quotes) * len(self._arguments) > _MOST_QUOTED_EXITS:
                return self.after_string(quote, [])
            exits = self._exits(quote + self._format.notation.last)
            choices = [f"{self._rules.text_until(text, conditions)} {rest}" for text, rest in exits.items()]
            self._after_quotes[key] = self._rules.named(one_of(choices))
        return self._after_quotes[key]

    def _exits(self, start: str) -> dict[str, str]:
        exits = self._format.exits(start, self._arguments)
        return {text: self._arguments[name] if name else "" for text, name in exits.items()}
