"""What cannot be learnt from the way in which a template writes a past call."""

import re
from dataclasses import replace

from .format import CallFormat, Heading, Notation

# This finds an instruction such as: <tool_call>{"name": <name>, "arguments": <object>}</tool_call>
_INSTRUCTION = re.compile(
    r'(?P<open_tag><\w+>\s*)\{"name": [^,{}]+, "(?P<arguments_key>\w+)": [^{}]+\}(?P<close_tag>\s*</\w+>)'
)
_LFM2 = CallFormat(
    opening="<|tool_call_start|>[",
    middle="(",
    between="), ",
    closing=")]<|tool_call_end|>",
    triggers=("<|tool_call_start|>",),
    notation=Notation(first="", assign="=", next=", ", last="", empty="", has_python_words=True),
    in_content=True,
)
_GRANITE_3 = CallFormat(
    opening='<|tool_call|>[{"name": "',
    middle='", "arguments": ',
    between='}, {"name": "',
    closing="}]",
    triggers=("<|tool_call|>", "<tool_call>"),
    other_headings=(Heading('<tool_call>[{"name": "', '", "arguments": '),),  # The small models write this.
    in_content=True,
)
# These templates write no past calls. Each is known by the words with which it offers tools.
_BY_OFFER = {"List of tools: ": _LFM2, "<|tool_call|> followed by a JSON list": _GRANITE_3}

_HARMONY_RECIPIENT = " to=functions."
_HARMONY_CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
_HARMONY_TYPES = (" <|constrain|>json", "<|constrain|>json", " json", "")


def format_from_offer(prompt: str) -> CallFormat | None:
    """Return the format for a template that only offers tools, given a prompt in which it does."""
    instruction = _INSTRUCTION.search(prompt)
    if not instruction:
        return next((call_format for words, call_format in _BY_OFFER.items() if words in prompt), None)
    opening = instruction["open_tag"] + '{"name": "'
    middle = f'", "{instruction["arguments_key"]}": '
    closing = "}" + instruction["close_tag"]
    trigger = instruction["open_tag"].strip()
    return CallFormat(opening, middle, f"{closing}\n{opening}", closing, (trigger,), in_content=True)


def with_known_habits(call_format: CallFormat) -> CallFormat:
    """gpt-oss often names the tool after the channel, although its template names it before."""
    if call_format.opening != _HARMONY_RECIPIENT or not call_format.middle.startswith(_HARMONY_CHANNELS):
        return call_format
    headings = []
    for channel in _HARMONY_CHANNELS:
        for content_type in _HARMONY_TYPES:
            headings.append(Heading(channel + _HARMONY_RECIPIENT, f"{content_type}<|message|>"))
            headings.append(Heading(_HARMONY_RECIPIENT, f"{channel}{content_type}<|message|>"))
    preamble = "<|channel|>commentary<|message|>"
    return replace(call_format, other_headings=tuple(headings), other_headers=(preamble,))
