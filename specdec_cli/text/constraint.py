"""JSON Schemas and GBNF grammars as masks over the vocabulary, through llguidance."""

import json
from collections.abc import Mapping
from typing import Any

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import gbnf_to_lark

from ..engine.protocols import Mask
from ..errors import SpecdecError
from ..llama.tokenizer import Tokenizer

# Fixed spacing cannot trap a model in endless blanks, and makes punctuation and keys free guesses.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def compile_schema(schema: str | Mapping[str, Any]) -> str:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps({} if parsed is True else parsed)
        grammar = llguidance.LLMatcher.grammar_from_json_schema(text, _JSON_STYLE)
    except (ValueError, RecursionError) as error:
        raise SpecdecError(f"the schema is not a JSON object: {error}") from None
    return _validated(grammar, "schema")


def compile_grammar(gbnf: str) -> str:
    try:
        lark = gbnf_to_lark(gbnf)
    except Exception as error:  # its parser raises the base class
        raise SpecdecError(f"the grammar is not valid GBNF: {_one_line(str(error))}") from None
    return _validated(llguidance.LLMatcher.grammar_from_lark(lark), "grammar")


class Vocabulary:
    """A tokenizer as llguidance wants it. Building it takes a moment, so a session keeps it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        pieces = [tokenizer.piece(token) for token in range(tokenizer.size)]
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        ends = [token for token in range(tokenizer.size) if tokenizer.ends_reply(token)]
        if not ends:
            raise SpecdecError("the model has no end-of-text token, so it cannot finish a constrained answer")
        self.tokens = [piece or tokenizer.piece(token, control=True) for token, piece in enumerate(pieces)]
        self.eos_token_id, self.bos_token_id = ends[0], tokenizer.bos
        self.native = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=ends)

    def __call__(self, text: bytes) -> list[int]:
        """Tokenise a fragment. Where that adds a space in front, put a line break there to take it."""
        tokens = self._tokenizer.encode(text.decode(), control=False)
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        skipped = len(self._tokenizer.encode("\n", control=False))
        return self._tokenizer.encode("\n" + text.decode(), control=False)[skipped:]


class GrammarConstraint:
    """The engine's `Constraint`, for one reply."""

    def __init__(self, grammar: str, vocabulary: Vocabulary) -> None:
        self._size = len(vocabulary.tokens)
        self._matchers: dict[tuple[int, ...], Any] = {
            (): llguidance.LLMatcher(vocabulary.native, grammar, log_level=0)
        }
        self._masks: dict[tuple[int, ...], Mask] = {}

    @property
    def complete(self) -> bool:
        return bool(self._matcher(()).is_accepting())

    def allowed(self, path: tuple[int, ...]) -> Mask:
        if path not in self._masks:
            matcher = self._matcher(path)
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            if matcher.is_error() and not path:
                raise SpecdecError(
                    f"the constraint cannot go on: {_one_line(matcher.get_error())}; simplify it"
                )
            self._masks[path] = np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)
        return self._masks[path]

    def forced(self, path: tuple[int, ...]) -> list[int]:
        return list(self._matcher(path).deep_copy().compute_ff_tokens())

    def advance(self, token: int) -> None:
        matcher = self._matcher(())
        matcher.consume_token(token)
        self._matchers, self._masks = {(): matcher}, {}

    def _matcher(self, path: tuple[int, ...]) -> Any:
        """Guesses work on copies, so that they leave no trace in the reply's own matcher."""
        if path not in self._matchers:
            self._matchers[path] = self._matcher(path[:-1]).deep_copy()
            self._matchers[path].consume_token(path[-1])
        return self._matchers[path]


def _validated(grammar: str, kind: str) -> str:
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        raise SpecdecError(f"the {kind} cannot be used: {_one_line(messages[0])}")
    return grammar


def _one_line(message: str) -> str:
    return " ".join(message.split())[:300]
