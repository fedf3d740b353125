"""A block's decoding step on a CPU, in few operations.

Each product pushes the interpreter out of the processor's caches, so the small operations between two
products run slowly. At batch 1 an ordinary Block spends as long on them as on its products.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freetf.model.ops.packing import pack
from freetf.model.ops.products import linear


@torch.no_grad()
def prepare_for_decoding(model: Any) -> None:
    """Speeds up a stock FreeTransformer on a CPU. It can then only be run: never train, move or save it."""
    if model.device.type != "cpu":
        return
    weights = list((model.head or model.embedding).parameters())
    for index, block in enumerate(model.blocks):
        if _is_plain(block):
            model.blocks[index] = fused = DecodingBlock(block)
            weights += [weight for weight, _ in fused.products]
        else:
            weights += block.parameters()
    pack(weights)


def _is_plain(block: Any) -> bool:
    """Whether a Block has RoPE, and no QK-norm, aimed attention or LoRA."""
    extras = [block.attention.query_norm, block.attention.query_focus]
    extras += [getattr(module, "lora", None) for module in block.modules()]
    return block.attention.rotates and all(extra is None for extra in extras)


class DecodingBlock(nn.Module):
    """A Llama `Block` that reads one token a row by itself, and leaves every other pass to that block."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block, attention, feed_forward = block, block.attention, block.feed_forward
        self.layer, self.size = attention.layer, attention.size
        heads, kv_heads = (len(part.weight) // self.size for part in (attention.query, attention.key_value))
        self.heads = (heads, kv_heads // 2, kv_heads // 2)
        query, key_value = attention.query, attention.key_value
        self.products = [(_join(query.weight, key_value.weight), _join(query.bias, key_value.bias))]
        for layer in (attention.out, feed_forward.gate_up, feed_forward.down):
            self.products.append((layer.weight, layer.bias))
        # RMSNorm is x * sqrt(d) / hypot(|x|, sqrt(d * eps)).
        root = math.sqrt(query.in_features)
        self.gains = [norm.weight * root for norm in (block.attention_norm, block.feed_forward_norm)]
        self.floor = query.weight.new_tensor(root * math.sqrt(block.attention_norm.eps))

    def forward(self, x: Tensor, context: Any, source: Tensor | None = None) -> Tensor:
        rows, length, _ = x.shape
        if length > 1 or source is not None or context.cache is None:
            return self.block(x, context, source)
        (qkv, out, gate_up, down), size = self.products, self.size
        heads = linear(self._norm(x, 0), *qkv).view(rows, -1, size)
        q, k, _ = (heads @ context.rotation.matrix).unsqueeze(2).split_with_sizes(self.heads, 1)
        k, v = context.cache.extend(self.layer, k, heads[:, -self.heads[2] :, None])
        q = q.view(rows, self.heads[1], -1, size)  # a group's heads pose as positions
        x = linear(F.scaled_dot_product_attention(q, k, v, context.mask).reshape(rows, 1, -1), *out).add_(x)
        gate, up = linear(self._norm(x, 1), *gate_up).chunk(2, -1)
        return linear(F.silu(gate).mul_(up), *down).add_(x)

    def _norm(self, x: Tensor, index: int) -> Tensor:
        return (x / torch.linalg.vector_norm(x, 2, -1, True).hypot_(self.floor)).mul_(self.gains[index])


def _join(first: Tensor | None, second: Tensor | None) -> Any:
    """Two parameters as one tensor. They become its views, so that it takes no more memory."""
    if first is None or second is None:
        return None
    joined = torch.cat((first, second))
    first.data, second.data = joined.split([len(first), len(second)])
    return joined
