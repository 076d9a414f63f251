"""A home folder with no models in it, and an Ollama store laid out as `ollama create` lays it out."""

import hashlib
import json
from pathlib import Path

from specdec_cli.models import folders, hub


def use_private_home(home, monkeypatch):
    """Ollama's store is then `home / "ollama"`."""
    for name in ("HOME", "USERPROFILE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("LLAMA_CACHE", str(home / "llama"))
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "ollama"))
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(folders, "_SYSTEMD", home / "systemd")
    monkeypatch.setattr(folders, "_SERVICE_STORES", ())


def add_to_ollama(store, name, weights, base=None, config=None, **layers):
    """`layers` are text or JSON, by their kind. `base` names the model that this one is made from."""
    entries = [_entry(store, "model", Path(weights).read_bytes()) | ({"from": base} if base else {})]
    for kind, content in layers.items():
        text = content if isinstance(content, str) else json.dumps(content)
        entries.append(_entry(store, kind, text.encode()))
    manifest = {"config": _entry(store, "config", json.dumps(config or {}).encode()), "layers": entries}
    model, _, tag = name.partition(":")
    folder = store / "manifests" / (model if "/" in model else f"registry.ollama.ai/library/{model}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / (tag or "latest")).write_text(json.dumps(manifest))
    return name


def blob_of(store, content):
    return store / "blobs" / f"sha256-{hashlib.sha256(content).hexdigest()}"


def _entry(store, kind, content):
    blob = blob_of(store, content)
    if not blob.exists():
        blob.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(content)
    return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": blob.name.replace("-", ":")}
