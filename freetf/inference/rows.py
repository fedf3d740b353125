"""Each row's log-likelihood with its gradient, for objectives such as DPO, and rows made from pairs."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from freetf.data.chat import ChatTemplate
from freetf.data.prompts import PromptEncoder, completion_ids
from freetf.data.readers.conversations import pack_conversation, read_turns
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.model.latent import IGNORE, charged_positions
from freetf.model.modes import Trial
from freetf.model.positions import find_segments, repeat_rows
from freetf.model.precision import widen
from freetf.model.transformer import FreeTransformer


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


class PairEncoder:
    """Turns (prompt, reply) pairs into a batch for `log_likelihood`, with the ids that training gives them.

    A prompt and a reply are each a text or a list of turns. Turns go through the chat template, and so do
    texts if the model has a template. Only the reply and its end marker are targets.
    """

    def __init__(
        self, config: FreeTransformerConfig, tokenizer: Tokenizer, device: str | torch.device = "cpu"
    ) -> None:
        self._config, self._tokenizer, self._device = config, tokenizer, device
        self._prompts = PromptEncoder(config, tokenizer, raw=True)

    def __call__(self, pairs: Sequence[tuple[Any, Any]]) -> dict[str, Tensor]:
        """`tokens`, shifted `targets` and `mask`, each (pairs, T) and padded on the right."""
        if not pairs or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise UserError(f"{pairs!r:.60} is no batch of pairs: give a list of (prompt, reply).")
        tokens, targets = [], []
        for prompt, reply in pairs:
            try:
                ids, scored = self._encode(prompt, reply)
            except ValueError as error:
                raise UserError(f"In the pair with the prompt {prompt!r:.60}, {error}") from error
            tokens.append(torch.tensor(ids[:-1]))
            targets.append(torch.where(torch.as_tensor(scored[1:]), torch.tensor(ids[1:]), IGNORE))
        batch = {
            "tokens": pad_sequence(tokens, batch_first=True),
            "targets": pad_sequence(targets, batch_first=True, padding_value=IGNORE),
            "mask": pad_sequence(
                [torch.ones_like(row, dtype=torch.bool) for row in tokens], batch_first=True
            ),
        }
        return {name: tensor.to(self._device) for name, tensor in batch.items()}

    @cached_property
    def _chat(self) -> ChatTemplate:
        return ChatTemplate.of(self._config, self._tokenizer, today=False)

    def _encode(self, prompt: Any, reply: Any) -> tuple[list[int], Any]:
        """The pair's ids, and for each whether it is scored."""
        config = self._config
        if isinstance(prompt, str) and isinstance(reply, str) and not config.chat_template:
            asked = self._prompts.encode(prompt)
            ids = [*asked, *completion_ids(self._tokenizer, prompt, reply), *config.end_ids[:1]]
            scored: Any = torch.arange(len(ids)) >= len(asked)
        else:
            turns = read_turns(prompt, "prompt", "user"), read_turns(reply, "reply", "assistant")
            if (stored := pack_conversation(*turns, {})) is None:
                raise UserError("there is no reply to score: add one, or remove the pair.")
            ids, scored = self._chat.encode(**json.loads(stored))
        if len(ids) > config.max_seq_len + 1:  # the last id is only a target
            raise UserError(
                f"there are {len(ids)} tokens, and the model's context holds {config.max_seq_len}: "
                "shorten or remove the pair."
            )
        return ids, scored
