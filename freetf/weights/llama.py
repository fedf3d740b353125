"""Reading a model of the Llama kind: its config.json as our config, and its tensors under our names."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from freetf.errors import UserError
from freetf.io import read_json
from freetf.model.config import ROPE_SCALINGS, FreeTransformerConfig
from freetf.model.transformer import FreeTransformer
from freetf.weights.description import read_optional_json
from freetf.weights.locating import CONFIG, WEIGHTS, weight_files
from freetf.weights.tensors import LazyTensor, Weights, in_file

# Each `model_type`, with what transformers assumes where its config.json is silent.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
    "smollm3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
    },
}
SIZES = {
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "d_ff": "intermediate_size",
}
_YARN_OPTIONS = ("attention_factor", "beta_fast", "beta_slow", "truncate")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_OUTER = {"embedding.weight": _EMBEDDING, "norm.weight": "norm.weight", "head.weight": _HEAD}
# Each module of our block, and those of theirs whose rows it stacks.
_BLOCK = {
    "attention_norm": ("input_layernorm",),
    "attention.query": ("self_attn.q_proj",),
    "attention.key_value": ("self_attn.k_proj", "self_attn.v_proj"),
    "attention.query_norm": ("self_attn.q_norm",),
    "attention.key_norm": ("self_attn.k_norm",),
    "attention.out": ("self_attn.o_proj",),
    "feed_forward_norm": ("post_attention_layernorm",),
    "feed_forward.gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "feed_forward.down": ("mlp.down_proj",),
}


def read_fields(folder: Path, name: str) -> dict[str, Any]:
    """The FreeTransformerConfig fields that reproduce the model in `folder`; `name` is for errors."""
    stored = read_json(folder / CONFIG)
    family = stored.get("model_type")
    if family == "freetf":
        raise UserError(f"{name} is a freetf model already: open it with freetf.load.")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise UserError(
            f"{name} is a {family} model, which cannot be imported: use one of {', '.join(_FAMILIES)}."
        )
    stored = _FAMILIES[family] | stored
    try:
        if features := _unsupported(stored):
            raise UserError(
                f"{name} uses {' and '.join(features)}, which freetf cannot reproduce: use another model."
            )
        return _fields(stored)
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{folder / CONFIG} lacks {error}. Restore it from a copy.") from error
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise UserError(f"{folder / CONFIG} has a value of the wrong type ({error}). Restore it.") from error


def require_no_window(folder: Path, name: str, max_seq_len: int) -> None:
    """Refuses a Mistral model whose sliding window is shorter than `max_seq_len`, and so would matter."""
    stored = read_json(folder / CONFIG)
    window = (_FAMILIES["mistral"] | stored)["sliding_window"] if stored["model_type"] == "mistral" else None
    if window is not None and not (isinstance(window, int) and window >= max_seq_len):
        raise UserError(
            f"{name} uses a sliding window of {window} tokens, which freetf cannot reproduce: "
            f"set max_seq_len to {window} or less, so that no input is longer."
        )


def read_end_ids(folder: Path, tokenizer: Tokenizer) -> list[int]:
    """Every end marker that the folder lists. A chat model's end of turn may be in any one of these files."""
    ids: list[Any] = []
    for name in (CONFIG, "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"):
        stored = read_optional_json(folder / name)
        listed, token = stored.get("eos_token_id"), stored.get("eos_token")
        ids += listed if isinstance(listed, list) else [listed]
        if isinstance(token := token.get("content") if isinstance(token, dict) else token, str):
            ids.append(tokenizer.token_to_id(token))
    return list(dict.fromkeys(i for i in ids if type(i) is int and 0 <= i < tokenizer.get_vocab_size()))


def _unsupported(stored: dict[str, Any]) -> list[str]:
    rope, activation = _rope(stored), stored.get("hidden_act", "silu")
    found = {
        f"the activation {activation}": activation not in ("silu", "swish"),
        f"RoPE scaling of type {rope['rope_type']}": rope["rope_type"] not in ("default", *ROPE_SCALINGS),
        "a partial_rotary_factor": rope["partial_rotary_factor"] not in (None, 1),
        "interleaved RoPE": stored.get("rope_interleaved"),
        "sliding-window attention": _has_sliding_window(stored),
        "quantised weights": stored.get("quantization_config"),
    }
    return [feature for feature, used in found.items() if used]


def _has_sliding_window(stored: dict[str, Any]) -> bool:
    """Whether a layer has a sliding window. Qwen and SmolLM3 configs name one even when none does."""
    if stored["model_type"] in ("llama", "mistral"):
        return False
    if stored.get("layer_types"):
        return any(kind != "full_attention" for kind in stored["layer_types"])
    if stored["model_type"] == "smollm3":
        return bool(
            stored.get("use_sliding_window") and stored.get("sliding_window") and _nope_layers(stored)
        )
    windowed = stored.get("use_sliding_window") and stored.get("sliding_window", 4096) is not None
    return bool(windowed) and stored.get("max_window_layers", 28) < stored["num_hidden_layers"]


