"""The network's layers: the Llama block and its parts, the encoder, and the token embedding."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freetf.model import ops
from freetf.model.config import FreeTransformerConfig
from freetf.model.positions import AttentionContext, frequencies
from freetf.model.rng import FACTOR_BOUND, GAIN, VECTOR_RMS, Rebuildable, generator, normal

ENCODER = -1  # the `layer` of the encoder's last block; its others count on downwards


class Block(Rebuildable):
    """A pre-norm block, number `layer` from 0. A subclass can be a model's `block_class`."""

    def __init__(self, config: FreeTransformerConfig, layer: int) -> None:
        super().__init__()
        name = f"blocks.{layer}" if layer >= 0 else f"encoder.blocks.{ENCODER - 1 - layer}"
        name = "encoder.block" if layer == ENCODER else name
        self.attention_norm = RMSNorm(config)
        self.attention = Attention(config, layer, f"{name}.attention")
        self.feed_forward_norm = RMSNorm(config)
        self.feed_forward = FeedForward(config, f"{name}.feed_forward")

    def forward(self, x: Tensor, context: AttentionContext, source: Tensor | None = None) -> Tensor:
        """x (B, T, d) gives the queries and the residual; `source`, x by default, the keys and values.

        Only the block that receives the latent gets a `source`. `context` holds positions, masks and the
        cache, and is passed on to attention as it is.
        """
        normed = self.attention_norm(x)
        x = x + self.attention(normed, normed if source is None else self.attention_norm(source), context)
        return x + self.feed_forward(self.feed_forward_norm(x))


class Encoder(nn.Module):
    """The encoder: a non-causal `block` whose queries are one learned vector, told apart by RoPE alone.

    A deeper encoder first passes its input through ordinary `blocks`, also without a causal mask.
    """

    def __init__(self, config: FreeTransformerConfig) -> None:
        super().__init__()
        self.query = nn.Parameter(normal("encoder.query", VECTOR_RMS, config.d_model))
        self.blocks = nn.ModuleList(Block(config, ENCODER - 1 - i) for i in range(config.encoder_layers - 1))
        self.block = Block(config, ENCODER)
        self.norm = RMSNorm(config)

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        """The first half's output (B, T, d) to the features (B, T, d) that the bits are read from."""
        for block in self.blocks:
            x = block(x, context, None)
        return self.norm(self.block(self.query.to(x.dtype).view(1, 1, -1), context, x))


