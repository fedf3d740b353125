"""The block's steps, each as its plain formula and as a faster CPU version.

Eager autograd makes a dozen passes over memory for each pointwise step. On a GPU, torch.compile fuses the
plain formulas; on a CPU it takes most of a minute to start, so the versions below are used there.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from freetf.model import rope

TILE_ROWS = 256


def by_hand(x: Tensor) -> bool:
    return x.is_cpu and x.dtype.itemsize >= 4 and not torch.compiler.is_compiling()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not by_hand(x):
        return F.rms_norm(x, weight.shape, weight, eps)
    if torch.is_grad_enabled():
        return _RMSNorm.apply(x, weight, eps)
    return (x * _inverse_rms(x, eps)).mul_(weight)


def swiglu(gate_up: Tensor) -> Tensor:
    """(..., 2 n), gates first, to (..., n). The backward pass may overwrite the input."""
    if by_hand(gate_up) and gate_up.requires_grad:
        return _SwiGLU.apply(gate_up.contiguous())
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if not by_hand(x):
        return rope.rotate(x, cos, sin)
    return _Rotate.apply(x, cos, sin) if x.requires_grad else _turn(x, cos, sin, 1)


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
        # The input becomes its own gradient, a tile at a time: fresh memory costs more than the arithmetic.
        kept = torch._C._autograd._get_current_graph_task_keep_graph()
        result = gate_up.clone() if kept else gate_up.detach()
        tiles = (part.reshape(-1, part.shape[-1]).split(TILE_ROWS) for part in (result, grad))
        for tile, d_tile in zip(*tiles, strict=True):
            gate, up = tile.chunk(2, -1)
            d_silu = d_tile * up
            torch.ops.aten.silu.out(gate, out=up).mul_(d_tile)
            torch.ops.aten.silu_backward.grad_input(d_silu, gate, grad_input=gate)
        return result


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, -1), None, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    result = x * torch.cat((cos, cos), -1)
    (a, b), (new_a, new_b) = x.chunk(2, -1), result.chunk(2, -1)
    new_a.addcmul_(b, sin, value=-direction)
    new_b.addcmul_(a, sin, value=direction)
    return result
