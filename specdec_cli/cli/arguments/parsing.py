"""Where our reading of the command line differs from Typer's. All use of its private parts is here."""

import difflib
import functools
from enum import Enum
from typing import Any

import typer
from typer._click.exceptions import NoSuchOption, UsageError
from typer.core import TyperCommand, TyperGroup
lazy from pydantic import ValidationError

# Otherwise a mistyped `-hfr` would print the help, and `-plain` would be the prompt "lain".
_WHOLE_WORDS_ONLY = ("-h", "-p")
_EXPECTED = {"int": "a whole number", "float": "a number", "bool": "true or false"}
_OVERRULED = "specdec.overruled"


class ParsingGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _take_over_conversion(self.get_params(ctx))
        return super().parse_args(ctx, args)


class ParsingCommand(TyperCommand):
    def make_parser(self, ctx: Any) -> Any:
        parser = super().make_parser(ctx)
        for name in _WHOLE_WORDS_ONLY:
            if name in parser._short_opt:
                parser._long_opt[name] = parser._short_opt.pop(name)
        for option in (*parser._long_opt.values(), *parser._short_opt.values()):
            if option.action == "store":
                option.action = "append"  # Typer would keep only the last value.
        return parser

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _take_over_conversion(self.get_params(ctx))
        unread = list(args)
        try:
            return super().parse_args(ctx, unread)
        except NoSuchOption as error:
            if error.option_name.startswith("--"):
                raise
            # Typer names only one letter of the word, which is the last that it has read.
            raise UsageError(self._unknown_word(args[-len(unread) - 1])) from None

    def _unknown_word(self, word: str) -> str:
        flags = [flag for option in self.params for flag in option.opts if flag.startswith("-")]
        similar = difflib.get_close_matches(word, flags, n=1, cutoff=0.8)
        if similar:
            return f"No such option: {word} (Possible options: {similar[0]})"
        return f"No such option: {word:.60}; put -- before a prompt that begins with a dash"


def overruled_values(ctx: Any) -> list[str]:
    """A sentence for each number or choice that was typed and then replaced by a later one."""
    sentences: list[str] = ctx.meta.setdefault(_OVERRULED, [])
    return sentences


def takes_text(option: Any) -> bool:
    """Whether its value is free text, such as a message or a path, and not a number or a choice."""
    return not issubclass(option.type_descriptor.item_type, int | float | Enum)


def _take_over_conversion(options: list[Any]) -> None:
    for option in options:
        option.process_value = functools.partial(_process_value, option)
        if option.param_type_name == "argument":
            option.display_type_rich = lambda ctx: None  # The help would say `PROMPT <list[str]>`.


def _process_value(option: Any, ctx: Any, value: Any) -> Any:
    if value is None:
        return None  # Typer would build a validator even for this, so `--help` would wait for pydantic.
    if option.multiple or not isinstance(value, list):
        return _converted(option, ctx, value)
    *earlier, last = value
    for typed in earlier:
        if typed == last:
            continue
        if takes_text(option):
            raise typer.BadParameter("it takes one value, and was given more; leave all but one out")
        _converted(option, ctx, typed)
        flag = next(flag for flag in option.opts if flag.startswith("--"))
        overruled_values(ctx).append(f"{flag} {last} replaces the earlier {flag} {typed}.")
    return _converted(option, ctx, last)


def _converted(option: Any, ctx: Any, value: Any) -> Any:
    """Typer's conversion, with the bad value in its errors."""
    try:
        return type(option).process_value(option, ctx, value)
    except typer.BadParameter as error:
        if isinstance(error.__cause__, ValidationError):
            error.message = _problem(error.__cause__)
        raise


def _problem(error: ValidationError) -> str:
    detail = error.errors()[0]
    if detail["type"] == "value_error":  # Typer's own words, which list the choices
        return str(detail["ctx"]["error"])
    expected = _EXPECTED.get(detail["type"].removesuffix("_parsing"))
    if expected:
        return f"{detail['input']!r:.60} is not {expected}"
    return f"{detail['input']!r:.60}: {detail['msg']}"
