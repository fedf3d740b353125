"""A model folder's config and tokenizer, as transformers' classes."""

from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar

import transformers
from tokenizers import Tokenizer
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import cached_file

from freetf.data.tokenizer import bos_processor
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.weights.description import (
    ARCHITECTURE,
    COMPANIONS,
    FORMAT_VERSION,
    TOKENIZER,
    config_entries,
    read_description,
)
from freetf.weights.folder import custom_class_error
from freetf.weights.locating import CONFIG

_FIELDS = [field.name for field in fields(FreeTransformerConfig)]
# Later releases of transformers 5 say `cache` for `past_key_values`. Our arguments take both names.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
_HUB_OPTIONS = ("cache_dir", "revision", "subfolder", "token", "local_files_only")


class FreetfConfig(transformers.PretrainedConfig):
    """A model folder's config.json. Our fields are kept in `freetf`, as transformers rewrites RoPE's."""

    model_type = "freetf"
    auto_map: ClassVar[dict[str, str]] = {}  # TRL reads it of every class that transformers lacks
    keys_to_ignore_at_inference = [CACHE]  # noqa: RUF012

    def __init__(self, format_version: int = FORMAT_VERSION, **kwargs: Any) -> None:
        if name := kwargs.get("model_class"):
            raise custom_class_error("the folder", name)
        if format_version > FORMAT_VERSION:
            raise UserError(f"the model has format {format_version}, which is too new: upgrade freetf.")
        recorded = "bos_id" in kwargs
        ours = FreeTransformerConfig(**{name: kwargs.pop(name) for name in _FIELDS if name in kwargs})
        kwargs.setdefault("architectures", [ARCHITECTURE])
        kwargs.setdefault("eos_token_id", ours.end_ids if ours.stop_ids else ours.eos_id)
        kwargs.setdefault("bos_token_id", ours.bos_id)
        kwargs.setdefault("pad_token_id", ours.eos_id)
        super().__init__(**kwargs)
        self.format_version, self.freetf = FORMAT_VERSION, config_entries(ours)
        if not recorded:  # only the whole folder can tell it, and None would mean that there is no marker
            del self.freetf["bos_id"]
        self.vocab_size, self.hidden_size = ours.vocab_size, ours.d_model
        self.num_hidden_layers, self.max_position_embeddings = ours.n_layers, ours.max_seq_len
        self.num_attention_heads, self.num_key_value_heads = ours.n_heads, ours.kv_heads

    def to_dict(self) -> dict[str, Any]:
        """Flat, so that `save_pretrained` writes a config that freetf reads."""
        stored = super().to_dict()
        return stored.pop("freetf") | stored


class FreetfTokenizer(transformers.PreTrainedTokenizerFast):
    """A model folder's tokenizer.json, which puts the model's BOS before a text and pads on the left."""

    padding_side = "left"

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        tokenizer = super().from_pretrained(name, *args, **kwargs)
        if not (described := describe(name, kwargs)):
            return tokenizer
        config = described[0]
        for role, marker in (("bos", config.start_id), ("eos", config.eos_id)):
            if marker is not None and not getattr(tokenizer, f"{role}_token"):
                setattr(tokenizer, f"{role}_token", tokenizer.convert_ids_to_tokens(marker))
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.backend_tokenizer.post_processor = bos_processor(described[1], config.bos_id)
        return tokenizer

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' `apply_chat_template`, with the model's `chat_variables` as defaults."""
        return super().apply_chat_template(*args, **self.init_kwargs.get("chat_variables", {}) | kwargs)


def describe(name: Any, options: dict[str, Any]) -> tuple[FreeTransformerConfig, Tokenizer] | None:
    """The config and the tokenizer as freetf reads them. None if `save_pretrained` wrote only one of them."""
    paths = {file: fetch(name, file, options) for file in (CONFIG, *COMPANIONS)}
    return read_description(config.parent) if (config := paths[CONFIG]) and paths[TOKENIZER] else None


def fetch(name: Any, file: str, options: dict[str, Any]) -> Path | None:
    """A file of the model folder or hub repository `name`; None if it has none."""
    try:
        path = cached_file(name, file, **{key: options[key] for key in _HUB_OPTIONS if key in options})
    except OSError:
        return None
    return Path(path) if path else None
