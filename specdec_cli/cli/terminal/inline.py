"""Markdown within a line: emphasis, code and links."""

import re
from functools import cache

lazy from markdown_it import MarkdownIt

Spans = list[tuple[str, str]]  # text and its style
_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline"}
_MARKUP = re.compile(r"[*_`\[]|~~")
_OPENER = re.compile(r"`|\[[^\]]*($|\]\()|(?<![\w*])(\*+|_+|~~)[^\s*_]")


def inline_spans(text: str) -> tuple[Spans, bool]:
    """Also whether it has markup that later words may yet close."""
    if not _MARKUP.search(text):
        return [(text, "")], False
    spans, is_open = Spans(), False
    opened: list[tuple[str, str]] = []  # each style, and the text that goes after its end
    for token in _parser().parseInline(text)[0].children or ():
        kind, _, edge = token.type.rpartition("_")
        style = " ".join(each for each, _ in opened if each)
        if edge == "open":
            # In 2*3*4 and __init__, the marks are part of what is said.
            literal = kind != "link" and (
                token.markup == "__" or any(each[-1:].isalnum() for each, _ in spans[-1:])
            )
            marks = token.markup if literal else ""
            spans.append((marks, style))
            after = f" ({token.attrs['href']})" if kind == "link" else marks
            opened.append(("" if literal else _STYLES[kind], after))
        elif edge == "close":
            spans.append((opened.pop()[1], ""))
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
