"""Sample order as a pure function of (seed, index), in constant memory."""

import hashlib
from collections.abc import Sequence

import numpy as np

_MASK = (1 << 64) - 1
_ROUNDS = 6
MIXTURE_PERIOD = 1 << 16


def derive_key(*parts: int | str) -> int:
    """A 64-bit key, unrelated to that of any other `parts`."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8], "little")


def scramble(x: int) -> int:
    """The SplitMix64 output function."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB & _MASK
    return x ^ (x >> 31)


def permute(index: int, n: int, key: int) -> int:
    """Entry `index` of the permutation of range(n) that `key` selects.

    A Feistel network permutes a power-of-four range; applying it until the value is below n
    restricts it to range(n).
    """
    half = max(1, ((n - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for step in range(_ROUNDS):
            left, right = right, left ^ (scramble((key + (step << 56) + right) & _MASK) & low)
        index = left << half | right
        if index < n:
            return index


class SampleOrder:
    """Interleaves sources by weight, and walks through each in freshly shuffled passes.

    The interleaving repeats every MIXTURE_PERIOD samples or so, which gives in closed form how many
    samples a source has supplied before any index. Random draws would need a running count.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float]) -> None:
        self._sizes = list(sizes)
        period = MIXTURE_PERIOD if len(sizes) > 1 else 1
        self._counts = [max(1, round(period * weight / sum(weights))) for weight in weights]
        source = np.repeat(np.arange(len(sizes), dtype=np.int32), self._counts)
        rank = np.concatenate([np.arange(count, dtype=np.int32) for count in self._counts])
        slots = np.argsort((rank + 0.5) / np.array(self._counts)[source], kind="stable")
        self._source, self._rank = source[slots], rank[slots]
        # For each source, which of its shuffles it follows, and how far ahead of its own count it is.
        self.shifts: list[Sequence[int]] = [(number, 0) for number in range(len(sizes))]

    def supplied(self, samples: int) -> list[int]:
        """How many of the first `samples` come from each source."""
        periods, rest = divmod(samples, len(self._source))
        more = np.bincount(self._source[:rest], minlength=len(self._counts)).tolist()
        return [periods * count + extra for count, extra in zip(self._counts, more, strict=True)]

    def __call__(self, index: int, seed: int) -> tuple[int, int]:
        """The source and the window of sample `index`."""
        period, slot = divmod(index, len(self._source))
        source = int(self._source[slot])
        size, (shuffle, offset) = self._sizes[source], self.shifts[source]
        epoch, position = divmod(period * self._counts[source] + int(self._rank[slot]) + offset, size)
        return source, permute(position, size, derive_key(seed, shuffle, epoch))


def spread(n: int, count: int) -> np.ndarray:
    """min(n, count) evenly spaced members of range(n), in order."""
    count = min(n, count)
    return (2 * np.arange(count, dtype=np.int64) + 1) * n // max(1, 2 * count)
