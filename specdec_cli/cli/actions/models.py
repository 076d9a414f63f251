"""The work of `specdec models`."""

from ...base import storage
from ...base.machine import readable_size
from ...loading.finding import find_files, run_command
from ...models.choice import is_worth_a_draft
from ...models.discovery import Found, examine, places, rank_drafts
from ...models.file import ModelFile
from ...models.reference import DEFAULT_DRAFT
from ..terminal.console import print_json, reporting, say
from ..terminal.tables import print_command, print_line


def list_models(target: str | None, as_json: bool) -> None:
    if target:
        with reporting() as reporter:
            file = find_files(target, [], reporter)[0]
        found = rank_drafts(examine(places(file.path.parent)), file)
    else:
        found = examine(places())
    cache = _cache_bytes()
    if as_json:
        models = [_record(model) for model in found]
        print_json({"models": models, "cache": {"path": str(storage.cache_root()), "bytes": cache}})
        return
    if target:
        usable = [model for model in found if not model.problem]
        _print_verdict(file, usable[0] if usable else None)
    elif not found:
        say("No GGUF models were found.")
    for model in found:
        facts = [readable_size(model.file.size), model.file.architecture] if model.file else []
        print_line(model.name, "dim" if model.problem else "bold")
        print_line("  " + " · ".join([*facts, model.store]), "dim")
        if not target and model.name != str(model.path):
            print_line(f"  {model.path}", "dim")
        if model.problem:
            print_line(f"  not usable: {model.problem}", "yellow")
    held = ", ".join(f"{section} {readable_size(size)}" for section, size in cache.items())
    say(f"specdec's cache, {storage.cache_root()}: {held}. --clear-cache empties it.")


def _cache_bytes() -> dict[str, int]:
    """The size of each section of specdec's cache."""
    sizes = dict.fromkeys(storage.SECTIONS, 0)
    for path in storage.cached_files():
        if path.parent.name in sizes:
            sizes[path.parent.name] += path.stat().st_size
    return sizes


def _print_verdict(target: ModelFile, best: Found | None) -> None:
    if best:
        print_line("The likeliest draft for it on this machine is the first below.")
        print_command(run_command(target, "--draft", best.name))
    elif is_worth_a_draft(target) and not target.has_head:
        print_line("No draft for it is on this machine, and this command fetches a small one.")
        print_command(run_command(target, "--draft", DEFAULT_DRAFT))
    else:
        print_line("No draft for it is on this machine, and it runs without one.")
        print_command(run_command(target))
    print_line("")


def clear_cache(as_json: bool) -> None:
    freed = 0
    for path in storage.cached_files():
        freed += path.lstat().st_size
        path.unlink()
    if as_json:
        print_json({"freed_bytes": freed})
    else:
        say(f"Freed {readable_size(freed)} in {storage.cache_root()}.")


def _record(found: Found) -> dict[str, object]:
    return {
        "name": found.name,
        "path": str(found.path),
        "store": found.store,
        "architecture": found.file and found.file.architecture,
        "bytes": found.file and found.file.size,
        "problem": found.problem,
    }
