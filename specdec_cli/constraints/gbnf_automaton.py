"""A grammar as an automaton over bytes, built as far as the text needs it.

A state is the set of parser stacks that the text so far may have led to, as in llama.cpp. Its sampler follows
each stack separately and cannot be stopped, so a grammar of one line can keep it busy without end. Here equal
stacks merge after every byte, each transition is worked out once, and the work is counted.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from .gbnf_syntax import Repeat, Rule, Sequence, Symbol, Terminal

MAX_STEPS = 300_000  # for one question, which is one call of a matcher
_MAX_REMEMBERED = 500_000  # steps whose results are kept, which bounds memory
# For each kind of lead byte in UTF-8: its values, the bytes that follow it, and the code points so spelt.
_LEAD_BYTES = (
    (range(0xC0, 0xE0), 1, 0x80, 0x7FF),
    (range(0xE0, 0xF0), 2, 0x800, 0xFFFF),
    (range(0xF0, 0xF8), 3, 0x10000, 0x10FFFF),
)
_CONTINUATION_BYTES = range(0x80, 0xC0)
_SURROGATES = range(0xD800, 0xE000)


class TooMuchWork(Exception):
    """The text can be read in so many ways that one question passed `MAX_STEPS`."""


class _PartialCharacter(NamedTuple):
    """A character of which some bytes have been read."""

    terminal: Terminal
    bits: int
    missing: int  # bytes
    lowest: int  # A code point outside these bounds would have another lead byte.
    highest: int

    def is_possible(self) -> bool:
        """Whether the missing bytes could make it a character that the terminal has."""
        span = 1 << 6 * self.missing
        first = max(self.bits * span, self.lowest)
        last = min((self.bits + 1) * span - 1, self.highest)
        return first <= last and first not in _SURROGATES and self.terminal.has_any(first, last)


type _Awaited = Terminal | _PartialCharacter


@dataclass(eq=False, repr=False, slots=True)
class _Stack:
    """What must still be read, from the top down. Equal stacks are one object, and None is the empty one."""

    top: Symbol | _PartialCharacter
    below: _Stack | None


type _Following = State | None


class State(dict[int, _Following]):
    """Maps a byte to the state after it, or to None if it is not allowed."""

    def __init__(self, automaton: Automaton, stacks: Iterable[_Stack | None]) -> None:
        self.complete = False
        self._automaton = automaton
        self._after_character: dict[_Awaited, list[_Stack | None]] = {}
        self._after_token: dict[Terminal, list[_Stack | None]] = {}
        self._by_matches: dict[tuple[_Awaited, ...], State | None] = {}
        for stack in stacks:
            if stack is None:
                self.complete = True
            elif isinstance(stack.top, Terminal) and stack.top.of_tokens:
                self._after_token.setdefault(stack.top, []).append(stack.below)
            else:
                assert isinstance(stack.top, Terminal | _PartialCharacter)
                self._after_character.setdefault(stack.top, []).append(stack.below)
        self.awaits_token = bool(self._after_token)

    def __missing__(self, byte: int) -> State | None:
        self._automaton.spend(1 + len(self._after_character) // 8)  # A comparison is a small step.
        following = self._after_ascii(byte) if 0 < byte < 128 else self._after_non_ascii(byte)
        self[byte] = following
        return following

    @cached_property
    def next_bytes(self) -> list[int]:
        """The bytes that may come next."""
        self._automaton.spend(16 * len(self._after_character))
        possible = {byte for top in self._after_character for byte in _possible_bytes(top)}
        return sorted(possible)

    def after_text(self, text: bytes) -> State | None:
        state = self
        for byte in text:
            following = state[byte]
            if following is None:
                return None
            state = following
        return state

    def takes_token(self, token: int) -> bool:
        self._automaton.spend(len(self._after_token) // 8)
        return any(terminal.has_any(token, token) for terminal in self._after_token)

    def after_token(self, token: int, as_text: State | None) -> State | None:
        """Return the state after a token, read by its id and as text. `as_text` is where its text leads."""
        stacks: list[_Stack | None] = []
        for terminal, below in self._after_token.items():
            if terminal.has_any(token, token):
                stacks += below
        if not stacks:
            return as_text
        if as_text is not None:
            stacks += as_text._stacks()
        return self._automaton.state(stacks)

    def forget(self) -> None:
        self.clear()
        self._by_matches.clear()

    def _stacks(self) -> list[_Stack | None]:
        groups = (*self._after_character.items(), *self._after_token.items())
        stacks: list[_Stack | None] = [None] if self.complete else []
        return stacks + [self._automaton.push(top, stack) for top, below in groups for stack in below]

    def _after_ascii(self, byte: int) -> State | None:
        matches = tuple(
            top for top in self._after_character if isinstance(top, Terminal) and top.has_any(byte, byte)
        )
        if matches not in self._by_matches:
            stacks = [stack for top in matches for stack in self._after_character[top]]
            self._by_matches[matches] = self._automaton.state(stacks)
        return self._by_matches[matches]

    def _after_non_ascii(self, byte: int) -> State | None:
        stacks: list[_Stack | None] = []
        for top, below in self._after_character.items():
            part = _with_byte(top, byte)
            if part is None or not part.is_possible():
                continue
            if part.missing:
                self._automaton.spend(len(below))
                stacks += (self._automaton.push(part, stack) for stack in below)
            else:
                stacks += below
        return self._automaton.state(stacks)


def _possible_bytes(top: _Awaited) -> list[int]:
    if isinstance(top, Terminal):
        return _first_bytes(top)
    return [byte for byte in _CONTINUATION_BYTES if _takes_byte(top, byte)]


@lru_cache(maxsize=4096)
def _first_bytes(terminal: Terminal) -> list[int]:
    found = [byte for byte in range(1, 0x80) if terminal.has_any(byte, byte)]
    for values, _, lowest, highest in _LEAD_BYTES:
        if terminal.has_any(lowest, highest):
            found += (byte for byte in values if _takes_byte(terminal, byte))
    return found


def _takes_byte(top: _Awaited, byte: int) -> bool:
    part = _with_byte(top, byte)
    return part is not None and part.is_possible()


def _with_byte(top: _Awaited, byte: int) -> _PartialCharacter | None:
    if isinstance(top, _PartialCharacter):
        if byte not in _CONTINUATION_BYTES:
            return None
        bits = top.bits << 6 | byte & 0x3F
        return _PartialCharacter(top.terminal, bits, top.missing - 1, top.lowest, top.highest)
    for values, missing, lowest, highest in _LEAD_BYTES:
        if byte in values:
            return _PartialCharacter(top, byte - values.start, missing, lowest, highest)
    return None


class Automaton:
    """Builds and remembers the states of one grammar. Neither it nor its states are thread-safe."""

    def __init__(self) -> None:
        self._stacks: dict[tuple[Symbol | _PartialCharacter, _Stack | None], _Stack] = {}
        self._states: dict[frozenset[_Stack | None], State] = {}
        self._kept_start: State | None = None
        self._steps = 0
        self._remembered = 0

    def start(self, root: Rule) -> State:
        self._kept_start = self.state([self.push(root, None)])
        assert self._kept_start is not None
        return self._kept_start

    def begin_question(self) -> None:
        """Start a new count of steps, and forget all transitions if too many are remembered."""
        self._remembered += self._steps
        self._steps = 0
        if self._remembered > _MAX_REMEMBERED:
            for state in (self._kept_start, *self._states.values()):
                if state is not None:
                    state.forget()
            self._stacks.clear()
            self._states.clear()
            self._remembered = 0

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise TooMuchWork

    def push(self, top: Symbol | _PartialCharacter, below: _Stack | None) -> _Stack:
        stack = self._stacks.get((top, below))
        if stack is None:
            stack = _Stack(top, below)
            self._stacks[top, below] = stack
        return stack

    def state(self, stacks: list[_Stack | None]) -> State | None:
        if not stacks:
            return None
        self.spend(len(stacks))
        key = frozenset(stacks)
        if key not in self._states:
            self._states[key] = State(self, self._expanded(key))
        return self._states[key]

    def _expanded(self, stacks: Iterable[_Stack | None]) -> list[_Stack | None]:
        """Return the stacks that these lead to without reading. Each is empty or has a terminal on top."""
        pending = list(stacks)
        seen = set()
        expanded = []
        while pending:
            self.spend(1)
            stack = pending.pop()
            if stack in seen:
                continue
            seen.add(stack)
            if stack is None or isinstance(stack.top, Terminal | _PartialCharacter):
                expanded.append(stack)
            else:
                pending += self._unfolded(stack.top, stack.below)
        return expanded

    def _unfolded(self, top: Rule | Sequence | Repeat, below: _Stack | None) -> list[_Stack | None]:
        if isinstance(top, Sequence):
            return [self._push_sequence(top, below)]
        if isinstance(top, Rule):
            return [self._push_sequence(alternative, below) for alternative in top.factored]
        stacks: list[_Stack | None] = [] if top.least else [below]
        if top.most != 0:
            most = None if top.most is None else top.most - 1
            rest = below if most == 0 else self.push(Repeat(top.item, max(top.least - 1, 0), most), below)
            stacks.append(self.push(top.item, rest))
        return stacks

    def _push_sequence(self, sequence: Sequence | None, below: _Stack | None) -> _Stack | None:
        if sequence is None:
            return below
        return self.push(sequence.first, self.push(sequence.rest, below) if sequence.rest else below)
