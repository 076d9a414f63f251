"""Defaults for options: from the environment or, failing that, from the settings file."""

import difflib
import os
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from ...base.errors import SpecdecError
from ...base.options import Options, declarations, other_names
from ...engine.generation import GenerationOptions
from ...llama.setup_options import SetupOptions
from ...text.reading import read_file


def _settings_among(options: type[Options]) -> list[str]:
    return [name for name, declared in declarations(options).items() if declared.can_be_setting]


# An option that keeps a user's text on disk, or lets guesses change the text, cannot be a setting.
_FOR_ALL = ("target", "draft", "quiet", *_settings_among(SetupOptions))
_FOR_GENERATING = (
    *("system", "chat_template", "stop", "no_think", "view", "parallel"),
    *_settings_among(GenerationOptions),
)
_FOR_SERVING = ("host", "port", "api_key", "allow_host", "allow_origin", "cache_ram")
_KEYS = (*_FOR_ALL, *_FOR_GENERATING, *_FOR_SERVING)
_KEYS_OF_TABLE = {
    **dict.fromkeys(("run", "chat", "batch", "bench", "verify"), (*_FOR_ALL, *_FOR_GENERATING)),
    "serve": _KEYS,
    "inspect": _FOR_ALL,
    "pull": _FOR_ALL,
}
_MEASURING = ("bench", "verify", "inspect")
_PATHS = ("target", "draft", "chat_template")
_ALIASES = {"model": "target"} | other_names(GenerationOptions) | other_names(SetupOptions)
_PREFIX = "SPECDEC_"
_OTHER_VARIABLES = ("cache", "config", "isa")  # These are read elsewhere, and are not options.


class Setting(NamedTuple):
    value: Any
    origin: str  # for messages


class Settings(NamedTuple):
    by_option: dict[str, Setting]
    warnings: list[str]  # They name what was set and will not be used.


def settings_path() -> Path:
    folder = Path(platformdirs.user_config_dir("specdec", appauthor=False))
    return Path(os.environ.get("SPECDEC_CONFIG") or folder / "config.toml")


def read_settings(command: str, options: Collection[str]) -> Settings:
    """Return the settings for a command's options.

    A command that measures takes options for generating only from its own table, so that results compare.
    """
    warnings = _unknown_variables()
    if command not in _KEYS_OF_TABLE:
        return Settings({}, warnings)
    shared = _FOR_ALL if command in _MEASURING else _KEYS
    common, tables = _read_file(settings_path())
    settings = {key: setting for key, setting in common.items() if key in shared}
    for key, setting in tables.get(command, {}).items():
        settings[key] = setting
        if key not in options:
            warnings.append(f"{setting.origin} is not used, as {command} has no such option.")
    for key in shared:
        name = _variable(key)
        value = os.environ.get(name)
        if value:
            settings[key] = Setting(value, name)
    return Settings({key: setting for key, setting in settings.items() if key in options}, warnings)


def _variable(key: str) -> str:
    return _PREFIX + key.upper()


def _unknown_variables() -> list[str]:
    """Return a warning for each. They are not refused, since a script may have set them for itself."""
    keys = (*_KEYS, *_OTHER_VARIABLES)
    known = {_variable(key) for key in keys}
    warnings = []
    for name, value in sorted(os.environ.items()):
        if value and name.upper().startswith(_PREFIX) and name not in known:
            similar = _most_similar(_key(name[len(_PREFIX) :]), keys)
            ending = f"; did you mean {_variable(similar)}?" if similar else "."
            warnings.append(f"{name} is not used, as there is no such setting{ending}")
    return warnings


def _key(typed: str) -> str:
    key = typed.lower().replace("-", "_")
    return _ALIASES.get(key, key)


def _most_similar(typed: str, names: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(typed, names, n=1)), None)


def _read_file(path: Path) -> tuple[dict[str, Setting], dict[str, dict[str, Setting]]]:
    """The settings above the first table, and those in each command's table."""
    common = {}
    tables = {}
    for name, value in _read_toml(path).items():
        if name in _KEYS_OF_TABLE and isinstance(value, dict):
            tables[name] = _checked(path, value, name)
        elif name in _KEYS_OF_TABLE or isinstance(value, dict):
            listed = ", ".join(f"[{command}]" for command in _KEYS_OF_TABLE)
            raise SpecdecError(f"{path}, key {name}: the only tables are {listed}")
        else:
            common[name] = value
    return _checked(path, common, None), tables


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_file(path))
    except FileNotFoundError, NotADirectoryError, PermissionError:
        if os.environ.get("SPECDEC_CONFIG") or path.exists(follow_symlinks=False):
            raise
        return {}
    except tomllib.TOMLDecodeError as error:
        raise SpecdecError(
            f"{path} is not TOML: {error}; text goes in quotes, a Windows path in '…'"
        ) from None


def _checked(path: Path, table: dict[str, Any], command: str | None) -> dict[str, Setting]:
    settings: dict[str, Setting] = {}
    for typed, value in table.items():
        key = _key(typed)
        origin = f"{path}, key {command}.{typed}" if command else f"{path}, key {typed}"
        if key not in _KEYS:
            similar = _most_similar(key, _KEYS)
            advice = f"; did you mean {similar}?" if similar else ""
            raise SpecdecError(f"{origin}: there is no such setting{advice}")
        if command and key not in _KEYS_OF_TABLE[command]:
            raise SpecdecError(f"{origin}: {command} has no such option; move it above the first table")
        if key in settings:
            first = next(name for name in table if _key(name) == key)
            raise SpecdecError(f"{origin}: it is the same setting as {first}; leave one of the two out")
        if key in _PATHS and isinstance(value, str):
            beside = path.parent / os.path.expanduser(value)  # noqa: PTH111, since Path's own may raise
            if key == "chat_template" or beside.is_file():  # A model may also be a name.
                value = str(beside)
        settings[key] = Setting(value, origin)
    return settings
