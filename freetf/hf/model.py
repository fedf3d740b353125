"""A FreeTransformer as transformers' causal language model."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from freetf.errors import UserError
from freetf.hf.backbone import Backbone
from freetf.hf.cache import Latents
from freetf.hf.config import CACHE, FreetfConfig, describe, fetch
from freetf.hf.training import fit_to_trl, for_reading_only
from freetf.model.config import FreeTransformerConfig
from freetf.model.latent import IGNORE
from freetf.model.layers import tied_head_scale, weight_of
from freetf.model.precision import widen
from freetf.model.transformer import FreeTransformer
from freetf.weights import tensors
from freetf.weights.locating import WEIGHTS


class TiedHead(nn.Module):
    """The head of a model with tied embeddings, as the Linear that peft and TRL expect. It stores nothing."""

    bias = None
    network: FreeTransformer

    def __init__(self, network: FreeTransformer) -> None:
        super().__init__()
        object.__setattr__(self, "network", network)

    @property
    def weight(self) -> Tensor:
        """(vocab, d); a factorised embedding is multiplied out."""
        c, embedding = self.network.config, self.network.embedding
        if c.embedding_rank is None:
            return weight_of(embedding)
        table = embedding(torch.arange(c.vocab_size, device=self.network.device))
        return table * (tied_head_scale(c.d_model, c.embedding_rank) / math.sqrt(c.d_model))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


class FreetfForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    """A FreeTransformer behind transformers' interface."""

    config_class = FreetfConfig
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True  # so a Trainer passes num_items_in_batch
    _supports_sdpa = True
    _no_split_modules = ["CheckpointedBlock"]  # noqa: RUF012
    network: FreeTransformer
    backbone: Backbone

    def __init__(self, config: FreetfConfig) -> None:
        super().__init__(config)
        network = FreeTransformer(FreeTransformerConfig(**config.freetf))
        # Adopting its modules, and not itself, keeps the weights' names as they are in the folder.
        self._modules = network._modules
        object.__setattr__(self, "network", network)
        object.__setattr__(self, "backbone", Backbone(network))
        if network.head is None:
            self.tied_head = TiedHead(network)
        if network.config.has_modes:  # 16 bits would round the prior, and stall the running means
            self._keep_in_fp32_modules_strict = ["modes"]
        self.post_init()

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if path := fetch(name, WEIGHTS, kwargs):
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
        if described := describe(name, kwargs):
            config, tokenizer = described
            model._configure(bos_id=config.bos_id)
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

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' `save_pretrained`. An end id that a trainer has added ends freetf's samples too."""
        ends = self.generation_config.eos_token_id
        known = self.network.config.end_ids
        if added := [i for i in (ends if isinstance(ends, list) else [ends]) if i not in (None, *known)]:
            self._configure(stop_ids=[*(self.network.config.stop_ids or ()), *added])
        return super().save_pretrained(*args, **kwargs)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        codes: Tensor | None = None,
        latents: Latents | None = None,
        *,
        code: Any = None,
        strength: float = 1.0,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> Any:
        """Logits (B, T, vocab) for `input_ids` (B, T); `attention_mask` covers the cached positions too.

        Without `labels` the latents are `codes` (B, T), the mode `code` of each row, or the prior's, so the
        logits are causal. With `labels` (B, T; unshifted, -100 for none) the posterior reads the whole text.
        `loss`, in nats per label, is then freetf's objective in training mode, and its `nll` in eval mode.
        `position_ids` that start again at 0 mark the documents of a packed row.
        """
        hidden = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        out = self.backbone(
            input_ids,
            attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            latent_labels=labels,
            code=code,
            codes=codes,
            strength=strength,
            latents=latents,
            cache=past_key_values if cache is None else cache,
            use_cache=use_cache,
            logits_to_keep=logits_to_keep if labels is None else 0,
            output_hidden_states=hidden,
            **kwargs,
        )
        loss: Any = None
        if labels is not None:
            ce = F.cross_entropy(widen(out.logits).flatten(0, 1), out.targets.flatten(), reduction="sum")
            count = (out.targets != IGNORE).sum() if num_items_in_batch is None else num_items_in_batch
            loss = (ce + out.latent_cost) / torch.as_tensor(count).clamp(min=1)
            if self.network.config.latent_bits and code is None:
                out.logits = for_reading_only(out.logits)
        result = CausalLMOutputWithPast(
            loss=loss, logits=out.logits, hidden_states=out.hidden_states, **{CACHE: out.cache}
        )
        return result.to_tuple() if return_dict is False else result

    def generate(self, inputs: Any = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`. The encoder draws the prompt's latents, and the prior the later ones.

        With modes, `code` is one for all prompts or one for each. Without it, each sample draws its own.
        """
        configs = (generation_config, self.generation_config)

        def setting(name: str) -> Any:
            return kwargs.get(name) or next(filter(None, (getattr(c, name, None) for c in configs)), None)

        if setting("assistant_model") or setting("prompt_lookup_num_tokens"):
            raise UserError("assisted decoding would show its draft to the encoder: generate without it.")
        if kwargs.get("codes") is not None:
            raise UserError("transformers' generate draws its own latents: give codes to freetf.generate.")
        if any(hasattr(config, name) for config in configs for name in ("code", "strength")):
            raise UserError("a GenerationConfig cannot hold code or strength: pass them to generate itself.")
        if kwargs.get("code") is not None:  # as a tensor, it is repeated for a prompt's beams and samples
            prompts = (inputs, kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
            rows = next((x for x in prompts if x is not None), torch.empty(1, device=self.device))
            kwargs["code"] = self.backbone.row_codes(kwargs["code"], rows)
        latents = Latents(setting("num_beams") or 1)
        return super().generate(inputs, generation_config, *args, latents=latents, **kwargs)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        latents: Latents | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        cache = kwargs.get(CACHE)
        held = 0 if cache is None else cache.get_seq_length()
        slots = (input_ids if attention_mask is None else attention_mask).shape[1]
        names = ("code", "strength", "output_hidden_states", "output_attentions")
        inputs = {name: kwargs[name] for name in names if name in kwargs}
        if inputs_embeds is not None and not input_ids.shape[1]:
            inputs["inputs_embeds"] = inputs_embeds[:, held:]
        else:
            inputs["input_ids"] = input_ids[:, -(kwargs.get("next_sequence_length") or slots - held) :]
        return inputs | {
            "attention_mask": attention_mask,
            "cache": cache,
            "latents": latents,
            "logits_to_keep": 1,
        }

    @property
    def base_model(self) -> Backbone:
        return self.backbone

    def train(self, mode: bool = True) -> Self:
        self.network.training = self.backbone.training = mode  # they are not children
        return super().train(mode)

    def add_model_tags(self, tags: list[str] | str) -> None:
        """Also the one call by which a trainer of TRL makes itself known, after it has replaced `forward`."""
        if isinstance(tags, list) and len(tags) > 1 and tags[0] == "trl" and self.network.config.latent_bits:
            fit_to_trl(self, tags)
        super().add_model_tags(tags)

    def get_input_embeddings(self) -> nn.Module:
        return self.network.embedding

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.embedding = value

    def get_output_embeddings(self) -> nn.Module:
        return self.network.head or self.tied_head

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        if self.network.head is not None:
            self.head = new_embeddings
        elif new_embeddings is not self.tied_head:
            raise UserError("this model's head is tied to its embedding: set the input embeddings.")

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        if self.network.config.embedding_rank is not None:
            raise UserError("a factorised embedding cannot be resized: train with embedding_rank=null.")
        embedding = super().resize_token_embeddings(*args, **kwargs)
        self._configure(vocab_size=self.config.vocab_size)
        self.generation_config.suppress_tokens = None  # new tokens take the rows that were padding
        return embedding

    def _configure(self, **fields: Any) -> None:
        """Sets fields of freetf's config, in the network and in what `save_pretrained` writes."""
        self.network.config = self.network.config.overridden(fields)
        self.config.freetf |= fields

    def _init_weights(self, module: nn.Module) -> None:
        """Leaves the weights as FreeTransformer drew them."""