class Attention(nn.Module):
    """Grouped-query attention with RoPE. Where the latent is read or written, two biases aim it."""

    def __init__(self, config: FreeTransformerConfig, layer: int, name: str) -> None:
        super().__init__()
        c = config
        self.layer, self.size = layer, c.head_size
        width, kv_width = c.n_heads * c.head_size, c.kv_heads * c.head_size
        self.query = Linear(f"{name}.query", c.d_model, width, c.qkv_bias)
        self.key_value = Linear(f"{name}.key_value", c.d_model, 2 * kv_width, c.qkv_bias)
        self.out = Linear(f"{name}.out", width, c.d_model, c.out_bias, shares=2 * c.n_layers)
        if c.qkv_bias and c.look_back and layer == 0 and c.first_half_layers:
            self._look_back(c)
        self.rotates = layer not in (c.nope_layers or ())
        self.query_norm = self.key_norm = None
        if c.qk_norm:  # the encoder's queries and keys keep their first size, or they would drown its aim
            self.query_norm, self.key_norm = (
                HeadNorm(c, GAIN if layer == ENCODER else 1.0) for _ in range(2)
            )
        self.query_focus = self.key_focus = None
        if c.has_encoder and layer in (ENCODER, c.injection_layer) and c.latent_init != "plain":
            ahead = [1 + c.latent_look_ahead * head if layer == ENCODER else 0 for head in range(c.n_heads)]
            length = 0.0 if c.latent_init == "gated" and layer != ENCODER else c.latent_focus
            self.query_focus, self.key_focus = _focus(c, length, ahead), _focus(c, length, [0] * c.kv_heads)

    def _look_back(self, c: FreeTransformerConfig) -> None:
        """Aims each head at one of the last tokens, which a short run would spend many steps on learning."""
        if self.query.weight.is_meta:
            return
        back = [-1 - head for head in range(c.n_heads)]
        for layer, offsets in ((self.query, back), (self.key_value, [0] * c.kv_heads)):
            pairs = _focus(c, c.look_back, offsets).detach().view(-1, c.head_size // 2)
            pairs[:, c.head_size // 4 :] = 0  # the slow pairs cannot tell neighbours apart
            layer.bias.detach()[: pairs.numel()] = pairs.flatten()

    def forward(self, x: Tensor, source: Tensor, context: AttentionContext) -> Tensor:
        """Queries from x (B, T, d), or (1, 1, d) for one query everywhere; the rest from source (B, T, d)."""
        q = self.query(x)
        k, v = self.key_value(source).chunk(2, -1)
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        if self.query_focus is not None and self.key_focus is not None:
            q, k = q + self.query_focus.to(q.dtype), k + self.key_focus.to(k.dtype)
        if x is not source:
            q = q.expand(*source.shape[:2], -1)
        rotation = context.rotation if self.rotates else None
        q = ops.split_heads(q, self.size, rotation)
        k = ops.split_heads(k, self.size, rotation)
        v = ops.split_heads(v, self.size)
        if context.cache is not None:
            k, v = context.cache.extend(self.layer, k, v)
        return self.out(ops.attend(q, k, v, context.mask, context.causal).transpose(1, 2).flatten(2))


def _focus(config: FreeTransformerConfig, length: float, ahead: list[int]) -> nn.Parameter:
    """Each head's bias. After RoPE, a query's times a key's peaks so many positions `ahead`."""
    cpu = torch.device("cpu")
    angles = torch.tensor(ahead, device=cpu).unsqueeze(1) * frequencies(config, cpu, torch.float32)
    length *= (16 / config.head_size) ** 0.25  # keeps the peak attention logit
    bias = length * torch.cat((angles.cos(), angles.sin()), -1).flatten()
    return nn.Parameter(bias.to(torch.get_default_device(), torch.get_default_dtype()))


class FeedForward(nn.Module):
    """The SwiGLU feed-forward layer."""

    def __init__(self, config: FreeTransformerConfig, name: str) -> None:
        super().__init__()
        c = config
        self.gate_up = Linear(f"{name}.gate_up", c.d_model, 2 * c.d_ff, c.mlp_bias)
        self.down = Linear(f"{name}.down", c.d_ff, c.d_model, c.mlp_bias, shares=2 * c.n_layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(ops.swiglu(self.gate_up(x)))


class Linear(nn.Linear):
    """A linear layer that can take a LoRA adapter.

    `name` keys the initial weights. A layer that is one of n to add to the stream has `shares=n`.
    """

    def __init__(self, name: str, inputs: int, outputs: int, bias: bool, shares: int = 1) -> None:
        super().__init__(inputs, outputs, bias=False, device="meta")
        self.weight = nn.Parameter(
            normal(f"{name}.weight", GAIN / math.sqrt(inputs * shares), outputs, inputs)
        )
        if bias:
            self.bias = nn.Parameter(torch.zeros(outputs))
        self.lora: Adapter | None = None

    def forward(self, input: Tensor) -> Tensor:
        output = ops.linear(input, self.weight, self.bias)
        return output if self.lora is None else output + self.lora(input)


class Adapter(nn.Module):
    """LoRA's update to the Linear `name`: `scale * up @ down`, which starts at zero."""

    def __init__(self, name: str, outputs: int, inputs: int, rank: int, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.down = nn.Parameter(normal(f"{name}.lora.down", GAIN / math.sqrt(inputs), rank, inputs))
        self.up = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x, self.down) * self.scale, self.up)


class RMSNorm(nn.Module):
    """Root mean square normalisation with a learned gain."""

    def __init__(self, config: FreeTransformerConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.ones(config.d_model))

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight.to(x.dtype), self.eps)


class HeadNorm(nn.Module):
    """QK-norm: an RMSNorm on each head of (..., heads * head size), with one `weight` for all heads."""

    def __init__(self, config: FreeTransformerConfig, gain: float) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.full((config.head_size,), gain))

    def forward(self, x: Tensor) -> Tensor:
        heads = x.unflatten(-1, (-1, len(self.weight)))
        return ops.rms_norm(heads, self.weight.to(x.dtype), self.eps).flatten(-2).to(x.dtype)


