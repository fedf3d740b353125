"""The refusal of a run that could never learn to end an answer."""

import torch
from torch import Tensor

from freetf.data.corpus import Corpus
from freetf.errors import SharedError
from freetf.lightning.parallel import gather
from freetf.model.embedding import FEDEmbedding
from freetf.model.transformer import FreeTransformer

# Tokens that pretraining never saw get the same gradients, so their rows in the head end up alike. This is
# the distance to the nearest row, as a share of the usual distance from the mean row. For <|im_end|> it is
# 0.02 in SmolLM2-135M, which never saw that marker, and 0.2 in SmolLM2-135M-Instruct.
UNTRAINED_DISTANCE = 0.05
_EXCHANGE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]


@torch.no_grad()
def refuse_untrained_marker(model: FreeTransformer, corpus: Corpus, lora: bool) -> None:
    """A frozen head gives equal rows equal logits, whatever the blocks learn. All ranks call this."""
    head = _head_weight(model)
    if head.requires_grad:
        return
    rows = gather(head).float()
    spread = _distances(rows, rows.mean(0)).median()
    for marker in _end_markers(model, corpus):
        if _distances(rows, rows[marker]).kthvalue(2).values < UNTRAINED_DISTANCE * spread:
            cure = "train.lora_embeddings=true" if lora else "train.freeze_first_half=false"
            name = corpus.tokenizer.id_to_token(marker)
            raise SharedError(
                f"the starting model has never learnt the end marker {name!r}, and its head is frozen, so "
                f"its answers would not end. Give {cure} to train the head, or start from a chat model."
            )


def _head_weight(model: FreeTransformer) -> Tensor:
    """The matrix with a row for each token's logit."""
    table = model.embedding.A if isinstance(model.embedding, FEDEmbedding) else model.embedding
    return (model.head or table).weight


def _distances(rows: Tensor, row: Tensor) -> Tensor:
    return torch.cdist(rows, row[None], compute_mode="donot_use_mm_for_euclid_dist")[:, 0]


def _end_markers(model: FreeTransformer, corpus: Corpus) -> set[int]:
    """Those that training scores. A model may list more, which its template never writes."""
    if corpus.chat is None:
        return {model.config.eos_id} - {None}  # type: ignore[return-value]
    ids, scored = corpus.chat.encode(_EXCHANGE)[:2]
    return {i for i, counts in zip(ids, scored, strict=True) if counts and i in corpus.chat.end_ids}
