"""What an Arm CPU can do. LLVM reads no features on macOS, and too few on Linux, so the system is asked."""

import ctypes
import platform

from ..base import machine

_AT_HWCAP = 16  # The numbers of the two words in which Linux tells a process about its CPU.
_AT_HWCAP2 = 26
# Under LLVM's name for each feature are Linux's word and bit for it, and the key that macOS has for it.
_FEATURES = {
    "neon": (_AT_HWCAP, 1, "hw.optional.neon"),
    "lse": (_AT_HWCAP, 8, "hw.optional.armv8_1_atomics"),
    "dotprod": (_AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": (_AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
}
# LLVM would infer these from the CPU's name, although many systems switch them off.
_NEVER_USED = ("sve", "sme")


def arm_features() -> dict[str, bool]:
    """Return whether each feature may be used. On any system but Linux and macOS, none may."""
    features = dict.fromkeys((*_FEATURES, *_NEVER_USED), False)
    for name, (word, bit, key) in _FEATURES.items():
        if platform.system() == "Linux":
            features[name] = bool(_auxiliary_value(word) >> bit & 1)
        elif platform.system() == "Darwin":
            features[name] = bool(machine.sysctl(key))
    return features


def _auxiliary_value(word: int) -> int:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return int(getauxval(word))
