"""Markdown within a line: emphasis, code and links."""

import re
from functools import cache

lazy from markdown_it import MarkdownIt

type Spans = list[tuple[str, str]]  # Pieces of text, each with its style.

_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline"}
_MARKUP = re.compile(r"[*_`\[]|~~")
_OPENER = re.compile(r"`|\[[^\]]*($|\]\()|(?<![\w*])(\*+|_+|~~)[^\s*_]")


def inline_spans(text: str) -> tuple[Spans, bool]:
    """The styled pieces of the text, and whether it has markup that later words may yet close."""
    if not _MARKUP.search(text):
        return [(text, "")], False
    spans: Spans = []
    is_open = False
    opened: list[tuple[str, str]] = []  # Each open style, and the text that goes after its end.
    for token in _parser().parseInline(text)[0].children or ():
        kind, _, edge = token.type.rpartition("_")
        style = " ".join(name for name, _ in opened if name)
        if edge == "open":
            # In 2*3*4 and __init__, the marks are part of what is said.
            previous_text = spans[-1][0] if spans else ""
            literal = kind != "link" and (token.markup == "__" or previous_text[-1:].isalnum())
            marks = token.markup if literal else ""
            spans.append((marks, style))
            after = f" ({token.attrs['href']})" if kind == "link" else marks
            opened.append(("" if literal else _STYLES[kind], after))
        elif edge == "close":
            _, after = opened.pop()
            spans.append((after, ""))
        elif token.type == "code_inline":
            spans.append((token.content, f"{style} cyan".strip()))
        elif token.content:
            spans.append((token.content, style))
            is_open = is_open or bool(_OPENER.search(token.content))
    return spans, is_open


@cache
def _parser() -> MarkdownIt:
    # No escapes, entities or HTML: a backslash or a tag in an answer is nearly always meant.
    parser = MarkdownIt("zero").enable(["emphasis", "strikethrough", "backticks", "link"])
    parser.normalizeLink = str  # type: ignore[method-assign, assignment]
    return parser
