"""A model's parameters and FLOPs, from its config alone, and a GPU's peak FLOP/s."""

import re

import torch

from freetf.model.config import FreeTransformerConfig
from freetf.model.transformer import FreeTransformer

# Dense bf16 TFLOP/s by the vendor's datasheets; the first name that is among the device's words wins.
_PEAKS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250,
    "GH200": 989, "GB200": 2500,
}  # fmt: skip


def peak_flops(device: torch.device) -> float | None:
    """A GPU's peak bf16 FLOP/s, for MFU. None if it is unknown, as for a MIG slice."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    words = set(re.split(r"\W+", name))
    peaks = (peak * 1e12 for kind, peak in _PEAKS.items() if words >= set(kind.split()))
    return None if "MIG" in words else next(peaks, None)


def count_parameters(config: FreeTransformerConfig) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in FreeTransformer(config).parameters())


def flops_per_token(config: FreeTransformerConfig, seq_len: int) -> int:
    """FLOPs of the matrix products in one token's forward and backward pass.

    Causal attention counts the half of the square that it needs; recomputation counts nothing.
    """
    c = config
    d, width = c.d_model, c.n_heads * c.head_size
    block = 2 * d * width + 2 * d * c.kv_heads * c.head_size + 3 * d * c.d_ff
    attention = 2 * width * seq_len
    rank = c.embedding_rank or 0
    head = rank * (d + c.vocab_size) if rank and c.tie_embeddings else d * c.vocab_size
    products = c.n_layers * (block + attention // 2) + rank * d + head
    if not c.latent_bits:
        return 6 * products
    if c.has_modes:  # every code gets a forward pass of the second half
        return 6 * products + 2 * c.n_codes * (
            (c.n_layers - c.first_half_layers) * (block + attention // 2) + head
        )
    encoder = block - d * width + attention + d * c.latent_bits  # its one query is projected once
    encoder += (c.encoder_layers - 1) * (block + attention)
    encoder += d * c.latent_bits if c.latent_prior == "learned" else 0
    table = d * c.latent_groups * 2 ** (c.latent_bits // c.latent_groups)  # one product, in the backward pass
    return 6 * (products + encoder) + 2 * table
