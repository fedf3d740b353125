"""Plain warnings about a latent that has gone wrong."""

from collections.abc import Mapping
from typing import Any

IGNORED_GAIN = 0.02  # nats per token

IGNORED = (
    "The decoder ignores the latent: latent_gain is {latent_gain:.3f} nats at a KL of {kl_bits:.2f} bits. "
    "Try model.latent_init=live, a higher model.free_bits, model.free_bits_scope=sequence, or more steps."
)
AUTOENCODER = (
    "The model has become an autoencoder: the latent carries the text (ce {ce:.2f} nats with the encoder, "
    "{prior_ce:.2f} without), so samples will fall apart. Lower model.free_bits."
)


def diagnose(figures: Mapping[str, Any]) -> str | None:
    """The template of the warning that the figures of a model with a latent call for, if any."""
    ce, gain = figures["ce"], figures["latent_gain"]
    if gain < IGNORED_GAIN:
        return IGNORED
    if ce < 0.05 * figures["prior_ce"] or (gain > 2 and ce < figures["nll"] / 2):
        return AUTOENCODER
    return None
