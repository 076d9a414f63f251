"""The Responses and Messages routes, through OpenAI's and Anthropic's own clients."""

import json

import anthropic
import openai
import pydantic
import pytest
from processes import wait_for
from serving import GO, serving
from tiny_models import END_THINK, EXTRA, THINK
from tool_templates import PARAMETERS, TEMPLATES, WEATHER

from specdec_cli.server.errors import ApiError
from specdec_cli.server.formats.responses.memory import Memory

THINKING = TEMPLATES["tagged"].replace(
    "{{ m.content }}",
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}",
)
RESPONSES_TOOL = {"type": "function", "name": "weather", "parameters": PARAMETERS}
MESSAGES_TOOL = {"name": "weather", "input_schema": PARAMETERS}
BOTH_WAYS = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def caller(tiny):
    """Its model thinks "hm", says "OK" and begins a call."""
    says = (THINK, *b"hm", END_THINK, *b"OK", EXTRA)
    model = tiny(says=says, markers=("<call>", "</call>"), **{"tokenizer.chat_template": THINKING})
    with serving("-m", model, "--api-key", "k", "--seed", 1, key="k") as running:
        yield running


@pytest.fixture(scope="module")
def babbler(tiny):
    """Its model has random weights, so every token depends on all of the prompt."""
    with serving("-m", tiny(**{"tokenizer.chat_template": THINKING}), "--seed", 1) as running:
        yield running


def respond(server, streamed=False, **body):
    if not streamed:
        return server.client.responses.create(model="any", **body)
    with server.client.responses.stream(model="any", **body) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text_in(item)
    return response


def text_in(item):
    if item.type.endswith("_call"):
        return item.arguments if item.type == "function_call" else item.input
    return (item.content or item.summary)[0].text


def message(server, streamed=False, **body):
    body = {"model": "any", "messages": GO, "max_tokens": 200} | body
    if not streamed:
        return server.anthropic.messages.create(**body)
    with server.anthropic.messages.stream(**body) as stream:
        return stream.get_final_message()


def assert_is_weather(arguments):
    assert arguments["city"] in ("Oslo", "東京") and 1 <= arguments["days"] <= 7


@BOTH_WAYS
def test_a_tool_loop_through_responses(caller, streamed):
    options = {"tools": [RESPONSES_TOOL, {"type": "web_search"}], "parallel_tool_calls": False}
    first = respond(caller, streamed, input="Go", **options)
    thought, text, call = first.output
    assert (text_in(thought), text_in(text), call.name, first.status) == ("hm", "OK", "weather", "completed")
    assert_is_weather(json.loads(call.arguments))
    assert first.usage.output_tokens_details.reasoning_tokens == 3

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    options |= {"max_output_tokens": 6}
    seconds = [
        respond(caller, streamed, input=[*GO, *first.output, result], store=False, **options),
        respond(caller, streamed, input=[*GO, *references, result], **options),
        respond(caller, streamed, input=[result], previous_response_id=first.id, **options),
    ]
    assert {second.output_text for second in seconds} == {"OK"}
    assert len({second.usage.input_tokens for second in seconds}) == 1
    assert seconds[0].usage.input_tokens > first.usage.total_tokens
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        respond(caller, input="Go", previous_response_id=seconds[0].id)
    wait_for(lambda: "the built-in tool web_search" in caller.log)


