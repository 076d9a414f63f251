"""The record of a prompt: its answer or its error, with what else the input said of it."""

import re
from typing import Any

import xxhash

from ...api.batch import Outcome
from ...api.reply import Reply
from ...api.session import Session
from ...base.errors import SpecdecError
from ...base.json_text import to_json
from ...text.prompt_list import CUSTOM_ID
from ...text.table import ID
from ..error_wording import as_flag
from ..terminal.summary import reply_record
from .asking import Question

type Record = dict[str, Any]

ERROR = "error"
EXTRA = "extra"  # It holds the other keys or columns of the input.
# These depend on timing, and on what else ran in the same passes.
_FIGURES = {
    *("cached_tokens", "load_seconds", "prefill_seconds", "decode_seconds", "tokens_per_second"),
    *("rounds", "drafted", "accepted", "accepted_by_source", "draft_helped"),
}
_RANDOM_ENDING = re.compile(r"[0-9a-f]+$")  # of an id in a response


def new_record(session: Session, question: Question, outcome: Outcome, load_seconds: float) -> Record:
    entry = question.entry
    record = {ID: entry.id}
    if isinstance(outcome, Reply):
        record |= vars(reply_record(session, outcome, load_seconds))
    if entry.call:
        record |= {CUSTOM_ID: entry.call.get(CUSTOM_ID), "response": None}
    if question.response and isinstance(outcome, Reply):
        record["response"] = {"status_code": 200, "body": question.response(outcome)}
        if outcome.tool_calls:
            record["tool_calls"] = [
                {"name": call.name, "arguments": call.arguments} for call in outcome.tool_calls
            ]
    extra = {name: value for name, value in entry.fields.items() if name != ID}
    if extra:
        record[EXTRA] = extra
    problem = outcome if isinstance(outcome, SpecdecError) else outcome.misfit
    if problem:
        record |= {"line": entry.line, ERROR: f"{entry.place}: {problem.worded(as_flag)}"}
    return record


def make_repeatable(record: Record) -> None:
    """Take out all that would differ in another run of the same command."""
    for key in _FIGURES:
        record.pop(key, None)
    if not record.get("response"):
        return
    body = record["response"]["body"]
    del body["timings"]
    body |= {key: 0 for key in ("created", "created_at") if key in body}
    for details in body["usage"].values():
        if isinstance(details, dict) and "cached_tokens" in details:
            details["cached_tokens"] = 0
    parts = [body, *body.get("output", ())]
    for choice in body.get("choices", ()):
        parts += choice.get("message", {}).get("tool_calls", ())
    for position, part in enumerate(parts):
        for key in part.keys() & {"id", "call_id"}:
            part[key] = _repeatable_id(part[key], to_json([record[ID], position, key]))


def _repeatable_id(random_id: str, origin: str) -> str:
    """Return an id of the same form, which depends only on `origin`."""
    digits = xxhash.xxh3_128_hexdigest(origin.encode())
    return _RANDOM_ENDING.sub(lambda ending: digits[: len(ending[0])], random_id)
