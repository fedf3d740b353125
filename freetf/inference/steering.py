"""Choosing the latents that generation uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from freetf.data.tokenizer import encode_text
from freetf.errors import UserError
from freetf.model.latent import unpack_bits
from freetf.model.noise import stream_key, uniform
from freetf.model.transformer import FreeTransformer
from freetf.storage import read_json, write_json

FORMAT_VERSION = 1

# Noise outside [0, 1] decides a bit whatever its probability.
_ON, _OFF = -1.0, 2.0


@dataclass
class Steering:
    """Where latents come from. By default the encoder draws the prompt's, and the prior the rest.

    Attributes:
        seed: for the latents alone; by default the tokens' seed.
        shared: one sequence for the whole batch. Implies `prior_prompt`.
        prior_prompt: draw the prompt's latents from the prior too.
        codes: sequences to replay from position 0: one for all prompts, or one for each. Later
            positions are drawn as usual.
        pins: bit number to 0 or 1, at every position; overrides the rest.
    """

    seed: int | None = None
    shared: bool = False
    prior_prompt: bool = False
    codes: Sequence[Sequence[int]] | None = None
    pins: Mapping[int, int] = field(default_factory=dict)

    def noise(self, seed: int, names: Sequence[int], length: int, bits: int) -> Tensor:
        """The numbers (rows, length, bits) that decide each bit, for the rows that `names` tell apart."""
        self._check(len(names), bits)
        seed = seed if self.seed is None else self.seed
        noise = uniform(
            [stream_key(seed, "latents", 0 if self.shared else name) for name in names], length, bits
        )
        for row in range(len(names) if self.codes else 0):
            assert self.codes is not None
            given = torch.tensor(self.codes[row % len(self.codes)][:length], dtype=torch.int64)
            noise[row, : len(given)] = torch.where(unpack_bits(given, bits).bool(), _ON, _OFF)
        for bit, value in self.pins.items():
            noise[..., bit] = _ON if value else _OFF
        return noise

    def _check(self, rows: int, bits: int) -> None:
        if not bits and (self.codes or self.pins):
            raise UserError("this model has no latent (latent_bits=0): leave out the latents and pins.")
        for bit, value in self.pins.items():
            if not 0 <= bit < bits or value not in (0, 1):
                raise UserError(
                    f"cannot pin bit {bit} to {value}: bits run from 0 to {bits - 1}, and are 0 or 1."
                )
        if self.codes is not None:
            if len(self.codes) not in (1, rows):
                raise UserError(
                    f"{len(self.codes)} latent sequences for {rows} samples: give one, or one each."
                )
            if any(not 0 <= code < 2**bits for row in self.codes for code in row):
                raise UserError(f"the latents hold a code outside 0 to {2**bits - 1}: use this model's own.")


def encode_prompt(model: FreeTransformer, tokenizer: Tokenizer, text: str) -> list[int]:
    """The text's ids, behind an imported model's start marker; an empty text is the start of a document."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError("the text is not valid UTF-8: convert it.") from error
    try:
        (ids,) = encode_text(tokenizer, [text])
        # Imports are gated. A model trained from scratch never saw the marker that its tokenizer may add.
        if model.config.latent_init == "gated":
            marked = tokenizer.encode(text or "a")
            ids = marked.ids[:1] + ids if marked.special_tokens_mask[:1] == [1] else ids
    except Exception as error:  # tokenizers raises a bare Exception
        raise UserError(
            f"this model's tokenizer cannot encode {text[:40]!r}: use its own characters."
        ) from error
    if not ids and model.config.eos_id is None:
        raise UserError(
            "this model has no end-of-text marker to start from: give a prompt that it can encode."
        )
    if len(ids) > model.config.max_seq_len + 1:
        raise too_long(model, len(ids))
    return ids or [model.config.eos_id or 0]


def too_long(model: FreeTransformer, length: int) -> UserError:
    limit = model.config.max_seq_len
    return UserError(f"the text has {length} tokens, and the model's context holds {limit}: shorten it.")


@torch.no_grad()
def encode_latents(model: FreeTransformer, tokenizer: Tokenizer, text: str, seed: int = 0) -> list[int]:
    """One code per token of a reference text, drawn from the encoder's posterior."""
    if not model.config.latent_bits:
        raise UserError("this model has no latent (latent_bits=0), so it cannot encode a reference text.")
    # As in training, a full window's last token is only a target.
    ids = encode_prompt(model, tokenizer, text)[: model.config.max_seq_len]
    noise = uniform([stream_key(seed, "reference")], len(ids), model.config.latent_bits)
    out = model(torch.tensor([ids], device=model.device), noise=noise.to(model.device), last=1)
    return out.codes[0].tolist()


def save_latents(path: str | PathLike, codes: Sequence[Sequence[int]]) -> None:
    write_json(Path(path), {"format_version": FORMAT_VERSION, "codes": [list(row) for row in codes]})


def load_latents(path: str | PathLike) -> list[list[int]]:
    codes = read_json(Path(path), FORMAT_VERSION).get("codes")
    rows = codes if isinstance(codes, list) else []
    if not rows or not all(isinstance(row, list) and all(type(code) is int for code in row) for row in rows):
        raise UserError(f"{path} has no `codes`, a list of lists of integers: write it with --save-latents.")
    return rows
