"""What every command does around its own work: filling in settings, and being quiet if asked to."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperCommand

from ..base.errors import SpecdecError
from .flags import as_flag

if TYPE_CHECKING:
    from .settings import Setting


class Command(TyperCommand):
    def make_parser(self, ctx: Any) -> Any:
        """Take `-h` only as a whole word, or a mistyped `-hfr` would print the help and succeed."""
        parser = super().make_parser(ctx)
        parser._long_opt["-h"] = parser._short_opt.pop("-h")
        return parser

    def invoke(self, ctx: Any) -> Any:
        from . import console
        from .settings import read_settings

        options = _options_to_set(ctx, self.params)
        settings = read_settings(self.name or "", options)
        for name, setting in settings.items():
            ctx.params[name] = _parsed(ctx, options[name], setting)
        console.set_quiet(bool(ctx.params.get("quiet")))
        try:
            return super().invoke(ctx)
        except SpecdecError as error:
            for model in filter(None, map(settings.get, ("target", "draft"))):
                if str(error).startswith(str(model.value).partition(":")[0]):
                    raise SpecdecError(f"{model.origin}: {error.worded(as_flag)}") from None
            raise


def _options_to_set(ctx: Any, options: list[Any]) -> dict[str, Any]:
    """Not those that were typed, or that something typed stands against."""
    given = ctx.params.get
    going_on = given("session") and Path(given("session")).exists()  # with its own system message
    overruled = {
        "system": given("raw") or going_on,
        "chat_template": given("raw"),
        "no_think": given("think"),
    }
    untyped = (each for each in options if ctx.get_parameter_source(each.name).name == "DEFAULT")
    return {each.name: each for each in untyped if not overruled.get(each.name)}


def _parsed(ctx: Any, option: Any, setting: "Setting") -> Any:
    """As if it had been typed."""
    values = setting.value if option.multiple and isinstance(setting.value, list) else [setting.value]
    try:
        if any(isinstance(each, list | dict) for each in values):
            raise typer.BadParameter("it takes a single value")
        parsed = option.process_value(ctx, [*map(str, values)] if option.multiple else str(setting.value))
        if option.name == "chat_template" and not Path(parsed).is_file():
            raise typer.BadParameter(f"{parsed} is not a file")
    except typer.BadParameter as error:
        raise SpecdecError(f"{setting.origin}: {error.message.rstrip('.')}") from None
    return parsed
