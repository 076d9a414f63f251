"""Reading a grammar in llama.cpp's GBNF."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, NoReturn

from ..base.errors import SpecdecError
from ..llama.binding.tokenizer import Tokenizer

MAX_CHARACTERS = 500_000
MAX_DEPTH = 256  # of parentheses, and of rules that each begin with the next

_BLANKS = re.compile(r"(?:[ \t]|#[^\r\n]*)*+")
_BLANKS_AND_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*+")
_NAME = re.compile(r"[a-zA-Z0-9-]+")
_COUNT = re.compile(r"[0-9]{1,18}")
_CHARACTER = re.compile(r'[^\\]|\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]-])')
_TOKEN_TEXT = re.compile(r"<[^>]*>")
_CONTROL_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

type Range = tuple[int, int]  # Both ends are included.


class Terminal:
    """A set of code points, or of token ids. An inverted one has all that its ranges leave out."""

    def __init__(self, ranges: Iterable[Range], inverted: bool = False, of_tokens: bool = False) -> None:
        self.inverted = inverted
        self.of_tokens = of_tokens
        self._edges: list[int] = []  # Where each range starts, and where the gap after it starts.
        for first, last in sorted(ranges):
            if self._edges and first <= self._edges[-1]:
                self._edges[-1] = max(self._edges[-1], last + 1)
            elif first <= last:
                self._edges += (first, last + 1)

    def has_any(self, first: int, last: int) -> bool:
        edges_before = bisect_right(self._edges, first)
        in_a_range = edges_before % 2 == 1
        return in_a_range != self.inverted or bisect_right(self._edges, last) > edges_before


@dataclass(eq=False, repr=False)
class Rule:
    name: str
    alternatives: list[Sequence | None] = field(default_factory=list)  # None is the empty sequence.

    @cached_property
    def factored(self) -> list[Sequence | None]:
        """The alternatives, with those that begin alike joined. A list of words is then read as a trie."""
        rests: dict[Symbol, list[Sequence | None]] = {}
        for alternative in filter(None, self.alternatives):
            rests.setdefault(alternative.first, []).append(alternative.rest)
        joined: list[Sequence | None] = [None] if None in self.alternatives else []
        for first, after in rests.items():
            rest = after[0] if len(after) == 1 else Sequence(Rule(self.name, after), None)
            joined.append(Sequence(first, rest))
        return joined


@dataclass(eq=False, repr=False, slots=True)
class Sequence:
    first: Symbol
    rest: Sequence | None


class Repeat(NamedTuple):
    item: Symbol
    least: int
    most: int | None


type Symbol = Terminal | Rule | Sequence | Repeat


class Grammar(NamedTuple):
    root: Rule
    named_tokens: Terminal  # These match only as tokens, never by their spelling.
    has_token_rules: bool


def parse(source: str, tokenizer: Tokenizer) -> Grammar:
    if len(source) > MAX_CHARACTERS:
        raise SpecdecError(f"the grammar is longer than the limit of {MAX_CHARACTERS:,} characters")
    parser = _Parser(source, tokenizer)
    rules = parser.read_rules()
    if "root" not in rules:
        raise _invalid("it needs a rule named root")
    for rule in rules.values():
        if not rule.alternatives:
            raise _invalid(f"the rule {rule.name:.40} is used but never defined")
    known: dict[Rule, bool | None] = {}
    for rule in (*rules.values(), *parser.groups):
        _may_be_empty(rule, known, 0)
    return Grammar(rules["root"], Terminal(parser.token_ranges), bool(parser.token_ranges))


def _may_be_empty(symbol: Symbol, known: dict[Rule, bool | None], depth: int) -> bool:
    """Whether the symbol can match no text at all. This also refuses left recursion.

    It visits all that the symbol may begin with. A rule is None in `known` while it is being visited.
    """
    while isinstance(symbol, Repeat):
        if not symbol.least:
            _may_be_empty(symbol.item, known, depth)
            return True
        symbol = symbol.item
    if not isinstance(symbol, Rule):
        return False
    if symbol not in known:
        if depth > MAX_DEPTH:
            raise SpecdecError(f"the grammar's rules are chained deeper than the limit of {MAX_DEPTH}")
        known[symbol] = None
        empty = False
        for rest in symbol.alternatives:
            while rest and _may_be_empty(rest.first, known, depth + 1):
                rest = rest.rest
            empty = empty or rest is None
        known[symbol] = empty
    answer = known[symbol]
    if answer is None:
        raise _invalid(f"the rule {symbol.name:.40} has left recursion")
    return answer


def _invalid(cause: str) -> SpecdecError:
    return SpecdecError(f"the grammar is not valid GBNF: {cause}")


class _Parser:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.groups: list[Rule] = []
        self.token_ranges: list[Range] = []
        self._source = source
        self._tokenizer = tokenizer
        self._position = 0
        self._depth = 0
        self._rule_name = ""
        self._rules: dict[str, Rule] = {}
        self._literals: dict[int, Terminal] = {}

    def read_rules(self) -> dict[str, Rule]:
        self._read(_BLANKS_AND_LINES)
        while self._position < len(self._source):
            self._rule_name = self._read(_NAME, "a rule's name")
            self._skip_blanks()
            self._expect("::=")
            self._rule(self._rule_name).alternatives = self._alternatives()
            if self._next not in ("", "\r", "\n"):
                self._fail("the end of the line")
            self._read(_BLANKS_AND_LINES)
        return self._rules

    def _rule(self, name: str) -> Rule:
        return self._rules.setdefault(name, Rule(name))

    def _alternatives(self) -> list[Sequence | None]:
        alternatives: list[Sequence | None] = []
        while not alternatives or self._take("|"):
            self._read(_BLANKS_AND_LINES)
            symbols: list[Symbol] = []
            while (item := self._item()) is not None:
                self._skip_blanks()
                while counts := self._counts():
                    item = [Repeat(self._as_one(item), *counts)]
                    self._skip_blanks()
                symbols += item
            alternatives.append(_linked(symbols))
        return alternatives

    def _item(self) -> list[Symbol] | None:
        if self._take('"'):
            return self._literal()
        if self._take("["):
            return self._character_class()
        if self._take("."):
            return [Terminal((), inverted=True)]
        if self._next in ("<", "!"):
            return [self._tokens()]
        if _NAME.match(self._next):
            return [self._rule(self._read(_NAME))]
        if not self._take("("):
            return None
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise SpecdecError(f"the grammar's parentheses are nested deeper than the limit of {MAX_DEPTH}")
        group = self._group(self._alternatives())
        self._depth -= 1
        self._expect(")")
        return [group]

    def _as_one(self, symbols: list[Symbol]) -> Symbol:
        if len(symbols) == 1 and not isinstance(symbols[0], Repeat):
            return symbols[0]
        return self._group([_linked(symbols)])

    def _group(self, alternatives: list[Sequence | None]) -> Rule:
        self.groups.append(Rule(self._rule_name, alternatives))
        return self.groups[-1]

    def _counts(self) -> tuple[int, int | None] | None:
        for mark, counts in _REPEATS.items():
            if self._take(mark):
                return counts
        if not self._take("{"):
            return None
        self._skip_blanks()
        least = self._count()
        most: int | None = least
        if self._take(","):
            self._skip_blanks()
            most = None if self._next == "}" else self._count()
        if most is not None and most < least:
            self._fail(f"a greatest count of {least} or more before this")
        self._expect("}")
        return least, most

    def _count(self) -> int:
        count = int(self._read(_COUNT, "a number"))
        self._skip_blanks()
        return count

    def _literal(self) -> list[Symbol]:
        symbols: list[Symbol] = []
        while not self._take('"'):
            code = self._code_point('a character or a closing "')
            if code not in self._literals:
                self._literals[code] = Terminal([(code, code)])
            symbols.append(self._literals[code])
        return symbols

    def _character_class(self) -> list[Symbol]:
        inverted = self._take("^")
        ranges = []
        while not self._take("]"):
            first = self._code_point("a character or a closing ]")
            is_range = not self._source.startswith("-]", self._position) and self._take("-")
            ranges.append((first, self._code_point("the end of a range") if is_range else first))
        return [Terminal(ranges, inverted)] if ranges else []

    def _code_point(self, expected: str) -> int:
        text = self._read(_CHARACTER, expected)
        if len(text) == 1:
            return ord(text)
        if len(text) == 2:
            return ord(_CONTROL_ESCAPES.get(text[1], text[1]))
        return int(text[2:], 16)

    def _tokens(self) -> Terminal:
        inverted = self._take("!")
        ranges: list[Range] = []
        if self._take("<["):
            while not ranges or self._take(","):
                first = int(self._read(_COUNT, "a token's id"))
                last = int(self._read(_COUNT, "a token's id")) if self._take("-") else first
                if last < first:
                    self._fail("a rising range of ids before this")
                ranges.append((first, last))
            self._expect("]>")
        else:
            text = self._read(_TOKEN_TEXT, "a token such as <think>")
            tokens = self._tokenizer.encode(text, control=True)
            if len(tokens) != 1:
                raise _invalid(f"{text!r:.40} is not one token of this model")
            ranges.append((tokens[0], tokens[0]))
        self.token_ranges += ranges
        return Terminal(ranges, inverted, of_tokens=True)

    @property
    def _next(self) -> str:
        return self._source[self._position : self._position + 1]

    def _skip_blanks(self) -> None:
        """Skip blanks and comments. Line breaks are skipped only in parentheses, as they end a rule."""
        self._read(_BLANKS_AND_LINES if self._depth else _BLANKS)

    def _take(self, text: str) -> bool:
        found = self._source.startswith(text, self._position)
        if found:
            self._position += len(text)
        return found

    def _expect(self, text: str) -> None:
        if not self._take(text):
            self._fail(text)

    def _read(self, pattern: re.Pattern[str], expected: str = "") -> str:
        found = pattern.match(self._source, self._position)
        if not found:
            self._fail(expected)
        self._position = found.end()
        return found[0]

    def _fail(self, expected: str) -> NoReturn:
        line = self._source.count("\n", 0, self._position) + 1
        rest = self._source[self._position : self._position + 20]
        raise _invalid(f"line {line} needs {expected} at {repr(rest) if rest else 'the end'}")


def _linked(symbols: list[Symbol]) -> Sequence | None:
    sequence = None
    for symbol in reversed(symbols):
        sequence = Sequence(symbol, sequence)
    return sequence
