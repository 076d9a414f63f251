"""Finding a model's format for calls by comparing samples that its template writes.

A format counts only if the reader, given it, gets back what the template was asked to write.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ..messages import TAG
from ..probes import ANSWER, ARGUMENTS, INDEX, KEY, OTHER_KEY, OTHER_VALUE, TOOL_NAME, VALUE
from .described import format_from_offer, with_known_habits
from .format import JSON_NOTATIONS, CallFormat, Nesting, Notation, Spelling, until_blank
from .reader import CallReader
from .samples import Samples, Unlearnable
from .variants import Variants, type_of

_NUMBER = 7391
_AWKWARD_TEXT = f'{VALUE} <a href="&">\n{OTHER_VALUE}'
# If objects and arrays are neither JSON nor Python, these are tried: braces, and then XML's elements.
_NESTINGS = (None, Nesting("{", "}", "[", ",", "]"), Nesting(item_key="item"))
_TRIAL = {"a": _AWKWARD_TEXT, "b": _NUMBER, "c": True, "d": {"e": [VALUE, 1]}, "f": "1"}
_TRIAL_SCHEMA = {
    "properties": dict.fromkeys(_TRIAL, True) | {"f": {"type": "string"}},
    "additionalProperties": False,
}


class _Layout(NamedTuple):
    """A sample of one call is `opening`, the name, `middle`, `arguments` and `rest`."""

    opening: str
    middle: str
    arguments: str
    rest: str
    notation: Notation


def learn_call_format(samples: Samples) -> CallFormat | None:
    """Return how the model writes calls, or None if its template does not show that."""
    if TOOL_NAME not in samples.template.sample_calls([ARGUMENTS]):
        return format_from_offer(samples.template.sample_offer())
    try:
        one_call = samples.of(ARGUMENTS)
        layout = _json_layout(one_call) or _listed_layout(samples)
        call_format = _with_frame(samples, layout)
        trial = samples.cut_at_end(samples.of(_TRIAL))
    except Unlearnable:
        return None
    for nesting in _NESTINGS:
        candidate = replace(call_format, notation=replace(layout.notation, nesting=nesting))
        if _reads_back(candidate, trial):
            return with_known_habits(candidate)
    return None


def _reads_back(call_format: CallFormat, trial: str) -> bool:
    reader = CallReader(call_format, {TOOL_NAME: Variants(_TRIAL_SCHEMA)})
    reader.feed(trial.lstrip(), is_last=True)
    try:
        return [json.loads(arguments) for arguments in reader.arguments] == [_TRIAL]
    except ValueError:
        return False


def _json_layout(one_call: str) -> _Layout | None:
    opening, _, after_name = one_call.partition(TOOL_NAME)
    for notation in JSON_NOTATIONS:
        written = f'{notation.first}{KEY}{notation.assign}"{VALUE}"{notation.last}'
        middle, arguments, rest = after_name.partition(written)
        if arguments:
            return _Layout(opening, middle, arguments, rest, notation)
    return None


def _listed_layout(samples: Samples) -> _Layout:
    """Learn a format that lists the arguments one by one, from calls that have two of them and none."""
    two = samples.of({KEY: VALUE, OTHER_KEY: OTHER_VALUE})
    found = re.fullmatch(
        f"(.*?){TOOL_NAME}(.*?){KEY}(.*?){VALUE}(.*?){OTHER_KEY}\\3{OTHER_VALUE}(.*)", two, re.DOTALL
    )
    if not found:
        raise Unlearnable
    opening, before_key, before_value, to_next_key, to_end = found.groups()
    to_end = to_end.replace(OTHER_KEY, KEY)
    after_value = samples.common_start(to_next_key, to_end)
    if closing_tag := re.match(f".*{KEY}.", after_value, re.DOTALL):
        after_value = closing_tag[0]  # What follows a tag such as </key> belongs to the next one.
    next_member = to_next_key.removeprefix(after_value)
    tail = to_end.removeprefix(after_value)

    without_any = samples.of({}).partition(TOOL_NAME)[2]
    middle = before_key.removesuffix(next_member)
    if not without_any.startswith(middle):
        middle = samples.common_start(before_key, without_any)
    empty_tail = without_any.removeprefix(middle)
    rest = samples.common_end(tail, empty_tail)

    def written(value: Any) -> str:
        """Return the text from the end of the key to the end of this value's spelling."""
        return samples.of({KEY: value}).partition(KEY)[2].removesuffix(tail)

    spellings = list(_spellings(written))
    assign = samples.common_start(*(spelling.before for spelling in spellings))
    if not (assign and next_member) or any(spelling.is_raw and not spelling.after for spelling in spellings):
        raise Unlearnable
    notation = Notation(
        first=before_key.removeprefix(middle),
        assign=assign,
        next=next_member,
        last=tail.removesuffix(rest),
        empty=empty_tail.removesuffix(rest),
        spellings=_grouped(
            [spelling._replace(before=spelling.before[len(assign) :]) for spelling in spellings]
        ),
        has_python_words="True" in written(True) or "None" in written(None),
    )
    arguments = notation.first + KEY + before_value + VALUE + after_value + notation.last
    return _Layout(opening, middle, arguments, rest, notation)


