"""Turning a pretrained decoder into a Free Transformer."""

import logging
import math
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.func import functional_call

from freetf.errors import UserError
from freetf.hub import as_in_transformers
from freetf.model.config import FreeTransformerConfig
from freetf.model.latent import TABLE_RMS
from freetf.model.layers import tied_head_scale
from freetf.model.positions import Positions
from freetf.model.rng import rebuild
from freetf.model.transformer import FreeTransformer, is_latent
from freetf.weights import folder, llama
from freetf.weights.base_model import describe_base_model
from freetf.weights.description import (
    find_start,
    read_chat_fields,
    read_sampling,
    read_tokenizer,
    unsupported_settings,
)
from freetf.weights.locating import resolve
from freetf.weights.tensors import Weights, in_memory

log = logging.getLogger(__name__)

_LATENT: dict[str, Any] = {"latent_bits": 16, "latent_groups": 1, "latent_init": "gated"}
# The fields that the stored tensors decide, and the attribute that holds each one's effective value.
_FIXED = {
    "n_kv_heads": "kv_heads",
    "head_dim": "head_size",
    **{name: name for name in ("vocab_size", "d_model", "n_layers", "n_heads", "d_ff")},
    **{name: name for name in ("qkv_bias", "out_bias", "mlp_bias", "qk_norm")},
}
# The table's RMS over the stream's. At this size, one learning rate suits both the rows and the gate.
_TABLE_SHARE = 1 / 3
_PROBE = (
    "The ferry left the harbour at six, and by noon the island had come into view. "
    "Nobody on deck could say how long the crossing would take in winter, so they asked the captain."
)


def from_pretrained(
    name: str | PathLike, *, seed: int = 0, **config_overrides: Any
) -> tuple[FreeTransformer, Tokenizer]:
    """A hub model or folder as a float32 Free Transformer in eval mode, and its tokenizer.

    By default the latent has 16 bits behind a closed gate, so the logits are the original's for any codes.
    With `latent_posterior="exact"` it has four modes, whose vectors start out next to nothing.
    `seed` decides the new parameters. `embedding_rank=k` keeps the embedding's k leading directions.
    """
    config, weights, tokenizer = open_pretrained(name, seed, config_overrides)
    return folder.assemble(config, weights, name), tokenizer


def open_pretrained(
    name: str | PathLike, seed: int, overrides: dict[str, Any]
) -> tuple[FreeTransformerConfig, Weights, Tokenizer]:
    """The config, weights and tokenizer for `from_pretrained`. Only the new parameters are in memory."""
    config, tokenizer = describe_pretrained(name, **overrides)
    plain = replace(config, latent_bits=0, embedding_rank=None)
    weights = llama.convert_weights(source := resolve(name), str(name), plain)
    if unsupported := unsupported_settings(source):
        log.warning(f"{name} asks for {', '.join(unsupported)} in generation, which freetf does not apply.")
    folder.require_fit(plain, weights, name)
    with torch.device("meta"):
        empty = FreeTransformer(config)
    if config.embedding_rank is not None:
        _factorise(weights, config.embedding_rank, config.tie_embeddings)
    if config.latent_bits:
        # The injection block is among the new parts for the two biases that aim its attention.
        latent = [part for part, _ in empty.named_children() if is_latent(f"{part}.")]
        for part in (f"blocks.{config.injection_layer}", *latent):
            new = rebuild(empty.get_submodule(part), seed, part, "cpu").state_dict(prefix=f"{part}.")
            weights = in_memory(new, computed=True) | weights
    if config.has_encoder:  # modes measure the stream as they train
        _calibrate(empty, weights, tokenizer)
    return config, weights, tokenizer


def describe_pretrained(name: str | PathLike, /, **overrides: Any) -> tuple[FreeTransformerConfig, Tokenizer]:
    """The config and tokenizer that `from_pretrained` would give, without reading any weights."""
    source, name = resolve(name, weights=False), str(name)
    known = [field.name for field in fields(FreeTransformerConfig)]
    if unknown := sorted(overrides.keys() - set(known)):
        raise UserError(f"a model has no setting {', '.join(unknown)}: use one of {', '.join(known)}.")
    original = FreeTransformerConfig(**llama.read_fields(source, name) | _LATENT | read_chat_fields(source))
    config = _override(original, name, overrides)
    llama.require_no_window(source, name, config.max_seq_len)
    if Path(name).expanduser().exists():
        llama.require_weight_files(source, name)
    tokenizer = _import_tokenizer(source, name, config.vocab_size)
    if "base_model" not in overrides:
        config = replace(config, base_model=describe_base_model(source, name))
    if "bos_id" not in overrides:
        config = replace(config, bos_id=find_start(tokenizer))
    if "sampling" not in overrides:
        config = replace(config, sampling=read_sampling(source))
    ends = llama.read_end_ids(source, tokenizer)
    if "stop_ids" not in overrides and set(ends) - {original.eos_id}:
        config = replace(config, stop_ids=ends)
    return config, tokenizer


