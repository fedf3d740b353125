"""Causal attention for training on short rows on a CPU.

torch's CPU kernel skips masked keys only 512 at a time, so on such rows it computes the whole square, and
again in the backward pass. This takes a block of queries at a time, and keeps their weights.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from freetf.model import kernels

BLOCK = 64  # queries
LENGTHS = range(3 * BLOCK, 512 + 1)  # shorter rows gain nothing


def suits(q: Tensor) -> bool:
    return (
        q.requires_grad
        and kernels.by_hand(q)
        and q.shape[2] in LENGTHS
        and not torch.is_autocast_enabled("cpu")
    )


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q is (B, heads, T, head size); k and v may have fewer heads."""
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    return _Attention.apply(q, k, v).transpose(1, 2)


class _Attention(torch.autograd.Function):
    """Its result and its gradients are stored by position, as the projections around it want them."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, heads, length, size = q.shape
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        future = q.new_full((length, length), -torch.inf).triu_(1)
        out, weights = q.new_empty(rows, length, heads, size), []
        for block, seen in _blocks(length):
            scores = torch.baddbmm(future[block, seen], q[:, block], k[:, seen].mT, alpha=size**-0.5)
            weights.append(torch.softmax(scores, -1, out=scores))
            out[:, block] = (weights[-1] @ v[:, seen]).unflatten(0, (rows, heads)).transpose(1, 2)
        ctx.save_for_backward(q, k, v, *weights)
        return out

    @staticmethod
    @once_differentiable
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        q, k, v, *weights = ctx.saved_tensors
        rows, length, heads, size = grad.shape
        d_q, d_k, d_v = (grad.new_zeros(grad.shape).transpose(1, 2) for _ in range(3))
        grad = grad.transpose(1, 2).flatten(0, 1)
        for (block, seen), p in zip(_blocks(length), weights, strict=True):
            d = torch.baddbmm(p, grad[:, block], v[:, seen].mT, beta=0, alpha=size**-0.5)
            torch.ops.aten._softmax_backward_data.out(d, p, -1, p.dtype, grad_input=d)
            d_q[:, :, block].copy_((d @ k[:, seen]).unflatten(0, (rows, heads)))
            d_k[:, :, seen].add_((d.mT @ q[:, block]).unflatten(0, (rows, heads)))
            d_v[:, :, seen].add_((p.mT @ grad[:, block]).unflatten(0, (rows, heads)))
        return d_q, d_k, d_v


def _blocks(length: int) -> list[tuple[slice, slice]]:
    """Each block's queries, and the keys that they see."""
    return [(slice(start, start + BLOCK), slice(start + BLOCK)) for start in range(0, length, BLOCK)]
