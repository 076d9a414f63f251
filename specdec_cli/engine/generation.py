"""The numbers that a request may set: the sampling options, and those that concern the reply as a whole."""

from dataclasses import dataclass
from typing import Any

from ..base.limits import LARGEST_COUNT, LARGEST_SEED
from ..base.options import declarations, option
from ..base.values import Range
from .sampling import SamplingOptions


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(SamplingOptions[None]):
    """An option that is not given stays None, so that the model's own default can take its place."""

    seed: int | None = option(
        Range(int, 0, LARGEST_SEED),
        help="The same seed gives the same answer again. Default: a random one, which is reported.",
        means_default=(-1,),
        modelfile="seed",
        modelfile_lowest=0,
    )
    max_tokens: int | None = option(
        Range(int, 1, LARGEST_COUNT),
        help="End an answer after this many tokens. A token is a word or a piece of one.",
        aliases=("-n", "--n-predict"),
        means_default=(-1, -2),
        modelfile="num_predict",
        modelfile_lowest=1,
    )
    relaxed: float | None = option(
        Range(float, 0.001, 1),
        help="Also keep a guess that the target finds at least R times as likely as its best token. "
        "This is faster, but it changes the text.",
        metavar="R",
        can_be_setting=False,
    )

    @classmethod
    def checked(cls, **given: Any) -> dict[str, Any]:
        left_open = dict.fromkeys(declarations(SamplingOptions))
        return left_open | super().checked(**given)
