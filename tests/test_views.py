"""The views, on an emulated screen, with the text arriving in pieces of any size."""

import io
import re
from itertools import pairwise

import pyte
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from specdec_cli.cli.terminal.markdown import MarkdownView
from specdec_cli.cli.terminal.screen import Screen
from specdec_cli.cli.terminal.views import WrappedView

PROSE = "The tide comes in twice a day, because the moon pulls harder on the near side of the earth. " * 3
CODE = "total = compute(" + ", ".join(f"argument_{n} * 2" for n in range(12)) + ")"
ANSWER = f'''# Tides

{PROSE}

- **Two bold words** and `a * b`, 2*3*4, __init__, snake_case, C:\\new, <b> and [a link](http://a.b/c_d)
  1. nested

```python
def f():
\t"""Two
    lines."""
{CODE}
```

| a | b |
|---|---|
| one | **two** |
'''


class Pretending(io.StringIO):
    def isatty(self):
        return True


def shown(kind, pieces, columns):
    """The bytes written, and the rows that they leave."""
    file = Pretending()
    console = Console(file=file, width=columns, color_system="standard", _environ={"TERM": "xterm"})
    view = kind(Screen(console, with_status=True))
    for piece in pieces:
        view.write(piece)
        view.screen.flush("status")
    view.finish()
    view.screen.flush()
    screen = pyte.Screen(columns, 200)
    pyte.Stream(screen).feed(file.getvalue().replace("\n", "\r\n"))
    return file.getvalue(), screen


def rows(screen):
    return "\n".join(row.rstrip() for row in screen.display).rstrip().split("\n")


def in_pieces(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


@pytest.mark.parametrize("columns", [60, 80, 120])
@pytest.mark.parametrize("kind", [WrappedView, MarkdownView])
def test_prose_breaks_at_words_and_code_is_written_whole(kind, columns):
    raw, screen = shown(kind, in_pieces(ANSWER, 3), columns)
    prose = rows(screen)[2 : rows(screen).index("", 2)]
    assert " ".join(prose) == PROSE.strip() and all(len(row) > columns - 10 for row in prose[:-1])
    assert f"\n{CODE}\n" in re.sub(r"\x1b7.*?\x1b8|\x1b\[[\d;]*[a-zA-Z]|\x1bD", "", raw)
    assert CODE.replace(" ", "") in "".join(rows(screen)).replace(" ", "") and "status" not in rows(screen)


def test_markdown_loses_its_marks_and_nothing_else():
    _, screen = shown(MarkdownView, ANSWER, 300)
    assert rows(screen)[0] == "Tides" and rows(screen)[4:6] == [
        "• Two bold words and a * b, 2*3*4, __init__, snake_case, C:\\new, <b> and a link (http://a.b/c_d)",
        "  1. nested",
    ]
    assert rows(screen)[-3:] == ["a    b", "────────", "one  two"]
    assert screen.buffer[4][8].bold and not screen.buffer[4][18].bold
    assert (screen.buffer[8][0].fg, screen.buffer[10][5].fg) == ("blue", "brown")


@pytest.mark.parametrize("ending", ["```\nAfter", ""])
def test_a_block_of_code_stands_between_two_rules(ending):
    _, screen = shown(MarkdownView, f"Before\n```sh\nls\n{ending}", 21)
    assert rows(screen)[:4] == ["Before", "┌─ sh " + "─" * 14, "ls", "└" + "─" * 19]


@pytest.mark.parametrize("columns", [30, 60, 120])
def test_a_wide_table_wraps_inside_its_cells(columns):
    texts = [PROSE.strip(), "short [bold] a|b", "東京 " * 30 + "end"]
    cells = " | ".join(text.replace("|", "\\|") for text in texts)
    _, screen = shown(MarkdownView, f"| one | two | three |\n|---|---|---|\n| {cells} |\n", columns)
    header, _, *body = rows(screen)
    edges = [header.index(heading) for heading in ("one", "two", "three")] + [columns]
    for text, (start, end) in zip(texts, pairwise(edges), strict=True):
        column = "".join(
            screen.buffer[row + 2][x].data for row in range(len(body)) for x in range(start, end)
        )
        assert column.replace(" ", "") == text.replace(" ", "")


def test_markdown_shows_words_before_their_line_ends():
    console = Console(file=(file := Pretending()), width=80, _environ={"TERM": "xterm"})
    view = MarkdownView(Screen(console, with_status=False))
    view.write("First words and **an open ")
    view.write("mark** and more ")
    view.screen.flush()
    assert file.getvalue().endswith("and more")


@given(size=st.integers(1, 40), columns=st.integers(20, 130))
def test_how_the_text_arrives_changes_nothing(size, columns):
    _, pieces = shown(MarkdownView, in_pieces(ANSWER, size), columns)
    _, whole = shown(MarkdownView, [ANSWER], columns)
    assert rows(pieces) == rows(whole)


@given(
    text=st.text("ab 東\n\t*_`#>-|[]()~1.", max_size=80), kind=st.sampled_from([WrappedView, MarkdownView])
)
def test_no_letter_is_lost_or_repeated(text, kind):
    letters = re.compile("[ab東]")
    text = re.sub(r"```|~~~", "", text)  # the name of a block's language is not shown
    assert letters.findall("".join(rows(shown(kind, text, 12)[1]))) == letters.findall(text)
