"""What keeps the latent alive under other trainers: its cost in TRL's loss, and the modes' statistics."""

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from freetf.distributed import rank_and_size
from freetf.errors import UserError
from freetf.model.modes import Modes

_pending: WeakKeyDictionary[Modes, Tensor] = WeakKeyDictionary()  # sums since the last optimizer step


def count_in_next_step(modes: nn.Module, sums: Tensor) -> None:
    """Keeps a micro-batch's `code_sums` until an optimizer steps, so that a step has one prior throughout."""
    # peft's modules_to_save holds a frozen original and a trained copy.
    trained = [part for part in modes.modules() if isinstance(part, Modes) and part.weight.requires_grad]
    if not trained:
        raise UserError(
            "the modes are frozen, and an adapter without them would keep the codes' old shares and "
            'lengths: give peft modules_to_save=["modes"].'
        )
    _pending[trained[0]] = _pending.get(trained[0], 0) + sums


def _update_modes(*_: Any) -> None:
    while _pending:
        modes, sums = _pending.popitem()
        if rank_and_size()[1] > 1:
            dist.all_reduce(sums)
        modes.update(sums)


# A model cannot see its optimizer, and no trainer tells it where a step ends.
register_optimizer_step_post_hook(_update_modes)


def for_reading_only(logits: Tensor) -> Tensor:
    """Logits that the posterior has informed, as a tensor through which no loss can train."""

    def refuse(gradient: Tensor | None) -> None:
        if gradient is not None:
            raise UserError(
                "with `labels`, the latent has seen the answer, so a loss made of these logits would reward "
                "copying it: train on the model's own `loss`, or see examples/dpo.py for log-likelihoods."
            )

    if logits.requires_grad:
        logits = logits.view_as(logits)
        logits.register_hook(refuse)
    return logits


def fit_to_trl(model: Any, tags: list[str]) -> None:
    """Readies a model with a latent for the TRL trainer that has these tags, or refuses the trainer."""
    if "sft" in tags:
        model.forward = MethodType(_with_latent_cost(model.forward.__func__), model)
        return
    way = (
        "Export a code with `freetf export --format transformers --code K` and train that"
        if model.network.config.has_modes
        else "Use SFTTrainer"
    )
    raise UserError(
        f"TRL's {tags[-1]} trainer needs each token's log-probability, which a model with a latent cannot "
        f"give it: the posterior has seen the answer, and one draw from the prior is not the model. {way}, "
        "or see examples/dpo.py."
    )


def _with_latent_cost(forward: Callable) -> Callable:
    """Wraps the `forward` of SFTTrainer, which hides the labels from the model and sums `log_probs` itself.

    Here the latent gets the labels, and the labels share its cost evenly.
    """

    @wraps(forward)
    def wrapped(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head"):
            return forward(model, *args, **kwargs)
        passes = []
        with model.base_model.register_forward_hook(lambda _, inputs, output: passes.append(output)):
            out = forward(model, *args, latent_labels=kwargs.get("labels"), **kwargs)
        cost, scored = passes[0].latent_cost, out.label_mask
        count = scored.sum().clamp(min=1)
        out.log_probs = out.log_probs - scored * cost / count
        out.loss = out.loss + cost / (kwargs.get("num_items_in_batch") or count)
        if out.log_probs.requires_grad:
            out.log_probs.register_hook(lambda gradient: _require_plain_sum(gradient[scored]))
        return out

    return wrapped


def _require_plain_sum(weights: Tensor) -> None:
    if weights.isfinite().all() and (weights != weights[:1]).any():
        raise UserError(
            "this loss weighs tokens unequally, as loss_type='dft' does. The latent has seen the answer, so "
            "only the plain sum of the log-probabilities has a meaning: use loss_type='nll'."
        )
