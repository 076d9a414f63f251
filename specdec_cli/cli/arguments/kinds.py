"""The kinds of option that commands have: numbers, switches, files and models."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from ...base.errors import SpecdecError
from ...base.options import Declaration
from ...base.values import Values
lazy from ...models.discovery import places

_METAVARS = {int: "N", float: "X", str: "TEXT"}


def declared_option(name: str, declared: Declaration) -> Any:
    """The annotation that shows Typer an option which is declared below the command line."""
    names = ("--" + name.replace("_", "-"), *declared.aliases)
    takes = declared.takes
    default = f"{declared.default:g}" if isinstance(declared.default, float) else declared.default
    text = declared.help.format(default=default)
    if get_origin(takes.kind) is Literal:
        choices = StrEnum("Choices", {word: word for word in get_args(takes.kind)})  # type: ignore[misc]
        return Annotated[choices | None, typer.Option(*names, help=text)]
    metavar = declared.metavar or _METAVARS[takes.kind]
    if takes.kind is str:
        return Annotated[str | None, typer.Option(*names, help=text, metavar=metavar)]
    option = number(takes, text, *names, metavar=metavar, means_default=declared.means_default)
    return Annotated[takes.kind | None, option]


def number(
    allowed: Values, text: str, *names: str, metavar: str = "N", means_default: tuple[int, ...] = ()
) -> Any:
    def checked(value: float | None) -> Any:
        if value in means_default:
            return None
        try:
            return allowed.check("it", value)
        except SpecdecError as error:
            raise typer.BadParameter(str(error)) from None

    return typer.Option(*names, help=text, metavar=metavar, callback=checked, show_default=False)


def switch(name: str, text: str, *aliases: str) -> Any:
    return typer.Option(name, *aliases, help=text)


def file(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar="FILE", parser=parse_path)


def parse_path(typed: str) -> Path:
    """Windows' shells leave `~/` to the program, as others do after `--file=`."""
    if not typed:
        raise ValueError("the name of the file is empty")
    if typed.startswith(("~/", "~" + os.sep)):
        return Path(os.path.expanduser(typed))  # noqa: PTH111, since Path's own may raise
    return Path(typed)


def model(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar="MODEL", autocompletion=_complete_model)


def model_argument(text: str) -> Any:
    return typer.Argument(help=text, metavar="MODEL", autocompletion=_complete_model)


def _complete_model(incomplete: str) -> list[str]:
    pattern = Path(incomplete + "*")
    offers = []
    for path in pattern.parent.glob(pattern.name):
        if path.is_dir():
            offers.append(f"{path}/")
        elif path.suffix == ".gguf":
            offers.append(str(path))
    return offers + [place.name for place in places() if place.name.startswith(incomplete)]