@BOTH_WAYS
def test_a_tool_loop_through_messages(caller, streamed):
    options = {
        "tools": [MESSAGES_TOOL, {"type": "web_search_20250305", "name": "web_search"}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    }
    first = message(caller, streamed, **options)
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.name, first.stop_reason) == ("hm", "OK", "weather", "tool_use")
    assert_is_weather(call.input)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "rain"}
    history = [*GO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = message(caller, streamed, messages=history, stop_sequences=["K"], **options)
    assert (second.content[1].text, second.stop_reason, second.stop_sequence) == ("O", "stop_sequence", "K")
    counted = caller.anthropic.messages.count_tokens(model="any", messages=history, **options)
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens
    wait_for(lambda: "the built-in tool web_search_20250305" in caller.log)


def test_anthropics_tool_runner_falls_back_from_threads_to_whole_conversations(caller):
    @anthropic.beta_tool
    def clock() -> str:
        """Tell the time."""
        return "It is noon. " * 30

    choice = {"type": "auto", "disable_parallel_tool_use": True}
    options = {"model": "any", "messages": GO, "max_tokens": 200, "tool_choice": choice, "max_iterations": 2}
    first, second = (
        turn.usage for turn in caller.anthropic.beta.messages.tool_runner(tools=[clock], **options)
    )
    prompts = [usage.input_tokens + usage.cache_read_input_tokens for usage in (first, second)]
    assert prompts[1] > prompts[0] + first.output_tokens + 360


@BOTH_WAYS
@pytest.mark.parametrize("last", [[], [{"role": "assistant", "content": "It is"}]], ids=["new", "continued"])
def test_the_same_request_gives_the_same_tokens_on_all_three_routes(babbler, streamed, last):
    arguments = {"city": "Oslo", "days": 2}
    call = {"name": "weather", "arguments": json.dumps(arguments)}
    [choice] = (
        chat := babbler.chat(
            [
                {"role": "system", "content": "Be brief."},
                *GO,
                {
                    "role": "assistant",
                    "reasoning_content": "hm",
                    "content": "OK",
                    "tool_calls": [{"id": "a", "type": "function", "function": call}],
                },
                {"role": "tool", "tool_call_id": "a", "content": "rain"},
                *last,
            ],
            tools=[WEATHER],
            max_tokens=40,
            temperature=0.9,
        )
    ).choices
    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "OK"}]},
        {"type": "function_call", "call_id": "a", **call},
        {"type": "function_call_output", "call_id": "a", "output": "rain"},
    ]
    options = {"tools": [RESPONSES_TOOL], "max_output_tokens": 40, "temperature": 0.9}
    response = respond(babbler, streamed, instructions="Be brief.", input=[*GO, *items, *last], **options)
    blocks = [
        {"type": "thinking", "thinking": "hm", "signature": ""},
        {"type": "text", "text": "OK"},
        {"type": "tool_use", "id": "a", "name": "weather", "input": arguments},
    ]
    turns = [
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "rain"}]},
    ]
    options = {"tools": [MESSAGES_TOOL], "max_tokens": 40, "extra_body": {"temperature": 0.9}}
    answer = message(babbler, streamed, system="Be brief.", messages=[*GO, *turns, *last], **options)
    assert len(choice.message.content) > 20
    assert choice.message.content == response.output_text == answer.content[-1].text
    assert chat.usage.prompt_tokens == response.usage.input_tokens
    assert chat.usage.prompt_tokens == answer.usage.input_tokens + answer.usage.cache_read_input_tokens
    assert (choice.finish_reason, response.status, answer.stop_reason) == (
        "length",
        "incomplete",
        "max_tokens",
    )


def test_schemas_are_kept(babbler):
    class Answer(pydantic.BaseModel):
        sure: bool

    response = babbler.client.responses.parse(model="any", input="Go", text_format=Answer)
    answer = babbler.anthropic.messages.parse(model="any", messages=GO, max_tokens=99, output_format=Answer)
    assert isinstance(response.output_parsed, Answer)
    assert response.output_parsed == answer.parsed_output


def test_thinking_can_be_summarised_cut_or_turned_off(caller):
    [thought, _] = respond(caller, True, input="Go", reasoning={"effort": "high", "summary": "auto"}).output
    assert (thought.summary[0].text, thought.content) == ("hm", None)
    assert message(caller, thinking={"type": "enabled", "budget_tokens": 1}).content[0].thinking == "h"
    disabled = message(
        caller, thinking={"type": "disabled"}, tools=[MESSAGES_TOOL], tool_choice={"type": "any"}
    )
    assert disabled.content[0].type == "tool_use"


