"""`specdec models`."""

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
    cache = {
        section: sum(path.stat().st_size for path in storage.cached_files() if path.parent.name == section)
        for section in storage.SECTIONS
    }
    if as_json:
        models = [_record(each) for each in found]
        print_json({"models": models, "cache": {"path": str(storage.cache_root()), "bytes": cache}})
        return
    if target:
        _print_verdict(file, next((each for each in found if not each.problem), None))
    elif not found:
        say("No GGUF models were found.")
    for each in found:
        facts = [readable_size(each.file.size), each.file.architecture] if each.file else []
        print_line(each.name, "dim" if each.problem else "bold")
        print_line("  " + " · ".join([*facts, each.store]), "dim")
        if not target and each.name != str(each.path):
            print_line(f"  {each.path}", "dim")
        if each.problem:
            print_line(f"  not usable: {each.problem}", "yellow")
    held = ", ".join(f"{section} {readable_size(size)}" for section, size in cache.items())
    say(f"specdec's cache, {storage.cache_root()}: {held}. --clear-cache empties it.")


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
