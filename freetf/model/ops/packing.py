"""Packed 16-bit copies of constant weights, for decoding on a CPU.

A decoding step's time goes to reading the weights. A published model's weights have only 16 bits, though
they are held in float32. FBGEMM reads them as float16 and multiplies in float32, so the result is the same.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from freetf.devices import device_memory

MIN_WEIGHTS = 2**16  # a smaller matrix gains less than the call costs
ROUNDING = 2**-25  # the most that float16 changes a bf16 number in its range, which it does only near zero
PACKED = "_freetf_packed"  # the weight's attribute that holds its copy


@torch.no_grad()
def pack(weights: Iterable[Tensor]) -> None:
    """Gives a packed copy to each matrix that float16 holds. Such a weight must never change again."""
    matrices = [w for w in weights if w.is_cpu and w.dtype == torch.float32 and w.ndim == 2]
    has_room = 3 * sum(w.nbytes for w in matrices) < device_memory("cpu")  # the copies add a half
    if has_room and torch.backends.quantized.engine in ("x86", "fbgemm"):
        for weight in matrices:
            if weight.numel() >= MIN_WEIGHTS and all(map(_fits_float16, weight.split(256))):
                setattr(weight, PACKED, torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), None))


def packed_linear(x: Tensor, weight: Tensor) -> Tensor | None:
    """x @ weight.T, with no gradient; None if the weight has no packed copy."""
    packed: Any = getattr(weight, PACKED, None)
    return None if packed is None else torch.ops.quantized.linear_dynamic_fp16.default(x, packed)


def _fits_float16(x: Tensor) -> bool:
    return bool(x.half().float().sub_(x).abs_().max() <= ROUNDING)
