"""`--trace`: a JSON line for each round."""

import contextlib
import json
from pathlib import Path
from typing import TextIO

from ..engine.rounds import Round
from ..llama.tokenizer import Tokenizer


def open_trace(path: Path | None) -> contextlib.AbstractContextManager[TextIO | None]:
    return path.open("w", encoding="utf-8") if path else contextlib.nullcontext()


def write_round(file: TextIO, round_: Round, number: int, tokenizer: Tokenizer) -> None:
    indices = {guess: index for index, guess in enumerate(round_.guesses)}
    accepted = {pick.guess for pick in round_.picks}
    reached = {guess for guess in round_.guesses if guess.depth == 1 or guess.parent in accepted}
    guesses = [
        {
            "token": guess.token,
            "text": tokenizer.spelling(guess.token),
            "parent": indices.get(guess.parent) if guess.parent else None,
            "source": guess.source,
            "probability": round(guess.reach, 4),
            "verdict": "accepted" if guess in accepted else "rejected" if guess in reached else "unreached",
        }
        for guess in round_.guesses
    ]
    picks = [
        {
            "token": pick.token,
            "text": tokenizer.spelling(pick.token),
            "source": pick.source,
            "changed": pick.changed,
        }
        for pick in round_.picks
    ]
    seconds = {"draft": round_.draft_seconds, "verify": round_.verify_seconds, "pick": round_.pick_seconds}
    record = {"round": number, "guesses": guesses, "picks": picks, "seconds": seconds}
    print(json.dumps(record), file=file, flush=True)
