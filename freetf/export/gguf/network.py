"""A decoder as one of llama.cpp's architectures: its settings, and its tensors under their names there."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType, get_tensor_name_map
from torch import Tensor

from freetf.errors import UserError
from freetf.inference.decoding import Sampler
from freetf.model.config import FreeTransformerConfig
from freetf.model.positions import frequencies, rotation
from freetf.model.transformer import FreeTransformer
from freetf.weights.llama import llama_names
from freetf.weights.tensors import LazyTensor, Weights, in_memory

EMBEDDING = "token_embd.weight"
_NOPE_INTERVAL = 4  # built into llama.cpp's smollm3
# llama.cpp's own order, but with the temperature before top-k and top-p, as in freetf.
_SAMPLERS = "penalties;dry;top_n_sigma;temperature;top_k;typ_p;top_p;min_p;xtc"
_YARN_BUILT_IN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def architecture(config: FreeTransformerConfig) -> str:
    """llama.cpp's name for the network: `llama` if possible, since only that has biases."""
    if not (config.qk_norm or config.nope_layers):
        return "llama"
    name = "qwen3" if config.qk_norm else "smollm3"
    nope_layers = list(range(_NOPE_INTERVAL - 1, config.n_layers, _NOPE_INTERVAL))
    lacking = {
        "biases": config.qkv_bias or config.out_bias or config.mlp_bias,
        "this RoPE scaling": _needs_own_frequencies(config),
        "other layers without RoPE than every fourth": sorted(config.nope_layers or nope_layers)
        != nope_layers,
    }
    if faults := [feature for feature, used in lacking.items() if used]:
        raise UserError(f"llama.cpp's {name} cannot have {' or '.join(faults)}: use --format transformers.")
    return name


def _needs_own_frequencies(config: FreeTransformerConfig) -> bool:
    """Whether the RoPE scaling is none that llama.cpp can compute, so that the file must hold its result."""
    scaling = config.rope_scaling or {}
    return scaling.get("rope_type") == "llama3" or (
        scaling.get("rope_type") == "yarn"
        and any(scaling.get(key) not in (None, value) for key, value in _YARN_BUILT_IN.items())
    )


def add_settings(writer: GGUFWriter, config: FreeTransformerConfig) -> None:
    """The sizes, RoPE and the defaults of sampling."""
    writer.add_context_length(config.max_seq_len)
    writer.add_embedding_length(config.d_model)
    writer.add_block_count(config.n_layers)
    writer.add_feed_forward_length(config.d_ff)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    _add_rope(writer, config)
    # All of them, since llama.cpp cuts off unlikely tokens unless it is told not to.
    sampler = Sampler.of(config, None, None, None)
    writer.add_sampling_sequence(_SAMPLERS)
    writer.add_sampling_temp(sampler.temperature)
    writer.add_sampling_top_k(min(sampler.top_k or 0, config.vocab_size))
    writer.add_sampling_top_p(sampler.top_p or 1.0)
    writer.add_sampling_min_p(0.0)


def _add_rope(writer: GGUFWriter, config: FreeTransformerConfig) -> None:
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_theta)
    if (scaling := config.rope_scaling) is None:
        return
    cosines, _ = rotation(config, torch.zeros(1, 1), torch.float64)
    gain = float(cosines.max())  # YaRN's, on queries and keys
    if not _needs_own_frequencies(config):
        writer.add_rope_scaling_type(RopeScalingType(scaling["rope_type"]))
        writer.add_rope_scaling_factor(scaling["factor"])
        if scaling["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(int(scaling["original_max_position_embeddings"]))
            gain /= 1 + 0.1 * math.log(max(scaling["factor"], 1))  # which llama.cpp applies by itself
    writer.add_rope_scaling_attn_factors(gain)


def convert_tensors(config: FreeTransformerConfig, arch: str, tensors: Weights) -> Weights:
    """Tensors under transformers' names as llama.cpp wants them, with rows for only the config's tokens."""
    rename, converted = _renaming(config, arch), {}
    for theirs, tensor in tensors.items():
        name = rename(theirs)
        if name in (EMBEDDING, "output.weight"):
            tensor = changed(
                tensor, lambda rows: rows[: config.vocab_size], (config.vocab_size, config.d_model)
            )
        elif _is_interleaved(arch, name):
            tensor = changed(tensor, partial(_transpose_heads, 2, config.head_size // 2), tensor.shape)
        converted[name] = tensor
    if _needs_own_frequencies(config):
        plain = replace(config, rope_scaling=None)
        before, after = (frequencies(c, torch.device("cpu"), torch.float64) for c in (plain, config))
        converted |= in_memory({"rope_freqs.weight": (before / after).float()})
    return converted


def changed(tensor: LazyTensor, change: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> LazyTensor:
    """The tensor as `change` makes it, which gives it this `shape`."""
    return LazyTensor(shape, lambda: change(tensor.read()))


def restore_tensors(
    config: FreeTransformerConfig, arch: str, model: Weights, code: Weights
) -> tuple[FreeTransformerConfig, Weights]:
    """freetf's config and weights for what llama.cpp computes from a model's file and a code's."""
    config, rename = replace(config, mlp_bias=True), _renaming(config, arch)

    def read_part(name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = model[name].read() if name in model else torch.zeros(shape)
        if f"{name}.lora_a" in code:
            a, b = (code[f"{name}.lora_{factor}"].read() for factor in "ab")
            tensor = tensor + (a @ b.T if name == EMBEDDING else b @ a)
        if (control := re.sub(r"blk\.(\d+)\.ffn_down\.bias", r"direction.\1", name)) in code:
            tensor = tensor + code[control].read()
        return _transpose_heads(config.head_size // 2, 2, tensor) if _is_interleaved(arch, name) else tensor

    def read(ours: str, shape: tuple[int, ...]) -> Tensor:
        names = [rename(name if "lm_head" in name else f"model.{name}") for name in llama_names(ours)]
        parts = [read_part(name, (shape[0] // len(names), *shape[1:])) for name in names]
        return torch.cat(parts) if len(parts) > 1 else parts[0]  # which spares the embedding a copy

    with torch.device("meta"):
        shapes = {name: tuple(x.shape) for name, x in FreeTransformer(config).state_dict().items()}
    return config, {name: LazyTensor(shape, partial(read, name, shape)) for name, shape in shapes.items()}


def _renaming(config: FreeTransformerConfig, arch: str) -> Callable[[str], str]:
    """The function from transformers' name of a tensor to llama.cpp's."""
    names = get_tensor_name_map(MODEL_ARCH[arch.upper()], config.n_layers)
    return lambda name: str(names.get_name(name, try_suffixes=(".weight", ".bias")))


def _is_interleaved(arch: str, name: str) -> bool:
    """Whether RoPE turns neighbouring rows of this tensor together. freetf's turns i with i + size / 2."""
    return arch != "qwen3" and (".attn_q." in name or ".attn_k." in name)


def _transpose_heads(height: int, width: int, rows: Tensor) -> Tensor:
    """The rows of each head, laid out as (height, width) and read by columns."""
    return rows.unflatten(0, (-1, height, width)).transpose(1, 2).flatten(0, 2)
