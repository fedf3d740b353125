"""Softmax attention and its masks, by the fastest kernel that fits."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel

from freetf.devices import compiler_fault
from freetf.model.ops.products import baddbmm, in_func_transform, matmul, use_cpu_kernels

BLOCK = 64  # queries
LENGTHS = range(3 * BLOCK, 512 + 1)  # that `_ShortAttention` takes; shorter rows gain nothing
FLEX_MIN_LENGTH, FLEX_MIN_HEAD_SIZE = 128, 16  # below these, flex attention does not compile
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool) -> Tensor:
    """Attention for q (B, heads, T, head size); k and v may have fewer heads. `causal` replaces a `mask`."""
    group = q.shape[1] // k.shape[1]
    if mask is not None and not isinstance(mask, Tensor):
        from torch.nn.attention.flex_attention import flex_attention

        flex: Any = flex_attention if torch.compiler.is_compiling() else compiled(flex_attention)
        return flex(q, k, v, block_mask=mask, enable_gqa=group > 1)
    if group > 1 and q.shape[2] == 1 and not causal:
        # In decoding, a group's heads can pose as positions, so each cached key is read once.
        folded = q.reshape(len(q), k.shape[1], -1, q.shape[3])
        return _fused(folded, k, v, mask, False).reshape(q.shape)
    training = causal and q.requires_grad
    short = training and use_cpu_kernels(q) and q.shape[2] in LENGTHS
    if group > 1 and (short or not _fuses_groups(q, mask)):
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    if short:
        return _ShortAttention.apply(q, k, v).transpose(1, 2)
    return _fused(q, k, v, mask, causal)


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """torch's attention."""
    # On recent GPUs torch prefers cuDNN, which plans each shape anew. Only training keeps to a few shapes.
    with nullcontext() if q.is_cpu or torch.is_grad_enabled() else sdpa_kernel(_WITHOUT_CUDNN):
        grouped = q.shape[1] > k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)


def _fuses_groups(q: Tensor, mask: Tensor | None) -> bool:
    """Whether a fused kernel takes fewer key heads here. If none does, torch stores every head's scores.

    On a GPU, flash attention does, but has no mask and no float32. The memory-efficient kernel has both, and
    wants as many key heads as query heads.
    """
    return q.is_cpu or (mask is None and q.dtype == torch.bfloat16 and q.shape[3] <= 256)


def segment_mask(segments: Tensor, causal: bool, head_size: int, cached: bool) -> Any:
    """A mask for `attend` that keeps attention within the `segments` (B, T)."""
    # Flex attention compiles for each shape and has no CPU backward: it pays in GPU training only.
    training = torch.is_grad_enabled() and not cached
    compiles = segments.shape[1] >= FLEX_MIN_LENGTH and head_size >= FLEX_MIN_HEAD_SIZE
    pays = segments.is_cuda and training and compiles and not in_func_transform()
    if pays and (torch.compiler.is_compiling() or not compiler_fault(gpu=True)):
        return block_mask(segments, causal)
    same = segments[:, None, :, None] == segments[:, None, None, :]
    return same.tril() if causal else same


def block_mask(segments: Tensor, causal: bool) -> Any:
    """The block-sparse form of "same segment", and "not later" if `causal`."""
    from torch.nn.attention.flex_attention import create_block_mask

    def same(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return segments[row, query] == segments[row, key]

    def same_and_earlier(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return same(row, head, query, key) & (key <= query)

    rows, length = segments.shape
    return create_block_mask(
        same_and_earlier if causal else same, rows, None, length, length, segments.device
    )


@cache
def compiled(function: Callable) -> Callable:
    return torch.compile(function)


class _ShortAttention(torch.autograd.Function):
    """Causal attention for training on short rows on a CPU.

    torch's CPU kernel skips masked keys only 512 at a time, so on such rows it computes the whole square, and
    again in the backward pass. This takes a block of queries at a time, and keeps their weights. Its result
    and its gradients are stored by position, as the projections around it want them.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, heads, length, size = q.shape
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        future = q.new_full((length, length), -torch.inf).triu_(1)
        out, weights = q.new_empty(rows, length, heads, size), []
        for block, seen in _blocks(length):
            scores = baddbmm(future[block, seen], q[:, block], k[:, seen].mT, beta=1, alpha=size**-0.5)
            weights.append(torch.softmax(scores, -1, out=scores))
            out[:, block] = matmul(weights[-1], v[:, seen]).unflatten(0, (rows, heads)).transpose(1, 2)
        ctx.save_for_backward(q, k, v, out, *weights)
        return out

    @staticmethod
    @once_differentiable
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        q, k, v, out, *weights = ctx.saved_tensors
        rows, length, heads, size = grad.shape
        d_q, d_k, d_v = (grad.new_zeros(grad.shape).transpose(1, 2) for _ in range(3))
        # The softmax's gradient is p * (d - sum(p * d)), and that sum is the result's product with `grad`.
        along = (grad * out).sum(-1, keepdim=True).transpose(1, 2).flatten(0, 1)
        grad, scale = grad.transpose(1, 2).flatten(0, 1), size**-0.5
        for (block, seen), p in zip(_blocks(length), weights, strict=True):
            d = baddbmm(along[:, block], grad[:, block], v[:, seen].mT, beta=-scale, alpha=scale)
            d *= p
            d_q[:, :, block].copy_(matmul(d, k[:, seen]).unflatten(0, (rows, heads)))
            d_k[:, :, seen].add_(matmul(d.mT, q[:, block]).unflatten(0, (rows, heads)))
            d_v[:, :, seen].add_(matmul(p.mT, grad[:, block]).unflatten(0, (rows, heads)))
        return d_q, d_k, d_v


def _blocks(length: int) -> list[tuple[slice, slice]]:
    """Each block's queries, and the keys that they see."""
    return [(slice(start, start + BLOCK), slice(start + BLOCK)) for start in range(0, length, BLOCK)]
