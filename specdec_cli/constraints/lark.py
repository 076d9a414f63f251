"""Writing a grammar in Lark, the notation that llguidance reads."""

import json
from collections.abc import Iterable, Sequence

from ..base.errors import SpecdecError
from ..llama.binding.tokenizer import Tokenizer
from ..text.calls.format import BLANKS
from ..text.messages import split_at

_ANY_TEXT = "/(?s:.*)/"
MOST_RULES = 20_000


class Rules:
    """The rules of one grammar. Each method returns an expression for use in further rules."""

    def __init__(self, format_text: str, tokenizer: Tokenizer) -> None:
        """The format's special tokens are matched by their ids, or llguidance may force them in pieces."""
        self._symbols = {word: f"/{pattern}/" for word, pattern in BLANKS.items()}
        self._beyond_regexes = list(BLANKS)
        for spelling, token in tokenizer.specials(format_text).items():
            if tokenizer.is_control(token):
                self._beyond_regexes.append(spelling)
            if spelling.strip():
                self._symbols[spelling] = f"<[{token}]>"
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._count += 1
        if self._count > MOST_RULES:
            raise too_complex()
        return f"r{self._count}"

    def define(self, name: str, choices: Iterable[str]) -> None:
        self._lines.append(f"{name}: " + "\n  | ".join(choices))

    def named(self, body: str, attribute: str = "", is_terminal: bool = False) -> str:
        """Return the name of a rule with this body. Equal bodies share one, and are compiled once."""
        if (body, attribute) not in self._names:
            name = self.new_name().upper() if is_terminal else self.new_name()
            self._names[body, attribute] = name
            self.define(name + attribute, [body])
        return self._names[body, attribute]

    def fixed(self, text: str) -> str:
        """Match a text of the format's, with its special tokens and its blanks."""
        parts = [part for part in split_at(text, self._symbols) if part]
        return " ".join(self._symbols.get(part) or quoted(part) for part in parts) or '""'

    def text_until(self, ending: str, conditions: Sequence[str]) -> str:
        """Match a text that fits all these regexes, and then the first place where this fixed text comes."""
        plain_start, *rest = split_at(ending, self._beyond_regexes)
        without_ending = f"~({_ANY_TEXT} {quoted(ending)} {_ANY_TEXT})"
        # A lazy rule stops at the first match by itself, which is quicker than ruling out earlier ones.
        text = " & ".join([_ANY_TEXT, *conditions, without_ending]) if conditions or rest else _ANY_TEXT
        body = f"({text}) {quoted(plain_start)}"
        if rest:
            return f"{self.named(body, is_terminal=True)} {self.fixed(''.join(rest))}"
        return self.named(body, "[lazy]")


def too_complex() -> SpecdecError:
    return SpecdecError(
        f"the tools need more than the limit of {MOST_RULES:,} rules, or their schemas are nested too deeply",
        "offer fewer or simpler tools",
    )


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"
