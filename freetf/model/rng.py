"""Seeded randomness: initial values, and noise, as pure functions of a seed.

Each module sets its own values in `__init__`. A built-in tensor is keyed by the seed and its name, so a
sharded model starts as an unsharded one does, and a baseline with the same decoder as its Free Transformer.
A GPU draws other initial values than a CPU. Noise is counter-based, a function of a key and a position,
which makes results independent of batching, devices and restarts.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# That is what makes results independent of batching, devices and restarts.


def stream_key(*parts: int | str | Sequence[int]) -> int:
    """A 63-bit key for the stream that `parts` name, such as (seed, "train", sample index)."""
    name = repr([part if isinstance(part, int | str) else list(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little") >> 1


def uniform(
    keys: Sequence[int], length: int, width: int, start: int = 0, device: torch.device | None = None
) -> Tensor:
    """(len(keys), length, width) float32 in (0, 1), for positions from `start` on; the same on any device."""
    counters = torch.arange(start * width, (start + length) * width, device=device).view(1, length, width)
    # A plain copy to a GPU would wait for all the work that is queued there.
    seeds = torch.tensor(keys, dtype=torch.int64, device="cpu").to(counters.device, non_blocking=True)
    # SplitMix64, with its constants written as signed integers; int64 arithmetic wraps.
    x = seeds.view(-1, 1, 1) + counters * -0x61C8864680B583EB
    x = (x ^ _shift(x, 30)) * -0x40A7B892E31B1A47
    x = (x ^ _shift(x, 27)) * -0x6B2FB644ECCEEE15
    return (_shift(x, 41).float() + 0.5) / 2**23


def _shift(x: Tensor, bits: int) -> Tensor:
    """Logical right shift of an int64."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)


GAIN = 3**-0.5  # a matrix's std, times sqrt(fan-in)
VECTOR_RMS = 0.3  # of an untied embedding, and of the encoder's query
FACTOR_BOUND = 0.05  # of the uniform initial values of a factorised embedding

_seed: ContextVar[int | None] = ContextVar("seed", default=None)


class Rebuildable(nn.Module):
    """A module that remembers the call that built it: `_rebuild()` gives a fresh twin."""

    _rebuild: partial

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__new__(cls)
        module.__dict__["_rebuild"] = partial(cls, *args, **kwargs)
        return module


def unsharded_class(module: nn.Module) -> type:
    """The module's class, not the subclass that FSDP makes of it. For torch's own modules it is `object`."""
    return next(cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch."))


def model_seed() -> int:
    """The seed in force, or else a new one from torch's generator."""
    if (seed := _seed.get()) is not None:
        return seed
    return 0 if torch.get_default_device().type == "meta" else int(torch.randint(2**62, (), device="cpu"))


@contextmanager
def seeded(seed: int, name: str) -> Iterator[None]:
    """A block that builds the module `name`: torch's generators are seeded for it, and then restored."""
    device = torch.get_default_device()
    gpus = [device.index] if device.type == "cuda" else []
    token = _seed.set(seed)
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            for source in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
                source.manual_seed(stream_key(seed, "module", name))
            yield
    finally:
        _seed.reset(token)


def build(seed: int, name: str, make: Callable[..., Any], *args: Any) -> Any:
    """`make(*args)` as the model's part `name`, which can be built again on its own."""
    with seeded(seed, name):
        part = make(*args)
    part._rebuild = partial(make, *args)
    return part


def rebuild(part: Any, seed: int, name: str, device: torch.device | str) -> Any:
    """A twin of the model's part `name`, with its initial values."""
    with torch.device(device), seeded(seed, name):
        return part._rebuild()


def generator(name: str) -> torch.Generator | None:
    """The generator for the built-in tensor `name`. Outside a model it is None, which means torch's own."""
    seed, device = _seed.get(), torch.get_default_device()
    if seed is None or device.type == "meta":
        return None
    return torch.Generator(device).manual_seed(stream_key(seed, "weights", name))


def normal(name: str, std: float, *shape: int) -> Tensor:
    """The initial values of the built-in tensor `name`, normally distributed around zero."""
    values = torch.empty(shape)
    return values if values.is_meta else values.normal_(0, std, generator=generator(name))
