"""Options that several commands share, each declared once."""

import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ...base.errors import SpecdecError
from ...base.limits import LIMITS
lazy from ...api.request import Request
lazy from ...models.discovery import places
lazy from ...text.reading import read_argument, read_file

_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}
_LLAMA_CPP_DEFAULTS = {
    "max_tokens": (-1, -2),
    "seed": (-1,),
    "threads": (-1,),
    "ctx": (0,),
}  # its ways to say so


def _in_range(parameter: typer.CallbackParam, value: float | None) -> float | None:
    if value in _LLAMA_CPP_DEFAULTS.get(parameter.name or "", ()):
        return None
    try:
        LIMITS[parameter.name or ""].check("it", value)
    except SpecdecError as error:
        raise typer.BadParameter(str(error)) from None
    return value


def number(text: str, *names: str, metavar: str = "N") -> Any:
    return typer.Option(*names, help=text, metavar=metavar, callback=_in_range, show_default=False)


def flag(name: str, text: str, *aliases: str) -> Any:
    return typer.Option(name, *aliases, help=text)


def file(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar="FILE", parser=_path)


def _path(typed: str) -> Path:
    """Windows' shells leave `~/` to the program, as others do after `--file=`."""
    if not typed:
        raise ValueError("the name of the file is empty")
    if typed.startswith(("~/", "~" + os.sep)):
        return Path(os.path.expanduser(typed))  # noqa: PTH111, since Path's own may raise
    return Path(typed)


def _model(text: str, *names: str) -> Any:
    def complete(incomplete: str) -> list[str]:
        typed = Path(incomplete + "*")
        paths = (path for path in typed.parent.glob(typed.name) if path.is_dir() or path.suffix == ".gguf")
        names = [each.name for each in places() if each.name.startswith(incomplete)]
        return [str(path) + "/" * path.is_dir() for path in paths] + names

    return typer.Option(*names, help=text, metavar="MODEL", autocompletion=complete)


class Kernels(StrEnum):
    AUTO = "auto"
    STOCK = "stock"


class View(StrEnum):
    GUESSES = "guesses"
    MARKDOWN = "markdown"
    PLAIN = "plain"


_DRAFT_NAMES = ("--draft", "-md", "--model-draft", "-hfd")
Target = Annotated[
    str | None,
    _model(
        "A path, a name from `specdec models`, or owner/repo[:QUANT] on the Hub. Default: the default pair.",
        *("--target", "-m", "--model", "-hf"),
    ),
]
Draft = Annotated[
    str | None,
    _model("The model that guesses, or none. Default: the likeliest on this machine.", *_DRAFT_NAMES),
]
Drafts = Annotated[
    list[str] | None, _model("A model that guesses. Repeat it to rank several.", *_DRAFT_NAMES)
]
ForTarget = Annotated[str | None, _model("Rank the files as drafts for this target.", "--for")]
Plain = Annotated[bool, flag("--plain", "No speculation.")]
Raw = Annotated[bool, flag("--raw", "No chat template; control tokens in the prompt count as such.")]
AsJson = Annotated[bool, flag("--json", "Print one JSON object and nothing else.")]
Prompts = Annotated[
    list[Path] | None,
    file("A prompt a line, or JSON Lines with prompt or messages. Repeatable.", "--prompts"),
]
Files = Annotated[list[Path] | None, file("Text to put before the prompt. Repeatable.", "--file", "-f")]
Words = Annotated[
    list[str] | None, typer.Argument(help="Comes after any piped input or file.", metavar="PROMPT")
]
PromptOption = Annotated[str | None, typer.Option("--prompt", "-p", hidden=True)]
Session = Annotated[Path | None, file("Go on with the conversation in FILE, and keep it there.", "--session")]
PromptCache = Annotated[
    Path | None, file("Keep the model's state in FILE, so that later prompts skip the start that they share.")
]
Parallel = Annotated[int | None, number("The most replies in one pass. Default: what pays and fits.")]
Details = Annotated[bool, flag("--details", "Add the tables for specialists.")]
Trace = Annotated[Path | None, file("Write a JSON line for each round.")]


@dataclass
class Machine:
    kernels: Annotated[Kernels, typer.Option(help="stock runs llama.cpp's kernels only.")] = Kernels.AUTO
    ctx: Annotated[
        int | None, number("Most tokens of context. Default: as needed.", "--ctx", "-c", "--ctx-size")
    ] = None
    threads: Annotated[
        int | None, number("Default: the cores that other programs leave free.", "--threads", "-t")
    ] = None
    gpu_layers: Annotated[
        int | None,
        number("Layers on the GPU. Default: all that fit.", "--gpu-layers", "-ngl", "--n-gpu-layers"),
    ] = None
    rpc: Annotated[
        str | None, typer.Option(help="Use these llama.cpp RPC servers as devices.", metavar="HOST:PORT,…")
    ] = None
    verbose: Annotated[bool, flag("--verbose", "Show llama.cpp's log.")] = False
    quiet: Annotated[bool, flag("--quiet", "Nothing on stderr but errors and warnings.", "-q")] = False

    def setup(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("verbose", "quiet")}


