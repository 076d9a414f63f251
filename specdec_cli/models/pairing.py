"""Whether a file can be a target, and whether one can draft for another."""

from ..base.errors import SpecdecError
from ..base.wording import Option
from .file import ModelFile

_SAME_TOKENS = 0.95  # siblings rename or add a few; a mismatch only costs a rejected guess


def check_target(file: ModelFile) -> None:
    refusal = f"{file.modelfile.name or file.path} cannot be the target"
    if file.is_head_only:
        raise SpecdecError(
            f"{refusal}: it is {file.head_kind} head alone", t"pass it as {Option('draft')} beside its model"
        )
    if kind := file.other_kind():
        raise SpecdecError(f"{refusal}: it is {kind}", "choose a model that generates text")
    if problem := file.layout_problem() or adapter_problem(file):
        raise SpecdecError(f"{refusal}: {problem}")


def adapter_problem(file: ModelFile) -> str | None:
    """Without its adapter it would be another model."""
    if not file.modelfile.adapters:
        return None
    return (
        f"its Modelfile has an ADAPTER, {file.modelfile.adapters[0]}, and specdec applies none; "
        f"merge it into {file.path} with llama.cpp's llama-export-lora"
    )


def unfit_as_draft(draft: ModelFile, target: ModelFile) -> str | None:
    if kind := draft.other_kind():
        return f"it is {kind}"
    if problem := draft.layout_problem():
        return problem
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
