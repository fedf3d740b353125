"""Small models for tests."""

import torch

from freetf import FreeTransformer, FreeTransformerConfig

SIZES = {
    "vocab_size": 40,
    "d_model": 32,
    "n_layers": 3,
    "n_heads": 4,
    "n_kv_heads": 2,
    "d_ff": 48,
    "latent_bits": 6,
}


def tiny_model(**overrides):
    """In float64, with weights stirred so that the latent and every bias matter."""
    model = FreeTransformer(FreeTransformerConfig(**SIZES | overrides)).double()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return model


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
