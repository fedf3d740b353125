"""Reading the config.json of a Llama or Qwen2 model."""

import math
from pathlib import Path
from typing import Any

from freetf.errors import UserError
from freetf.model.config import ROPE_SCALINGS
from freetf.storage import read_json
from freetf.weights.folder import CONFIG

# The context that transformers assumes where a config names none.
_CONTEXTS = {"llama": 2048, "qwen2": 32768}
_SIZES = {
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "d_ff": "intermediate_size",
}
_YARN_OPTIONS = ("attention_factor", "beta_fast", "beta_slow", "truncate")


def read_fields(folder: Path, name: str) -> dict[str, Any]:
    """The FreeTransformerConfig fields that reproduce the model in `folder`; `name` is for errors."""
    stored = read_json(folder / CONFIG)
    family = stored.get("model_type")
    if family == "freetf":
        raise UserError(f"{name} is a freetf model already: open it with freetf.load.")
    if not isinstance(family, str) or family not in _CONTEXTS:
        raise UserError(f"{name} is a {family} model, which cannot be imported: use a Llama or Qwen2 one.")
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
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{folder / CONFIG} has a value of the wrong type ({error}). Restore it.") from error


def _unsupported(stored: dict[str, Any]) -> list[str]:
    rope, activation = _rope(stored), stored.get("hidden_act", "silu")
    found = {
        f"the activation {activation}": activation not in ("silu", "swish"),
        f"RoPE scaling of type {rope['rope_type']}": rope["rope_type"] not in ("default", *ROPE_SCALINGS),
        "a partial_rotary_factor": rope["partial_rotary_factor"] not in (None, 1),
        "interleaved RoPE": stored.get("rope_interleaved"),
        "sliding-window attention": _slides(stored),
        "quantised weights": stored.get("quantization_config"),
    }
    return [feature for feature, used in found.items() if used]


def _slides(stored: dict[str, Any]) -> bool:
    """Qwen2 configs name a window even when no layer uses it."""
    if stored["model_type"] != "qwen2":
        return False
    if stored.get("layer_types"):
        return any(kind != "full_attention" for kind in stored["layer_types"])
    windowed = stored.get("use_sliding_window") and stored.get("sliding_window", 4096) is not None
    return bool(windowed) and stored.get("max_window_layers", 28) < stored["num_hidden_layers"]


def _fields(stored: dict[str, Any]) -> dict[str, Any]:
    llama, rope = stored["model_type"] == "llama", _rope(stored)
    fields: dict[str, Any] = {ours: int(stored[theirs]) for ours, theirs in _SIZES.items()}
    eos = stored.get("eos_token_id")
    context = int(stored.get("max_position_embeddings") or _CONTEXTS[stored["model_type"]])
    return fields | {
        "n_kv_heads": int(stored.get("num_key_value_heads") or fields["n_heads"]),
        "head_dim": stored.get("head_dim"),
        "max_seq_len": context,
        "tie_embeddings": bool(stored.get("tie_word_embeddings")),
        "norm_eps": float(stored.get("rms_norm_eps", 1e-6)),
        "rope_theta": float(rope["rope_theta"]),
        "rope_scaling": _scaling(rope, context),
        "qkv_bias": bool(stored.get("attention_bias")) or not llama,
        "out_bias": bool(stored.get("attention_bias")) and llama,
        "mlp_bias": bool(stored.get("mlp_bias")) and llama,
        # Chat models list their end-of-turn markers after the end-of-text one.
        "eos_id": next(iter(eos), None) if isinstance(eos, list) else eos,
    }


def _rope(stored: dict[str, Any]) -> dict[str, Any]:
    """The RoPE settings, from either of the two places where releases of transformers keep them."""
    given = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    outside = {
        "rope_type": given.get("type", "default"),
        "rope_theta": stored.get("rope_theta", 10000.0),
        "partial_rotary_factor": stored.get("partial_rotary_factor"),
    }
    return outside | given


def _scaling(rope: dict[str, Any], context: int) -> dict[str, Any] | None:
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
