"""The markers between which reasoning models think."""

MARKERS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}


def closing_marker(prompt: str) -> str | None:
    """What ends the thought, if the prompt ends by opening one."""
    end = prompt.rstrip()
    return next((closing for opening, closing in MARKERS.items() if end.endswith(opening)), None)


def is_marker_part(spelling: str) -> bool:
    return any(spelling in opening + closing for opening, closing in MARKERS.items())
