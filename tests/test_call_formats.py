"""Formats of calls that are learnt from a template: what it writes is allowed, and is read back whole."""

import contextlib
import json
from functools import cache
from pathlib import Path

import pytest
from serving import GO
from tool_templates import CHANNELS, CLOCK, LISTING_TEMPLATES, TAGS, TEMPLATES, template

from specdec_cli import SpecdecError, open_session
from specdec_cli.api.request import Request
from specdec_cli.api.steering import steer
from specdec_cli.constraints.compiler import ConstraintCompiler
from specdec_cli.llama.binding.model import open_tokenizer
from specdec_cli.text.calls.reader import CallReader
from specdec_cli.text.prompt import ChatEncoder

ALL = LISTING_TEMPLATES | {"json": TEMPLATES["tagged"], "channels": CHANNELS}
TEXT = {"type": "string"}
EDIT = {"properties": {"at": {"type": "number"}, "to": TEXT}, "required": ["at"]}


def tool(name, properties, required=(), **more):
    parameters = {"type": "object", "properties": properties, "required": list(required), **more}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


WRITE = tool(
    "clock_writer",
    {
        "path": TEXT,
        "path_hint": {"type": ["string", "null"]},
        "code": TEXT,
        "zip": TEXT,
        "count": {"type": "integer"},
        "force": {"type": "boolean"},
        "edits": {"type": "array", "items": {"$ref": "#/$defs/Edit"}},
    },
    required=["path", "code"],
    **{"$defs": {"Edit": EDIT}},
)
AWKWARD = {
    "count": -3,
    "code": "\n  if a < b && c: print('hi', \"é東\")\n</div>\\n [f('a')] {x}\n",
    "edits": [{"at": 1.5, "to": "x y"}, {"at": 2}],
    "zip": "007",
    "force": False,
    "path_hint": "12",
    "path": "true",
}


class Model:
    """Stands for a model that writes a given text, without running one."""

    def __init__(self, tokenizer, source, **options):
        self.tokenizer = tokenizer
        self.encoder = ChatEncoder(tokenizer, source)
        self.request = Request("Go", **{"tools": [WRITE, CLOCK]} | options)
        self.prompt = self.encoder.encode(GO, None, self.request.constrained, self.request.tools)
        self.calling = ConstraintCompiler(tokenizer).compile_calls(
            self.prompt.calls, self.request.tools, True
        )

    def as_the_template_writes(self, *calls):
        listed = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
        request = Request([*GO, {"role": "assistant", "tool_calls": listed}], tools=self.request.tools)
        text = self.encoder.encode(request.messages, None, False, request.tools).text
        return text.removeprefix(self.prompt.text).partition("<|im_end|>")[0]

    def may_write(self, text):
        matcher = self._steering().constraint.at()
        for token in [*self.tokenizer.encode(text, control=True), self.tokenizer.eos]:
            if not matcher.allows([token])[0]:
                return False
            matcher = matcher.after(token)
        return True

    def read(self, pieces):
        """Return the thought, the answer and the calls. What has been read is never taken back."""
        stream = self._steering().stream
        reader = CallReader(self.calling.form, self.calling.schemas)
        spans = []
        for piece in pieces:
            known = len(stream.call_text)
            spans += stream.push(piece, "target")
            before = "".join(reader.arguments)
            reader.feed(stream.call_text[known:])
            assert "".join(reader.arguments).startswith(before)
        reader.feed("", is_last=True)
        texts = ["".join(span.text for span in spans if span.thinking == kind) for kind in (True, False)]
        return *texts, list(zip(reader.names, map(json.loads, reader.arguments)))

    def _steering(self):
        return steer(self.request, self.prompt, self.tokenizer, None, self.calling)


def every_split(text):
    data = text.encode()
    yield [bytes([byte]) for byte in data]
    for cut in range(len(data)):
        yield [data[:cut], data[cut:]]


