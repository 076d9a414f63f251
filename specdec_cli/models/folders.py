"""Where LM Studio and Ollama keep their models, by their own settings, and a walk through such a folder."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
lazy import shlex
lazy import sqlite3

import platformdirs

_SYSTEMD = Path("/etc/systemd/system")
_SERVICE_STORES = (
    Path("/usr/share/ollama/.ollama/models"),
    Path("/var/lib/ollama"),
    Path("/var/lib/ollama/.ollama/models"),
    Path("/var/snap/ollama/common/models"),
)
# Hugging Face's blobs have no names, and its data sets can have very many files.
_SKIPPED_FOLDERS = ("blobs", "datasets--", ".locks")


def lm_studio_folders() -> list[Path]:
    home = Path.home()
    homes = [home / ".lmstudio", home / ".cache/lm-studio"]
    with contextlib.suppress(OSError, ValueError):
        moved_home = (home / ".lmstudio-home-pointer").read_text("utf-8-sig").strip()
        if moved_home:
            homes.insert(0, Path(moved_home))
    folders = []
    for folder in (*homes, platformdirs.user_config_path("LM Studio", appauthor=False, roaming=True)):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            folders.append(Path(json.loads((folder / "settings.json").read_bytes())["downloadsFolder"]))
    return _existing([*folders, *(folder / "models" for folder in homes)])


def ollama_folders() -> list[Path]:
    """List Ollama's stores. The one that is likeliest to be in use comes first."""
    named = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    moved = [*_ollama_app_folders(), *_ollama_service_folders()]
    if named:
        return _existing([Path(named).absolute(), *moved, *_SERVICE_STORES])
    return _existing([*moved, Path.home() / ".ollama/models", *_SERVICE_STORES])


def files_under(top: Path) -> Iterator[Path]:
    """Yield every file below a folder. Links are followed, except back to a folder above or already seen."""
    real_top = top.resolve()
    seen = {real_top, *real_top.parents}
    for root, folders, names in os.walk(top, followlinks=True):
        entered = []
        for folder in sorted(folders):
            real = Path(root, folder).resolve()
            if real not in seen and not folder.startswith(_SKIPPED_FOLDERS):
                seen.add(real)
                entered.append(folder)
        folders[:] = entered
        yield from (Path(root, name) for name in sorted(names))


def _ollama_app_folders() -> list[Path]:
    """The desktop app keeps its "Model location" in a database."""
    folders = []
    for home in (platformdirs.user_data_path("Ollama", appauthor=False), Path.home() / ".ollama"):
        database = home / "db.sqlite"
        if not os.access(database, os.R_OK):
            continue
        address = f"{database.absolute().as_uri()}?mode=ro"
        with (
            contextlib.suppress(sqlite3.Error, TypeError),
            contextlib.closing(sqlite3.connect(address, timeout=0.2, uri=True)) as connection,
        ):
            folders += [Path(folder) for (folder,) in connection.execute("SELECT models FROM settings")]
    return folders


def _ollama_service_folders() -> list[Path]:
    """On Linux the variable is set in the service's unit, where the last assignment holds."""
    folders = []
    for unit in (_SYSTEMD / "ollama.service", *sorted(_SYSTEMD.glob("ollama.service.d/*.conf"))):
        with contextlib.suppress(OSError, ValueError):
            for line in unit.read_text("utf-8").splitlines():
                key, _, assignments = line.partition("=")
                if key.strip() == "Environment":
                    variables = (assignment.partition("=") for assignment in shlex.split(assignments))
                    folders += [Path(value) for name, _, value in variables if name == "OLLAMA_MODELS"]
    return folders[-1:]


def _existing(folders: list[Path]) -> list[Path]:
    """An empty setting must not stand for the current folder."""
    return [folder for folder in dict.fromkeys(folders) if folder.is_absolute() and folder.is_dir()]
