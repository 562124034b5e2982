"""Random numbers that are pure functions of a key and a counter.

Saved states rely on them, so they are defined here and not by a NumPy version.
"""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_COLUMNS = 128  # that one counter may have


def uniforms(key: tuple[int | str, ...], counters: NDArray[np.int64], columns: int) -> Floats:
    """A row of numbers in [0, 1) for each counter: SplitMix64, started at the key's hash."""
    start = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8], "little")
    bits = (counters[:, None] * _COLUMNS + np.arange(columns)).astype(np.uint64)
    bits = bits * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ bits >> np.uint64(31)) >> np.uint64(11)).astype(np.float64) * 2.0**-53


def below(fractions: Floats, stop: Any) -> NDArray[np.int64]:
    """Scale numbers in [0, 1) to integers from 0 up to `stop`."""
    return np.asarray(fractions * stop).astype(np.int64)


class Weighted:
    def __init__(self, weights: Floats) -> None:
        total = weights.cumsum()
        self._ends = total / total[-1]

    def choose(self, fractions: Floats) -> NDArray[np.int64]:
        return np.asarray(self._ends.searchsorted(fractions, side="right"))
