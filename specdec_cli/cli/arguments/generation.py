"""The options of every command that generates, and the request that they make.

A text is declared here, because the command line takes it otherwise than Python does: from a file, say.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ...engine.generation import GenerationOptions
from .kinds import file, parse_path, switch
lazy from ...api.request import Request
lazy from ...text.reading import read_argument, read_file

_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}

_System = Annotated[
    str | None,
    typer.Option(
        *("--system", "-sys", "--system-prompt"),
        help="Give the model a system message, which tells it how to behave.",
        metavar="TEXT",
    ),
]
_ChatTemplate = Annotated[
    Path | None, file("Lay the conversation out with this Jinja template, in place of the model's own.")
]
_Stop = Annotated[
    list[str] | None,
    typer.Option(
        help="End the answer before this text, in which \\n also matches a newline. You can repeat this.",
        metavar="TEXT",
    ),
]
_Schema = Annotated[
    str | None,
    typer.Option(
        "--schema", "--json-schema", help="Answer in JSON that fits this JSON Schema.", metavar="FILE|JSON"
    ),
]
_Grammar = Annotated[
    str | None,
    typer.Option(
        *("--grammar", "--grammar-file"),
        help="Answer in text that fits this grammar, which is written in llama.cpp's GBNF.",
        metavar="FILE|GBNF",
    ),
]
_Think = Annotated[
    bool, switch("--think", "Let a reasoning model think first, even with a schema or grammar.")
]
_NoThink = Annotated[bool, switch("--no-think", "Turn a reasoning model's thinking off.")]


@dataclass(kw_only=True)
class Generation:
    system: _System = None
    chat_template: _ChatTemplate = None
    stop: _Stop = None
    schema: _Schema = None
    grammar: _Grammar = None
    think: _Think = False
    no_think: _NoThink = False
    declared: Annotated[dict[str, Any], GenerationOptions]

    @property
    def files(self) -> list[Path | None]:
        """The files that these options read."""
        return [self.chat_template, self._schema_file, self._grammar_file]

    def request(self, raw: bool = False, prompt_cache: Path | None = None) -> Request:
        """Read the files, and return a request that has no prompt yet."""
        if self.schema is not None and self.grammar is not None:
            raise typer.BadParameter("give --schema or --grammar, not both")
        if self.think and self.no_think:
            raise typer.BadParameter("give --think or --no-think, not both")
        if raw and self.no_think:
            raise typer.BadParameter("--no-think works through the chat template, which --raw leaves out")
        return Request(
            raw=raw,
            prompt_cache=prompt_cache,
            chat_template=read_file(self.chat_template) if self.chat_template else None,
            schema=_text(self.schema, "--schema", self._schema_file),
            grammar=_text(self.grammar, "--grammar", self._grammar_file),
            stop=self._stops(),
            system=_text(self.system, "--system"),
            think=self._thinking(),
            **self.declared,
        )

    @property
    def _schema_file(self) -> Path | None:
        if not self.schema or self.schema.lstrip().startswith("{"):
            return None
        return parse_path(self.schema)

    @property
    def _grammar_file(self) -> Path | None:
        if not self.grammar or "::=" in self.grammar:
            return None
        return parse_path(self.grammar)

    def _stops(self) -> list[str]:
        """Each stop string counts both as it was typed and with its escapes replaced."""
        typed = [read_argument(stop, "--stop", verbatim=True) for stop in self.stop or ()]
        unescaped = [re.sub(r"\\.", lambda found: _ESCAPES.get(found[0], found[0]), stop) for stop in typed]
        return list(dict.fromkeys(typed + unescaped))

    def _thinking(self) -> bool | None:
        if self.think:
            return True
        return False if self.no_think else None


def _text(typed: str | None, flag: str, named_file: Path | None = None) -> str | None:
    """The text of the file that an argument names, or else of the argument itself."""
    if named_file:
        return read_file(named_file)
    return read_argument(typed, flag) if typed else typed
