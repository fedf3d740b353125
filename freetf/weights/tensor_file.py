"""Safetensors files that are written one tensor at a time, and that may carry their own checksum.

The library's writer wants all tensors in memory at once. The checksum is in the file's header, so the two
are replaced together, and a program that saves the weights anew leaves no outdated one behind.
"""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from freetf.errors import UserError
from freetf.weights.lazy import Weights
from freetf.weights.locating import RESTORE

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
