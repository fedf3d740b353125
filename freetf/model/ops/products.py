"""Matrix products, by the library that is fastest on this processor.

torch gives float32 products to MKL, which keeps to AVX2 on AMD's processors. Where those have AVX-512,
they go to oneDNN, which torch also ships and which is twice as fast on Zen 5. The choice rests on no timing,
so a run repeats exactly.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode

from freetf.model.ops.packing import packed_linear

FEW_ROWS = 32  # up to here a product's time goes to reading the weights
FEWER_ROWS = 8  # up to here it is faster with the weights on the left
ONEDNN_WORK = 2**24  # the fewest multiplications that repay its set-up
ONEDNN_FEW_ROWS, ONEDNN_FEW_WEIGHTS = 4, 2**16  # the least on which it wins a decoding step
# oneDNN keeps over half a megabyte for each shape that it has seen, and that fragments the heap. So that
# texts of many lengths give it few shapes, it gets only round sides, and four numbers of rows per doubling.
ONEDNN_UNIT, ONEDNN_ROW_BITS = 32, 3


def in_func_transform() -> bool:
    """Whether torch.func is tracing. torch has no public way to ask."""
    return torch._C._are_functorch_transforms_active()


def use_cpu_kernels(x: Tensor) -> bool:
    """Whether the CPU's own kernels apply. They round more often, so in 16 bits only in mixed training."""
    precise_enough = x.dtype.itemsize >= 4 or (torch.is_grad_enabled() and torch.is_autocast_enabled("cpu"))
    return x.is_cpu and precise_enough and not torch.compiler.is_compiling() and not in_func_transform()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear, by the fastest kernel for these sizes."""
    if (y := packed_linear(x, weight)) is not None:
        return y if bias is None else y.add_(bias)
    if not use_cpu_kernels(x):
        return F.linear(x, weight, bias)
    outputs, width = weight.shape
    rows = x.numel() // width
    if 0 < rows <= FEW_ROWS and not torch.is_grad_enabled():
        onednn = (
            rows >= ONEDNN_FEW_ROWS and outputs * width >= ONEDNN_FEW_WEIGHTS and _may_use_onednn(x, weight)
        )
        y = (_by_onednn if onednn else _by_slices)(x.reshape(rows, width), weight)
    elif not _suits_onednn(x, weight, most := _round_rows(rows), width, outputs):
        return F.linear(x, weight, bias)
    elif most == rows:
        y = _OneDNNLinear.apply(x.reshape(rows, width), weight)
    else:
        first, rest = x.reshape(rows, width).split([most, rows - most])
        y = torch.cat((_OneDNNLinear.apply(first, weight), rest @ weight.T))
    return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], outputs)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, for two matrices or two equally long stacks of them."""
    if not _suits_onednn(a, b, *a.shape, b.shape[-1]):
        return a @ b
    with _onednn():
        # torch would copy the transposed sides of a stack of one.
        return (a[0] @ b[0]).unsqueeze(0) if a.ndim == 3 and len(a) == 1 else a @ b


def baddbmm(base: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1) -> Tensor:
    """beta * base + alpha * a @ b, for stacks."""
    with _onednn() if _suits_onednn(a, b, *a.shape, b.shape[-1]) else nullcontext():
        return torch.baddbmm(base, a, b, beta=beta, alpha=alpha)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, summing in total's type."""
    if total.dtype != a.dtype:
        total += a @ b
        return
    with _onednn() if _suits_onednn(a, b, len(a), *b.shape) else nullcontext():
        total.addmm_(a, b)


@cache
def onednn_is_faster() -> bool:
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
        and onednn_keeps_float32()
    )


def onednn_keeps_float32() -> bool:
    """Whether a number that needs all of float32's bits comes through a product unchanged."""
    with _disable_current_modes(), _onednn():
        identity = torch.eye(256, dtype=torch.float32, device="cpu")
        x = torch.full_like(identity, 1 + 2**-23)
        return torch.equal(x @ identity, x)


@contextmanager
def _onednn() -> Iterator[None]:
    """A block whose float32 products go to oneDNN.

    torch hands one over only with leave to round it to bf16. oneDNN uses that leave only on processors
    with AMX; `onednn_keeps_float32` makes sure.
    """
    setting: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if (before := setting.fp32_precision) == "bf16":  # the user's choice, or another thread's to undo
        yield
        return
    setting.fp32_precision = "bf16"
    try:
        yield
    finally:
        setting.fp32_precision = before


def _suits_onednn(a: Tensor, b: Tensor, *sides: int) -> bool:
    """Whether oneDNN is faster. `sides` are a stack's length, if there is one, and the product's three."""
    return (
        _may_use_onednn(a, b)
        and math.prod(sides) >= ONEDNN_WORK
        and not any(side % ONEDNN_UNIT for side in sides[-3:])
    )


def _may_use_onednn(a: Tensor, b: Tensor) -> bool:
    return (
        use_cpu_kernels(a)
        and a.dtype == b.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and onednn_is_faster()
    )


def _round_rows(rows: int) -> int:
    return rows - rows % max(ONEDNN_UNIT, 1 << rows.bit_length() >> ONEDNN_ROW_BITS)


class _OneDNNLinear(torch.autograd.Function):
    """x @ weight.T, whose backward pass goes to oneDNN too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        # Each side's gradient needs only the other side.
        for_x, for_weight = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        return matmul(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return None if weight is None else matmul(grad, weight), None if x is None else matmul(grad.T, x)


def _by_onednn(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T for a decoding step's few rows, with no gradient."""
    if is_in_torch_dispatch_mode():  # such as a FLOP counter, which would miss the product
        return x @ weight.T
    # With gaps between its rows or columns, the weight would get oneDNN's far slower reference kernel.
    weight = weight if weight.is_contiguous() or weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), weight, None, "none", [], "")


def _by_slices(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. On a decoding step's few rows, MKL is faster given the weights as a batch of slices."""
    (rows, width), count = x.shape, math.gcd(len(weight), 4 * torch.get_num_threads())
    slices, inputs = weight.reshape(count, -1, width), x.expand(count, -1, -1)
    if rows > FEWER_ROWS:
        y = torch.bmm(inputs, slices.mT).transpose(0, 1)
    else:
        y = torch.bmm(slices, inputs.mT)
        y = y if rows == 1 else y.permute(2, 0, 1)
    return y.contiguous().view(rows, -1)
