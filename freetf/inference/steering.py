"""Steering: choosing the latents that generation uses, and encoding, blending and storing them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from freetf.data.prompts import PromptEncoder
from freetf.errors import UserError
from freetf.io import check_output, read_json, write_json
from freetf.legacy import latents as legacy
from freetf.model.config import MAX_BITS, FreeTransformerConfig
from freetf.model.latent import pack_bits, unpack_bits
from freetf.model.rng import stream_key, uniform
from freetf.model.transformer import FreeTransformer

FORMAT_VERSION = 3  # of a latents file
MAX_STRENGTH = 100  # far beyond any use, and short of an overflow

# Noise outside [0, 1] decides a bit whatever its probability.
_ON, _OFF = -1.0, 2.0
_MODE = 0.5  # noise that gives each bit its likelier value

_NO_MODES = "only a model trained with model.latent_posterior=exact has modes"

Codes = Sequence[int | None]


def check_code(config: FreeTransformerConfig, code: Any) -> int:
    """`code` as an int, if it is one of the model's modes."""
    if not config.has_modes:
        raise UserError(f"{_NO_MODES}, so this one has no code to choose: leave it out.")
    if type(code := _to_python(code)) is not int or code not in range(config.n_codes):
        raise UserError(f"there is no code {code!r:.40}: give a number from 0 to {config.n_codes - 1}.")
    return code


def check_strength(config: FreeTransformerConfig, strength: float) -> None:
    """Refuses a strength that the model cannot apply."""
    if not abs(strength) <= MAX_STRENGTH:
        raise UserError(f"the strength must be finite, within ±{MAX_STRENGTH}, such as 1.5, not {strength}.")
    if strength != 1 and not config.has_modes:
        raise UserError(f"{_NO_MODES}, so this one has no code to strengthen: leave out the strength.")


def draw_codes(model: FreeTransformer, seed: int, names: Sequence[int]) -> list[int]:
    """A code from the prior of a model with modes, for each of the samples that `names` tell apart."""
    noise = uniform([stream_key(seed, "code", name) for name in names], 1, 1, device=model.device)
    return model.modes.draw(noise.flatten()).tolist()


def choose_codes(model: FreeTransformer, code: Any, seed: int, names: Sequence[int]) -> list[int] | None:
    """Each sample's code: `code`, or its entry in `code`, or for None a draw. None without modes."""
    code = _to_python(code)
    given = code if isinstance(code, Sequence) and not isinstance(code, str) else [code] * len(names)
    given = [None if each is None else check_code(model.config, each) for each in given]
    if len(given) != len(names):
        raise UserError(f"{len(given)} codes for {len(names)} prompts: give one number, or one for each.")
    if not model.config.has_modes:
        return None
    drawn = draw_codes(model, seed, names)
    return [other if own is None else own for own, other in zip(given, drawn, strict=True)]


@dataclass
class Steering:
    """The source of generation's latents. By default the encoder draws the prompt's, and the prior the rest.

    Attributes:
        seed: for the latents alone; by default the tokens' seed.
        shared: one sequence for the whole batch. Implies `prior_prompt`.
        prior_prompt: draw the prompt's latents from the prior too.
        codes: sequences to replay from position 0: one for all prompts, or one for each. Later
            positions, and those that hold None, are drawn as usual.
        pins: bit number to 0 or 1, at every position; overrides the rest.
        after_prompt: start `codes` at each prompt's first new token, so that the prompt keeps its own.
        keep_bits: take only these bits from `codes`, and draw the others as usual.
        mode: give the prompt the encoder's likeliest latents, in place of a draw.
    """

    seed: int | None = None
    shared: bool = False
    prior_prompt: bool = False
    codes: Sequence[Codes] | None = None
    pins: Mapping[int, int] = field(default_factory=dict)
    after_prompt: bool = False
    keep_bits: Collection[int] | None = None
    mode: bool = False

    @property
    def is_default(self) -> bool:
        return self.codes is None and self == Steering()

    def noise(
        self, seed: int, names: Sequence[int], length: int, bits: int, prompts: Sequence[int] | None = None
    ) -> Tensor:
        """The numbers (rows, length, bits) that decide each bit, for the rows that `names` tell apart.

        `prompts` is the number of positions in each row whose latents are the prompt's own.
        """
        codes = None if self.codes is None else _rows(self.codes)
        self._check(codes, len(names), bits)
        seed = seed if self.seed is None else self.seed
        noise = uniform(
            [stream_key(seed, "latents", 0 if self.shared else name) for name in names], length, bits
        )
        kept = torch.tensor([self.keep_bits is None or bit in self.keep_bits for bit in range(bits)])
        for row, prompt in enumerate(prompts or [0] * len(names)):
            if self.mode and not (self.shared or self.prior_prompt):
                noise[row, :prompt] = _MODE
            if codes:
                _impose(noise[row, prompt if self.after_prompt else 0 :], codes[row % len(codes)], kept)
        for bit, value in self.pins.items():
            noise[..., int(bit)] = _ON if value else _OFF
        return noise

    def _check(self, codes: list[list[int | None]] | None, rows: int, bits: int) -> None:
        if not bits and (codes or self.pins):
            raise UserError("this model has no latent (latent_bits=0): leave out the latents and pins.")
        for bit, value in self.pins.items():
            if bit not in range(bits) or value not in (0, 1):
                raise UserError(
                    f"cannot pin bit {bit} to {value}: bits run from 0 to {bits - 1}, and are 0 or 1."
                )
        if codes is None:
            if self.after_prompt or self.keep_bits is not None:
                raise UserError("after_prompt and keep_bits apply to given latents: give codes too.")
            return
        if len(codes) not in (1, rows):
            raise UserError(f"{len(codes)} latent sequences for {rows} samples: give one, or one each.")
        if any(not 0 <= code < 2**bits for row in codes for code in row if code is not None):
            raise UserError(f"the latents hold a code outside 0 to {2**bits - 1}: use this model's own.")
        if not isinstance(self.keep_bits, Collection | None):
            raise UserError(f"keep_bits is {self.keep_bits!r}: give a list of bit numbers, such as [0, 1].")
        for bit in () if self.keep_bits is None else self.keep_bits:
            if bit not in range(bits):
                raise UserError(f"cannot keep bit {bit}: bits run from 0 to {bits - 1}.")


