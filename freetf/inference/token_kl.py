"""Where in a text the latent spends its bits."""

from collections.abc import Sequence
from statistics import fmean

import torch
from tokenizers import Tokenizer

from freetf.data.batch import IGNORE, Windows
from freetf.data.order import spread
from freetf.inference.batches import model_inputs, sample_noise
from freetf.inference.likelihood import LN2
from freetf.model.transformer import FreeTransformer

Piece = tuple[str, float | None]  # text, and the KL in bits of the latent that helped to predict it


@torch.no_grad()
def token_kl(model: FreeTransformer, tokenizer: Tokenizer, windows: Windows, count: int) -> list[list[Piece]]:
    """`count` evenly spread windows, token by token.

    Z_t helps to predict token t + 1, so that is the token that gets its KL, and a window's first has none.
    """
    passages = []
    for index in spread(len(windows), count).tolist():
        batch = windows.batch([index])
        width = batch["tokens"].shape[1]
        noise = sample_noise(0, "posterior 0", [index], width, model.config.latent_bits)
        out = model(**model_inputs(batch, model.device), noise=noise.to(model.device))
        length = int(batch["mask"].sum()) if "mask" in batch else width
        ids = batch["tokens"][0, :length].tolist()
        if (last := int(batch["targets"][0, length - 1])) != IGNORE:
            ids.append(last)
        passages.append(_pieces(tokenizer, ids, [None, *(out.kl[0, : len(ids) - 1] / LN2).tolist()]))
    return passages


def _pieces(tokenizer: Tokenizer, ids: list[int], values: Sequence[float | None]) -> list[Piece]:
    """Tokens that share a character become one piece, with the mean of their values."""
    pieces: list[Piece] = []
    lead = start = 0  # a piece is decoded behind the one before it, as some decoders drop a first space
    for end in range(1, len(ids) + 1):
        before, text = (tokenizer.decode(ids[lead:stop], skip_special_tokens=False) for stop in (start, end))
        if text.endswith("\ufffd") and end < len(ids):
            continue
        known = [value for value in values[start:end] if value is not None]
        pieces.append((text[len(before) :], fmean(known) if known else None))
        lead, start = start, end
    return pieces
