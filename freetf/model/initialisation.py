"""Initial weights, each a pure function of the seed and the parameter's name.

So a sharded model starts as an unsharded one does, and a baseline with the same decoder as its
Free Transformer. A GPU draws other numbers than a CPU.
"""

import math

import torch
from torch import Tensor

from freetf.model import rope
from freetf.model.config import FreeTransformerConfig
from freetf.model.embedding import FACTOR_BOUND
from freetf.model.latent import bit_patterns
from freetf.model.noise import stream_key

GAIN = 3**-0.5  # a matrix's std, times sqrt(fan-in)
VECTOR_RMS = 0.3  # of an untied embedding, and of the encoder's query
# About the RMS that the first half's output has after a few dozen steps. A factorised or tied embedding
# starts far smaller, and a table sized to that is soon drowned.
TABLE_RMS = 0.6
READOUT_GAIN = 0.24  # starts the KL near 0.16 bits at H = 16


def initial_value(
    config: FreeTransformerConfig, name: str, shape: torch.Size, seed: int, device: torch.device
) -> Tensor:
    """The whole float32 tensor that the parameter `name` starts as."""
    generator = torch.Generator(device).manual_seed(stream_key(seed, "weights", name))

    def normal(std: float, size: tuple[int, ...] = shape) -> Tensor:
        return torch.empty(size, device=device).normal_(0, std, generator=generator)

    live = config.latent_init != "plain"
    if name.endswith("norm.weight"):
        return torch.ones(shape, device=device)
    if name.endswith((".bias", ".gate")):
        return torch.zeros(shape, device=device)
    if name.endswith("_focus"):
        return _focus(config, name, shape[0] // config.head_size, device)
    if name in ("embedding.A.weight", "embedding.B.weight"):
        return torch.empty(shape, device=device).uniform_(-FACTOR_BOUND, FACTOR_BOUND, generator=generator)
    if name == "embedding.weight":
        return normal(GAIN / math.sqrt(config.d_model) if config.tie_embeddings else VECTOR_RMS)
    if name == "encoder.query":
        return normal(VECTOR_RMS)
    if name == "mapper.logit_projection.weight" and live:
        return normal(READOUT_GAIN / math.sqrt(config.d_model))
    if name == "table.weight":
        if not live:
            return normal(TABLE_RMS / math.sqrt(config.latent_groups))
        # Independent rows would average to nothing under a vague posterior, so each bit gets a direction.
        bits = config.latent_bits // config.latent_groups
        directions = normal(TABLE_RMS / math.sqrt(config.latent_bits), (config.latent_groups, bits, shape[1]))
        return ((2 * bit_patterns(bits, directions) - 1) @ directions).flatten(0, 1)
    writes_stream = name.endswith(("out.weight", "down.weight"))
    return normal(GAIN / math.sqrt(shape[1] * (2 * config.n_layers if writes_stream else 1)))


def _focus(config: FreeTransformerConfig, name: str, heads: int, device: torch.device) -> Tensor:
    """Biases whose product, after RoPE, peaks ahead (in the encoder) or at the query's own position."""
    in_encoder = name.startswith("encoder.")
    length = config.latent_focus * (16 / config.head_size) ** 0.25  # keeps the peak attention logit
    if config.latent_init == "gated" and not in_encoder:
        length = 0.0
    ahead = torch.zeros(heads, 1, device=device)
    if in_encoder and name.endswith("query_focus"):
        ahead += 1 + config.latent_look_ahead * torch.arange(heads, device=device).unsqueeze(1)
    angles = ahead * rope.frequencies(config, device, torch.float32)
    return length * torch.cat((angles.cos(), angles.sin()), -1).flatten()
