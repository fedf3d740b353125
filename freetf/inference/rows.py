"""A user's rows as tensors, and each row's log-likelihood with its gradient, for objectives such as DPO."""

from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from freetf.data.examples import Rows, RowSource
from freetf.errors import UserError
from freetf.model.latent import IGNORE, charged_positions
from freetf.model.modes import Trial
from freetf.model.positions import find_segments, repeat_rows
from freetf.model.precision import widen
from freetf.model.transformer import FreeTransformer


def encode_rows(
    model: FreeTransformer, tokenizer: Tokenizer, rows: RowSource, **keys: Any
) -> list[dict[str, Tensor]]:
    """The `tokens`, shifted `targets` and `mask`, each (T,), that training gives each of the rows' replies.

    `rows` and `keys` are as for `label_rows`. Padded with zeros, these are a batch for `log_likelihood`.
    """
    encoded, context = [], model.config.max_seq_len
    for row in Rows(rows, model.config, tokenizer, keys):
        for example in filter(None, row.examples):
            tokens, targets = map(torch.from_numpy, example)
            if len(tokens) > context:
                raise UserError(
                    f"{row.place}: there are {len(tokens)} tokens, and the model's context holds {context}. "
                    "Shorten or remove the row."
                )
            encoded.append({"tokens": tokens, "targets": targets, "mask": torch.ones_like(tokens).bool()})
    return encoded


def log_likelihood(
    model: FreeTransformer,
    tokens: Tensor,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    documents: Tensor | None = None,
    noise: Tensor | None = None,
) -> Tensor:
    """The log-probability (B,) of each row's targets, in nats, with its gradient. Shapes: see `forward`.

    It is exact for a baseline, and for modes, where each example has the mixture of all codes under the
    prior. With an encoder it is the ELBO of one draw, a lower bound in expectation, with no free bits.
    """
    if tokens.ndim != 2 or targets.shape != tokens.shape:
        raise UserError(
            f"tokens and targets must both be (batch, length), not {tuple(tokens.shape)} and "
            f"{tuple(targets.shape)}: give ids[:, :-1] and ids[:, 1:]."
        )
    config, (rows, length) = model.config, tokens.shape
    if mask is not None:
        mask = mask.bool()
        targets = torch.where(mask, targets, IGNORE)
    scored, segments, draws = targets != IGNORE, find_segments(mask, documents), config.n_codes or 1
    latents: dict[str, Any] = {"noise": noise}
    if config.has_modes:
        codes = torch.arange(draws, device=tokens.device).repeat(rows).unsqueeze(1).expand(-1, length)
        latents = {"codes": codes, "draws": draws}
    # The model's own loss has a gradient only for its sum, so this takes logits, from the first target on.
    start = int(scored.any(0).long().argmax())
    out = model(tokens, mask=mask, documents=documents, last=length - start, **latents)
    wanted = repeat_rows(targets[:, start:], draws)
    ce = F.cross_entropy(widen(out.logits).flatten(0, 1), wanted.flatten(), reduction="none")
    ce = F.pad(ce.view_as(wanted), (start, 0))
    if not config.has_modes:
        return -(ce + out.kl * charged_positions(targets, segments)).sum(1)
    trial = Trial.of(ce.view(rows, draws, length).transpose(1, 2), scored, segments)
    mixtures = (model.modes.log_prior() - trial.nll).logsumexp(2, keepdim=True)
    return (mixtures * trial.weight).sum((1, 2)).to(ce.dtype)
