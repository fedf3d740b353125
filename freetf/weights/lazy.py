"""Weights that are read one tensor at a time, so that a host never holds a whole model for its device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from freetf.errors import UserError
from freetf.model.lora import adapted
from freetf.weights import checkpoint


@dataclass
class LazyTensor:
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # on the CPU; it may be a view of its file, so copy it to keep it
    computed: bool = False  # by arithmetic, which another machine may round otherwise


Weights = dict[str, LazyTensor]


def in_memory(tensors: Mapping[str, Tensor], computed: bool = False) -> Weights:
    return {name: LazyTensor(tuple(x.shape), x.detach, computed) for name, x in tensors.items()}


def in_file(path: Path, cure: str) -> Weights:
    """The tensors of a safetensors file. `cure` ends the error if it cannot be read."""

    def opened() -> Any:
        try:
            return safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read {path}: {error}. {cure}") from error

    def read(name: str) -> Tensor:
        # Each has a mapping of its own, since pages stay in the process for as long as their mapping lasts.
        with opened() as file:
            return file.get_tensor(name)

    with opened() as file:
        names = file.keys()
        return {
            name: LazyTensor(tuple(file.get_slice(name).get_shape()), partial(read, name)) for name in names
        }


def in_shards(folder: Path) -> Weights:
    """The whole tensors of a checkpoint's subfolder."""
    import torch.distributed.checkpoint as dcp

    reader: Any = dcp.HuggingFaceStorageReader(str(folder))
    reader.read_metadata = cache(reader.read_metadata)  # or each tensor would read every shard's header

    def read(name: str) -> Tensor:
        whole = {name: torch.empty(entries[name].size, dtype=entries[name].properties.dtype, device="cpu")}
        with checkpoint.explaining_deletion(folder.parent):
            checkpoint.fill_tensors(folder, whole, reader)
        return whole[name]

    entries = reader.read_metadata().state_dict_metadata
    return {name: LazyTensor(tuple(entry.size), partial(read, name)) for name, entry in entries.items()}


def read_all(
    weights: Weights, device: str | torch.device = "cpu", dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    return {name: weight.read().to(device, dtype, copy=True) for name, weight in weights.items()}


def merged(weights: Weights, scale: float) -> Weights:
    """Without LoRA's adapters, each of which is added to its matrix."""

    def read(*names: str) -> Tensor:
        matrix, up, down = (weights[name].read() for name in names)
        return torch.addmm(matrix.to(up.dtype), up, down, alpha=scale)

    plain = dict(weights)
    for name, (up, down) in adapted(weights).items():
        plain[name] = LazyTensor(weights[name].shape, partial(read, name, up, down), computed=True)
        del plain[up], plain[down]
    return plain
