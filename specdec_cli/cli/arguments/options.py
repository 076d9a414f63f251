"""Options that several commands share. base/options.py says where those for sampling and loading are."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ...base.limits import LIMITS
from ...llama.setup_options import SetupOptions
from .kinds import file, model, number, switch

DRAFT_FLAGS = ("--draft", "-md", "--model-draft", "-hfd")

Target = Annotated[
    str | None,
    model(
        "The model that answers. Give a GGUF file, a name from `specdec models`, or owner/repo[:QUANT] on "
        "Hugging Face. Default: a small model, which is downloaded with its draft.",
        *("--target", "-m", "--model", "-hf"),
    ),
]
Draft = Annotated[
    str | None,
    model(
        "A small model that guesses the target's next tokens. With --draft none there is no such model, but "
        "specdec still guesses from the text so far. Default: the best match on this machine.",
        *DRAFT_FLAGS,
    ),
]
Plain = Annotated[
    bool,
    switch("--plain", "Make no guesses at all, unlike --draft none. The target writes one token at a time."),
]
Raw = Annotated[
    bool,
    switch(
        "--raw",
        "Give the model the prompt as it is, without the chat template that marks who speaks. "
        "Marks such as <|im_end|> in the prompt then take effect.",
    ),
]
AsJson = Annotated[bool, switch("--json", "Print one JSON object and nothing else.")]
Prompts = Annotated[
    list[Path] | None,
    file(
        "Read prompts from FILE: one a line, JSON Lines with a prompt or messages, or a CSV or TSV table "
        "with a prompt column. You can repeat this.",
        "--prompts",
    ),
]
Files = Annotated[
    list[Path] | None, file("Put the text of FILE before the prompt. You can repeat this.", "--file", "-f")
]
PromptOption = Annotated[str | None, typer.Option("--prompt", "-p", hidden=True)]
SessionPath = Annotated[
    Path | None, file("Go on with the conversation in FILE, and keep it there.", "--session")
]
PromptCachePath = Annotated[
    Path | None,
    file("Keep what the model has read in FILE, so that a later prompt with the same start is read faster."),
]
Parallel = Annotated[
    int | None,
    number(
        LIMITS["parallel"],
        "Work on at most this many answers at once. Default: as many as are faster and fit in memory.",
    ),
]
Details = Annotated[bool, switch("--details", "Add the figures for specialists.")]
TracePath = Annotated[
    Path | None, file("Write a JSON line to FILE each time that the target checks a set of guesses.")
]


@dataclass
class Machine:
    """How the models are loaded, and how much is said about it."""

    setup: Annotated[dict[str, Any], SetupOptions]
    verbose: Annotated[bool, switch("--verbose", "Show llama.cpp's log.")] = False
    quiet: Annotated[bool, switch("--quiet", "Print only errors and warnings on stderr.", "-q")] = False


class View(StrEnum):
    GUESSES = "guesses"
    MARKDOWN = "markdown"
    PLAIN = "plain"


@dataclass
class Watching:
    """How an answer is shown while it is generated."""

    view: Annotated[
        View | None,
        typer.Option(
            help="Choose how an answer looks on a terminal; guesses colours the text that was guessed. "
            "Default: guesses for run, and markdown for chat."
        ),
    ] = None
    explain: Annotated[bool, switch("--explain", "Also show the wrong guesses, struck through.")] = False
    trace: TracePath = None

    def __post_init__(self) -> None:
        if self.explain and self.view not in (None, View.GUESSES):
            raise typer.BadParameter(f"--explain shows the guesses, so it cannot go with --view {self.view}")


def typed_prompt(words: list[str] | None, after_flag: str | None) -> str:
    if words and after_flag is not None:
        raise typer.BadParameter("give the prompt once: as an argument, or after -p in quotes")
    return " ".join(words or ()) or after_flag or ""
