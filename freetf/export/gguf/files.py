"""A GGUF file, written in pieces."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGUFWriter, quants
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from freetf.weights.tensors import LazyTensor, Weights

_PIECES = 64  # a piece has at most this share of the file's numbers
_ROWS = 1024


def write_file(
    path: Path, arch: str, describe: Callable[[GGUFWriter], None], tensors: Weights, dtype: str = "f32"
) -> Weights:
    """Writes the keys that `describe` adds, and the tensors, the matrices among them in `dtype`.

    Returns the file's tensors, in float32. GGUFReader would take more memory for the vocabulary than this.
    """
    types = {name: _stored_type(tensor.shape, Type[dtype.upper()]) for name, tensor in tensors.items()}
    with closing(GGUFWriter(path, arch)) as writer:
        describe(writer)
        for name, tensor in tensors.items():
            shape = quants.quant_shape_to_byte_shape(tensor.shape, types[name])
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    limit, stored = sum(math.prod(tensor.shape) for tensor in tensors.values()) / _PIECES, {}
    # The writer takes only whole tensors. An overflow fails the check.
    with path.open("ab") as file, np.errstate(all="ignore"):
        writer.write_padding(file, file.tell())
        for name, tensor in tensors.items():
            stored[name] = LazyTensor(
                tensor.shape, partial(_read, path, file.tell(), tensor.shape, types[name])
            )
            file.writelines(_pieces(tensor, types[name], limit))
            writer.write_padding(file, file.tell())
    return stored


def _stored_type(shape: tuple[int, ...], wanted: Type) -> Type:
    """Norms and biases keep float32, and so do codes. Only rows of whole blocks can be quantised."""
    if len(shape) == 1:
        return Type.F32
    block, _ = GGML_QUANT_SIZES[wanted]
    return Type.F16 if shape[-1] % block else wanted


def _pieces(tensor: LazyTensor, kind: Type, limit: float) -> Iterator[bytes]:
    """The tensor's bytes, about `limit` numbers at a time. Only an embedding is larger in a deep model."""
    rows = math.ceil(limit / math.prod(tensor.shape[1:]))
    for start in range(0, tensor.shape[0], rows):
        # Read anew each time, since a mapped file's pages stay for as long as their tensor does.
        yield quants.quantize(tensor.read()[start : start + rows].contiguous().numpy(), kind).tobytes()


def _read(path: Path, offset: int, shape: tuple[int, ...], kind: Type) -> Tensor:
    mapped = np.memmap(path, np.uint8, "c", offset, quants.quant_shape_to_byte_shape(shape, kind))
    tensor = torch.empty(shape)
    data, rows = np.atleast_2d(np.asarray(mapped)), np.atleast_2d(tensor.numpy())
    for start in range(0, len(rows), _ROWS):  # all at once would take twice the memory
        rows[start : start + _ROWS] = quants.dequantize(data[start : start + _ROWS], kind)
    return tensor