def _fields(stored: dict[str, Any]) -> dict[str, Any]:
    family, rope = stored["model_type"], _rope(stored)
    biased = bool(stored.get("attention_bias")) and family not in ("mistral", "qwen2")
    fields: dict[str, Any] = {ours: int(stored[theirs]) for ours, theirs in SIZES.items()}
    eos = stored.get("eos_token_id")
    context = int(stored.get("max_position_embeddings") or _FAMILIES[family]["max_position_embeddings"])
    return fields | {
        "n_kv_heads": int(stored.get("num_key_value_heads") or fields["n_heads"]),
        "head_dim": stored.get("head_dim"),
        "max_seq_len": context,
        "tie_embeddings": bool(stored.get("tie_word_embeddings")),
        "norm_eps": float(stored.get("rms_norm_eps", 1e-6)),
        "rope_theta": float(rope["rope_theta"]),
        "rope_scaling": _rope_scaling(rope, context),
        "qkv_bias": biased or family == "qwen2",
        "out_bias": biased,
        "mlp_bias": bool(stored.get("mlp_bias")) and family in ("llama", "smollm3"),
        "qk_norm": family == "qwen3",
        "nope_layers": _nope_layers(stored) if family == "smollm3" else None,
        # Chat models list their end-of-turn markers after the end-of-text one.
        "eos_id": next(iter(eos), None) if isinstance(eos, list) else eos,
    }


def _nope_layers(stored: dict[str, Any]) -> list[int] | None:
    """The layers without RoPE. Despite its name, SmolLM3's `no_rope_layers` has a 1 for the others."""
    layers = range(int(stored["num_hidden_layers"]))
    rotates = stored.get("no_rope_layers") or [(i + 1) % stored["no_rope_layer_interval"] for i in layers]
    return [i for i in layers if not rotates[i]] or None


def _rope(stored: dict[str, Any]) -> dict[str, Any]:
    """The RoPE settings, from either of the two places where releases of transformers keep them."""
    given = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    outside = {
        "rope_type": given.get("type", "default"),
        "rope_theta": stored.get("rope_theta", 10000.0),
        "partial_rotary_factor": stored.get("partial_rotary_factor"),
    }
    return outside | given


def _rope_scaling(rope: dict[str, Any], context: int) -> dict[str, Any] | None:
    kind = rope["rope_type"]
    if kind == "default":
        return None
    rope = {"original_max_position_embeddings": context} | rope
    if kind == "yarn":
        rope["factor"] = rope.get("factor") or context / rope["original_max_position_embeddings"]
        if rope.get("attention_factor") is None and rope.get("mscale") and rope.get("mscale_all_dim"):
            growth = 0.1 * math.log(max(rope["factor"], 1))
            rope["attention_factor"] = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    options = [key for key in _YARN_OPTIONS if kind == "yarn" and rope.get(key) is not None]
    return {key: rope[key] for key in ("rope_type", *ROPE_SCALINGS[kind], *options)}


def require_weight_files(folder: Path, name: str) -> list[Path]:
    """The safetensors files of the model in `folder`, all of which exist; `name` is for errors."""
    files = weight_files(folder)
    missing = [file.name for file in files if not file.is_file()]
    if missing == [WEIGHTS]:
        raise UserError(
            f"{name} has no {WEIGHTS}, and pickled weights (.bin) are never opened: "
            "convert them with transformers' save_pretrained."
        )
    if missing:
        raise UserError(f"{name} lacks the shard {missing[0]}: download the model again.")
    return files


def convert_weights(folder: Path, name: str, plain: FreeTransformerConfig) -> Weights:
    """Float32 weights for `plain`, which has no latent and a full embedding."""
    stored = {
        key.removeprefix("model."): tensor
        for path in require_weight_files(folder, name)
        for key, tensor in in_file(path, "Download the model again.").items()
        if "inv_freq" not in key  # old files hold RoPE's frequencies, which follow from the config
    }
    if read_fields(folder, name)["tie_embeddings"] and (
        either := stored.get(_EMBEDDING) or stored.get(_HEAD)
    ):
        stored = {_EMBEDDING: either, _HEAD: either} | stored
        if plain.tie_embeddings:
            head = stored.pop(_HEAD)
            if head is not either and not torch.equal(head.read(), either.read()):
                raise UserError(
                    f"{name} claims a tied head but stores one of its own: set tie_embeddings to false."
                )
    with torch.device("meta"):
        sources = {ours: llama_names(ours) for ours in FreeTransformer(plain).state_dict()}
    if odd := sorted(stored.keys() ^ {part for parts in sources.values() for part in parts}):
        fault = "holds the unknown" if odd[0] in stored else "lacks the"
        raise UserError(f"{name} {fault} tensor {odd[0]}: use a causal language model.")

    def read(parts: list[str]) -> Tensor:
        try:
            return torch.cat([stored[part].read() for part in parts]).float()
        except RuntimeError as error:
            raise UserError(f"cannot convert the weights of {name}: {error}") from error

    def shape(parts: list[str]) -> tuple[int, ...]:
        return sum(math.prod(stored[part].shape[:1]) for part in parts), *stored[parts[0]].shape[1:]

    return {ours: LazyTensor(shape(parts), partial(read, parts)) for ours, parts in sources.items()}


def llama_names(ours: str) -> list[str]:
    """The names in transformers, without "model.", of the tensors whose rows one of ours stacks."""
    if ours in _OUTER:
        return [_OUTER[ours]]
    _, layer, *module, kind = ours.split(".")
    return [f"layers.{layer}.{part}.{kind}" for part in _BLOCK[".".join(module)]]
