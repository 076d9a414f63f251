"""Racing our kernels against llama.cpp's, on the CPUs for which nobody has timed ours.

The winner decides how the text is rounded. So it is stored once for each model, whatever its head and its
threads, and a command with speculation always runs on the same kernels as one with `--plain`.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace

from ...base import storage
from ..binding import hooking
from ..binding.devices import Device
from ..binding.model import STOCK
from .child import Probe
from .parent import Announce
from .profile import Profile, Race, is_quiet_now, load_profile

_USUAL_GAIN = 0.4  # the tokens that a round gains each time that its width doubles, with usual drafters


def load_fastest_profile(
    probe: Probe, devices: Sequence[Device], layers: int, announce: Announce, remeasure: bool = False
) -> Profile:
    """Do what `load_profile` does, but return llama.cpp's profile if its kernels won the race."""

    def profile_on(kernels: str, remeasure: bool) -> Profile:
        return load_profile(replace(probe, kernels=kernels), devices, layers, announce, remeasure)

    machine_code = None if probe.kernels == STOCK else hooking.untimed_kernels()
    if not machine_code:
        return profile_on(probe.kernels, remeasure)
    key = repr(("race", replace(probe, head_shards=[]).identity, machine_code))
    stored = storage.read_entry("profiles", key)
    race = Race(*json.loads(stored)) if stored else None
    if race and not remeasure and not (race.disturbed and is_quiet_now(probe.threads)):
        return replace(profile_on(probe.kernels if race.ours_won else STOCK, False), race=race)

    ours = profile_on(probe.kernels, remeasure)
    if ours.kernels == STOCK:  # Ours failed their check.
        return ours
    stock = profile_on(STOCK, remeasure)
    race = Race(
        ours.kernels, _decoding_speed(ours), _decoding_speed(stock), ours.disturbed or stock.disturbed
    )
    storage.write_entry("profiles", key, json.dumps(race).encode())
    return replace(ours if race.ours_won else stock, race=race)


def _decoding_speed(profile: Profile) -> float:
    """The tokens a second at the best width. Ours were timed before repacking, and llama.cpp's after it."""
    costs = profile.costs(profile.rollback, adaptive=False)
    widths = range(1, profile.rollback.most_guesses + 2)
    speed = max((1 + _USUAL_GAIN * math.log2(width)) / costs.seconds(width) for width in widths)
    return speed / (1 - profile.repack_saving)
