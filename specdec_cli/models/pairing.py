"""Whether a file can be a target, and whether one can draft for another."""

from .file import ModelFile

_SAME_TOKENS = 0.95  # siblings rename or add a few; a mismatch only costs a rejected guess


def unfit_as_target(file: ModelFile) -> str | None:
    if file.is_head_only:
        return f"it is {file.head_kind} head alone; pass it as --draft beside its model"
    kind = file.other_kind()
    return kind and f"it is {kind}; choose a model that generates text"


def unfit_as_draft(draft: ModelFile, target: ModelFile) -> str | None:
    if kind := draft.other_kind():
        return f"it is {kind}"
    if draft.is_head_only and not _is_head_of(draft, target):
        return f"it is {draft.head_kind} head of another model"
    return None if draft.header.vocabulary_size else "it has no tokenizer"


def _is_head_of(head: ModelFile, target: ModelFile) -> bool:
    """As far as shapes tell. One for a sibling of the same shape only guesses badly."""
    width = head.number("target_hidden_size") or head.number("embedding_length")
    layers, trunk = head.setting("target_layers"), target.layers - target.number("nextn_predict_layers")
    reachable = (
        all(0 <= each <= trunk for each in layers) if layers else head.architecture == target.architecture
    )
    # A head without embeddings or an output matrix of its own takes the target's.
    borrows = not {"token_embd.weight", "output.weight"} <= head.tensor_bytes.keys()
    can_borrow = (head.number("embedding_length"), head.header.vocabulary_size) == (
        width,
        target.header.vocabulary_size,
    )
    return (
        reachable
        and width == target.number("embedding_length")
        and same_tokenizer(head, target)
        and (can_borrow or not borrows)
    )


def same_tokenizer(draft: ModelFile, target: ModelFile) -> bool:
    ours, theirs = draft.header, target.header
    shared = ours.token_sample.keys() & theirs.token_sample.keys()
    same = sum(ours.token_sample[token] == theirs.token_sample[token] for token in shared)
    return same >= _SAME_TOKENS * len(shared) > 0 and ours.vocabulary_size >= theirs.vocabulary_size / 2
