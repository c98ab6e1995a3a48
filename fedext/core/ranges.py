"""The values that `--tune` may try for a setting: short ladders of round numbers, in order."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Ranges: TypeAlias = Mapping[str, Sequence[Any]]  # by parameter

MOMENTA = (0.0, 0.3, 0.5, 0.7, 0.8, 0.9)


def rates(low: float, high: float) -> list[float]:
    """Return both ends, and between them 1, 1.4, 2, 3, 5 and 7 times each power of ten."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    usual = (float(f"{digit}e{power}") for power in powers for digit in (1, 1.4, 2, 3, 5, 7))
    return [_rounded(low), *(rate for rate in usual if 1.15 * low < rate < high / 1.15), _rounded(high)]


def counts(low: int, high: int) -> list[int]:
    """Return both ends, and between them 2, 3, 5, 10, 20, 30, 50 and so on."""
    usual = (digit * 10**power for power in range(len(str(high))) for digit in (1, 2, 3, 5))
    return sorted({low, high, *(count for count in usual if low < count < high)})


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")
