"""Safetensors files, read and written one tensor at a time, so that a host never holds a model twice."""

import json
import warnings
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
from freetf.io import file_crc32
from freetf.model.lora import adapted
from freetf.weights.checkpoint import explaining_deletion
from freetf.weights.locating import RESTORE

# The checksum is in the file's header, so the two are replaced together, and a program that saves the
# weights anew leaves no outdated one behind.
CHECKSUM = "freetf_crc32"  # of all bytes after the header, as 8 hexadecimal digits
_LENGTH_BYTES = 8  # a file begins with the length of its JSON header
_ALIGNMENT = 8  # bytes of the widest type


@dataclass
class LazyTensor:
    """A tensor whose shape is known, and whose values are read only on demand."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # on the CPU; it may be a view of its file, so copy it to keep it
    computed: bool = False  # by arithmetic, which another machine may round otherwise


Weights = dict[str, LazyTensor]


def in_memory(tensors: Mapping[str, Tensor], computed: bool = False) -> Weights:
    return {name: LazyTensor(tuple(x.shape), x.detach, computed) for name, x in tensors.items()}


def in_file(path: Path, cure: str = RESTORE) -> Weights:
    """The tensors of a safetensors file. `cure` ends the error if it cannot be read."""

    def read(name: str) -> Tensor:
        # Each has a mapping of its own, since pages stay in the process for as long as their mapping lasts.
        with _open(path, cure) as file:
            return file.get_tensor(name)

    with _open(path, cure) as file:
        names = file.keys()
        return {
            name: LazyTensor(tuple(file.get_slice(name).get_shape()), partial(read, name)) for name in names
        }


def in_shards(folder: Path) -> Weights:
    """The whole tensors of a checkpoint's subfolder."""
    reader = _shard_reader(folder)

    def read(name: str) -> Tensor:
        whole = {name: torch.empty_like(stored[name], device="cpu")}
        with explaining_deletion(folder.parent):
            fill_tensors(folder, whole, reader)
        return whole[name]

    stored = stored_tensors(folder)
    return {name: LazyTensor(tuple(x.shape), partial(read, name)) for name, x in stored.items()}


def stored_tensors(folder: Path) -> dict[str, Tensor]:
    """Meta tensors with the names, whole shapes and types of those in a checkpoint's subfolder."""
    entries = _shard_reader(folder).read_metadata().state_dict_metadata
    return {name: torch.empty(e.size, dtype=e.properties.dtype, device="meta") for name, e in entries.items()}


def fill_tensors(folder: Path, tensors: dict[str, Tensor], reader: Any = None) -> None:
    """Reads a checkpoint's subfolder into `tensors`, which may be sharded otherwise than the stored ones."""
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        dcp.load(tensors, storage_reader=reader or _shard_reader(folder), no_dist=True)


def read_all(
    weights: Weights, device: str | torch.device = "cpu", dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """The tensors in memory. Those of the modes keep their type, since they hold the prior."""
    return {
        name: weight.read().to(device, None if name.startswith("modes.") else dtype, copy=True)
        for name, weight in weights.items()
    }


def merged(weights: Weights, scale: float) -> Weights:
    """The weights with each of LoRA's adapters added to its matrix, and then left out."""

    def read(*names: str) -> Tensor:
        matrix, up, down = (weights[name].read() for name in names)
        return torch.addmm(matrix.to(up.dtype), up, down, alpha=scale)

    plain = dict(weights)
    for name, (up, down) in adapted(weights).items():
        plain[name] = LazyTensor(weights[name].shape, partial(read, name, up, down), computed=True)
        del plain[up], plain[down]
    return plain


def write(
    path: Path, weights: Weights, metadata: Mapping[str, str] | None = None, checksum: bool = True
) -> None:
    """Writes a safetensors file. The library's own writer wants all tensors in memory at once."""

    def header(entries: Mapping[str, Any], crc: int) -> bytes:
        notes = {"format": "pt", **(metadata or {})} | ({CHECKSUM: f"{crc:08x}"} if checksum else {})
        return json.dumps({"__metadata__": notes, **entries}, separators=(",", ":")).encode()

    # The header comes first in the file but is known last, so it gets room for the longest possible.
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


def verify(path: Path) -> bool:
    """Whether the file has a checksum. Raises a UserError if it is unreadable, or does not match that."""
    with _open(path) as file:
        if (stored := (file.metadata() or {}).get(CHECKSUM)) is None:
            return False
    try:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        crc = file_crc32(path, _LENGTH_BYTES + header_bytes)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error}. {RESTORE}") from error
    if stored != f"{crc:08x}":
        raise UserError(
            f"{path} is damaged: it does not match its checksum. {RESTORE} "
            f"If you changed the weights on purpose, save them without the metadata key {CHECKSUM}."
        )
    return True


def _open(path: Path, cure: str = RESTORE) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path}: {error}. {cure}") from error


def _shard_reader(folder: Path) -> Any:
    import torch.distributed.checkpoint as dcp  # here, as it is slow to import and model folders need none

    reader: Any = dcp.HuggingFaceStorageReader(str(folder))
    reader.read_metadata = cache(reader.read_metadata)  # or each tensor would read every shard's header
    return reader


def _aligned(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """The tensors, ordered so that each starts at a multiple of its item size. The format has no gaps."""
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
    """The format's name for the type, such as F32. The library keeps its table private."""
    return json.loads(save({"x": torch.zeros(1, dtype=dtype)})[_LENGTH_BYTES : -dtype.itemsize])["x"]["dtype"]
