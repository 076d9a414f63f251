"""llama.cpp's grammar sampler, as a state that is copied instead of changed."""

import contextlib
import os
import re
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from ..base.errors import SpecdecError, gist
from ..engine.protocols import Mask
from ..engine.sampling import Tokens
from .library import api, log, native_call
from .sampler import apply_sampler
from .tokenizer import Tokenizer

_STDERR = 2
_ONE_AT_A_TIME = threading.Lock()


class GrammarSampler:
    def __init__(self, handle: Any, tokenizer: Tokenizer) -> None:
        self._handle, self._tokenizer = handle, tokenizer
        weakref.finalize(self, api.llama_sampler_free, handle)

    @staticmethod
    def parse(tokenizer: Tokenizer, grammar: str) -> "GrammarSampler":
        if (
            not grammar.strip() or "\0" in grammar
        ):  # llama.cpp would take it as no grammar, or as a shorter one
            raise SpecdecError("the grammar is not valid GBNF: it needs a rule named root, and no NUL")
        with native_call(), _ONE_AT_A_TIME, _captured_stderr() as printed:
            handle = api.llama_sampler_init_grammar(
                tokenizer.handle, grammar.encode(errors="replace"), b"root"
            )
        if not handle:
            complaint = re.search(r"error parsing grammar: (.*)", printed.result().decode(errors="replace"))
            raise SpecdecError(
                f"the grammar is not valid GBNF: {gist(complaint[1] if complaint else log.reason())}"
            )
        return GrammarSampler(handle, tokenizer)

    def allows(self, tokens: Sequence[int] | Tokens) -> Mask:
        candidates = apply_sampler(
            self._handle, np.asarray(tokens, np.intp), np.zeros(len(tokens), np.float32)
        )
        return np.asarray(candidates["logit"] == 0)

    def after(self, token: int) -> "GrammarSampler":
        if not self.allows([token])[0]:  # llama.cpp would end the process
            raise SpecdecError("a token broke the grammar, which is a fault in specdec; please report it")
        copy = GrammarSampler(api.llama_sampler_clone(self._handle), self._tokenizer)
        api.llama_sampler_accept(copy._handle, token)
        return copy


@contextlib.contextmanager
def _captured_stderr() -> Iterator[Future[bytes]]:
    """The parser bypasses llama.cpp's log, and prints its complaint with the whole grammar after it."""
    saved, (reading, writing) = os.dup(_STDERR), os.pipe()
    with os.fdopen(reading, "rb") as pipe, ThreadPoolExecutor(1) as reader:
        os.dup2(writing, _STDERR)
        os.close(writing)
        try:
            yield reader.submit(pipe.read)
        finally:
            os.dup2(saved, _STDERR)
            os.close(saved)