@dataclass
class Generation:
    system: Annotated[
        str | None,
        typer.Option("--system", "-sys", "--system-prompt", help="A system message.", metavar="TEXT"),
    ] = None
    chat_template: Annotated[Path | None, file("A Jinja template in place of the GGUF's.")] = None
    max_tokens: Annotated[
        int | None, number("Most tokens in an answer.", "--max-tokens", "-n", "--n-predict")
    ] = None
    stop: Annotated[
        list[str] | None,
        typer.Option(help="End before this text; \\n also matches a newline. Repeatable.", metavar="TEXT"),
    ] = None
    seed: Annotated[int | None, number("Default: random, and reported.")] = None
    temp: Annotated[
        float | None,
        number(
            "Temperature; 0 is greedy. Default: the GGUF's, or 0.8.", "--temp", "--temperature", metavar="X"
        ),
    ] = None
    top_k: Annotated[int | None, number("0 is off. Default: the GGUF's, or 40.")] = None
    top_p: Annotated[float | None, number("1 is off. Default: the GGUF's, or 0.95.", metavar="X")] = None
    min_p: Annotated[float | None, number("0 is off. Default: the GGUF's, or 0.05.", metavar="X")] = None
    repeat_penalty: Annotated[
        float | None, number("Over the last 64 tokens. Default: the GGUF's, or 1.", metavar="X")
    ] = None
    presence_penalty: Annotated[float | None, number("Default: 0.", metavar="X")] = None
    frequency_penalty: Annotated[float | None, number("Default: 0.", metavar="X")] = None
    schema: Annotated[
        str | None,
        typer.Option(
            "--schema",
            "--json-schema",
            help="Answer in JSON that fits this JSON Schema.",
            metavar="FILE|JSON",
        ),
    ] = None
    grammar: Annotated[
        str | None,
        typer.Option(
            "--grammar",
            "--grammar-file",
            help="Answer in the language of this GBNF grammar.",
            metavar="FILE|GBNF",
        ),
    ] = None
    think: Annotated[bool, flag("--think", "With a schema or grammar, think first.")] = False
    no_think: Annotated[bool, flag("--no-think", "Turn a reasoning model's thinking off.")] = False
    relaxed: Annotated[
        float | None, number("Lossy: also accept a guess rated at least R times the best token.", metavar="R")
    ] = None

    @property
    def files(self) -> list[Path | None]:
        return [
            self.chat_template,
            _file_unless(self.schema, r"\s*\{"),
            _file_unless(self.grammar, "(?s).*::="),
        ]

    def request(self, raw: bool = False, prompt_cache: Path | None = None) -> Request:
        """With the files read, and no prompt yet."""
        if self.schema is not None and self.grammar is not None:
            raise typer.BadParameter("give --schema or --grammar, not both")
        if self.think and self.no_think:
            raise typer.BadParameter("give --think or --no-think, not both")
        if raw and self.no_think:
            raise typer.BadParameter("--no-think works through the chat template, which --raw leaves out")
        values = {name: value for name, value in vars(self).items() if name != "no_think"}
        for name, path in zip(("chat_template", "schema", "grammar"), self.files):
            values[name] = (
                read_file(path) if path else values[name] and read_argument(values[name], f"--{name}")
            )
        typed = [read_argument(each, "--stop", verbatim=True) for each in self.stop or ()]
        unescaped = [re.sub(r"\\.", lambda found: _ESCAPES.get(found[0], found[0]), each) for each in typed]
        values["stop"] = list(dict.fromkeys(typed + unescaped))
        values["system"] = self.system and read_argument(self.system, "--system")
        values["think"] = self.think or (False if self.no_think else None)
        return Request(raw=raw, prompt_cache=prompt_cache, **values)


def typed_prompt(words: list[str] | None, option: str | None) -> str:
    if words and option is not None:
        raise typer.BadParameter("give the prompt once: as an argument, or after -p in quotes")
    return " ".join(words or ()) or option or ""


def _file_unless(argument: str | None, inline: str) -> Path | None:
    """The file that an argument names, unless it matches this pattern and so is the text itself."""
    return None if not argument or re.match(inline, argument) else _path(argument)


@dataclass
class Listening:
    host: Annotated[str, typer.Option(help="Any but loopback needs --api-key.", metavar="ADDRESS")] = (
        "127.0.0.1"
    )
    port: Annotated[int, number("0 takes a free one. Default: 8080.")] = 8080
    api_key: Annotated[
        str | None,
        typer.Option(help="Clients must send it. SPECDEC_API_KEY keeps it out of `ps`.", metavar="KEY"),
    ] = None
    allow_host: Annotated[
        list[str] | None,
        typer.Option(help="Another name that clients reach it by. Repeatable.", metavar="NAME"),
    ] = None
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A web page's origin that may use it. Repeatable.", metavar="URL")
    ] = None


@dataclass
class Watching:
    view: Annotated[
        View | None, typer.Option(help="On a terminal. Default: guesses for run, markdown for chat.")
    ] = None
    explain: Annotated[bool, flag("--explain", "Show rejected guesses, struck through.")] = False
    trace: Trace = None

    def __post_init__(self) -> None:
        if self.explain and self.view not in (None, View.GUESSES):
            raise typer.BadParameter(f"--explain shows the guesses, so it cannot go with --view {self.view}")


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
