"""Whether a file can be a target, and whether one can draft for another."""

from .file import ModelFile

_SAME_TOKENS = 0.95  # siblings rename or add a few; a mismatch only costs a rejected guess


def unfit_as_target(file: ModelFile) -> str | None:
    if file.is_head_only:
        return "it is a multi-token head alone; pass it as --draft beside its model"
    kind = file.other_kind()
    return kind and f"it is {kind}; choose a model that generates text"


def unfit_as_draft(draft: ModelFile, target: ModelFile) -> str | None:
    if kind := draft.other_kind():
        return f"it is {kind}"
    shapes = {(each.architecture, each.number("embedding_length")) for each in (draft, target)}
    if draft.is_head_only and len(shapes) > 1:
        return "it is the multi-token head of another model"
    return tokenizer_difference(draft, target)


def tokenizer_difference(draft: ModelFile, target: ModelFile) -> str | None:
    ours, theirs = draft.header, target.header
    shared = sorted(ours.token_sample.keys() & theirs.token_sample.keys())
    different = [token for token in shared if ours.token_sample[token] != theirs.token_sample[token]]
    sizes = f"{ours.vocabulary_size:,} tokens against the target's {theirs.vocabulary_size:,}"
    if len(different) > (1 - _SAME_TOKENS) * len(shared):
        token = different[len(different) // 2]
        mine, other = (each.token_sample[token].decode(errors="replace") for each in (ours, theirs))
        return f"its tokenizer differs ({sizes}; token {token} is {mine!r}, not {other!r})"
    if ours.vocabulary_size < theirs.vocabulary_size / 2 or not shared:
        return f"its tokenizer differs ({sizes})"
    return None
