"""Ollama's store. A manifest for each name lists layers, which are blobs named by their hash."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import SpecdecError
from .modelfile import Modelfile

STORE = "Ollama"
_LAYER_TYPE = "application/vnd.ollama.image."
_DIGEST = re.compile(r"\w+[:-]\w+")
_IMPLIED_PREFIX = re.compile(r"^([^/]+/library/|registry\.ollama\.ai/)")


class Layer(NamedTuple):
    kind: str
    blob: Path
    origin: str  # the model that it was inherited from, or the file that it was made from


class Manifest(NamedTuple):
    name: str  # as `ollama list` prints it
    weights: Layer
    layers: tuple[Layer, ...]
    config: Path | None

    def read_modelfile(self) -> Modelfile:
        last = {layer.kind: layer for layer in self.layers}  # Of several layers of a kind, the last holds.
        template = last.get("template") or last.get("prompt")
        if self.config and self._json(self.config, dict).get("renderer"):
            template = None  # Ollama then has code for the model's own format, and ignores the template.
        system = self._text(last["system"].blob) if "system" in last else ""
        messages = self._json(last["messages"].blob, list) if "messages" in last else []
        if not all(map(_is_message, messages)):
            raise self._damaged(last["messages"].blob, "it holds no list of messages")
        is_derived = bool(self.weights.origin) and "sha256" not in self.weights.origin
        return Modelfile(
            name=self.name,
            system=system,
            messages=tuple(messages),
            parameters=self._json(last["params"].blob, dict) if "params" in last else {},
            template=self._text(template.blob) if template else None,
            has_new_template=bool(template and is_derived and not template.origin),
            adapters=tuple(layer.blob for layer in self.layers if layer.kind == "adapter"),
            draft=last["draft"].blob if "draft" in last else None,
        )

    def _text(self, blob: Path) -> str:
        try:
            return blob.read_bytes().decode()
        except OSError as error:
            raise self._damaged(blob, str(error.strerror)) from None
        except UnicodeDecodeError:
            raise self._damaged(blob, "it is not UTF-8") from None

    def _json[T](self, blob: Path, kind: type[T]) -> T:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(self._text(blob))
            if isinstance(value, kind):
                return value
        raise self._damaged(blob, "it is not the JSON that Ollama writes")

    def _damaged(self, blob: Path, reason: str) -> SpecdecError:
        return SpecdecError(
            f"a part of the Modelfile of {self.name}, {blob}, cannot be read ({reason})",
            "pull or create the model again",
        )


def manifests(store: Path) -> Iterator[Manifest]:
    """Yield the manifests, which lie at HOST/NAMESPACE/MODEL/TAG. Those of cloud models are left out."""
    for path in sorted(store.glob("manifests/*/*/*/*")):
        # Not every file there is a manifest.
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            if path.is_file():
                yield _read_manifest(store, path)


def _read_manifest(store: Path, path: Path) -> Manifest:
    content = json.loads(path.read_bytes())
    layers = tuple(
        Layer(entry["mediaType"].removeprefix(_LAYER_TYPE), _blob(store, entry), str(entry.get("from") or ""))
        for entry in content["layers"]
    )
    weights = [layer for layer in layers if layer.kind == "model"][-1]
    config = _blob(store, content["config"]) if content.get("config", {}).get("digest") else None
    if config and not config.exists():  # Nothing that a user wrote is lost with it.
        config = None
    model = _IMPLIED_PREFIX.sub("", path.parent.relative_to(store / "manifests").as_posix())
    return Manifest(f"{model}:{path.name}", weights, layers, config)


def _blob(store: Path, entry: dict[str, Any]) -> Path:
    if not _DIGEST.fullmatch(entry["digest"]):
        raise ValueError("not a digest")
    return store / "blobs" / str(entry["digest"]).replace(":", "-")


def _is_message(message: object) -> bool:
    match message:
        case {"role": str(role), "content": str()}:
            return bool(role)
    return False
