"""What every command does around its own work: filling in settings, and being quiet if asked to."""

from pathlib import Path
from typing import Any

import typer

from ..base.errors import SpecdecError
from .arguments.parsing import ParsingCommand, overruled_values, takes_text
from .error_wording import as_flag
lazy from .arguments.settings import Setting, read_settings
lazy from .terminal import console


class CommandWithSettings(ParsingCommand):
    def invoke(self, ctx: Any) -> Any:
        options = {option.name: option for option in self.params}
        found, warnings = read_settings(self.name or "", options)
        for warning in warnings:
            console.warn(warning)
        settings = {name: setting for name, setting in found.items() if _takes_a_setting(ctx, name)}
        for name, setting in settings.items():
            ctx.params[name] = _parsed(ctx, options[name], setting)
        console.set_quiet(bool(ctx.params.get("quiet")))
        for sentence in overruled_values(ctx):
            console.remark(sentence)
        try:
            return super().invoke(ctx)
        except SpecdecError as error:
            origin = _origin_of_model(error, settings)
            if origin:
                raise SpecdecError(f"{origin}: {error.worded(as_flag)}") from None
            raise


def _origin_of_model(error: SpecdecError, settings: dict[str, Setting]) -> str | None:
    """If the error is about a model that the user did not type, return where that model was set."""
    for name in ("target", "draft"):
        if name in settings:
            without_tag = str(settings[name].value).partition(":")[0]
            if str(error).startswith(without_tag):
                return settings[name].origin
    return None


def _takes_a_setting(ctx: Any, name: str) -> bool:
    """A setting counts unless its option was typed, or something typed stands against it."""
    given = ctx.params.get
    # A conversation that goes on has its own system message.
    going_on = given("session") and Path(given("session")).exists()
    overruled = {
        "target": given("model"),
        "system": given("raw") or going_on,
        "chat_template": given("raw"),
        "no_think": given("think") or given("raw"),
        "view": given("explain") or given("as_json"),
    }
    return ctx.get_parameter_source(name).name == "DEFAULT" and not overruled.get(name)


def _parsed(ctx: Any, option: Any, setting: Setting) -> Any:
    """Convert and check a setting as if it had been typed."""
    values = setting.value if option.multiple and isinstance(setting.value, list) else [setting.value]
    try:
        texts = [_as_typed(option, value) for value in values]
        parsed = option.process_value(ctx, texts if option.multiple else texts[0])
        if option.name == "chat_template" and not Path(parsed).is_file():
            raise typer.BadParameter(f"{parsed} is not a file")
    except typer.BadParameter as error:
        raise SpecdecError(f"{setting.origin}: {error.message.rstrip('.')}") from None
    return parsed


def _as_typed(option: Any, value: object) -> str:
    if isinstance(value, list | dict):
        raise typer.BadParameter(f"it takes a single value, not {value!r:.60}")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    # TOML has already changed such a value: 1.10 has become 1.1.
    if takes_text(option) and type(value) not in (str, int):
        raise typer.BadParameter(f"it takes text, not {text}; put it in quotes")
    if "\0" in text:
        raise typer.BadParameter("it holds a NUL character, which is not text")
    return text
