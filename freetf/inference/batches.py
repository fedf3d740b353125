"""The model's inputs: loaders' batches, padding, latent noise, and the check that a pass fits the memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from freetf.devices import device_memory
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.model.latent import IGNORE, prior_codes
from freetf.model.precision import compute_dtype
from freetf.model.rng import stream_key, uniform
from freetf.model.transformer import FreeTransformer


def as_batch(given: Any) -> dict[str, Any]:
    """A loader's batch as `tokens` and shifted `targets` (B, T), with its other entries."""
    if isinstance(given, list | tuple) and len(given) == 1:  # from a TensorDataset
        (given,) = given
    batch = dict(given) if isinstance(given, Mapping) else {"input_ids": given}
    names = ("input_ids", "labels", "attention_mask") if "input_ids" in batch else ("tokens", "targets")
    tensors = [batch.pop(name, None) for name in names]
    first, present = tensors[0], [x for x in tensors if x is not None or len(names) == 2]
    if not all(isinstance(x, Tensor) and x.ndim == 2 and x.shape == first.shape for x in [first, *present]):
        raise UserError(
            "cannot read the loader's batch. Give a tensor of ids (B, T + 1), or a dictionary of tensors "
            "of one shape: tokens and targets, or input_ids with labels and attention_mask if there are any."
        )
    if first.is_floating_point():
        raise UserError(f"the loader's token ids are of type {first.dtype}: give integers.")
    if mixed := batch.keys() & {"tokens", "targets", "labels", "attention_mask"}:
        raise UserError(
            f"the loader's batch has {names[0]}, and its {min(mixed)} would go unread: use one form."
        )
    if len(names) == 2:
        return _masked(batch | {"tokens": first.long(), "targets": tensors[1].long()})
    _, labels, mask = tensors
    batch |= {"tokens": first[:, :-1].long(), "targets": (first if labels is None else labels)[:, 1:].long()}
    if mask is not None and not mask.all():
        # A row's last token is only a target, whether padding follows it or not.
        batch["mask"] = mask[:, :-1].bool() & mask[:, 1:].bool()
    if "position_ids" in batch:  # transformers starts them again at each document of a packed row
        batch["documents"] = (batch.pop("position_ids")[:, :-1] == 0).cumsum(1).expand_as(batch["tokens"])
    return _masked(batch)


def _masked(batch: dict[str, Any]) -> dict[str, Any]:
    """The batch with no target on its padding, which would otherwise count as scored."""
    if "mask" in batch:
        batch["mask"] = batch["mask"].bool()
        batch["targets"] = torch.where(batch["mask"], batch["targets"], IGNORE)
    return batch


def split_rows(batch: dict[str, Any], size: int | None) -> list[dict[str, Any]]:
    """Micro-batches of at most `size` rows. Each gets the whole of an entry that does not go by rows."""
    rows = len(batch["tokens"])
    by_rows = [
        name
        for name, x in batch.items()
        if (isinstance(x, list | tuple) or getattr(x, "ndim", 0) > 0) and len(x) == rows
    ]
    size = size or rows
    return [batch | {name: batch[name][i : i + size] for name in by_rows} for i in range(0, rows, size)]


def openings(batch: dict[str, Any], length: int) -> dict[str, Any]:
    """The batch with each example cut off after its first `length` targets.

    On a CPU what is left moves together, into shorter rows. A GPU keeps its compiled shapes.
    """
    shape, scored = batch["tokens"].shape, (batch["targets"] != IGNORE).long()
    documents = batch.get("documents", torch.zeros_like(scored))
    starts = documents.diff(dim=1, prepend=documents[:, :1]) != 0
    before = scored.cumsum(1) - scored
    kept = (before - torch.where(starts, before, 0).cummax(1).values < length) & batch.get("mask", True)
    batch = _masked(batch | {"mask": kept, "documents": starts.cumsum(1)})
    if not kept.is_cpu:
        return batch
    order = (~kept).argsort(dim=1, stable=True)[:, : max(1, int(kept.sum(1).max()))]
    rows = torch.arange(shape[0]).unsqueeze(1)
    return {
        name: x[rows, order] if isinstance(x, Tensor) and x.shape[:2] == shape else x
        for name, x in batch.items()
    }


def model_inputs(batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """The batch's tensors that `FreeTransformer.forward` takes, on `device`."""
    names = ("tokens", "targets", "mask", "documents", "noise", "budgeted")
    return {name: batch[name].to(device, non_blocking=True) for name in names if name in batch}


def sample_noise(
    seed: int, stream: str, indices: Iterable[int], length: int, bits: int, device: torch.device | None = None
) -> Tensor:
    """The latent noise (B, length, bits) of the samples with these global indices."""
    return uniform([stream_key(seed, stream, int(index)) for index in indices], length, bits, device=device)


def prior_inputs(config: FreeTransformerConfig, noise: Tensor) -> dict[str, Any]:
    """`forward`'s arguments for latents that `noise` (B, T, H) draws from the prior."""
    if config.has_independent_latents:  # the same codes, with no KL to compute in each decoding step
        return {"codes": prior_codes(noise)}
    return {"noise": noise, "draw_from": "prior"}


def left_pad(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Tokens (B, longest), and their mask unless the rows are even."""
    longest = max(map(len, rows))
    tokens = torch.tensor([[0] * (longest - len(row)) + list(row) for row in rows], device=device)
    if all(len(row) == longest for row in rows):
        return tokens, None
    padding = torch.tensor([[longest - len(row)] for row in rows], device=device)
    return tokens, torch.arange(longest, device=device) >= padding


def align_noise(noise: Tensor, lengths: Sequence[int], slots: int) -> Tensor:
    """Noise (B, positions, H) to (B, slots, H), for left-padded rows of these `lengths`."""
    padding = max(lengths) - torch.tensor(lengths).unsqueeze(1)
    positions = (torch.arange(slots) - padding).clamp(0, noise.shape[1] - 1)
    return noise[torch.arange(len(lengths)).unsqueeze(1), positions]


def require_memory(
    model: FreeTransformer, read: int = 0, cached: int = 0, logits: int = 0, masked: int = 0
) -> None:
    """Raises MemoryError if a pass surely exceeds the device. Each count is of positions, over all rows.

    The pass `read`s so many at once, keeps `cached` ones' keys and values, and makes `logits` for some.
    If it has a mask, `masked` is the length of a row.
    """
    c, size = model.config, compute_dtype(model.norm.weight).itemsize
    needed = (
        read * size * 2 * (c.d_model + c.d_ff)
        + cached * size * 2 * c.n_layers * c.kv_heads * c.head_size
        + max(read, cached) * 16 * c.latent_bits  # the noise is made from two int64 tensors
        + read * masked * (1 + size)  # as booleans, and as the numbers that attention adds
        + logits * 8 * c.vocab_size
    )
    if needed > (memory := device_memory(model.device.type)):
        raise MemoryError(
            f"one batch needs over {needed / 1e9:,.0f} GB, and there are {memory / 1e9:,.0f} GB"
        )
