"""A copy on the host of what one rank writes of a checkpoint, so that training can go on meanwhile.

torch's `async_save` copies all that a rank holds, which under DDP is everything on every rank. Its
safetensors writer then builds the whole file in memory, twice over. The files here are laid out as that
writer's are, and torch.distributed.checkpoint reads them.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from freetf.ranks import rank_and_size
from freetf.storage import sync
from freetf.weights import tensor_file
from freetf.weights.checkpoint import fingerprint_file
from freetf.weights.lazy import in_memory

Parts = Mapping[str, Mapping[str, Tensor]]  # a checkpoint's subfolders; all ranks have the same names in them


class Snapshot:
    """Its memory serves one save after another, since new pages take longer to get than to fill."""

    def __init__(self) -> None:
        self._copies: dict[str, dict[str, Tensor]] = {}
        self._offsets: dict[tuple[str, str], list[int]] = {}  # of each copy in its whole tensor

    @torch.no_grad()
    def take(self, parts: Parts) -> None:
        for copy, tensor in self.allocate(parts):
            copy.copy_(tensor)

    @torch.no_grad()
    def allocate(self, parts: Parts) -> list[tuple[Tensor, Tensor]]:
        """The room for each piece that this rank writes, with that piece."""
        before, self._copies, pairs = self._copies, {part: {} for part in parts}, []
        for part, name in _own_share(parts):
            tensor = parts[part][name]
            offsets = [0] * tensor.dim()
            if isinstance(tensor, DTensor):
                offsets, tensor = list(tensor.__create_chunk_list__()[0].offsets), tensor.to_local()
            copy = before.get(part, {}).pop(name, None)
            if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
                copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._copies[part][name], self._offsets[part, name] = copy, offsets
            pairs.append((copy, tensor))
        return pairs

    def write(self, folder: Path) -> dict[str, dict[str, int]]:
        """Returns the files' fingerprints by name, once they are on the disk."""
        files = {}
        for part, copies in self._copies.items():
            if not copies:
                continue
            name = f"{part}/shard-{rank_and_size()[0] + 1:05d}-model-00001-of-00001.safetensors"
            places = {key: {"saved_offsets": self._offsets[part, key]} for key in copies}
            metadata = {"DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(places)}
            (folder / part).mkdir(parents=True, exist_ok=True)
            tensor_file.write(folder / name, in_memory(copies), metadata, checksum=False)
            sync(folder / name)
            files[name] = fingerprint_file(folder / name)
        return files


def _own_share(parts: Parts) -> list[tuple[str, str]]:
    """Of the ranks that hold the same piece, the one with the fewest bytes so far takes it."""
    sizes = {(part, name): x.numel() * x.itemsize for part in parts for name, x in parts[part].items()}
    loads: dict[int, list[int]] = {}
    own = []
    for part, name in sorted(sizes, key=lambda key: (-sizes[key], key)):
        index, count = _replica(parts[part][name])
        load = loads.setdefault(count, [0] * count)
        load[taker := load.index(min(load))] += sizes[part, name]
        if taker == index:
            own.append((part, name))
    return own


def _replica(tensor: Tensor) -> tuple[int, int]:
    """This rank's index among those that hold the same piece of the tensor, and their number."""
    if not isinstance(tensor, DTensor):
        return rank_and_size()
    mesh, index, count = tensor.device_mesh, 0, 1
    for dim, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            index, count = index * mesh.size(dim) + mesh.get_local_rank(dim), count * mesh.size(dim)
    return index, count
