"""Importing this module lets transformers' Auto classes open freetf model folders."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, processors
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import cached_file

from freetf.errors import UserError
from freetf.inference.batches import prior_inputs
from freetf.model.cache import KVCache
from freetf.model.config import FreeTransformerConfig
from freetf.model.latent import IGNORE, charged_positions, kl_penalty, unpack_bits
from freetf.model.positions import find_segments
from freetf.model.precision import widen
from freetf.model.transformer import FreeTransformer, Output
from freetf.weights import tensors
from freetf.weights.description import COMPANIONS, FORMAT_VERSION, TOKENIZER, config_entries, read_description
from freetf.weights.folder import custom_class_error
from freetf.weights.locating import CONFIG, WEIGHTS

__all__ = ["FreetfConfig", "FreetfForCausalLM", "FreetfTokenizer"]

_FIELDS = [field.name for field in fields(FreeTransformerConfig)]
# Later releases of transformers 5 say `cache` for `past_key_values`. Our arguments take both names.
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
_HUB_OPTIONS = ("cache_dir", "revision", "subfolder", "token", "local_files_only")


class FreetfConfig(transformers.PretrainedConfig):
    """A model folder's config.json. Our fields are kept in `freetf`, as transformers rewrites RoPE's."""

    model_type = "freetf"
    keys_to_ignore_at_inference = [_CACHE]  # noqa: RUF012

    def __init__(self, format_version: int = FORMAT_VERSION, **kwargs: Any) -> None:
        if name := kwargs.get("model_class"):
            raise custom_class_error("the folder", name)
        if format_version > FORMAT_VERSION:
            raise UserError(f"the model has format {format_version}, which is too new: upgrade freetf.")
        recorded = "bos_id" in kwargs
        ours = FreeTransformerConfig(**{name: kwargs.pop(name) for name in _FIELDS if name in kwargs})
        kwargs.setdefault("eos_token_id", ours.end_ids if ours.stop_ids else ours.eos_id)
        kwargs.setdefault("bos_token_id", ours.bos_id)
        kwargs.setdefault("pad_token_id", ours.eos_id)
        super().__init__(**kwargs)
        self.format_version, self.freetf = FORMAT_VERSION, config_entries(ours)
        if not recorded:  # only the whole folder can tell it, and None would mean that there is no marker
            del self.freetf["bos_id"]
        self.vocab_size, self.hidden_size = ours.vocab_size, ours.d_model
        self.num_hidden_layers, self.max_position_embeddings = ours.n_layers, ours.max_seq_len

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
        if not (described := _describe(name, kwargs)):
            return tokenizer
        config = described[0]
        for role, marker in (("bos", config.start_id), ("eos", config.eos_id)):
            if marker is not None and not getattr(tokenizer, f"{role}_token"):
                setattr(tokenizer, f"{role}_token", tokenizer.convert_ids_to_tokens(marker))
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        ids = [] if config.bos_id is None else [config.bos_id]
        bos = {"id": "bos", "ids": ids, "tokens": tokenizer.convert_ids_to_tokens(ids)}
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "bos $A", "bos $A $B:1", [bos]
        )
        return tokenizer


@dataclass
class _Latents:
    """The noise of one `generate` call, so that each position's code is drawn once even without a cache.

    A prompt's beams share theirs: beams then compete on their tokens, and reordering them moves no noise.
    """

    beams: int = 1
    noise: Tensor | None = None  # (rows, slots, bits)

    def extend(self, like: Tensor, slots: int, bits: int) -> Tensor:
        """The noise (rows, slots, bits) for the rows of `like`. torch's generator gives what is missing."""
        known = [] if self.noise is None else [self.noise]
        missing = slots - sum(part.shape[1] for part in known)
        shared = torch.rand(len(like) // self.beams, missing, bits, device=like.device)
        self.noise = torch.cat([*known, shared.repeat_interleave(self.beams, 0)], 1)
        return self.noise

    def fix(self, codes: Tensor, bits: int) -> None:
        """Makes the noise one that gives these codes (rows, slots) from any prior."""
        self.noise = torch.where(unpack_bits(codes, bits).bool(), -1.0, 2.0)


class _CacheView(KVCache):
    """Shows a transformers cache to one forward pass, so that `generate` can still reorder its rows."""

    def __init__(self, past: Any, tokens: Tensor, mask: Tensor | None, layers: int) -> None:
        self.past = past
        if not isinstance(past, transformers.DynamicCache):
            raise UserError(f"a {type(past).__name__} is not supported: use the default, a DynamicCache.")
        held = past.get_seq_length()
        super().__init__(held + tokens.shape[1])
        if held:
            self.advance(tokens.new_zeros(len(tokens), held), None if mask is None else mask[:, :held])
        self.code_layer = layers
        if held and len(past.layers) > layers:
            self.codes = self.past.layers[layers].keys[:, 0, -1]

    def keep_codes(self, codes: Tensor) -> None:
        """As one more layer, which beam search reorders with the rest."""
        while len(self.past.layers) <= self.code_layer:
            self.past.layers.append(transformers.DynamicLayer())
        self.past.update(codes[:, None, :, None], codes[:, None, :, None], self.code_layer)

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.past.update(k, v, layer)


class FreetfForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    """A FreeTransformer behind transformers' interface."""

    config_class = FreetfConfig
    _supports_sdpa = True

    def __init__(self, config: FreetfConfig) -> None:
        super().__init__(config)
        network = FreeTransformer(FreeTransformerConfig(**config.freetf))
        # Adopting its modules, and not itself, keeps the weights' names as they are in the folder.
        self._modules = network._modules
        self.network: FreeTransformer
        object.__setattr__(self, "network", network)
        self.post_init()

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if path := _fetch(name, WEIGHTS, kwargs):
            tensors.verify(path)
        wants_info = kwargs.pop("output_loading_info", False)
        loaded: Any = super().from_pretrained(name, *args, output_loading_info=True, **kwargs)
        model, info = loaded
        # transformers would leave the memory of these as it found it.
        if unfilled := sorted([*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]):
            raise UserError(
                f"the weights in {name} lack {unfilled[0]}, or have it in another shape: "
                "use the config that they were saved with."
            )
        if described := _describe(name, kwargs):
            config, tokenizer = described
            model.config.freetf["bos_id"] = model.network.config.bos_id = config.bos_id
            model.config.bos_token_id = config.bos_id
            # Rows past the tokenizer's last id only pad the vocabulary.
            unused = range(tokenizer.get_vocab_size(), model.config.vocab_size)
            if unused and not model.generation_config.suppress_tokens:
                model.generation_config.suppress_tokens = list(unused)
        # transformers reads these from the raw config.json, where they have other names.
        for marker in ("bos_token_id", "eos_token_id", "pad_token_id"):
            if getattr(model.generation_config, marker) is None:
                setattr(model.generation_config, marker, getattr(model.config, marker))
        return loaded if wants_info else model

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        codes: Tensor | None = None,
        latents: _Latents | None = None,
    ) -> Any:
        """Logits (B, T, vocab) for `input_ids` (B, T); `attention_mask` covers the cached positions too.

        Without `labels` the latents are `codes` (B, T) or the prior's, so the logits are causal. With
        `labels` (B, T; unshifted, -100 for none) the encoder reads all of `input_ids`, and `loss`, in nats
        per label, is the free-bits objective in training mode and the negative ELBO in eval mode.
        """
        config, length = self.network.config, input_ids.shape[1]
        if labels is not None and codes is not None:
            raise UserError("a loss under given codes is not a likelihood: pass labels or codes, not both.")
        mask = None if attention_mask is None or attention_mask.all() else attention_mask.bool()
        cache = past_key_values if cache is None else cache
        if cache is None and use_cache:
            cache = transformers.DynamicCache()
        view = None if cache is None else _CacheView(cache, input_ids, mask, config.n_layers)
        held = 0 if view is None else view.length
        if (held + length if mask is None else int(mask.sum(1).max())) > config.max_seq_len:
            raise UserError(f"the text exceeds max_seq_len ({config.max_seq_len}): ask for fewer tokens.")

        prompt = latents is not None and latents.noise is None and not held  # the first pass of `generate`
        latents = latents or _Latents()
        inputs: dict[str, Any] = {"codes": codes}
        if codes is None:
            noise = latents.extend(input_ids, held + length, config.latent_bits)[:, held:]
            if labels is not None and not held:
                inputs = {"noise": noise}
            else:
                inputs = {"noise": noise, "draw_from": "prompt"} if prompt else prior_inputs(config, noise)
        mask = None if mask is None else mask[:, held:]
        last = logits_to_keep if logits_to_keep and labels is None else None
        out = self.network(input_ids, mask=mask, cache=view, last=last, **inputs)
        if prompt:
            latents.fix(out.codes, config.latent_bits)

        loss: Any = None if labels is None else self._loss(out, labels, mask)
        result = CausalLMOutputWithPast(loss=loss, logits=out.logits, **{_CACHE: cache})
        return result.to_tuple() if return_dict is False else result

    def generate(self, inputs: Any = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`. The encoder draws the prompt's latents, and the prior the later ones."""

        def setting(name: str) -> Any:
            configured = (getattr(c, name, None) for c in (generation_config, self.generation_config))
            return kwargs.get(name) or next(filter(None, configured), None)

        if setting("assistant_model") or setting("prompt_lookup_num_tokens"):
            raise UserError("assisted decoding would show its draft to the encoder: generate without it.")
        if kwargs.get("codes") is not None:
            raise UserError("transformers' generate draws its own latents: give codes to freetf.generate.")
        latents = _Latents(setting("num_beams") or 1)
        return super().generate(inputs, generation_config, *args, latents=latents, **kwargs)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        latents: _Latents | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        cache = kwargs.get(_CACHE)
        held = 0 if cache is None else cache.get_seq_length()
        slots = (input_ids if attention_mask is None else attention_mask).shape[1]
        return {
            "input_ids": input_ids[:, -(kwargs.get("next_sequence_length") or slots - held) :],
            "attention_mask": attention_mask,
            "cache": cache,
            "latents": latents,
            "logits_to_keep": 1,
        }

    def get_input_embeddings(self) -> nn.Module:
        return self.network.embedding

    def _init_weights(self, module: nn.Module) -> None:
        """Leaves the weights as FreeTransformer drew them."""

    def _loss(self, out: Output, labels: Tensor, mask: Tensor | None) -> Tensor:
        assert out.logits is not None
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORE)
        if mask is not None:
            targets = torch.where(mask & mask.roll(-1, 1), targets, IGNORE)
        ce = F.cross_entropy(widen(out.logits).flatten(0, 1), targets.flatten(), reduction="sum")
        segments, scored = find_segments(mask, None), targets != IGNORE
        charged = charged_positions(targets, segments)
        if self.training and out.distributions is not None:
            kl = kl_penalty(out.distributions, self.network.config, charged, segments, budgeted=scored)
        else:
            kl = (out.kl * charged).sum()
        return (ce + kl) / scored.sum().clamp(min=1)


def _describe(name: Any, options: dict[str, Any]) -> tuple[FreeTransformerConfig, Tokenizer] | None:
    """The config and the tokenizer as freetf reads them. None if `save_pretrained` wrote only one of them."""
    paths = {file: _fetch(name, file, options) for file in (CONFIG, *COMPANIONS)}
    return read_description(config.parent) if (config := paths[CONFIG]) and paths[TOKENIZER] else None


def _fetch(name: Any, file: str, options: dict[str, Any]) -> Path | None:
    """A file of the model folder or hub repository `name`; None if it has none."""
    try:
        path = cached_file(name, file, **{key: options[key] for key in _HUB_OPTIONS if key in options})
    except OSError:
        return None
    return Path(path) if path else None


transformers.AutoConfig.register(FreetfConfig.model_type, FreetfConfig)
transformers.AutoModelForCausalLM.register(FreetfConfig, FreetfForCausalLM)
transformers.AutoTokenizer.register(FreetfConfig, FreetfTokenizer)
