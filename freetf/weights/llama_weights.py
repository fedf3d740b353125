"""Reading the tensors of a Llama or Qwen2 model under our names."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.model.transformer import FreeTransformer
from freetf.storage import read_json
from freetf.weights.folder import WEIGHTS

_INDEX = f"{WEIGHTS}.index.json"
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_OUTER = {"embedding.weight": _EMBEDDING, "norm.weight": "norm.weight", "head.weight": _HEAD}
# Each module of our block, and those of theirs whose rows it stacks.
_BLOCK = {
    "attention_norm": ("input_layernorm",),
    "attention.query": ("self_attn.q_proj",),
    "attention.key_value": ("self_attn.k_proj", "self_attn.v_proj"),
    "attention.out": ("self_attn.o_proj",),
    "feed_forward_norm": ("post_attention_layernorm",),
    "feed_forward.gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "feed_forward.down": ("mlp.down_proj",),
}


def weight_files(folder: Path, name: str) -> list[Path]:
    """The safetensors files of the model in `folder`, all of which exist; `name` is for errors."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / _INDEX).is_file():
        raise UserError(
            f"{name} has no {WEIGHTS}, and pickled weights (.bin) are never opened: "
            "convert them with transformers' save_pretrained."
        )
    shards = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise UserError(f"{folder / _INDEX} has no weight_map. Restore it from a copy.")
    files = sorted({folder / str(shard) for shard in shards.values()})
    if missing := [file.name for file in files if not file.is_file()]:
        raise UserError(f"{name} lacks the shard {missing[0]}: download the model again.")
    return files


def convert_weights(folder: Path, name: str, plain: FreeTransformerConfig, tied: bool) -> dict[str, Tensor]:
    """Float32 weights for `plain`, which has no latent and a full embedding. `tied` describes the files."""
    with ExitStack() as stack:
        stored: dict[str, tuple[Any, str]] = {}
        for path in weight_files(folder, name):
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except (OSError, SafetensorError) as error:
                raise UserError(f"cannot read {path}: {error}. Download the model again.") from error
            keys = file.keys()
            # Old files hold RoPE's frequencies, which follow from the config.
            stored |= {key.removeprefix("model."): (file, key) for key in keys if "inv_freq" not in key}

        def read(foreign: str) -> Tensor:
            file, key = stored[foreign]
            return file.get_tensor(key)

        if tied and (either := stored.get(_EMBEDDING) or stored.get(_HEAD)):
            stored = {_EMBEDDING: either, _HEAD: either} | stored
            if plain.tie_embeddings:
                if stored[_HEAD] != either and not torch.equal(read(_HEAD), read(_EMBEDDING)):
                    raise UserError(
                        f"{name} claims a tied head but stores one of its own: set tie_embeddings to false."
                    )
                del stored[_HEAD]
        with torch.device("meta"):
            sources = {ours: _foreign_names(ours) for ours in FreeTransformer(plain).state_dict()}
        if odd := sorted(stored.keys() ^ {part for parts in sources.values() for part in parts}):
            fault = "holds the unknown" if odd[0] in stored else "lacks the"
            raise UserError(f"{name} {fault} tensor {odd[0]}: use a Llama or Qwen2 causal language model.")
        try:
            return {ours: torch.cat([read(p).float() for p in parts]) for ours, parts in sources.items()}
        except RuntimeError as error:
            raise UserError(f"cannot convert the weights of {name}: {error}") from error


def _foreign_names(ours: str) -> list[str]:
    if ours in _OUTER:
        return [_OUTER[ours]]
    _, layer, *module, kind = ours.split(".")
    return [f"layers.{layer}.{part}.{kind}" for part in _BLOCK[".".join(module)]]