@torch.no_grad()
def encode_latents(
    model: FreeTransformer, tokenizer: Tokenizer, text: str, seed: int = 0, *, mode: bool = False
) -> list[int]:
    """One code per token of a reference text: a draw from the encoder's posterior, or else its `mode`."""
    if not model.config.latent_bits:
        raise UserError("this model has no latent (latent_bits=0), so it cannot encode a reference text.")
    if model.config.has_modes:
        raise UserError("a model with modes has no encoder: `freetf codes --label` gives a text its code.")
    # As in training, a full window's last token is only a target.
    window = model.config.max_seq_len
    ids = PromptEncoder(model.config, tokenizer, raw=True).encode(text, window + 1)[:window]
    noise = uniform([stream_key(seed, "reference")], len(ids), model.config.latent_bits)
    noise = noise.fill_(_MODE) if mode else noise
    out = model(torch.tensor([ids], device=model.device), noise=noise.to(model.device), last=1)
    return out.codes[0].tolist()


def interpolate_latents(first: Codes, second: Codes, weight: float, seed: int = 0) -> list[int | None]:
    """Codes that take each bit from `second` with probability `weight`, and otherwise from `first`.

    For one seed, each bit changes sides once as the weight goes from 0 to 1. Where only one sequence has a
    code, the position goes whole to one side, and so may be left open (None).
    """
    if not 0 <= weight <= 1:
        raise UserError(f"the weight of an interpolation must be from 0 to 1, not {weight}.")
    pairs = list(zip_longest(_row(first), _row(second)))
    masks = pack_bits(uniform([stream_key(seed, "interpolation")], len(pairs), MAX_BITS)[0] < weight)
    mixed = [
        (b if mask & 1 else a) if a is None or b is None else a & ~mask | b & mask
        for (a, b), mask in zip(pairs, masks.tolist(), strict=True)
    ]
    return legacy.inherit_format(mixed, [first, second])


def save_latents(path: str | PathLike, codes: Sequence[Codes]) -> None:
    """Writes one sequence of codes for each sample as JSON. It replaces no file but another of its kind."""
    rows = _rows(codes)
    version = legacy.LAST_VERSION if legacy.has_legacy_codes(codes) else FORMAT_VERSION
    check_output(path := Path(path).expanduser(), "format_version", "codes")
    write_json(path, {"format_version": version, "codes": rows})


def load_latents(path: str | PathLike) -> list[list[int | None]]:
    """The sequences of codes in a file of `save_latents`, for `Steering(codes=...)`."""
    stored = read_json(Path(path).expanduser(), FORMAT_VERSION)
    try:
        rows = _rows(stored.get("codes"))
    except UserError:
        rows = []
    if not rows:
        raise UserError(
            f"{path} has no `codes`, a list of lists of whole numbers or nulls: write it with --save-latents."
        )
    kind = legacy.LegacyCodes if stored["format_version"] <= legacy.LAST_VERSION else list
    return [kind(row) for row in rows]


def _impose(noise: Tensor, codes: Codes, kept: Tensor) -> None:
    """Changes noise (positions, H) so that it gives the bits of `codes` for which `kept` (H,) is true."""
    places = [place for place, code in enumerate(codes[: len(noise)]) if code is not None]
    bits = unpack_bits(torch.tensor([codes[place] for place in places], dtype=torch.int64), len(kept))
    noise[places] = torch.where(kept, torch.where(bits.bool(), _ON, _OFF), noise[places])


def _rows(codes: Any) -> list[list[int | None]]:
    return [_row(row) for row in _as_list(codes)]


def _row(codes: Any) -> list[int | None]:
    """A sequence of codes as ints. A float will do if it is whole."""
    row = [_to_python(code) for code in _as_list(codes)]
    for code in row:
        if not (code is None or type(code) is int or (isinstance(code, float) and code.is_integer())):
            raise UserError(
                f"the latents hold {code!r:.40}, but a code is a whole number, or None for one to be drawn. "
                "To blend two sequences, use interpolate_latents."
            )
    return [None if code is None else int(code) for code in row]


def _as_list(value: Any) -> Sequence:
    if not isinstance(value := _to_python(value), Sequence) or isinstance(value, str):
        raise UserError(
            f"the latents have {value!r:.40} where a list belongs: a text's codes are one list, "
            "and Steering and save_latents take a list of those, such as [[3, 0, None]]."
        )
    return value


def _to_python(value: Any) -> Any:
    """A tensor or an array as Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value
