"""Counter-based random numbers: each is a pure function of a key and a position.

That is what makes results independent of batching, devices and restarts.
"""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor


def stream_key(*parts: int | str | Sequence[int]) -> int:
    """A 63-bit key for the stream that `parts` name, such as (seed, "train", sample index)."""
    name = repr([part if isinstance(part, int | str) else list(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little") >> 1


def uniform(
    keys: Sequence[int], length: int, width: int, start: int = 0, device: torch.device | None = None
) -> Tensor:
    """(len(keys), length, width) float32 in (0, 1), for positions from `start` on; the same on any device."""
    counters = torch.arange(start * width, (start + length) * width, device=device).view(1, length, width)
    # SplitMix64, with its constants written as signed integers; int64 arithmetic wraps.
    x = torch.tensor(keys, dtype=torch.int64, device=device).view(-1, 1, 1) + counters * -0x61C8864680B583EB
    x = (x ^ _shift(x, 30)) * -0x40A7B892E31B1A47
    x = (x ^ _shift(x, 27)) * -0x6B2FB644ECCEEE15
    return (_shift(x, 41).float() + 0.5) / 2**23


def _shift(x: Tensor, bits: int) -> Tensor:
    """Logical right shift of an int64."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)