class FEDEmbedding(nn.Module):
    """A vocab_size x d_model table stored as A (vocab_size x k) times B (k to d_model)."""

    def __init__(self, vocab_size: int, d_model: int, k: int = 256, padding_idx: int | None = None) -> None:
        super().__init__()
        if min(vocab_size, d_model, k) <= 0:
            raise ValueError(f"vocab_size, d_model and k must be positive, not {vocab_size}, {d_model}, {k}")
        if padding_idx is not None and not -vocab_size <= padding_idx < vocab_size:
            raise ValueError(f"padding_idx ({padding_idx}) must be below vocab_size ({vocab_size})")
        self.vocab_size, self.d_model, self.k = vocab_size, d_model, k
        self.scale = math.sqrt(d_model)
        self.A = nn.Embedding(vocab_size, k, padding_idx=padding_idx)
        self.B = nn.Linear(k, d_model, bias=False)
        nn.init.uniform_(self.A.weight, -FACTOR_BOUND, FACTOR_BOUND)
        nn.init.uniform_(self.B.weight, -FACTOR_BOUND, FACTOR_BOUND)
        if padding_idx is not None:
            nn.init.zeros_(self.A.weight[padding_idx])

    def forward(self, ids: Tensor) -> Tensor:
        """Ids of any shape (...) to vectors (..., d_model)."""
        return self.B(self.A(ids)) * self.scale

    def get_embedding_matrix(self) -> Tensor:
        """The (vocab_size, d_model) table that `forward` looks up."""
        return self.B(self.A.weight) * self.scale


def token_embedding(config: FreeTransformerConfig) -> nn.Embedding | FEDEmbedding:
    """The model's embedding: a full table, or with `embedding_rank` two factors."""
    c = config
    if c.embedding_rank is None:
        std = GAIN / math.sqrt(c.d_model) if c.tie_embeddings else VECTOR_RMS
        return nn.Embedding.from_pretrained(
            normal("embedding.weight", std, c.vocab_size, c.d_model), freeze=False
        )
    embedding = FEDEmbedding(c.vocab_size, c.d_model, c.embedding_rank)
    for name, factor in embedding.named_parameters("embedding"):
        nn.init.uniform_(factor, -FACTOR_BOUND, FACTOR_BOUND, generator(name))
    return embedding


def weight_of(layer: Any) -> Tensor:
    """The matrix of a Linear or an Embedding, with what a peft adapter adds to it: `weight` lacks that."""
    weight = layer.weight
    if not hasattr(layer, "base_layer"):
        return weight
    if isinstance(layer.base_layer, nn.Embedding):
        return layer(torch.arange(len(weight), device=weight.device))
    return layer(torch.eye(weight.shape[1], device=weight.device, dtype=weight.dtype)).T


def initial_rms(d_model: int, k: int) -> float:
    """RMS of a fresh FEDEmbedding's output."""
    return math.sqrt(d_model * k) * FACTOR_BOUND**2 / 3


def tied_head_scale(d_model: int, k: int) -> float:
    """Factor on the logits of a head tied to the two factors. Stored weights rely on this formula.

    At first the stream is mostly the token's own embedding, so that token's unscaled logit is about
    sqrt(d_model) * initial_rms: 55 at d_model 4,096. Holding it to 2.5 keeps the first loss near ln(vocab).
    """
    return min(1.0, 2.5 / (math.sqrt(d_model) * initial_rms(d_model, k)))
