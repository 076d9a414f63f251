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
    if draft.is_head_only and (len(shapes) > 1 or not same_tokenizer(draft, target)):
        return "it is the multi-token head of another model"
    return None if draft.header.vocabulary_size else "it has no tokenizer"


def same_tokenizer(draft: ModelFile, target: ModelFile) -> bool:
    ours, theirs = draft.header, target.header
    shared = ours.token_sample.keys() & theirs.token_sample.keys()
    same = sum(ours.token_sample[token] == theirs.token_sample[token] for token in shared)
    return same >= _SAME_TOKENS * len(shared) > 0 and ours.vocabulary_size >= theirs.vocabulary_size / 2
