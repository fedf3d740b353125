"""Small models for tests."""

import torch

from freetf import FreeTransformer, FreeTransformerConfig
from freetf.model.ops import attention, cross_entropy, pointwise, products

SIZES = {
    "vocab_size": 40,
    "d_model": 32,
    "n_layers": 3,
    "n_heads": 4,
    "n_kv_heads": 2,
    "d_ff": 48,
    "latent_bits": 6,
}
SHARES = [0.15, 0.5, 0.3, 0.05]  # the prior of `modes_model`


def tiny_model(**overrides):
    """In float64, with weights stirred so that the latent and every bias matter."""
    model = FreeTransformer(FreeTransformerConfig(**SIZES | overrides)).double()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return model


def modes_model(**overrides):
    """A model of bytes with four codes that write very different texts, and an uneven prior."""
    modes = {"vocab_size": 257, "eos_id": 256, "latent_bits": 2, "latent_posterior": "exact"}
    model = tiny_model(**modes | overrides).eval()
    model.modes.scale.fill_(8)
    model.modes.shares.copy_(torch.tensor(SHARES, dtype=torch.float64))
    return model


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def plain_formulas(monkeypatch):
    """Turns the CPU's own kernels off."""
    for module in (attention, cross_entropy, pointwise, products):
        monkeypatch.setattr(module, "use_cpu_kernels", lambda x: False)
