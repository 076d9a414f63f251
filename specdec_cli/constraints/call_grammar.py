"""The grammar of a model's calls: the fixed text around them, and each tool's arguments."""

from collections.abc import Mapping

from ..llama.binding.tokenizer import Tokenizer
from ..text.calls.format import CallFormat
from ..text.calls.variants import Json, Variants
from .argument_grammar import ArgumentGrammar, Endings
from .call_exits import Exits
from .keywords import RULES
from .lark import Rules, one_of, too_complex
from .standalone import Cutter

# JSON arguments under any other keyword are held to the schema as a whole, and so come in its order.
_PLAIN_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}


def call_grammar(
    call_format: CallFormat, schemas: Mapping[str, Variants], tokenizer: Tokenizer, begun: str
) -> str:
    """Return the grammar in Lark. `begun` is the start of the opening that the model has written by then."""
    rules = Rules(call_format.fixed_text, tokenizer)
    notation = call_format.notation
    arguments = {name: rules.new_name() for name in schemas}
    exits = Exits(rules, call_format, arguments)
    endings = Endings(exits.after(notation.empty), exits.after(notation.last))
    after_whole_json = exits.after("")
    cutter = Cutter()
    for name, document in schemas.items():
        tool = ArgumentGrammar(rules, notation, document, cutter, exits)
        if notation.is_json and (cutter.is_spent or not _is_plain(document.root)):
            choices = [f"{tool.as_json(document.root)} {after_whole_json}"]
        else:
            try:
                choices = [tool.members(variant, endings) for variant in document.of(document.root)]
            except RecursionError:
                raise too_complex() from None
        rules.define(arguments[name], choices)
    calls = []
    for heading in call_format.headings:
        if heading.opening.startswith(begun):
            calls += [
                f"{rules.fixed(heading.naming(name).removeprefix(begun))} {arguments[name]}"
                for name in schemas
            ]
    return rules.source(one_of(calls))


def _is_plain(schema: Json) -> bool:
    return bool(schema.get("properties")) and schema.keys() & RULES <= _PLAIN_KEYWORDS
