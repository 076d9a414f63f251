"""Defaults for options: from the environment or, failing that, from the settings file."""

import difflib
import os
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from ..base.errors import SpecdecError
from ..text.reading import read_file

# Nothing that keeps a user's text on disk or makes the output lossy can be a default.
_FOR_ALL = ("target", "draft", "kernels", "ctx", "threads", "gpu_layers", "rpc", "quiet")
_FOR_GENERATING = (
    *("system", "chat_template", "max_tokens", "stop", "seed", "no_think", "view", "parallel"),
    *("temp", "top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty"),
)
_KEYS = (*_FOR_ALL, *_FOR_GENERATING, "host", "port", "api_key", "allow_host", "allow_origin", "cache_ram")
_GENERATING, _MEASURING = ("run", "chat", "batch", "serve"), ("bench", "verify", "inspect")
_PATHS = ("target", "draft", "chat_template")
_ALIASES = {"model": "target", "temperature": "temp"}


class Setting(NamedTuple):
    value: Any
    origin: str  # for messages


def settings_path() -> Path:
    folder = Path(platformdirs.user_config_dir("specdec", appauthor=False))
    return Path(os.environ.get("SPECDEC_CONFIG") or folder / "config.toml")


def read_settings(command: str, options: Collection[str]) -> dict[str, Setting]:
    """Those of this command's options that have one. Measuring keeps its own sampling, to stay comparable."""
    if command not in (*_GENERATING, *_MEASURING):
        return {}
    path, shared = settings_path(), _KEYS if command in _GENERATING else _FOR_ALL
    table = _read_table(path)
    own = {name: table.pop(name) for name in (*_GENERATING, *_MEASURING) if isinstance(table.get(name), dict)}
    sections = {name: _checked(path, each, f"{name}.") for name, each in own.items()}
    settings = {key: each for key, each in _checked(path, table, "").items() if key in shared}
    settings |= sections.get(command, {})
    for key in shared:
        if value := os.environ.get(name := f"SPECDEC_{key.upper()}"):
            settings[key] = Setting(value, name)
    return {key: each for key, each in settings.items() if key in options}


def _read_table(path: Path) -> dict[str, Any]:
    if not (path.exists() or os.environ.get("SPECDEC_CONFIG")):
        return {}
    try:
        return tomllib.loads(read_file(path))
    except tomllib.TOMLDecodeError as error:
        raise SpecdecError(
            f"{path} is not TOML: {error}; text goes in quotes, a Windows path in '…'"
        ) from None


def _checked(path: Path, table: dict[str, Any], section: str) -> dict[str, Setting]:
    settings = {}
    for typed, value in table.items():
        key, origin = typed.lower().replace("-", "_"), f"{path}, key {section}{typed}"
        if (key := _ALIASES.get(key, key)) not in _KEYS:
            similar = "".join(f"; did you mean {each}?" for each in difflib.get_close_matches(key, _KEYS, 1))
            raise SpecdecError(f"{origin}: there is no such setting{similar}")
        if key in _PATHS and isinstance(value, str):
            beside = path.parent / os.path.expanduser(value)  # noqa: PTH111, since Path's own may raise
            value = str(beside) if key == "chat_template" or beside.is_file() else value
        settings[key] = Setting(value, origin)
    return settings
