"""Colouring a block of code as its lines arrive."""

from typing import Any

from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Token
from pygments.util import ClassNotFound

# The terminal's own palette, so that they suit a light background as well as a dark one.
_STYLES = {
    Token.Comment: "dim",
    Token.Keyword: "blue",
    Token.Operator.Word: "blue",
    Token.Keyword.Type: "cyan",
    Token.Name.Builtin: "cyan",
    Token.Name.Tag: "blue",
    Token.Name.Function: "green",
    Token.Name.Class: "green",
    Token.String: "yellow",
    Token.Number: "magenta",
    Token.Generic.Inserted: "green",
    Token.Generic.Deleted: "red",
}
_MOST_CONTEXT = 4000  # characters that are lexed again for each line


class Highlighter:
    def __init__(self, language: str) -> None:
        try:
            self._lexer = get_lexer_by_name(language or "text")
        except ClassNotFound:
            self._lexer = TextLexer()
        self._context = ""  # earlier lines, while a string or a comment that began in them is open

    def spans(self, line: str) -> list[tuple[str, str]]:
        """The text and the style of each piece of the next line, which ends in a newline."""
        start, text = len(self._context), self._context + line
        tokens = [each for each in self._lexer.get_tokens_unprocessed(text) if each[0] + len(each[2]) > start]
        spans = [(value[max(start - offset, 0) :], _style(kind)) for offset, kind, value in tokens]
        if "".join(value for value, _ in spans) != line:  # some lexers drop or move text
            spans, tokens = [(line, "")], []
        is_open = any({Token.String, Token.Comment.Multiline} & {*kind.split()} for _, kind, _ in tokens[-1:])
        self._context = text if is_open and len(text) < _MOST_CONTEXT else ""
        return spans


def _style(kind: Any) -> str:
    return next((_STYLES[each] for each in reversed(kind.split()) if each in _STYLES), "")
