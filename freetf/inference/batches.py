"""From a data batch to the model's arguments."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from freetf.model.noise import stream_key, uniform


def sample_noise(seed: int, stream: str, indices: Iterable[int], length: int, bits: int) -> torch.Tensor:
    """The latent noise (B, length, bits) of the samples with these global indices."""
    return uniform([stream_key(seed, stream, int(index)) for index in indices], length, bits)


def model_inputs(batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """The batch's tensors that `FreeTransformer.forward` takes, on `device`."""
    names = ("tokens", "targets", "mask", "documents", "noise")
    return {name: batch[name].to(device, non_blocking=True) for name in names if name in batch}
