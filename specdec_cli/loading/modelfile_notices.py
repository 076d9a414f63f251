"""Naming the parts of a Modelfile that specdec does not use."""

import contextlib
import re
from collections.abc import Iterator

from ..base.errors import SpecdecError
from ..models.file import ModelFile
lazy from ..text.template import ChatTemplate

_ACTION = re.compile(r"\{\{-?\s*(.*?)\s*-?\}\}", re.DOTALL)
_WORD = re.compile(r"\w+")
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"|`([^`]*)`')
_ESCAPE = re.compile(r"\\.")
# Ollama words these parts of a stock template in its own way, and the model's own wording serves as well.
_FEATURE = re.compile(r'Tool|"tool"|Think|Suffix')
_ROLES = {"system", "user", "assistant", "tool"}


def unused_parts(file: ModelFile) -> Iterator[str]:
    """Yield a sentence for each part of the model's Modelfile that has no effect."""
    modelfile = file.modelfile
    if parameters := modelfile.unused_parameters:
        yield f"These parameters of {modelfile.name} are not used: {', '.join(parameters)}."
    if modelfile.draft:
        yield f"The DRAFT of {modelfile.name} is used only if you name it as the draft: {modelfile.draft}"
    if difference := _template_difference(file):
        yield f"The TEMPLATE of {modelfile.name} is not used, as specdec runs no Go templates; {difference}."


def _template_difference(file: ModelFile) -> str | None:
    """How a chat differs without the Modelfile's template, or None if that only restates the GGUF's."""
    modelfile = file.modelfile
    if modelfile.template is None or not file.chat_template:  # With no template, a chat is refused.
        return None
    words = _written_words(modelfile.template) - _ROLES
    has_own_words = not words or any(word not in file.chat_template for word in words)
    drops_system = ".System" not in modelfile.template and ".Messages" not in modelfile.template
    if modelfile.has_new_template or has_own_words or drops_system:
        return "the GGUF's own chat template stands in for it"
    if not modelfile.system and _default_system_words(file.chat_template) - words:
        return "the GGUF's own chat template adds a system message where you give none"
    return None


def _written_words(go_template: str) -> set[str]:
    """The words that a Go template can write into a chat without tools, thinking or a suffix."""
    written = []
    in_feature: list[bool] = []  # For each open block, whether its branch serves only such a feature.
    for index, part in enumerate(_ACTION.split(go_template)):
        if index % 2 == 0:  # Literal text and actions alternate.
            text = part
        elif part.startswith(("if", "range", "with", "else", "end")):
            if part.startswith(("else", "end")):
                del in_feature[-1:]
            if not part.startswith("end"):
                in_feature.append(bool(_FEATURE.search(part)) and ".System" not in part)
            continue
        else:
            strings = " ".join(quoted or raw for quoted, raw in _QUOTED.findall(part))
            text = _ESCAPE.sub(" ", strings)
        if not any(in_feature):
            written.append(text)
    return set(_WORD.findall(" ".join(written)))


def _default_system_words(jinja_template: str) -> set[str]:
    """The words that a Jinja template writes only into a conversation without a system message."""
    question = {"role": "user", "content": "?"}
    with contextlib.suppress(SpecdecError):  # A request will meet the same error, and report it.
        template = ChatTemplate(jinja_template, "", "")
        without = template.render([question], False)
        with_system = template.render([{"role": "system", "content": "!"}, question], False)
        return set(_WORD.findall(without)) - set(_WORD.findall(with_system))
    return set()