@pytest.fixture(scope="module")
def tokenizers(tiny):
    """The tags of a format may be control tokens, other special tokens or plain text."""
    files = {"control": tiny(controls=TAGS), "special": tiny(markers=TAGS), "plain": tiny()}
    with contextlib.ExitStack() as stack:
        yield {kind: stack.enter_context(open_tokenizer([Path(path)])) for kind, path in files.items()}


@pytest.fixture(scope="module")
def model(tokenizers):
    return cache(lambda kind, tags="control": Model(tokenizers[tags], ALL[kind]))


@pytest.mark.parametrize("kind", ALL)
def test_what_the_template_writes_is_allowed_and_read_back_at_every_split(model, kind):
    calls = [("clock_writer", AWKWARD), ("clock", {}), ("clock_writer", {"code": "", "path": "7"})]
    calls = calls[:1] if kind == "channels" else calls
    text = model(kind).as_the_template_writes(*calls)
    assert all(model(kind, tags).may_write(text) for tags in ("control", "special", "plain"))
    for pieces in every_split(text):
        assert model(kind).read(pieces) == ("", "", calls)


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize(
    "arguments",
    [
        {"code": "a", "count": 1},
        {"count": "many", "code": "a", "path": "b"},
        {"stray": 1, "code": "a", "path": "b"},
        {"edits": [{"to": "b"}], "code": "a", "path": "b"},
    ],
    ids=["missing", "mistyped", "unknown", "missing within"],
)
def test_what_breaks_the_schema_is_not_allowed(model, kind, arguments):
    assert not model(kind).may_write(model(kind).as_the_template_writes(("clock_writer", arguments)))


@pytest.mark.parametrize("kind", ALL)
def test_an_argument_comes_only_once(model, kind):
    text = model(kind).as_the_template_writes(
        ("clock_writer", {"count": 1, "twin": 2, "code": "a", "path": "b"})
    )
    assert not model(kind).may_write(text.replace("twin", "count"))


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"type": "object"}, {"a": "x", "b": 2}),
        ({"properties": {f"k{n}": {"type": "integer"} for n in range(70)}}, {"k69": 1, "k0": 2}),
        ({"properties": {"a": TEXT, "more": {"$ref": "#"}}}, {"more": {"more": {"a": "1"}}}),
        ({"anyOf": [tool("", {key: TEXT}, [key])["function"]["parameters"] for key in "ab"]}, {"b": "1"}),
        ({"properties": {"a": {"anyOf": [{"enum": ["none", "new"]}, {"type": "null"}]}}}, {"a": None}),
        ({"properties": {"a": {"type": ["string", "integer"]}, "b": {}}}, {"a": 12, "b": "[1, 2"}),
    ],
    ids=["bare", "many keys", "recursive", "choice", "optional enum", "several types"],
)
def test_unusual_schemas(tokenizers, kind, parameters, arguments):
    offered = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    model = Model(tokenizers["control"], ALL[kind], tools=[offered])
    text = model.as_the_template_writes(("f", arguments))
    assert model.may_write(text)
    assert model.read([text.encode()]) == ("", "", [("f", arguments)])


def test_tools_that_need_too_many_rules_are_refused(tokenizers, monkeypatch):
    monkeypatch.setattr("specdec_cli.constraints.lark.MOST_RULES", 10)
    with pytest.raises(SpecdecError, match="limit of 10 rules"):
        Model(tokenizers["control"], ALL["tags"]).may_write("")


def test_pythons_spellings_are_read_as_json(tokenizers):
    source = LISTING_TEMPLATES["pairs"].replace("v | tojson", "v")
    model = Model(tokenizers["control"], source)
    scalars = {"force": True, "path_hint": None, "path": "None", "code": "True"}
    assert model.may_write(model.as_the_template_writes(("clock_writer", scalars)))
    for arguments in (scalars, AWKWARD):
        text = model.as_the_template_writes(("clock_writer", arguments))
        assert model.read([text.encode()])[2] == [("clock_writer", arguments)]


ANALYSIS = "<|channel|>analysis<|message|>hm<|over|><|start|>assistant"
IN_CHANNEL = "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}"


