"""RMSNorm, SwiGLU and RoPE, each as its plain formula and as a faster CPU version.

Eager autograd makes a dozen passes over memory for each pointwise step. On a GPU, torch.compile fuses the
plain formulas; on a CPU it takes most of a minute to start, so the versions below are used there.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from freetf.model.ops.products import use_cpu_kernels
from freetf.model.precision import without_autocast

TILE_ROWS = 256


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not use_cpu_kernels(x):
        # It sums in float32 anyway. CUDA's autocast would also keep a float32 copy of x, and return one.
        with without_autocast(x):
            return F.rms_norm(x, weight.shape, weight, eps)
    if torch.is_grad_enabled():
        return _RMSNorm.apply(x, weight, eps)
    return (x * _inverse_rms(x, eps)).mul_(weight)


def swiglu(gate_up: Tensor) -> Tensor:
    """silu(gate) * up (..., n), for (..., 2 n) with the gates first."""
    if use_cpu_kernels(gate_up) and gate_up.requires_grad:
        return _SwiGLU.apply(gate_up.contiguous())
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


@dataclass
class Rotation:
    """RoPE's cosines and sines, (B or 1, T, 1, head size / 2)."""

    cos: Tensor
    sin: Tensor

    @cached_property
    def matrix(self) -> Tensor:
        """For T = 1, the same as matrices (B or 1, head size, head size)."""
        identity = torch.eye(2 * self.cos.shape[-1], dtype=self.cos.dtype)
        return _rotate_plainly(identity, self.cos[:, 0], self.sin[:, 0])


def split_heads(x: Tensor, size: int, rotation: Rotation | None = None) -> Tensor:
    """(B, T, heads * size) to (B, heads, T, size), with RoPE if a `rotation` is given."""
    rows, length, _ = x.shape
    if rotation is None:
        return x.view(rows, -1, 1, size) if length == 1 else x.view(rows, length, -1, size).transpose(1, 2)
    if not use_cpu_kernels(x):
        rotate = _rotate_plainly
    elif x.requires_grad:
        rotate = _Rotate.apply
    elif length == 1 and rows == rotation.matrix.shape[0]:  # decoding: one product in place of six operations
        return torch.bmm(x.view(rows, -1, size), rotation.matrix).unsqueeze(2)
    else:
        rotate = _rotate
    return rotate(x.view(rows, length, -1, size), rotation.cos, rotation.sin).transpose(1, 2)


def _rotate_plainly(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1).to(x.dtype)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse = _inverse_rms(x, eps)
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, inverse = ctx.saved_tensors
        product = (grad * x).reshape(-1, len(weight))
        d_weight = inverse.flatten() @ product
        along_x = (product @ weight).view_as(inverse) * inverse.square() / len(weight)
        d_x = torch.mul(grad, weight, out=product.view(x.shape))
        return d_x.addcmul_(x, along_x, value=-1).mul_(inverse), d_weight, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        result = torch.empty_like(gate_up)
        # A tile at a time, so that each is still in the processor's cache for its next step.
        tiles = (part.reshape(-1, part.shape[-1]).split(TILE_ROWS) for part in (gate_up, result, grad))
        for tile, d_tile, d_out in zip(*tiles, strict=True):
            (gate, up), (d_gate, d_up) = tile.chunk(2, -1), d_tile.chunk(2, -1)
            torch.ops.aten.silu.out(gate, out=d_up).mul_(d_out)
            torch.ops.aten.silu_backward.grad_input(d_out * up, gate, grad_input=d_gate)
        return result


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1), None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
    result = x * torch.cat((cos, cos), -1)
    (a, b), (new_a, new_b) = x.chunk(2, -1), result.chunk(2, -1)
    new_a.addcmul_(b, sin, value=-direction)
    new_b.addcmul_(a, sin, value=direction)
    return result.to(x.dtype)
