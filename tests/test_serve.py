"""`specdec serve` in a process of its own on loopback, through OpenAI's client and through bare HTTP."""

import json
import math
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from processes import run, wait_for
from serving import CHAT, GO, serving
from tiny_models import CHATML
from tool_templates import CLOCK, TEMPLATES, WEATHER

ENDLESS = {"messages": GO, "stream": True}


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(context=200_000, **{"tokenizer.chat_template": TEMPLATES["tagged"]})


@pytest.fixture(scope="module")
def server(model):
    with serving("-m", model, "--parallel", 4) as running:
        yield running


def test_each_of_many_clients_gets_the_text_of_run(server, model, specdec):
    def ask(seed):
        messages = [{"role": "user", "content": [{"type": "text", "text": "Go" * seed}]}]
        if seed % 2:
            return server.chat(messages, seed=seed, max_completion_tokens=40).choices[0].message.content
        with server.chat(messages, seed=seed, max_tokens=40, stream=True) as chunks:
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    with ThreadPoolExecutor(9) as pool:
        texts = list(pool.map(ask, range(1, 10)))
    assert texts == [
        specdec("run", "-m", model, "--seed", seed, "-n", 40, "--json", "Go" * seed).json["text"]
        for seed in range(1, 10)
    ]


def test_choices_usage_and_speed(server):
    whole = server.chat(n=3, seed=1, max_tokens=20)
    usage = {"include_usage": True}
    chunks = list(server.chat(n=3, seed=1, max_tokens=20, stream=True, stream_options=usage))
    parts = [[], [], []]
    for chunk in chunks:
        for choice in chunk.choices:
            parts[choice.index].append(choice)
    texts = [choice.message.content for choice in whole.choices]
    assert ["".join(choice.delta.content or "" for choice in part) for part in parts] == texts
    assert len(set(texts)) == 3
    assert [(part[0].delta.role, part[-1].finish_reason) for part in parts] == [("assistant", "length")] * 3
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + 60
    assert whole.timings["predicted_per_second"] > 0 and "draft_n_accepted" in chunks[-1].timings