@pytest.mark.parametrize(
    ("text", "thought", "answer", "names"),
    [
        (ANALYSIS + IN_CHANNEL, "hm", "", ["clock"]),
        (ANALYSIS + " to=functions.clock<|channel|>commentary json<|message|>{}", "hm", "", ["clock"]),
        ("<|channel|>commentary<|message|>OK<|over|><|start|>assistant" + IN_CHANNEL, "", "OK", ["clock"]),
        (ANALYSIS + "<|channel|>final<|message|> to=functions.clock", "hm", " to=functions.clock", []),
    ],
)
def test_a_call_may_stand_in_the_place_of_a_channel(model, text, thought, answer, names):
    assert model("channels").may_write(text)
    for pieces in every_split(text):
        assert model("channels").read(pieces) == (thought, answer, [(name, {}) for name in names])


def test_a_template_that_writes_one_call_gets_each_in_a_turn_of_its_own(model):
    calls = [{"id": key, "function": {"name": "clock", "arguments": {key: 1}}} for key in "ab"]
    results = [{"role": "tool", "tool_call_id": key, "content": key.upper()} for key in "ba"]
    request = Request([*GO, {"role": "assistant", "tool_calls": calls}, *results])
    text = model("channels").encoder.encode(request.messages, None, False).text
    places = [text.index(part) for part in ('{"b": 1}', ">B<", '{"a": 1}', ">A<")]
    assert places == sorted(places)


def test_tools_are_described_to_a_model_whose_template_never_offers_them(tokenizers):
    source = LISTING_TEMPLATES["pairs"].replace("{% if tools %}", "{% if false %}")
    text = Model(tokenizers["control"], source).prompt.text
    assert '"name": "clock_writer"' in text
    assert "<call>NAME<k>PARAMETER</k><v>VALUE</v></call>" in text


def test_a_template_that_writes_no_calls_may_be_known_by_its_offer(tokenizers):
    model = Model(tokenizers["plain"], template(None, offer="List of tools: "))
    text = model.as_the_template_writes(("clock_writer", AWKWARD))
    assert text.startswith('<|tool_call_start|>[clock_writer(count=-3, code="\\n') and model.may_write(text)
    assert model.read([text.encode()])[2] == [("clock_writer", AWKWARD)]


@pytest.mark.parametrize("tag", ["<|tool_call|>", "<tool_call>"])
def test_a_format_may_have_two_openings(tokenizers, tag):
    model = Model(tokenizers["plain"], template(None, offer="Write <|tool_call|> followed by a JSON list."))
    text = f'OK{tag}[{{"name": "clock", "arguments": {{}}}}]'
    assert model.may_write(text) and not model.may_write(text.replace("clock", "other"))
    for pieces in every_split(text):
        assert model.read(pieces) == ("", "OK", [("clock", {})])


def test_a_schema_that_breaks_a_template_reaches_the_model_as_text(tokenizers):
    types = "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}"
    source = types + "{{ p.type.upper() }}{% endfor %}{% endfor %}" + TEMPLATES["tagged"]
    assert '[\\"string\\", \\"null\\"]' in Model(tokenizers["control"], source).prompt.text


@pytest.fixture(scope="module")
def sessions(tiny):
    path = tiny(controls=TAGS)
    with open_session(path, "none") as fast, open_session(path, plain=True) as plain:
        yield fast, plain


@pytest.mark.parametrize("kind", ALL)
def test_a_random_model_makes_a_valid_call_and_speculation_changes_no_token(sessions, kind):
    properties = {
        "city": {"enum": ["Oslo", "東京"]},
        "code": {"type": "string", "pattern": r"^\d{2}/[a-c]$"},
        "days": {"type": "array", "items": {"enum": [1, 2]}, "minItems": 1, "maxItems": 2},
    }
    offered = tool("weather", properties, required=properties)
    options = {"tools": [offered], "tool_choice": offered, "chat_template": ALL[kind], "seed": 1}
    fast, plain = (session.generate("Go", max_tokens=300, **options).wait() for session in sessions)
    [call] = fast.tool_calls
    assert fast.complete and json.loads(call.arguments).keys() == properties.keys()
    assert fast.token_ids == plain.token_ids
