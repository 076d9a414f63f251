"""Lists of prompts as people and spreadsheets save them."""

import csv
import io
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specdec_cli import SpecdecError
from specdec_cli.measure.prompts import read_cases
from specdec_cli.text import reading, table
from specdec_cli.text.prompt_list import read_entries

TABLE = 'id,prompt\n007,"Grüße, ""Tom""\n\nand; more"\nb,Go\n'
EXPECTED = [("007", 'Grüße, "Tom"\n\nand; more'), ("b", "Go")]


def read(data, name="t.csv", notices=None):
    stream = io.BufferedReader(io.BytesIO(data.encode() if isinstance(data, str) else data))
    return list(read_entries(stream, name, pytest.fail if notices is None else notices.append))


def prompts(entries):
    return [(entry.id, entry.prompt) for entry in entries]


def delimited(delimiter):
    return (
        TABLE.replace("id,", f"id{delimiter}").replace("7,", f"7{delimiter}").replace("b,", f"b{delimiter}")
    )


@pytest.mark.parametrize("name", ["t.csv", "T.TSV", "t.txt", "stdin"])
@pytest.mark.parametrize(
    "data",
    [
        TABLE,
        delimited(";"),
        delimited(", "),
        delimited("\t").replace("\n", "\r\n").encode("utf-16"),
        TABLE.replace("\n", "\r").encode("utf-8-sig"),
        "sep=^\n" + delimited("^"),
        TABLE.replace("id,prompt", '" ID ","Prompt "'),
        "\n" + TABLE.replace("\nb,", "\n,\n\nb,") + ",,\n",
        TABLE.replace("prompt", "prompt,,").replace("Go", "Go,,,,"),
        TABLE.replace("\nb,", "\n\ufeffid,prompt\nb,"),
    ],
)
def test_a_table_gives_the_same_however_it_was_saved(data, name):
    entries = read(data, name)
    assert prompts(entries) == EXPECTED
    assert [list(entry.fields) for entry in entries] == [["id"], ["id"]]


@given(
    rows=st.lists(st.tuples(*[st.text('a,;"\t\né').map("<{}>".format)] * 3)),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_every_cell_that_was_written_is_read(rows, delimiter, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("a,\nb", "prompt", "id"), *rows])
    assert [(entry.fields["a,\nb"], entry.prompt, entry.id) for entry in read(text.getvalue())] == rows


@pytest.mark.parametrize(
    ("data", "expected", "named"),
    [
        ('Question\n"a\nb"\nHello, you\nprompt\n', ["a\nb", "Hello, you", "prompt"], "'Question'"),
        (",Question,\n,a,\n", ["a"], "'Question'"),
        ("Why is the sky blue?\nb\n", ["Why is the sky blue?", "b"], "no header"),
        ("Tickets of May,\n,\nid,prompt\n1,a\n", ["a"], "'Tickets of May'"),
    ],
)
def test_a_row_that_may_not_be_a_prompt_is_named(data, expected, named):
    notices = []
    assert [entry.prompt for entry in read(data, notices=notices)] == expected
    [notice] = notices
    assert named in notice


def test_other_columns_are_kept_even_without_a_name_of_their_own():
    first, short = read(",prompt,note,note,id\n0,a,x,y,k\n1,b\n")
    assert first.fields == {"column 1": "0", "note": "x", "note (column 4)": "y", "id": "k"}
    assert (short.id, short.fields) == (3, {"column 1": "1", "note": "", "note (column 4)": ""})


@pytest.mark.parametrize(
    ("row", "cause"),
    [(b"x,Hello, you", "'you'"), (b"x,", "empty"), (b'x,"To be" or not', "quote"), (b'x,"\xe9\nb"', "0xE9")],
)
def test_a_bad_row_is_an_error_and_the_rest_go_on(row, cause):
    bad, good = read(b"id,prompt\n" + row + b"\ny,Go\n")
    assert isinstance(bad.prompt, SpecdecError) and cause in str(bad.prompt)
    assert (bad.line, good.id, good.prompt) == (2, "y", "Go")


@pytest.mark.parametrize(
    ("data", "name", "cause"),
    [
        ("id;question\n1;a\n", "t.csv", "its columns are 'id', 'question'"),
        ("Tickets\n\nid,question\n1,a\n", "t.csv", "its columns are 'id', 'question'"),
        ("word,meaning\nprompt,quick\n", "t.csv", "its columns are 'word', 'meaning'"),
        ("prompt,Prompt\na,b\n", "t.csv", "more than one column"),
        ('id,prompt\n1,"a\n2,b\n', "t.csv", "from line 2 on: a quote"),
        ('id,prompt\n1,"a\n2,"b"\n3,c\n', "t.csv", "from line 2 on: a quote"),
        (b"PK\x03\x04\x14\x00\n\xff", "t.xlsx", "save the sheet as CSV"),
        ('\n[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "t.json", "line 4: not JSON"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused(data, name, cause):
    with pytest.raises(SpecdecError, match=cause):
        read(data, name)


def test_a_cell_may_be_huge_up_to_the_limit(monkeypatch):
    cell = "word\n" * 100_000
    assert prompts(read(f'prompt\n"{cell}"\n')) == [(2, cell)]
    for module in (reading, table):
        monkeypatch.setattr(module, "MAX_INPUT_BYTES", 1000)
    for data in (f'prompt\n"{cell}', "prompt\n" + "x" * 2000):
        with pytest.raises(SpecdecError, match=r"line 2 on.*limit"):
            read(data)


def test_a_table_is_read_in_flat_memory(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("id,prompt\n" + f'1,"{"x" * 1000}\ny"\n' * 5000)
    tracemalloc.start()
    try:
        with path.open("rb") as file:
            assert sum(1 for _ in read_entries(file, path.name, pytest.fail)) == 5000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["t.json", "stdin"])
@pytest.mark.parametrize(
    ("data", "ids"),
    [
        ('[{"prompt": "a"}, {"prompt": "b", "id": "k"}]', [1, "k"]),
        ('[\n  "a",\n  {\n    "prompt": "b"\n  }\n]\n', [1, 2]),
        ('{\n  "prompt": "a"\n}\n{\n  "prompt": "b"\n}\n', [1, 4]),
    ],
)
def test_json_may_be_an_array_or_take_several_lines(data, ids, name):
    assert prompts(read(data, name)) == list(zip(ids, "ab"))


@pytest.mark.parametrize("first", ["Define quick, prompt, fast", "[1] Cite this", "a,b", '[{"a": 1}]'])
def test_text_that_resembles_another_format_stays_text(first):
    assert prompts(read(f"{first}\nGo\n", "stdin")) == [(1, first), (2, "Go")]


def test_a_benchmark_reads_a_table_and_names_what_it_leaves_unused(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text('group;prompt;temp\ncode;"a\nb";0\n')
    notices = []
    [case] = read_cases(path, notice=notices.append)
    assert (case.group, case.prompt) == ("code", "a\nb")
    assert len(notices) == 1 and "'temp'" in notices[0]