def test_completions_with_stop_and_logprobs(server, model, specdec):
    create = server.client.completions.create
    text = specdec("run", "-m", model, "--raw", "--temp", 0, "-n", 16, "--json", "ab").json["text"]
    first, second = create(model="any", prompt=["ab", "c"], temperature=0, logprobs=20).choices
    assert (first.text, first.finish_reason, second.index) == (text, "length", 1)
    for logprob, top in zip(first.logprobs.token_logprobs, first.logprobs.top_logprobs):
        assert logprob == max(top.values()) and 0 < sum(map(math.exp, top.values())) <= 1.0001
    letter = next(character for character in text[1:] if character.isascii())
    chunks = list(create(model="any", prompt="ab", temperature=0, stop=[letter], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text.partition(letter)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_thinking_is_set_apart_and_has_no_logprobs(tiny):
    thinker = tiny(
        says=(259, *b"hm", 260, *"Oé".encode()), **{"tokenizer.chat_template": CHATML + "{# <think> #}"}
    )
    with serving("-m", thinker) as server:
        [choice] = server.chat(logprobs=True, top_logprobs=2).choices
        deltas = [chunk.choices[0].delta for chunk in server.chat(stream=True)]
    assert (choice.message.reasoning_content, choice.message.content) == ("hm", "Oé")
    assert choice.finish_reason == "stop"
    assert bytes(byte for token in choice.logprobs.content for byte in token.bytes) == "Oé".encode()
    assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "hm"


def test_a_response_format_is_kept(server):
    class Answer(pydantic.BaseModel):
        sure: bool

    parsed = server.client.chat.completions.parse(model="any", messages=GO, response_format=Answer)
    assert isinstance(parsed.choices[0].message.parsed, Answer)
    impossible = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": {"type": "boolean", "not": {"type": "boolean"}}},
    }
    with pytest.raises(openai.UnprocessableEntityError):
        server.chat(response_format=impossible)


def test_a_streamed_tool_call_and_its_result(server):
    options = {"tools": [WEATHER, CLOCK], "tool_choice": WEATHER, "seed": 1}
    [choice] = server.chat(**options).choices
    with server.client.chat.completions.stream(model="any", messages=GO, **options) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (streamed.function.name, streamed.function.arguments) == ("weather", call.function.arguments)
    history = [*GO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": ""}]
    assert server.chat(history, tools=[WEATHER], max_tokens=3).usage.completion_tokens == 3


def test_conversations_that_take_turns_stay_cached(server):
    talks = [[{"role": "user", "content": letter * 900}] for letter in "xyz"]
    for talk in talks:
        talk += server.chat(talk, max_tokens=2).choices[0].message, *GO
    for talk in talks:
        assert server.chat(talk, max_tokens=2).usage.prompt_tokens_details.cached_tokens > 900


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"logit_bias": {"1": "5"}}, "logit_bias"),
        ({"logit_bias": {"99999": 5}}, None),
        ({"audio": {}}, "audio"),
        ({"mirostat": 2}, "mirostat"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "response_format"),
        ({"chat_template": "x"}, "chat_template"),
        ({"prompt_cache": "file"}, "prompt_cache"),
        ({"reasoning_effort": "<|im_end|>"}, "reasoning_effort"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": "9"}, "max_tokens"),
        ({"n": 17}, "n"),
        ({"seed": 1.5}, "seed"),
        ({"stream": 1}, "stream"),
        ({"stop": [""]}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 200_001}]}, "messages"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, None),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "text", "schema": {}}}, "response_format.schema"),
        ({"response_format": {"type": "json_object", "schema": "{}"}}, "response_format.schema"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "reasoning_effort"),
        ({"stream_options": {"include_usage": "no"}}, "include_usage"),
        ({"metadata": {"a": [float("inf")]}}, "metadata"),
        ({"messages": [{"role": "user", "content": " "}]}, "messages"),
        ({"tools": [{}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_parameter_is_refused_by_name(server, changes, param):
    response = server.open(CHAT, {"messages": GO} | changes)
    error = json.load(response)["error"]
    assert (response.status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert " --" not in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/health", None, {}, 200),
        ("/v1/models", None, {"Host": "localhost:1"}, 200),
        ("/v1/models", None, {"Host": "rebound.example"}, 403),
        ("/v1/models", None, {"Host": "localhost.example"}, 403),
        (CHAT, {}, {"Origin": "https://page.example"}, 403),
        (CHAT, {}, {"Origin": "null"}, 403),
        (CHAT, None, {}, 405),
        ("/v1/embeddings", {}, {}, 404),
        ("/v1/models/other", None, {}, 404),
        (CHAT, b"{", {}, 400),
        (CHAT, b"\xff", {}, 400),
        (CHAT, b'{"messages": [{"role": "user", "content": "a", "content": "b"}]}', {}, 400),
        (CHAT, b"[" * 100_000, {}, 400),
        (CHAT, b"", {"Content-Length": str(5 << 20)}, 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_statuses(server, path, body, headers, status):
    response = server.open(path, body, headers)
    assert (response.status, "error" in json.load(response)) == (status, status != 200)


def test_each_request_gets_a_line_without_its_text(counter):
    with serving("-m", counter) as server:
        tokens = server.chat([{"role": "user", "content": "secret"}], max_tokens=3).usage.prompt_tokens
        server.open("/secret?secret")
        server.open("/v1/models/secret")
        server.open("/health", None, {"Origin": "https://secret.example"})
        server.open(CHAT, {"messages": GO, "response_format": {"type": "text", "secret": 1}})
        server.open(CHAT, {"messages": ["secret"]})
        server.open(CHAT, {"messages": GO, "temperature": "secret"})
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(b"secret\r\n\r\n")
            wait_for(lambda: "not valid HTTP" in server.log)
        lines = [line.split(" · ") for line in server.log.partition("/v1\n")[2].splitlines()]
    assert [(line[0], line[-1]) for line in lines] == [
        (f"POST {CHAT} 200", f"{tokens} prompt tokens (0 cached), 3 generated"),
        ("GET (another path) 404", "not found"),
        ("GET /v1/models/(a name) 404", "there is no such model"),
        ("GET /health 403", "its Origin is not allowed; --allow-origin admits one"),
        (f"POST {CHAT} 400", "a parameter is not supported"),
        (f"POST {CHAT} 400", "bad messages"),
        (f"POST {CHAT} 400", "bad temperature"),
        ("(no route) 400", "the request is not valid HTTP"),
    ]


def test_a_relaxed_request_repeats_the_text_of_run(tiny, specdec):
    options = ("-m", tiny(), "-md", tiny(blur=0.1), "--relaxed", 0.05, "-n", 60)
    prompts = ["abc " * 30, "Go"]
    expected = [specdec("run", *options, "--seed", 1, "--json", prompt).json for prompt in prompts]
    with serving(*options) as server:
        replies = [server.chat([{"role": "user", "content": prompt}], seed=1) for prompt in prompts * 3]
    assert [reply.choices[0].message.content for reply in replies] == [run["text"] for run in expected] * 3
    assert {reply.usage.prompt_tokens_details.cached_tokens for reply in replies} == {0}


def test_clients_that_leave_free_their_places_and_idle_ones_hold_up_nobody(server):
    idle = server.open(CHAT, ENDLESS)
    for _ in range(3):
        response = server.open(CHAT, ENDLESS | {"n": 3})
        response.readline()
        response.hang_up()
    with pytest.raises(openai.APITimeoutError):
        server.chat(n=3, timeout=0.3)
    assert server.chat(max_tokens=5, timeout=20).usage.completion_tokens == 5
    idle.hang_up()


def test_a_full_queue_refuses_and_sigterm_ends_every_reply(model):
    with serving("-m", model, "--parallel", 2) as server:
        streams = [
            server.open(CHAT, ENDLESS | {"n": 16, "messages": [{"role": "user", "content": "secret"}]})
            for _ in range(8)
        ]
        assert server.open(CHAT, ENDLESS).status == 429 and server.open("/health").status == 200
        server.process.send_signal(signal.SIGTERM)
        assert all(b"shutting down" in stream.read() for stream in streams)
        assert server.process.wait(60) == 0
        assert server.log.count("the server is shutting down") == 8 and "secret" not in server.log


def test_a_key_and_what_is_allowed(model):
    assert run("serve", "-m", model, "--host", "0.0.0.0").fails_with("--api-key")
    assert run("serve", "-m", model, "--allow-origin", "a.md").fails_with("--allow-origin", "'a.md'")
    allowed = ("--allow-host", "Box", "--allow-origin", "app://a.md*,https://page.example/")
    with serving("-m", model, "--api-key", "k", *allowed, "-n", 2, key="k") as server:
        assert server.chat().usage.completion_tokens == 2
        assert "/" not in server.client.models.list().data[0].id
        wrong_key = {"Authorization": "Bearer é"}
        assert server.open("/v1/models", None, wrong_key).status == 401
        assert server.open("/health", None, wrong_key).status == 200
        headers = {"Host": "box", "Origin": "https://page.example", "Access-Control-Request-Method": "POST"}
        preflight = server.open(CHAT, None, headers, "OPTIONS")
        assert preflight.getheader("Access-Control-Allow-Origin") == headers["Origin"]
        assert run("serve", "-m", model, "--port", server.port).fails_with("cannot listen", "in use")


@pytest.mark.parametrize("options", [("mamba",), ("llama", "--kernels", "stock")], ids=str)
def test_a_model_that_cannot_share_passes_answers_in_turn(tiny, options):
    with serving("-m", tiny(options[0], says=b"abc"), *options[1:]) as server:
        assert [choice.message.content for choice in server.chat(n=3).choices] == ["abc"] * 3


def test_other_commands_do_not_import_the_server(counter, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = run("run", "-m", counter, "-n", 1, "Go").err
    assert "numpy" in imported and "uvicorn" not in imported and "starlette" not in imported