@BOTH_WAYS
def test_custom_tools_and_namespaces(caller, streamed):
    tools = [
        {
            "type": "namespace",
            "name": "files",
            "description": "",
            "tools": [{"type": "custom", "name": "patch"}],
        }
    ]
    options = {"tools": tools, "parallel_tool_calls": False, "extra_body": {"logit_bias": {'"': 90}}}
    options["tool_choice"] = {"type": "custom", "namespace": "files", "name": "patch"}
    first = respond(caller, streamed, input="Go", **options)
    call = first.output[-1]
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", "")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"}
    second = respond(caller, input=[result], previous_response_id=first.id, **options)
    assert second.usage.input_tokens > first.usage.total_tokens


def test_a_call_that_is_cut_short_says_so(caller):
    response = respond(caller, True, input="Go", tools=[RESPONSES_TOOL], max_output_tokens=45)
    answer = message(caller, tools=[MESSAGES_TOOL], max_tokens=45)
    assert (response.output[-1].type, response.output[-1].status) == ("function_call", "incomplete")
    assert (answer.content[-1].type, answer.stop_reason) == ("tool_use", "max_tokens")


def test_log_probabilities(caller):
    response = respond(caller, True, input="Go", top_logprobs=2, max_output_tokens=6)
    logprobs = response.output[-1].content[0].logprobs
    assert [(entry.token, len(entry.top_logprobs)) for entry in logprobs] == [("O", 2), ("K", 2)]


@pytest.mark.parametrize(
    ("body", "param", "phrase"),
    [
        ({"input": None}, "input", "required"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "'input_image'"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "does not remember"),
        ({"input": "x" * 3000}, "input", "context"),
        ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens must"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "text.format must"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "'web_search'"),
        ({"background": True}, "background", "not supported"),
        ({"messages": GO}, "messages", "not supported"),
        ({"n": 2}, "n", "not supported"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_responses_refuses_by_name(babbler, body, param, phrase):
    response = babbler.open("/v1/responses", {"input": "Go"} | body)
    error = json.load(response)["error"]
    assert (response.status, error["param"]) == (400, param)
    assert phrase in error["message"]


def test_errors_of_messages_have_anthropics_shape(caller):
    long = [{"role": "user", "content": "x" * 3000}]
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    for messages, phrase in ((long, "prompt is too long"), (image, "'image' is not supported")):
        with pytest.raises(anthropic.BadRequestError, match=phrase) as raised:
            message(caller, messages=messages)
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
            "error",
            "invalid_request_error",
        )
    assert caller.anthropic.messages.count_tokens(model="any", messages=long).input_tokens > 3000
    refused = caller.open("/v1/messages", {}, {"x-api-key": "wrong"})
    assert (refused.status, json.load(refused)["error"]["type"]) == (401, "authentication_error")


def test_an_error_in_a_stream_reaches_each_client(babbler):
    impossible = {"type": "json_schema", "schema": {"type": "boolean", "not": {"type": "boolean"}}}
    with pytest.raises(anthropic.APIStatusError, match="does not fit"):
        message(babbler, True, output_config={"format": impossible})
    with pytest.raises(openai.APIError, match="does not fit"):
        list(respond(babbler, input="Go", text={"format": impossible}, stream=True))


def test_the_memory_forgets_what_was_used_longest_ago_and_bounds_what_it_recalls():
    memory = Memory(most_bytes=2_500_000)

    def recalled(*keys):
        return memory.resolved({"input": [{"id": key} for key in keys]})["input"]

    for key in "abc":
        memory.keeper([key * 1_000_000])({"id": key, "output": []})
        assert recalled("a") == ["a" * 1_000_000]
    with pytest.raises(ApiError, match="does not remember"):
        recalled("b")
    with pytest.raises(ApiError, match="over the limit"):
        recalled(*"aaaaa")
