"""All that decides a batch's answers besides its prompts, in a form that holds none of the user's text."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import xxhash

from ...api.request import Request
from ...api.session import Session
from ...base.json_text import to_json
from ...base.wording import Option
from ...models.file import ModelFile
from ..terminal.spelling import as_typed
from .asking import Asking

# Numbers and switches are as they were given, and texts are digests.
type Fingerprint = dict[str, str | float]

_SPEED_ONLY = ("prompt_cache", "repack_cache", "threads")
_DESCRIPTIONS = {"target": "the model", "draft": "the draft", "instruction": "the instruction"}
_SAMPLES = 256
_SAMPLE_BYTES = 16 << 10


def fingerprint(session: Session, asking: Asking, field: str | None, setup: Mapping[str, Any]) -> Fingerprint:
    """An option at its default is left out, so that a later release with more options can go on."""
    defaults = Request()
    given = {
        option.name: getattr(asking.options, option.name)
        for option in dataclasses.fields(Request)
        if getattr(asking.options, option.name) != getattr(defaults, option.name)
    }
    given |= {"instruction": asking.instruction or None, "file": asking.documents or None, "field": field}
    profile = session.target.profile
    given |= {**setup, "kernels": profile.kernels, "target": _identity(session.target.file)}
    if asking.options.relaxed is not None or not profile.width_invariant:  # Guesses can change the text here.
        given |= {"plain": session.plain, "draft": _identity(session.draft.file) if session.draft else None}
    return {
        name: value if isinstance(value, int | float) else digest(value)
        for name, value in given.items()
        if value is not None and name not in _SPEED_ONLY
    }


def differences(earlier: Fingerprint, now: Fingerprint) -> list[str]:
    """Return a phrase for each option that has changed."""
    phrases = []
    for name in sorted(earlier.keys() | now.keys()):
        values = (earlier.get(name), now.get(name))
        if values[0] == values[1]:
            continue
        subject = _DESCRIPTIONS.get(name) or as_typed(Option(name))
        if any(isinstance(value, str | bool) for value in values):
            phrases.append(f"{subject} differs")
        else:
            old, new = ("not set" if value is None else value for value in values)
            phrases.append(f"{subject} was {old} and is now {new}")
    return phrases


def digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(to_json(value).encode())


def _identity(model: ModelFile) -> list[object]:
    """Tell models apart wherever their files lie. Reading all the weights would take long, so it samples."""
    samples = xxhash.xxh3_64()
    for shard in model.shards:
        size = shard.stat().st_size
        with shard.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                samples.update(file.read(_SAMPLE_BYTES))
    modelfile = model.modelfile
    texts = [model.chat_template, modelfile.system, modelfile.messages]
    return [model.size, samples.hexdigest(), texts, modelfile.parameters]
