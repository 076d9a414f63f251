"""`specdec models`."""

from ..base import storage
from ..base.machine import readable_size
from ..loading.pair import find_files
from ..models.discovery import Found, find_models, rank_drafts
from .console import print_json, reporting, say
from .tables import print_line


def list_models(target: str | None, as_json: bool) -> None:
    if target:
        with reporting() as reporter:
            file = find_files(target, [], reporter)[0]
        found = rank_drafts(find_models(file.path.parent), file)
    else:
        found = find_models()
    cache = {
        section: sum(path.stat().st_size for path in storage.cached_files() if path.parent.name == section)
        for section in storage.SECTIONS
    }
    if as_json:
        models = [_record(each) for each in found]
        print_json({"models": models, "cache": {"path": str(storage.cache_root()), "bytes": cache}})
        return
    for each in found:
        # Each path has a line of its own, unfolded, so that it can be copied into --target or --draft.
        facts = [readable_size(each.file.size), each.file.architecture] if each.file else []
        print_line(" · ".join([each.name, *facts, each.store]), "dim" if each.problem else "bold")
        print_line(f"  {each.path}", "dim" if each.problem else "")
        if each.problem:
            print_line(f"  not usable: {each.problem}", "yellow")
    if not any(each.problem is None for each in found):
        no_draft = "No draft for it is here; try the smallest model of its family."
        say(no_draft if target else "No GGUF models were found.")
    held = ", ".join(f"{section} {readable_size(size)}" for section, size in cache.items())
    say(f"specdec's cache, {storage.cache_root()}: {held}. --clear-cache empties it.")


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
