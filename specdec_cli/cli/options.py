"""Options that several commands share, each declared once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import SpecdecError
from ..limits import LIMITS


def _in_range(parameter: typer.CallbackParam, value: float | None) -> float | None:
    try:
        LIMITS[parameter.name or ""].check("it", value)
    except SpecdecError as error:
        raise typer.BadParameter(str(error)) from None
    return value


def number(text: str, *names: str, metavar: str = "N") -> Any:
    return typer.Option(*names, help=text, metavar=metavar, callback=_in_range, show_default=False)


def flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def file(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar="FILE", readable=False)


def _model(text: str, *names: str) -> Any:
    def complete(incomplete: str) -> list[str]:
        typed = Path(incomplete + "*")
        return [
            str(path) + "/" * path.is_dir()
            for path in typed.parent.glob(typed.name)
            if path.is_dir() or path.suffix == ".gguf"
        ]

    return typer.Option(*names, help=text, metavar="MODEL", autocompletion=complete)


class Kernels(StrEnum):
    AUTO = "auto"
    STOCK = "stock"


Target = Annotated[
    str | None,
    _model("A GGUF path, or owner/repo[:QUANT] on the Hub. Default: the default pair.", "--target", "-m"),
]
Draft = Annotated[
    str | None, _model("The model that guesses. Without one, the target drafts for itself.", "--draft", "-md")
]
Drafts = Annotated[
    list[str] | None, _model("A model that guesses. Repeat it to rank several.", "--draft", "-md")
]
ForTarget = Annotated[str | None, _model("Rank the files as drafts for this target.", "--for")]
Plain = Annotated[bool, flag("--plain", "No speculation.")]
Raw = Annotated[bool, flag("--raw", "No chat template; control tokens in the prompt count as such.")]
AsJson = Annotated[bool, flag("--json", "Print one JSON object and nothing else.")]
Prompts = Annotated[
    Path | None, file("JSON Lines with prompt and optional group, or a prompt a line.", "--prompts")
]


@dataclass
class Machine:
    kernels: Annotated[Kernels, typer.Option(help="stock runs llama.cpp's kernels only.")] = Kernels.AUTO
    ctx: Annotated[int | None, number("Most tokens of context. Default: as needed.", "--ctx", "-c")] = None
    threads: Annotated[int | None, number("Default: the usable cores.", "--threads", "-t")] = None
    gpu_layers: Annotated[
        int | None, number("Layers on the GPU. Default: all that fit.", "--gpu-layers", "-ngl")
    ] = None
    verbose: Annotated[bool, flag("--verbose", "Show llama.cpp's log.")] = False

    def setup(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "verbose"}


@dataclass
class Request:
    system: Annotated[str | None, typer.Option(help="A system message.", metavar="TEXT")] = None
    max_tokens: Annotated[int | None, number("Most tokens in an answer.", "--max-tokens", "-n")] = None
    stop: Annotated[
        list[str] | None, typer.Option(help="End before this text. Repeatable.", metavar="TEXT")
    ] = None
    seed: Annotated[int | None, number("Default: random, and reported.")] = None
    temp: Annotated[
        float | None, number("Temperature; 0 is greedy. Default: the GGUF's, or 0.8.", metavar="X")
    ] = None
    top_k: Annotated[int | None, number("0 is off. Default: the GGUF's, or 40.")] = None
    top_p: Annotated[float | None, number("1 is off. Default: the GGUF's, or 0.95.", metavar="X")] = None
    min_p: Annotated[float | None, number("0 is off. Default: the GGUF's, or 0.05.", metavar="X")] = None
    repeat_penalty: Annotated[
        float | None, number("Over the last 64 tokens. Default: the GGUF's, or 1.", metavar="X")
    ] = None
    presence_penalty: Annotated[float | None, number("Default: 0.", metavar="X")] = None
    frequency_penalty: Annotated[float | None, number("Default: 0.", metavar="X")] = None
    schema: Annotated[Path | None, file("Answer in JSON that fits this JSON Schema.")] = None
    grammar: Annotated[Path | None, file("Answer in the language of this GBNF grammar.")] = None
    no_think: Annotated[
        bool, flag("--no-think", "Turn a reasoning model's thinking off, if its template can.")
    ] = False
    relaxed: Annotated[
        float | None, number("Lossy: also accept a guess rated at least R times the best token.", metavar="R")
    ] = None

    def arguments(self) -> dict[str, Any]:
        """As `Session.generate` takes them, with the files read."""
        from ..text.reading import read_argument, read_file

        if self.schema and self.grammar:
            raise typer.BadParameter("give --schema or --grammar, not both")
        return {name: value for name, value in vars(self).items() if name != "no_think"} | {
            "system": self.system and read_argument(self.system, "--system"),
            "stop": [read_argument(each, "--stop") for each in self.stop or ()],
            "schema": self.schema and read_file(self.schema),
            "grammar": self.grammar and read_file(self.grammar),
            "think": not self.no_think,
        }


@dataclass
class Watching:
    explain: Annotated[bool, flag("--explain", "Show rejected guesses, struck through.")] = False
    trace: Annotated[Path | None, file("Write a JSON line for each round.")] = None

    def check_against(self, *inputs: Path | str | None) -> None:
        existing = [Path(each) for each in inputs if each and Path(each).exists()]
        if self.trace and self.trace.exists() and any(map(self.trace.samefile, existing)):
            raise typer.BadParameter(f"--trace would overwrite the input {self.trace}; name another file")


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter, and hand the command the dataclass."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation
        for name, each in parameters.items()
        if dataclasses.is_dataclass(each.annotation)
    }

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{each.name: values.pop(each.name) for each in dataclasses.fields(group)})
        command(**values)

    flat = [
        field.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, each in parameters.items()
        for field in (inspect.signature(groups[name]).parameters.values() if name in groups else [each])
    ]
    wrapper.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in flat}
    return wrapper
