"""Tensors that are read and written one at a time, so that a host never holds a whole model twice."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from freetf.errors import UserError
from freetf.model.lora import adapted
from freetf.weights import checkpoint
from freetf.weights.locating import RESTORE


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


# The library's writer wants all tensors in memory at once. The checksum is in the file's header, so the two
# are replaced together, and a program that saves the weights anew leaves no outdated one behind.

CHECKSUM = "freetf_crc32"  # of all bytes after the header, as 8 hexadecimal digits
_LENGTH_BYTES = 8  # a file begins with the length of its JSON header
_ALIGNMENT = 8  # bytes of the widest type


def write(
    path: Path, weights: Weights, metadata: Mapping[str, str] | None = None, checksum: bool = True
) -> None:
    """The header comes first in the file but is known last, so it gets room for the longest possible."""

    def header(entries: Mapping[str, Any], crc: int) -> bytes:
        notes = {"format": "pt", **(metadata or {})} | ({CHECKSUM: f"{crc:08x}"} if checksum else {})
        return json.dumps({"__metadata__": notes, **entries}, separators=(",", ":")).encode()

    longest = {name: _entry("F8_E4M3FNUZ", w.shape, 2**48, 2**48) for name, w in weights.items()}
    room = -(-len(header(longest, 0)) // _ALIGNMENT) * _ALIGNMENT
    entries, end, crc = {}, 0, 0
    with path.open("wb") as file:
        file.seek(_LENGTH_BYTES + room)
        for name, tensor in _aligned(weights):
            data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
            entries[name] = _entry(_type_name(tensor.dtype), tensor.shape, end, end := end + len(data))
            crc = zlib.crc32(data, crc) if checksum else 0
            file.write(data)
        file.seek(0)
        file.write(room.to_bytes(_LENGTH_BYTES, "little") + header(entries, crc).ljust(room))


def stored_checksum(path: Path) -> str | None:
    try:
        with safe_open(path, "pt") as opened:
            return (opened.metadata() or {}).get(CHECKSUM)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path}: {error}. {RESTORE}") from error


def verify(path: Path) -> bool:
    """Whether the file has a checksum. Raises a UserError if it is unreadable, or does not match that."""
    if (stored := stored_checksum(path)) is None:
        return False
    try:
        with path.open("rb") as file:
            file.seek(_LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little"))
            crc = 0
            while block := file.read(1 << 22):
                crc = zlib.crc32(block, crc)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error}. {RESTORE}") from error
    if stored != f"{crc:08x}":
        raise UserError(
            f"{path} is damaged: it does not match its checksum. {RESTORE} "
            f"If you changed the weights on purpose, save them without the metadata key {CHECKSUM}."
        )
    return True


def _aligned(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """In an order that starts each tensor at a multiple of its item size. The format allows no gaps."""
    odd = []
    for name in sorted(weights):
        if (tensor := weights[name].read()).nbytes % _ALIGNMENT:
            odd.append((-tensor.itemsize, name))
        else:
            yield name, tensor
    yield from ((name, weights[name].read()) for _, name in sorted(odd))


def _entry(dtype: str, shape: Sequence[int], start: int, end: int) -> dict[str, Any]:
    return {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}


@cache
def _type_name(dtype: torch.dtype) -> str:
    """The format's name for it, such as F32. The library keeps its table private."""
    return json.loads(save({"x": torch.zeros(1, dtype=dtype)})[_LENGTH_BYTES : -dtype.itemsize])["x"]["dtype"]
