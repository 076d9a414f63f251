"""An index that tells which tokens have followed the last few tokens of a text.

Adding a token only notes its position. A long list of positions is sorted by their earlier tokens when a
search first needs that, so a long prompt costs time only for the words that the reply uses.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

MATCH_LENGTHS = (1, 2, 3, 4, 7, 12, 24, 48, 96)
LONGEST_MATCH = MATCH_LENGTHS[-1]
_FOLLOWERS = 6  # A search gives only this many, so that it costs the same however long the text is.
_FEW = 8  # So few positions are quicker to search again than to keep sorted.
_GAP = -1  # It stands before each text, and matches no token.


class Match(NamedTuple):
    sightings: int
    followers: list[tuple[int, int]]  # the commonest tokens that came next, each with its count


class _Run:
    """What has been worked out for a run of tokens that occurs often."""

    def __init__(self) -> None:
        self.sorted = 0  # how many of the run's positions are in the two tables
        self.followers = Counter[int]()
        self.longer = defaultdict[tuple[int, ...], list[int]](list)  # positions, by the tokens before the run
        self.match = Match(0, [])


class TextIndex:
    """A position is that of the token which follows a match."""

    def __init__(self) -> None:
        self._tokens = [_GAP] * LONGEST_MATCH
        self._after_token = defaultdict[int, list[int]](list)
        self._runs = defaultdict[tuple[int, ...], _Run](_Run)

    def __len__(self) -> int:
        return len(self._tokens)

    def start_text(self, lead_in: Sequence[int]) -> None:
        """Begin another text. Its lead-in can be matched, but is never given as a follower."""
        self._tokens.append(_GAP)
        self._tokens += lead_in[-LONGEST_MATCH:]

    def extend(self, tokens: Sequence[int]) -> None:
        start = len(self._tokens)
        self._tokens += tokens
        for position, previous in enumerate(self._tokens[start - 1 : -1], start):
            self._after_token[previous].append(position)

    def matches(self, context: list[int]) -> list[Match]:
        """Return a match for each of `MATCH_LENGTHS`, for as long as the context's end has been seen."""
        tokens = self._tokens
        found = []
        positions = self._after_token.get(context[-1])
        for length, longer in pairwise((*MATCH_LENGTHS, LONGEST_MATCH)):
            if not positions:
                break
            before = context[-longer:-length]
            if len(positions) > _FEW:
                run = self._sorted_run(tuple(context[-length:]), positions, longer)
                found.append(run.match)
                positions = run.longer.get(tuple(before))
            else:
                following = [tokens[position] for position in positions]
                counts = [(token, following.count(token)) for token in dict.fromkeys(following)]
                found.append(Match(len(positions), counts))
                positions = [at for at in positions if tokens[at - longer : at - length] == before]
        return found

    def _sorted_run(self, key: tuple[int, ...], positions: list[int], longer: int) -> _Run:
        run = self._runs[key]
        if run.sorted < len(positions):
            for position in positions[run.sorted :]:
                run.followers[self._tokens[position]] += 1
                run.longer[tuple(self._tokens[position - longer : position - len(key)])].append(position)
            run.sorted = len(positions)
            run.match = Match(len(positions), run.followers.most_common(_FOLLOWERS))
        return run