def _spellings(written: Callable[[Any], str]) -> Iterator[Spelling]:
    """Yield the spellings of each type. One that the sample does not show is taken to be that of numbers."""

    def around(value: Any, *forms: str) -> Spelling | None:
        text = written(value)
        for form in forms:
            before, found, after = text.rpartition(form)
            if found:
                return Spelling((type_of(value),), before, after)
        return None

    number = around(_NUMBER, str(_NUMBER))
    if not number:
        raise Unlearnable
    if escaped := around(_AWKWARD_TEXT, json.dumps(_AWKWARD_TEXT)):
        yield escaped
    else:
        for text in (VALUE, _AWKWARD_TEXT):  # Some templates wrap only a text that has markup.
            raw = around(text, text)
            if not raw:
                raise Unlearnable
            yield raw._replace(is_raw=True)
            if raw.after == "'":  # This is Python, so the model may also use double quotes and escapes.
                yield number._replace(types=("string",))
    yield number._replace(types=("integer", "number"))
    for value in (True, None, [_NUMBER], {OTHER_KEY: _NUMBER}):
        yield around(value, json.dumps(value), repr(value)) or number._replace(types=(type_of(value),))


def _grouped(spellings: list[Spelling]) -> tuple[Spelling, ...]:
    """Join the spellings that differ only in their types."""
    types: dict[Spelling, tuple[str, ...]] = {}
    for spelling in dict.fromkeys(spellings):
        shared = spelling._replace(types=())
        types[shared] = types.get(shared, ()) + spelling.types
    return tuple(shared._replace(types=names) for shared, names in types.items())


def _with_frame(samples: Samples, layout: _Layout) -> CallFormat:
    """Return the format, with the text that goes around and between the calls."""
    heading = layout.opening + layout.middle
    if not (layout.opening.strip() or samples.replaces_header) or samples.cut_at_end(heading) != heading:
        raise Unlearnable
    opening = _with_index(layout.opening)
    return CallFormat(
        opening=opening,
        middle=_with_index(layout.middle),
        between=_between(samples, layout),
        closing=_with_index(samples.cut_at_end(layout.rest).rstrip()),
        triggers=(_trigger(samples, until_blank(opening)),),
        notation=layout.notation,
        replaces_header=samples.replaces_header,
        other_headers=samples.headers_before_calls(),
    )


def _between(samples: Samples, layout: _Layout) -> str | None:
    try:
        _, after_first, after_second = samples.of(ARGUMENTS, ARGUMENTS).split(layout.arguments)
    except Unlearnable, ValueError:  # The template refuses a second call, or leaves it out.
        return None
    between, _, middle = after_first.partition(TOOL_NAME)
    is_alike = _with_index(middle) == _with_index(layout.middle) and after_second == layout.rest
    return _with_index(between) if is_alike and between and samples.cut_at_end(between) == between else None


def _with_index(text: str) -> str:
    """A number that stands alone in the text around a call counts the calls."""
    return re.sub(r"\b\d+\b", INDEX, text)


def _trigger(samples: Samples, opening: str) -> str:
    """Return the opening up to its first tag that could not also be a part of the end of an answer."""
    after_answer = samples.template.sample_reply().partition(ANSWER)[2].lstrip()
    trigger = ""
    for unit in samples.units(opening):
        trigger += unit
        if len(unit) > 1 and not after_answer.startswith(trigger):
            return trigger
    if opening.startswith("<") or TAG.search(opening):
        return opening
    first_word = re.match(r"\W*\w*", opening)
    return first_word[0] if first_word else opening
