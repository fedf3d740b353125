"""Which files an export has, and where its codes go.

A code is a constant that is added to the stream. One code can be a bias. To switch between codes, a neuron
that always gives 1 is added to the feed-forward layer, so that a LoRA of rank 1 on its column is a constant
too. Architectures without biases get control vectors, which llama.cpp fixes when it starts.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from freetf.errors import UserError
from freetf.export.decoder import Decoder
from freetf.export.gguf.network import EMBEDDING, architecture, changed, convert_tensors
from freetf.model.config import FreeTransformerConfig
from freetf.weights.tensors import Weights, in_memory

MODEL = "model.gguf"
_BLOCK = 32  # Q8_0 rounds so many numbers together, so the new neuron gets a block of its own
_GATE = 32.0  # SiLU leaves this as it is, even in float32


@dataclass
class Layout:
    """The tensors of model.gguf, and of each code's file."""

    arch: str
    config: FreeTransformerConfig  # of model.gguf, with any padding
    tensors: Weights
    codes: list[int | None]  # all that the export can run; None without modes
    kind: Literal["adapter", "control"] | None = None  # of the codes' files
    files: dict[int, Weights] = field(default_factory=dict)


def code_file(code: int) -> str:
    return f"code-{code}.gguf"


def lay_out(decoder: Decoder, code: int | None, n_tokens: int) -> Layout:
    """The layout for one `code`, or for all that the decoder has."""
    arch, vectors, block = architecture(decoder.config), decoder.vectors, decoder.block

    def of(plain: Decoder, codes: list[int | None]) -> Layout:
        config = replace(plain.config, vocab_size=n_tokens)
        return Layout(arch, config, convert_tensors(config, arch, plain.tensors), codes)

    if vectors is None or block is None:
        return of(decoder, [None])
    codes = list(range(len(vectors))) if code is None else [code]
    if arch != "llama" and block > 0:
        if block == 1:
            raise UserError(
                f"llama.cpp cannot add a code before block 1 of its {arch}, since it has no control vector "
                "for block 0's output. Train with model.latent_layer=2 or more."
            )
        layout = of(decoder, [*codes])
        layout.kind = "control"
        layout.files = {k: in_memory({f"direction.{block - 1}": vectors[k]}) for k in codes}
        return layout
    layout = of(decoder.with_code(codes[0]), [*codes])
    if code is None:
        _add_adapters(layout, vectors - vectors[0], block)
    return layout


def _add_adapters(layout: Layout, differences: Tensor, block: int) -> None:
    """Gives each code from 1 on a LoRA that adds its row of `differences` (K, d) before `block`."""
    if block == 0:  # every token gets it
        name, ones = EMBEDDING, torch.ones(layout.config.vocab_size, 1)
    else:
        _add_constant_neuron(layout, block - 1)
        name, ones = f"blk.{block - 1}.ffn_down.weight", F.pad(torch.ones(1, 1), (layout.config.d_ff - 1, 0))
    layout.kind = "adapter"
    for code in range(1, len(differences)):
        layout.files[code] = in_memory({f"{name}.lora_a": ones, f"{name}.lora_b": differences[code, :, None]})


def _add_constant_neuron(layout: Layout, block: int) -> None:
    """Pads every feed-forward layer, as llama.cpp wants one width. The last neuron of `block` gives 1."""
    d_model, extra = layout.config.d_model, -layout.config.d_ff % _BLOCK + _BLOCK
    width, tensors = layout.config.d_ff + extra, layout.tensors
    for layer in range(layout.config.n_layers):
        for part, constant in (("gate", _GATE), ("up", 1 / _GATE)):
            weight, bias = (f"blk.{layer}.ffn_{part}.{kind}" for kind in ("weight", "bias"))
            tensors[weight] = changed(tensors[weight], partial(F.pad, pad=(0, 0, 0, extra)), (width, d_model))
            padded = F.pad(tensors[bias].read(), (0, extra))
            padded[-1] = constant if layer == block else 0
            tensors |= in_memory({bias: padded})
        down = f"blk.{layer}.ffn_down.weight"
        tensors[down] = changed(tensors[down], partial(F.pad, pad=(0, extra)), (d_model, width))
    layout.config = replace(layout.config, d_ff=width)
