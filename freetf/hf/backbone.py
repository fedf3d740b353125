"""One pass of a FreeTransformer on transformers' inputs, with the latent's part of the loss."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from freetf.errors import UserError
from freetf.hf.cache import CacheView, Latents
from freetf.hf.training import count_in_next_step
from freetf.inference.batches import prior_inputs
from freetf.inference.steering import check_code, check_strength
from freetf.model.latent import IGNORE, charged_positions, kl_penalty
from freetf.model.layers import Block
from freetf.model.positions import find_segments
from freetf.model.transformer import FreeTransformer, Output

# What collators add to a packed batch for other attention kernels. `position_ids` say the same.
_PACKING_HINTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class CheckpointedBlock(Block, GradientCheckpointingLayer):
    """A Block that transformers' gradient checkpointing finds."""


@dataclass
class BackboneOutput:
    """The result of a pass."""

    last_hidden_state: Tensor  # (B, T, d), after the final norm
    logits: Tensor  # (B, logits_to_keep, vocab)
    hidden_states: tuple[Tensor, ...] | None  # each block's input, and then `last_hidden_state`
    cache: Any
    targets: Tensor | None  # (B, T), the labels shifted
    latent_cost: Tensor | float  # nats, which the loss has beside the targets' summed cross-entropy


class Backbone(nn.Module):
    """The model's `base_model`. It has the network's own modules, so that weights keep their names."""

    network: FreeTransformer

    def __init__(self, network: FreeTransformer) -> None:
        super().__init__()
        for block in network.modules():
            if type(block) is Block:
                block.__class__ = CheckpointedBlock
        self._modules = network._modules
        object.__setattr__(self, "network", network)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        latent_labels: Tensor | None = None,
        code: Any = None,
        codes: Tensor | None = None,
        strength: float = 1.0,
        latents: Latents | None = None,
        cache: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 1,
        output_hidden_states: bool | None = None,
        **others: Any,
    ) -> BackboneOutput:
        """See `FreetfForCausalLM.forward`, whose `labels` are `latent_labels` here: TRL keeps that name."""
        network, config = self.network, self.network.config
        _refuse_unread(others, position_ids)
        check_strength(config, strength)
        tokens = _tokens(input_ids, inputs_embeds)
        view, mask, cache = self._open_cache(tokens, attention_mask, cache, use_cache)
        held = 0 if view is None else view.length
        documents = _documents(tokens, position_ids, mask, cache)
        targets = None if latent_labels is None else _targets(latent_labels, mask, documents)
        codes = self._given_codes(tokens, code, codes, targets)
        inputs = {"mask": mask, "documents": documents, "embedded": inputs_embeds, "strength": strength}

        # The posterior needs the answer, and the whole text. Without it, the prior gives the latents.
        posterior = bool(config.latent_bits) and codes is None and targets is not None and not held
        prompt = config.has_encoder and latents is not None and latents.noise is None and not held
        if self.training and torch.is_grad_enabled() and config.latent_bits and codes is None:
            self._require_live_latent(posterior)
        trial, latents = None, latents or Latents()
        if posterior and config.has_modes:
            with torch.no_grad():
                trial = network(tokens, targets, **inputs)
            codes = trial.codes
        drawn: dict[str, Any] = {"codes": codes}
        if codes is None:
            noise = latents.extend(tokens, held + tokens.shape[1], config.latent_bits)[:, held:]
            by_encoder = {"noise": noise, "draw_from": "prompt" if prompt else "encoder"}
            drawn = by_encoder if posterior or prompt else prior_inputs(config, noise)

        states: list[Tensor] = []
        with ExitStack() as hooks:
            for block in network.blocks if output_hidden_states else ():
                hooks.enter_context(block.register_forward_pre_hook(lambda _, args: states.append(args[0])))
            out = network(tokens, cache=view, last=logits_to_keep or None, **inputs, **drawn)
        if prompt:
            latents.fix(out.codes, config.latent_bits)
        last = network.norm(out.stream)
        if trial is not None and self.training and out.stream.requires_grad:
            out.stream.register_hook(lambda _: count_in_next_step(network.modes, trial.code_sums))
        cost = (
            0.0 if targets is None else self._latent_cost(out, trial, targets, find_segments(mask, documents))
        )
        return BackboneOutput(last, out.logits, (*states, last) if states else None, cache, targets, cost)

    def _open_cache(
        self, tokens: Tensor, attention_mask: Tensor | None, cache: Any, use_cache: bool | None
    ) -> tuple[CacheView | None, Tensor | None, Any]:
        """freetf's view of the cache, the mask (B, T) of the new positions, and transformers' cache."""
        config = self.network.config
        if attention_mask is not None and (attention_mask.ndim != 2 or (attention_mask > 1).any()):
            raise UserError("attention_mask must be (batch, length), of 0 and 1: pack rows by position_ids.")
        mask = None if attention_mask is None or attention_mask.all() else attention_mask.bool()
        checkpointed = any(block.gradient_checkpointing for block in self.network.blocks)
        if checkpointed and self.training and torch.is_grad_enabled():
            if cache is not None:
                raise UserError("gradient checkpointing would write to the cache twice: turn it off.")
        elif cache is None and use_cache:
            cache = transformers.DynamicCache()
        if cache is None:
            return None, mask, None
        view = CacheView(cache, tokens, mask, config.n_layers)
        if (view.capacity if mask is None else int(mask.sum(1).max())) > config.max_seq_len:
            raise UserError(f"the text exceeds max_seq_len ({config.max_seq_len}): ask for fewer tokens.")
        return view, None if mask is None else mask[:, view.length :], cache

    def _given_codes(
        self, tokens: Tensor, code: Any, codes: Tensor | None, targets: Tensor | None
    ) -> Tensor | None:
        """The latents (B, T) that the caller has chosen, if any."""
        if codes is not None and targets is not None:
            raise UserError("a loss under given codes is not a likelihood: pass labels or codes, not both.")
        if codes is not None and code is not None:
            raise UserError("code is a row's mode, and codes are each position's latents: pass only one.")
        return codes if code is None else self.row_codes(code, tokens).unsqueeze(1).expand_as(tokens)

    def row_codes(self, code: Any, rows: Tensor) -> Tensor:
        """Each row's mode (B,), from one for all rows or one for each."""
        code = code.tolist() if hasattr(code, "tolist") else code
        each = list(code) if isinstance(code, list | tuple | range) else [code] * len(rows)
        if len(each) != len(rows):
            raise UserError(f"{len(each)} codes do not fit {len(rows)} rows: give one, or one for each row.")
        return torch.tensor([check_code(self.network.config, one) for one in each], device=rows.device)

    def _require_live_latent(self, posterior: bool) -> None:
        """Refuses a training step in which the latent could say nothing about the text."""
        if not posterior:
            raise UserError(
                "in training, the latent needs `labels` and no cached positions: with latents from the "
                "prior, the model would learn to ignore them. Train on the model's own loss, without label "
                "smoothing, compute_loss_func or prefix tuning. For logits alone, call model.eval()."
            )
        gate = self.network.table.gate if self.network.config.has_encoder else None
        if gate is not None and not gate.requires_grad and not gate.any():
            raise UserError(
                "the latent's gate is still shut, and it is frozen, so the latent would stay unused: "
                'give peft modules_to_save=["table"].'
            )

    def _latent_cost(
        self, out: Output, trial: Any, targets: Tensor, segments: Tensor | None
    ) -> Tensor | float:
        """What turns the summed cross-entropy into freetf's objective or, in eval mode, its `nll`."""
        if trial is not None:
            chosen = trial.code_ce.gather(2, trial.codes.unsqueeze(2)).squeeze(2)
            return 0.0 if self.training else (trial.ce + trial.kl - chosen).sum()
        charged = charged_positions(targets, segments)
        if self.training and out.distributions is not None:
            scored = targets != IGNORE
            return kl_penalty(out.distributions, self.network.config, charged, segments, budgeted=scored)
        return (out.kl * charged).sum()