def _override(original: FreeTransformerConfig, name: str, overrides: dict[str, Any]) -> FreeTransformerConfig:
    clashes = [
        f"{field}={actual}, not {overrides[field]}"
        for field, attribute in _FIXED.items()
        if overrides.get(field) not in (None, actual := getattr(original, attribute))
    ]
    if overrides.get("tie_embeddings") and not original.tie_embeddings:
        clashes.append("tie_embeddings=False, not True")
    if clashes:
        raise UserError(f"the weights of {name} have {'; '.join(clashes)}: leave those settings out.")
    try:
        config = original.overridden(
            {key: value for key, value in overrides.items() if key not in _FIXED or value is not None}
        )
    except (TypeError, AttributeError) as error:
        raise UserError(f"a setting in {overrides} has the wrong type ({error}): correct it.") from error
    if (config.embedding_rank or 0) > (most := min(config.d_model, config.vocab_size)):
        raise UserError(f"the embedding of {name} has rank {most} at most: lower embedding_rank.")
    return config


def _import_tokenizer(source: Path, name: str, vocab_size: int) -> Tokenizer:
    tokenizer = read_tokenizer(source, "Write one with transformers' AutoTokenizer and save_pretrained.")
    tokenizer = as_in_transformers(tokenizer, str(Path(name).expanduser()))
    if tokenizer.get_vocab_size() > vocab_size:
        raise UserError(
            f"the tokenizer of {name} has {tokenizer.get_vocab_size()} tokens and its embedding "
            f"{vocab_size} rows: use the model's own tokenizer."
        )
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _factorise(weights: Weights, rank: int, tied: bool) -> None:
    """Replaces the embedding by the two factors of its truncated SVD."""
    table = weights.pop("embedding.weight").read()
    d_model = table.shape[1]
    # The Gram matrix has the same right singular vectors, and is only d_model x d_model.
    gram = torch.zeros(d_model, d_model, dtype=torch.float64)
    for rows in table.split(8192):
        gram.addmm_(rows.double().T, rows.double())
    energies, directions = torch.linalg.eigh(gram)  # ascending
    basis = directions[:, -rank:].flip(1).float()
    a, b = table @ basis, basis / math.sqrt(d_model)
    # At equal RMS, one learning rate suits both factors.
    balance = (a.square().mean() / b.square().mean()) ** 0.25
    new = {"embedding.A.weight": a / balance, "embedding.B.weight": (b * balance).contiguous()}
    if tied:
        gain = math.sqrt(d_model) / tied_head_scale(d_model, rank)
        new["norm.weight"] = weights["norm.weight"].read() * gain
    weights |= in_memory(new, computed=True)
    error = float(energies[:-rank].clamp(min=0).sum() / energies.sum()) ** 0.5
    log.warning("The embedding at rank %d of %d has a relative error of %.4f.", rank, d_model, error)


@torch.no_grad()
def _calibrate(empty: FreeTransformer, weights: Weights, tokenizer: Tokenizer) -> None:
    """Fits the new parameters, in place, to the pretrained stream as it is on a short text.

    `empty` is the model on the meta device. Its parts get their weights one after another.
    """
    config = empty.config

    def run(name: str, *inputs: Any) -> Tensor:
        part = empty.get_submodule(name)
        return functional_call(
            part, {key: weights[f"{name}.{key}"].read() for key in part.state_dict()}, inputs
        )

    try:
        ids = tokenizer.encode(_PROBE).ids
    except Exception:  # a tokenizer for some other alphabet; tokenizers raises a bare Exception
        ids = []
    ids = ids if len(ids) > 1 else list(range(config.vocab_size))
    x = run("embedding", torch.tensor([ids[: min(64, config.max_seq_len)]], device="cpu"))
    positions = Positions(config, x, None, None, None)
    for index in range(config.injection_layer or 0):
        x = run(f"blocks.{index}", x, positions.decoder())
    # At a fine-tune's learning rate, what the encoder reads would never outgrow its constant query.
    weights["encoder.block.attention.out.weight"].read().mul_(4 * math.sqrt(2 * config.n_layers))
    features, spans = run("encoder", x, positions.encoder()), positions.spans
    logits = run("mapper.logit_projection", features if spans is None else spans.turn(features))[0]
    # A pretrained stream has a large constant part, on which the bits would spend their budget.
    weights["mapper.logit_projection.bias"].read().sub_(logits.mean(0))
    rms = x[0].square().mean(-1).sqrt()
    # The first position is an attention sink, with a norm far above the others'.
    weights["table.weight"].read().mul_(
        _TABLE_SHARE * (rms[1:] if len(rms) > 1 else rms).median() / TABLE_RMS
    )
