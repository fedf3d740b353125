"""Tiny models with each of the latent's designs, and their exact likelihood."""

import itertools

import torch

from freetf import FreeTransformer, FreeTransformerConfig
from freetf.model.latent import code_distribution

DESIGNS = [
    {"latent_span": 2},
    {"latent_span": 0, "latent_residual": True, "encoder_layers": 2},
    {"latent_prior": "learned", "latent_layer": 0, "kl_floor": 0.5},
    {"latent_span": 3, "latent_prior": "learned", "latent_layer": 2, "n_layers": 3},
]
SIZES = {"vocab_size": 3, "d_model": 16, "n_layers": 2, "n_heads": 2, "d_ff": 16, "max_seq_len": 16}


@torch.no_grad()
def designed_model(**design):
    """In float64, with a latent that matters, and a posterior and a prior that are far from uniform."""
    model = FreeTransformer(FreeTransformerConfig(**SIZES | {"latent_bits": 2} | design)).double().eval()
    model.table.weight *= 4
    model.head.weight *= 3
    model.mapper.logit_projection.weight *= 2
    for block in model.blocks:
        block.attention.out.weight *= 4
    if model.prior is not None:
        model.prior.weight.normal_(0, 0.25)
    return model


def span_starts(model, length):
    span = model.config.latent_span or length
    return [t - t % span for t in range(length)]


@torch.no_grad()
def enumerated(model, tokens, targets, draw_from=None):
    """log p(targets) for one row (1, T), summed over every sequence of latents.

    Their probabilities come from the prior, or from the bit logits (1, T, H) in `draw_from`.
    """
    starts = span_starts(model, tokens.shape[1])
    firsts = sorted(set(starts))
    choices = torch.tensor(list(itertools.product(range(2**model.config.latent_bits), repeat=len(firsts))))
    logits = model(tokens, draw_from="prior").bit_logits if draw_from is None else draw_from
    log_prior = code_distribution(logits[0, firsts]).log().gather(1, choices.T).sum(0)
    codes = choices[:, [firsts.index(start) for start in starts]]
    return float((log_prior - model(tokens, targets, codes=codes, draws=len(codes)).ce.sum(1)).logsumexp(0))
