"""Safetensors files that are written one tensor at a time, and that may carry their own checksum.

The library's writer wants all tensors in memory at once. The checksum is in the file's header, so the two
are replaced together, and a program that saves the weights anew leaves no outdated one behind.
"""

import json
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from freetf.errors import UserError

CHECKSUM = "freetf_crc32"  # of all bytes after the header, as 8 hexadecimal digits
_LENGTH_BYTES = 8  # a file begins with the length of its JSON header


def write(
    path: Path,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str] | None = None,
    *,
    like: Mapping[str, Tensor] | None = None,
    checksum: bool = True,
) -> None:
    """With their shapes and types in `like`, each of `tensors` is looked up once, and then let go."""
    like = tensors if like is None else like
    entries, end = {}, 0
    for name in sorted(like, key=lambda name: (-like[name].itemsize, name)):  # which aligns each tensor
        start, end = end, end + like[name].nbytes
        dtype, shape = _type_name(like[name].dtype), list(like[name].shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}

    def header(crc: int) -> bytes:
        notes = {"format": "pt", **(metadata or {})} | ({CHECKSUM: f"{crc:08x}"} if checksum else {})
        text = json.dumps({"__metadata__": notes} | entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        return len(text).to_bytes(_LENGTH_BYTES, "little") + text

    with path.open("wb") as file:
        file.write(header(crc := 0))
        for name in entries:
            tensor = tensors[name].detach().to("cpu", like[name].dtype)
            data = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
            crc = zlib.crc32(data, crc) if checksum else 0
            file.write(data)
        file.seek(0)
        file.write(header(crc))


def verify(path: Path) -> bool:
    """Whether the file has a checksum. Raises a UserError if it is unreadable, or does not match that."""
    cure = "Restore it from a copy; in a run's folder, that run's `freetf train` command restores it."
    try:
        with safe_open(path, "pt") as opened:
            stored = (opened.metadata() or {}).get(CHECKSUM)
        if stored is None:
            return False
        with path.open("rb") as file:
            file.seek(_LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little"))
            crc = 0
            while block := file.read(1 << 22):
                crc = zlib.crc32(block, crc)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path}: {error}. {cure}") from error
    if stored != f"{crc:08x}":
        raise UserError(
            f"{path} is damaged: it does not match its checksum. {cure} "
            f"If you changed the weights on purpose, save them without the metadata key {CHECKSUM}."
        )
    return True


@cache
def _type_name(dtype: torch.dtype) -> str:
    """The format's name for it, such as F32. The library keeps its table private."""
    return json.loads(save({"x": torch.zeros(1, dtype=dtype)})[_LENGTH_BYTES : -dtype.itemsize])["x"]["dtype"]
