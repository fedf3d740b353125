"""A model's miniature: its depth, RoPE, biases and codes, but narrow, with random weights, and on bytes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from freetf.data.tokenizer import byte_tokenizer, find_eos
from freetf.export.decoder import Decoder, open_decoder
from freetf.model.config import FreeTransformerConfig
from freetf.model.rng import seeded
from freetf.model.transformer import FreeTransformer
from freetf.weights.folder import save


@torch.no_grad()
def miniature(config: FreeTransformerConfig, folder: Path) -> Decoder:
    """The miniature, stored in `folder`. Every weight and code moves its logits."""
    tokenizer = byte_tokenizer()
    fields: dict[str, Any] = {"n_heads": 2, "n_kv_heads": 1, "d_model": 2 * config.head_size, "d_ff": 32}
    fields |= {"vocab_size": tokenizer.get_vocab_size(), "eos_id": find_eos(tokenizer, None)}
    fields |= dict.fromkeys(("bos_id", "stop_ids", "chat_template", "chat_variables"))
    with seeded(0, "miniature"):
        model = FreeTransformer(replace(config, **fields, chat_prompts=False))
        for name, weight in model.named_parameters():
            weight.normal_(float("norm" in name), weight.shape[-1] ** -0.5)
    if config.has_modes:
        model.modes.scale.fill_(model.config.d_model**0.5)
    save(model, tokenizer, folder)
    return open_decoder(folder)
