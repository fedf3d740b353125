"""The Llama block, and the encoder built from one."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freetf.model import short_attention
from freetf.model.config import FreeTransformerConfig
from freetf.model.kernels import rms_norm, rotate, swiglu
from freetf.model.layout import Layout
from freetf.model.products import linear


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class RMSNorm(nn.Module):
    def __init__(self, config: FreeTransformerConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.ones(config.d_model))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.to(x.dtype), self.eps)


class Attention(nn.Module):
    """Grouped-query attention with RoPE. `focused` adds the query and key biases that aim it."""

    def __init__(self, config: FreeTransformerConfig, layer: int, focused: bool) -> None:
        super().__init__()
        self.layer, self.size = layer, config.head_size
        heads, kv_heads = config.n_heads, config.kv_heads
        self.query = Linear(config.d_model, heads * self.size, bias=config.qkv_bias)
        self.key_value = Linear(config.d_model, 2 * kv_heads * self.size, bias=config.qkv_bias)
        self.out = Linear(heads * self.size, config.d_model, bias=config.out_bias)
        self.query_focus = nn.Parameter(torch.empty(heads * self.size)) if focused else None
        self.key_focus = nn.Parameter(torch.empty(kv_heads * self.size)) if focused else None

    def forward(self, x: Tensor, source: Tensor, layout: Layout) -> Tensor:
        """Queries from x (B, T, d), or (1, 1, d) for one query everywhere; the rest from source (B, T, d)."""
        rows, length, _ = source.shape
        q = self.query(x)
        k, v = self.key_value(source).chunk(2, -1)
        if self.query_focus is not None and self.key_focus is not None:
            q, k = q + self.query_focus.to(q.dtype), k + self.key_focus.to(k.dtype)
        if layout.turn is None:
            q, k, v = (part.expand(rows, length, -1).unflatten(-1, (-1, self.size)) for part in (q, k, v))
            q, k = rotate(q, layout.cos, layout.sin), rotate(k, layout.cos, layout.sin)
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        else:
            q, k = (torch.bmm(part.view(rows, -1, self.size), layout.turn).unsqueeze(2) for part in (q, k))
            v = v.view(rows, -1, 1, self.size)
        if layout.cache is not None:
            k, v = layout.cache.extend(self.layer, k, v)
        return self.out(attend(q, k, v, layout).transpose(1, 2).flatten(2))


def attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    """Softmax attention over (B, heads, T, head size) by the fastest kernel that fits the layout."""
    grouped = q.shape[1] != k.shape[1]
    if layout.mask is not None and not isinstance(layout.mask, Tensor):
        from torch.nn.attention.flex_attention import flex_attention

        flex: Any = flex_attention if torch.compiler.is_compiling() else _compiled(flex_attention)
        return flex(q, k, v, block_mask=layout.mask, enable_gqa=grouped)
    if grouped and q.shape[2] == 1 and not layout.causal:
        # In decoding, a group's heads can pose as positions, so each cached key is read once.
        folded = q.reshape(len(q), k.shape[1], -1, q.shape[3])
        return F.scaled_dot_product_attention(folded, k, v, layout.mask).reshape(q.shape)
    if layout.causal and short_attention.suits(q):
        return short_attention.attend(q, k, v)
    return F.scaled_dot_product_attention(q, k, v, layout.mask, is_causal=layout.causal, enable_gqa=grouped)


@cache
def _compiled(function: Callable) -> Callable:
    return torch.compile(function)


class FeedForward(nn.Module):
    """SwiGLU."""

    def __init__(self, config: FreeTransformerConfig) -> None:
        super().__init__()
        self.gate_up = Linear(config.d_model, 2 * config.d_ff, bias=config.mlp_bias)
        self.down = Linear(config.d_ff, config.d_model, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(swiglu(self.gate_up(x)))


class Block(nn.Module):
    """A pre-norm block."""

    def __init__(self, config: FreeTransformerConfig, layer: int, focused: bool) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config)
        self.attention = Attention(config, layer, focused)
        self.feed_forward_norm = RMSNorm(config)
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, layout: Layout, source: Tensor | None = None) -> Tensor:
        """x gives the queries and the residual; `source` (B, T, d), x by default, the keys and values."""
        normed = self.attention_norm(x)
        x = x + self.attention(normed, normed if source is None else self.attention_norm(source), layout)
        return x + self.feed_forward(self.feed_forward_norm(x))


class Encoder(nn.Module):
    """The non-causal block. Its queries are one learned vector, told apart by RoPE alone."""

    def __init__(self, config: FreeTransformerConfig) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.empty(config.d_model))
        self.block = Block(config, layer=-1, focused=config.latent_init != "plain")
        self.norm = RMSNorm(config)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        """The first half's output (B, T, d) to the features (B, T, d) that the bits are read from."""
        return self.norm(self.block(self.query.to(x.dtype).view(1, 1, -1), layout, x))
