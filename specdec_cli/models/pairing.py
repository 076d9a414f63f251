"""Whether a file can be a target, and whether one can draft for another."""

from ..base.errors import SpecdecError
from ..base.wording import Option
from .file import ASSISTANT, ModelFile

_SAME_TOKENS = 0.95  # siblings rename or add a few; a mismatch only costs a rejected guess


def check_target(file: ModelFile) -> None:
    refusal = f"{file.modelfile.name or file.path} cannot be the target"
    if file.is_head_only:
        raise SpecdecError(
            f"{refusal}: it is {file.head_kind} head alone", t"pass it as {Option('draft')} beside its model"
        )
    kind = file.other_kind()
    if kind:
        raise SpecdecError(f"{refusal}: it is {kind}", "choose a model that generates text")
    problem = file.layout_problem() or adapter_problem(file)
    if problem:
        raise SpecdecError(f"{refusal}: {problem}")


def adapter_problem(file: ModelFile) -> str | None:
    """Say why a model with an adapter cannot be used: without the adapter it would be another model."""
    if not file.modelfile.adapters:
        return None
    return (
        f"its Modelfile has an ADAPTER, {file.modelfile.adapters[0]}, and specdec applies none; "
        f"merge it into {file.path} with llama.cpp's llama-export-lora"
    )


def unfit_as_draft(draft: ModelFile, target: ModelFile) -> str | None:
    """Say why a file cannot draft for this target, or return None if it can."""
    kind = draft.other_kind()
    if kind:
        return f"it is {kind}"
    problem = draft.layout_problem()
    if problem:
        return problem
    if draft.is_head_only and not _is_head_of(draft, target):
        return f"it is {draft.head_kind} head of another model"
    return None if draft.header.vocabulary_size else "it has no tokenizer"


def _is_head_of(head: ModelFile, target: ModelFile) -> bool:
    """Return whether a head's shapes fit the target. One made for a sibling fits too, and guesses badly."""
    width = target.number("embedding_length")
    if head.architecture == ASSISTANT:
        fits = head.number("embedding_length_out") == width and _attends_alike(head, target)
        return fits and same_tokenizer(head, target)
    input_width = head.number("target_hidden_size") or head.number("embedding_length")
    if input_width != width or not same_tokenizer(head, target) or not _finds_its_layers(head, target):
        return False
    if "token_embd.weight" in head.tensor_bytes and "output.weight" in head.tensor_bytes:
        return True
    # A head without embeddings or an output matrix of its own takes the target's, which must then fit.
    same_vocabulary_size = head.header.vocabulary_size == target.header.vocabulary_size
    return same_vocabulary_size and head.number("embedding_length") == width


def _attends_alike(assistant: ModelFile, target: ModelFile) -> bool:
    """Return whether an assistant can read the target's keys and values."""
    settings = ("attention.key_length", "attention.key_length_swa", "attention.head_count_kv")
    same_shapes = all(assistant.number(name) == target.number(name) for name in settings)
    return target.architecture == "gemma4" and same_shapes


def _finds_its_layers(head: ModelFile, target: ModelFile) -> bool:
    """Return whether the target has the layers whose hidden states the head reads."""
    layers = head.setting("target_layers")
    if not layers:  # A multi-token head names none, as it follows the last layer of its own architecture.
        return head.architecture == target.architecture
    last = target.layers - target.number("nextn_predict_layers")
    return all(0 <= layer <= last for layer in layers)


def same_tokenizer(draft: ModelFile, target: ModelFile) -> bool:
    """Return whether nearly all the sampled tokens have the same number in both files."""
    draft_sample = draft.header.token_sample
    target_sample = target.header.token_sample
    shared = draft_sample.keys() & target_sample.keys()
    if not shared or draft.header.vocabulary_size < target.header.vocabulary_size / 2:
        return False
    same = [token for token in shared if draft_sample[token] == target_sample[token]]
    return len(same) >= _SAME_TOKENS * len(shared)
