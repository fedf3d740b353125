"""GGUF files, written one tensor at a time, and read back."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFWriter, quants
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from freetf.weights.tensors import LazyTensor, Weights


def write_file(
    path: Path, arch: str, describe: Callable[[GGUFWriter], None], tensors: Weights, dtype: str = "f32"
) -> None:
    """Writes the keys that `describe` adds, and the tensors, the matrices among them in `dtype`."""
    types = {name: _stored_type(tensor.shape, Type[dtype.upper()]) for name, tensor in tensors.items()}
    with closing(GGUFWriter(path, arch)) as writer:
        describe(writer)
        for name, tensor in tensors.items():
            shape = quants.quant_shape_to_byte_shape(tensor.shape, types[name])
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            with np.errstate(all="ignore"):  # an overflow fails the check
                writer.write_tensor_data(quants.quantize(tensor.read().contiguous().numpy(), types[name]))


def _stored_type(shape: tuple[int, ...], wanted: Type) -> Type:
    """Norms and biases keep float32, and so do codes. Only rows of whole blocks can be quantised."""
    if len(shape) == 1:
        return Type.F32
    block, _ = GGML_QUANT_SIZES[wanted]
    return Type.F16 if shape[-1] % block else wanted


def open_file(path: Path) -> Weights:
    """A file's tensors, in float32."""

    def read(offset: int, dtype: np.dtype, shape: tuple[int, ...], kind: Any) -> Tensor:
        data = np.memmap(path, dtype, "c", offset, shape)  # of its own, so that its pages leave with it
        return torch.from_numpy(quants.dequantize(data, kind))

    return {
        t.name: LazyTensor(
            tuple(reversed(t.shape.tolist())),
            partial(read, t.data_offset, t.data.dtype, t.data.shape, t.tensor_type),
        )
        for t in GGUFReader(path).tensors
    }
