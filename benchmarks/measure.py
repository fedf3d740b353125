"""Timing, peak memory, and the shapes that are measured."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.processes import peak_resident, wait_for_turn
from freetf.model.config import FreeTransformerConfig

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")

SMALL = FreeTransformerConfig(vocab_size=4096, d_model=256, n_layers=6, n_heads=4, d_ff=704, max_seq_len=256)


@dataclass
class Result:
    seconds: list[float]
    tokens: int = 0  # in each timed call
    memory: float = 0.0  # bytes
    note: str = ""
    micro_rows: int = 0  # sequences in one pass of a training step
    flops: float = 0.0  # in each timed call
    peak_flops: float = 0.0  # a second, that the device can do at best


def seconds(call: Callable[[], object]) -> float:
    """The time of one call, with the GPU's work."""
    start = time.perf_counter()
    call()
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def timed(call: Callable[[], object], warm_up: int) -> list[float]:
    """The seconds of one call in each turn."""
    for _ in range(warm_up):
        seconds(call)
    if CUDA:
        torch.cuda.synchronize()
    return [seconds(call) for _ in iter(wait_for_turn, False)]


def peak_memory() -> int:
    """Allocated on the GPU, or else resident in this whole process."""
    return torch.cuda.max_memory_allocated() if CUDA else peak_resident()


def peak_tensor_memory(call: Callable[[], object]) -> int:
    """The most bytes that `call` holds in tensors at once, beyond those that existed before it."""
    gc.collect()  # or an earlier call's tensors, freed during this one, would count against its own
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())
