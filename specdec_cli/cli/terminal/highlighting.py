"""Colouring a block of code as its lines arrive."""

from typing import Any

from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Token
from pygments.util import ClassNotFound

# These come from the terminal's own palette, so they suit a light background as well as a dark one.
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
_MULTILINE = {Token.String, Token.Comment.Multiline}
_MOST_CONTEXT = 4000  # The most characters that are lexed again for each line.


class Highlighter:
    def __init__(self, language: str) -> None:
        try:
            self._lexer = get_lexer_by_name(language or "text")
        except ClassNotFound:
            self._lexer = TextLexer()
        self._context = ""  # Earlier lines are kept while a string or a comment that began in them is open.

    def spans(self, line: str) -> list[tuple[str, str]]:
        """The text and the style of each piece of the next line, which ends in a newline."""
        start = len(self._context)
        text = self._context + line
        spans = []
        is_open = False
        for offset, kind, value in self._lexer.get_tokens_unprocessed(text):
            if offset + len(value) > start:
                spans.append((value[max(start - offset, 0) :], _style(kind)))
                is_open = not _MULTILINE.isdisjoint(kind.split())
        if "".join(value for value, _ in spans) != line:  # Some lexers drop or move text.
            spans = [(line, "")]
            is_open = False
        self._context = text if is_open and len(text) < _MOST_CONTEXT else ""
        return spans


def _style(kind: Any) -> str:
    """The style of a kind of token, or else of the nearest kind that includes it."""
    for ancestor in reversed(kind.split()):
        if ancestor in _STYLES:
            return _STYLES[ancestor]
    return ""
