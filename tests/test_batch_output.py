"""`batch --field` and `--output`: tables in and out, and lines for OpenAI's Batch API."""

import csv
import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from processes import run

from specdec_cli.cli.batching.progress import readable_time


def rows(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def lines_of(*values):
    return "".join(json.dumps(value) + "\n" for value in values).encode()


def call(body, url="/v1/chat/completions", custom_id="a"):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


@pytest.fixture
def output(tmp_path):
    return tmp_path / "answers.csv"


@pytest.fixture
def table(specdec, counter, output):
    """Run a batch whose every answer is `!"`, and return the rows that it wrote."""

    def answer(data, *options):
        specdec("batch", "-m", counter, "-n", 2, "--output", output, *options, stdin=data)
        return rows(output)

    return answer


@pytest.mark.parametrize(
    "data",
    [
        b"id,Body,prompt\n7,Hi there,x\n",
        b"Tickets\n\nid;body ;prompt\r\n7;Hi there;x\r\n",
        b'{"id": "7", "body": "Hi there", "prompt": "x"}',
        b'[{"id": "7", "body": [{"role": "user", "content": "Hi there"}], "prompt": "x"}]',
    ],
)
def test_field_names_the_column_or_key(specdec, tiny, data):
    common = ("-m", tiny(), "--temp", 0, "-n", 9)
    record = specdec("batch", *common, "--field", "body", stdin=data).json
    assert (record["id"], record["extra"]) == ("7", {"prompt": "x"})
    assert record["token_ids"] == specdec("run", *common, "Hi there", "--json").json["token_ids"]


@pytest.mark.parametrize("data", [b"id,text\n1,a\n", b"text\na\n", b'{"text": "a"}\n{"text": "b"}'])
def test_a_field_that_is_not_there_is_refused_before_the_model_is_loaded(specdec, data):
    assert specdec("batch", "-m", "absent.gguf", "--field", "body", stdin=data).fails_with("'body'", "'text'")


def test_a_table_keeps_its_columns_exactly(table, output):
    written = table(' ID ,,Prompt,answer,answer\n007,x,"Two,\nlines é",=A1, =1+1\n008,y,,b,c,d\n'.encode())
    assert written[0] == [
        " ID ",
        "",
        "Prompt",
        "answer",
        "answer",
        "column 6",
        "answer_2",
        "finish_reason",
        "error",
    ]
    assert written[1] == ["007", "x", "Two,\nlines é", "=A1", " =1+1", "", '!"', "length", ""]
    assert written[2][:8] == ["008", "y", "", "b", "c", "d", "", ""] and written[2][8].startswith("line 4: ")
    assert output.read_bytes().startswith(b"\xef\xbb\xbf") and output.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("given", "name", "written"), [(";", "a.csv", ";"), ("\t", "a.CSV", ","), (",", "a.tsv", "\t")]
)
def test_the_delimiter_suits_the_spreadsheet(specdec, counter, tmp_path, given, name, written):
    specdec(
        "batch", "-m", counter, "-n", 1, "-o", tmp_path / name, stdin=f"id{given}prompt\n1{given}Go".encode()
    )
    assert rows(tmp_path / name, written)[1] == ["1", "Go", "!", "length", ""]


@pytest.mark.parametrize(
    "text", ["=1+1", "+A1", "-2+3", "- item", "@SUM(A1)", "\t=1", " =1", "\n=1", "\uff1d1"]
)
def test_no_text_that_is_added_becomes_a_formula(table, text):
    schema = {"properties": {text: {"const": text}, "n": {"const": -5}}, "required": [text, "n"]}
    header, row = table(
        lines_of({"prompt": "Go", f"{text}x": text}), "--schema", json.dumps(schema), "-n", 99
    )
    assert header[1:4] == [f"'{text}x", f"'{text}", "n"] and row[1:4] == [f"'{text}", f"'{text}", "-5"]


def test_an_answer_cannot_begin_a_cell_under_another_delimiter(table, output):
    table(b"Go", "--grammar", 'root ::= "a;=1"', "-n", 9)
    assert b',"a;=1",' in output.read_bytes()


def test_each_property_of_a_schema_gets_a_column(table):
    values = {"id": "x", "tags": ["é"], "ok": True, "none": None}
    answer = {
        "properties": {name: {"const": value} for name, value in values.items()},
        "required": list(values),
    }
    wrapped = {"json_schema": {"schema": {"$ref": "#/$defs/A", "$defs": {"A": answer}}}}
    assert table(b"id,prompt\n1,Go", "--schema", json.dumps(wrapped), "-n", 99) == [
        ["id", "prompt", "id_2", "tags", "ok", "none", "finish_reason", "error"],
        ["1", "Go", "x", '["é"]', "true", "", "eos", ""],
    ]