def _refuse_unread(others: dict[str, Any], position_ids: Tensor | None) -> None:
    harmless = ("return_dict", *(() if position_ids is None else _PACKING_HINTS))
    for name, value in others.items():
        if value is not None and value is not False and name not in harmless:
            raise UserError(f"a freetf model does not support `{name}`: leave it out.")


def _tokens(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    """The ids (B, T). Beside `inputs_embeds`, only their shape counts."""
    if input_ids is not None and inputs_embeds is None:
        return input_ids
    if input_ids is None and inputs_embeds is not None:
        return inputs_embeds.new_zeros(inputs_embeds.shape[:2], dtype=torch.long)
    raise UserError("pass either input_ids or inputs_embeds.")


def _documents(tokens: Tensor, position_ids: Tensor | None, mask: Tensor | None, cache: Any) -> Tensor | None:
    """Document numbers (B, T) for packed rows, whose positions start again at 0; None for other rows."""
    if position_ids is None:
        return None
    positions = position_ids.expand_as(tokens)
    breaks = positions.diff(dim=1) != 1
    if mask is not None:
        breaks &= mask[:, 1:] & mask[:, :-1]
    if not breaks.any():
        return None
    if positions[:, 1:][breaks].any():
        raise UserError("position_ids must count up by 1, or start again at 0 for a row's next document.")
    if cache is not None:
        raise UserError("a cache cannot keep the documents of a packed row apart: pass use_cache=False.")
    return (positions == 0).cumsum(1)


def _targets(labels: Tensor, mask: Tensor | None, documents: Tensor | None) -> Tensor:
    """The labels (B, T) shifted. No position predicts across padding, or the start of another document."""
    targets = F.pad(labels[:, 1:], (0, 1), value=IGNORE)
    if mask is not None:
        targets = torch.where(mask & mask.roll(-1, 1), targets, IGNORE)
    return targets if documents is None else torch.where(documents == documents.roll(-1, 1), targets, IGNORE)
