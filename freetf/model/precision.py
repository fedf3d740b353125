"""Mixed precision: the choice between bf16 and fp32, and the type that a computation runs in."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def resolve_precision(device: torch.device, precision: str = "auto") -> str:
    """Turns "auto" into bf16 on a GPU that has it, else fp32: bf16 is many times slower on most CPUs."""
    if precision != "auto":
        return precision
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else "fp32"


def cpu_has_bf16() -> bool:
    """Whether the processor multiplies in bf16, by AVX512-BF16 or AMX, and torch may use that."""
    usable = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return usable and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def autocast(device: torch.device, precision: str = "auto", cache: bool = True) -> torch.autocast:
    enabled = resolve_precision(device, precision) == "bf16"
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=cache)


def without_autocast(x: Tensor) -> AbstractContextManager:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type that a matrix product of `x` has here."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


def widen(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