def test_an_answer_that_was_cut_short_is_kept_beside_its_error(table):
    _, row = table(b"Go", "--schema", '{"properties": {"a": {"const": 1}}, "required": ["a"]}')
    assert row[:3] == ["Go", "", "length"] and row[3].endswith('The answer was: {"')


def test_every_key_of_a_file_gets_a_column_and_those_of_a_pipe_are_kept(table, counter, tmp_path):
    data = lines_of({"prompt": "a"}, {"prompt": "b", "n": [1]})
    assert [row[:2] for row in table(data)] == [["prompt", "n"], ["a", ""], ["b", "[1]"]]
    piped = tmp_path / "piped.csv"
    assert run("batch", "-m", counter, "-n", 1, "-o", piped, input=data).status == 0
    assert [row[-1] for row in rows(piped)] == ["extra", "", '{"n": [1]}']


@pytest.mark.parametrize(
    ("options", "cause", "status"),
    [
        (["-o", "old"], "exists already", 1),
        (["-o", "old", "--resume"], "cannot be resumed", 1),
        (["-o", "./list", "--overwrite"], "overwrite the input", 2),
        (["-o", "new", "--trace", "new"], "a file of their own", 2),
        (["-o", "new", "--schema", '{"type": "text"}'], "schema", 1),
        (["-o", "old", "--overwrite", "--schema", '{"type": "text"}'], "schema", 1),
        (["-o", "new.xlsx"], ".csv", 1),
        (["-o", "no/new"], "folder", 1),
        (["-o", "."], "folder", 1),
        (["--resume"], "--output", 2),
    ],
)
def test_a_refused_batch_leaves_every_file_as_it_was(
    specdec, counter, tmp_path, monkeypatch, options, cause, status
):
    monkeypatch.chdir(tmp_path)
    for name in ("old", "list"):
        (tmp_path / name).write_text("Mine")
    assert specdec("batch", "-m", counter, "--prompts", "list", *options).fails_with(cause, status=status)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "Mine", "list": "Mine"}


def test_overwrite_replaces_a_file_but_never_the_model(specdec, counter, table, output, tmp_path):
    output.write_text("Old\n" * 100)
    assert len(table(b"Go", "--overwrite")) == 2
    model = tmp_path / "model.gguf"
    model.hardlink_to(counter)
    result = specdec("batch", "-m", counter, "-o", model, "--overwrite", stdin=b"Go")
    assert result.fails_with("overwrite the input", status=2)


def test_openai_lines_bring_their_own_options_and_get_their_responses(specdec, tiny, tmp_path):
    options = {"model": "gpt-4o", "temperature": 0.5, "seed": 4}
    data = lines_of(
        call({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 7, **options}),
        call({"input": "Hi", "max_output_tokens": 7, **options}, "/v1/responses", "b"),
        call({"prompt": "Hi", "colour": 1, **options}, "/v1/completions", "c"),
    )
    result = specdec("batch", "-m", tiny(), "-n", 3, stdin=data)
    records = [json.loads(line) for line in result.out.splitlines()]
    assert [(record["id"], record["custom_id"]) for record in records] == [("a", "a"), ("b", "b"), ("c", "c")]
    chat, response, completion = (record["response"]["body"] for record in records)
    alone = ("run", "-m", tiny(), "--temp", 0.5, "--seed", 4, "--json", "Hi")
    text = specdec(*alone, "-n", 7).json["text"]
    assert ChatCompletion(**chat).choices[0].message.content == Response(**response).output_text == text
    assert Completion(**completion).choices[0].text == specdec(*alone, "-n", 3, "--raw").json["text"]
    assert result.err.count("'gpt-4o'") == result.err.count("'colour'") == 1
    for name in "ab":
        specdec("batch", "-m", tiny(), "-n", 3, "-o", tmp_path / name, stdin=data)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() != b""


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (call({"input": "a"}, "/v1/embeddings"), "/v1/embeddings"),
        (call({"prompt": "a", "n": 2}, "/v1/completions"), "several answers"),
        (call({"prompt": "a", "echo": True}, "/v1/completions"), "echo"),
        (call({"prompt": "a", "temperature": -1}, "/v1/completions"), "temperature"),
        (call({}), "messages"),
        (call({}) | {"method": "GET"}, "POST"),
    ],
)
def test_a_bad_openai_line_gets_an_error_and_the_rest_go_on(specdec, counter, line, cause):
    result = specdec("batch", "-m", counter, "-n", 1, stdin=lines_of(line, {"prompt": "Go"}))
    bad, good = map(json.loads, result.out.splitlines())
    assert (result.status, bad["custom_id"], bad["response"], good["text"]) == (1, "a", None, "!")
    assert cause in bad["error"]


@pytest.mark.parametrize(("seconds", "text"), [(59.6, "60 s"), (3580, "1 h 0 min"), (600, "10 min")])
def test_the_time_left_is_readable(seconds, text):
    assert readable_time(seconds) == text
