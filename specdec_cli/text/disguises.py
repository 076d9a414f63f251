"""Keeping a user's text from being read as the tokens that structure a conversation.

While the chat template runs, each spelling of such a token in a request is swapped for a random word, its
disguise. Any spelling in the result is then the template's own, and the disguised ones are tokenised as text.
"""

import re
import uuid
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from ..llama.binding.tokenizer import Tokenizer
from .messages import split_at
from .sections import specials_in, tokens_of


class Disguises:
    """The disguises of one request. `is_structural` says which special tokens need one."""

    def __init__(self, tokenizer: Tokenizer, is_structural: Callable[[str, int], bool]) -> None:
        self._tokenizer = tokenizer
        self._is_structural = is_structural
        self._structural_in = cache(self._find_structural)  # Keys and roles come again in every message.
        self._tokens: dict[str, int] = {}  # the disguised tokens, by their spellings
        self._spellings: dict[int, str] = {}
        self._word = "d" + uuid.uuid4().hex[:15]

    def put_on(self, value: Any, spared: str = "") -> Any:
        """Return a copy of JSON-like data with the spellings disguised, except those found in `spared`."""
        if isinstance(value, Mapping):
            return {self.put_on(key): self.put_on(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.put_on(item) for item in value]
        if not isinstance(value, str):
            return value
        structural = self._structural_in(value)
        found = {spelling: token for spelling, token in structural.items() if spelling not in spared}
        if not found:
            return value
        self._tokens.update(found)
        self._spellings.update({token: spelling for spelling, token in found.items()})
        pieces = split_at(value, found)
        pieces[1::2] = [f"{self._word}{found[spelling]}x" for spelling in pieces[1::2]]
        return "".join(pieces)

    def take_off(self, text: str) -> str:
        return "".join(self._split(text))

    def tokenise(self, rendered: str) -> list[int]:
        """Return the tokens of a prompt, in which only undisguised spellings become special tokens."""
        if not self._tokens:
            return tokens_of(self._tokenizer, rendered, control=True)
        specials = specials_in(self._tokenizer, rendered)
        tokens: list[int] = []
        for index, piece in enumerate(split_at(rendered, specials)):
            if index % 2 == 1:
                tokens.append(specials[piece])
            elif tokens and self._tokenizer.swallows_space_after(tokens[-1]):
                tokens += self._tokenise_as_text(piece.lstrip())
            else:
                tokens += self._tokenise_as_text(piece)
        return tokens

    def _tokenise_as_text(self, disguised: str) -> list[int]:
        # llama.cpp can be told to ignore control tokens, but it always matches the other special tokens.
        # So the text is cut in the spelling of each of those, and the runs are tokenised separately.
        runs: list[list[str]] = [[]]
        for index, piece in enumerate(self._split(disguised)):
            if index % 2 == 1 and not self._tokenizer.is_control(self._tokens[piece]):
                runs[-1].append(piece[:-1])
                runs.append([piece[-1]])
            else:
                runs[-1].append(piece)
        tokens = tokens_of(self._tokenizer, "".join(runs[0]), control=False)
        for run in runs[1:]:
            tokens += self._tokenizer.encode_continuation("".join(run))
        return tokens

    def _split(self, text: str) -> list[str]:
        """Return the text in pieces, with the spellings of the disguised tokens at the odd indices."""
        pieces = re.split(rf"{self._word}(\d+)x", text)
        pieces[1::2] = [self._spellings[int(token)] for token in pieces[1::2]]
        return pieces

    def _find_structural(self, text: str) -> dict[str, int]:
        specials = specials_in(self._tokenizer, text).items()
        return {spelling: token for spelling, token in specials if self._is_structural(spelling, token)}
