"""Turning a pretrained Llama or Qwen2 decoder into a Free Transformer."""

import logging
import math
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.model.embedding import tied_head_scale
from freetf.model.initialisation import rebuild
from freetf.model.latent import TABLE_RMS
from freetf.model.transformer import FreeTransformer
from freetf.weights import folder, llama
from freetf.weights.locating import resolve

log = logging.getLogger(__name__)

_LATENT: dict[str, Any] = {"latent_bits": 16, "latent_groups": 1, "latent_init": "gated"}
# The fields that the stored tensors decide, and the attribute that holds each one's effective value.
_FIXED = {
    "n_kv_heads": "kv_heads",
    "head_dim": "head_size",
    **{name: name for name in ("vocab_size", "d_model", "n_layers", "n_heads", "d_ff")},
    **{name: name for name in ("qkv_bias", "out_bias", "mlp_bias")},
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
    `seed` decides the new parameters. `embedding_rank=k` keeps the embedding's k leading directions.
    """
    original, config, tokenizer = _describe(name, config_overrides)
    plain = replace(config, latent_bits=0, embedding_rank=None)
    weights = llama.convert_weights(resolve(name), str(name), plain, original.tie_embeddings)
    decoder = folder.assemble(plain, weights, name)
    if config.embedding_rank is not None:
        _factorise(weights, config.embedding_rank, config.tie_embeddings)
        decoder = folder.assemble(replace(config, latent_bits=0), weights, name)
    if not config.latent_bits:
        return decoder, tokenizer
    with torch.device("meta"):
        empty = FreeTransformer(config)
    # The injection block is among the new parts for the two biases that aim its attention.
    for part in ("encoder", "mapper", "table", f"blocks.{config.injection_layer}"):
        weights = (
            rebuild(empty.get_submodule(part), seed, part, "cpu").state_dict(prefix=f"{part}.") | weights
        )
    model = folder.assemble(config, weights, name)
    _calibrate(model, tokenizer)
    return model, tokenizer


def describe_pretrained(
    name: str | PathLike, **config_overrides: Any
) -> tuple[FreeTransformerConfig, Tokenizer]:
    """The config and tokenizer that `from_pretrained` would give, without reading any weights."""
    return _describe(name, config_overrides)[1:]


def _describe(
    name: str | PathLike, overrides: dict[str, Any]
) -> tuple[FreeTransformerConfig, FreeTransformerConfig, Tokenizer]:
    """The config before and after the overrides, and the tokenizer."""
    source, name = resolve(name, weights=False), str(name)
    known = [field.name for field in fields(FreeTransformerConfig)]
    if unknown := sorted(overrides.keys() - set(known)):
        raise UserError(f"a model has no setting {', '.join(unknown)}: use one of {', '.join(known)}.")
    original = FreeTransformerConfig(**llama.read_fields(source, name) | _LATENT)
    config = _override(original, name, overrides)
    if Path(name).expanduser().exists():
        llama.weight_files(source, name)
    tokenizer = _read_tokenizer(source, name, config.vocab_size)
    ends = llama.read_end_ids(source, tokenizer)
    if "stop_ids" not in overrides and set(ends) - {original.eos_id}:
        config = replace(config, stop_ids=ends)
    return original, config, tokenizer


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
        config = replace(
            original,
            **{key: value for key, value in overrides.items() if key not in _FIXED or value is not None},
        )
    except (TypeError, AttributeError) as error:
        raise UserError(f"a setting in {overrides} has the wrong type ({error}): correct it.") from error
    if (config.embedding_rank or 0) > (most := min(config.d_model, config.vocab_size)):
        raise UserError(f"the embedding of {name} has rank {most} at most: lower embedding_rank.")
    return config


def _read_tokenizer(source: Path, name: str, vocab_size: int) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(source / folder.TOKENIZER))
    except Exception as error:  # tokenizers raises a bare Exception
        raise UserError(
            f"cannot read the {folder.TOKENIZER} of {name}: {error}. "
            "Write one with transformers' AutoTokenizer and save_pretrained."
        ) from error
    if tokenizer.get_vocab_size() > vocab_size:
        raise UserError(
            f"the tokenizer of {name} has {tokenizer.get_vocab_size()} tokens and its embedding "
            f"{vocab_size} rows: use the model's own tokenizer."
        )
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _factorise(weights: dict[str, Tensor], rank: int, tied: bool) -> None:
    """Replaces the embedding by the two factors of its truncated SVD."""
    table = weights.pop("embedding.weight")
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
    weights["embedding.A.weight"], weights["embedding.B.weight"] = a / balance, (b * balance).contiguous()
    if tied:
        weights["norm.weight"] *= math.sqrt(d_model) / tied_head_scale(d_model, rank)
    error = float(energies[:-rank].clamp(min=0).sum() / energies.sum()) ** 0.5
    log.warning("The embedding at rank %d of %d has a relative error of %.4f.", rank, d_model, error)


@torch.no_grad()
def _calibrate(model: FreeTransformer, tokenizer: Tokenizer) -> None:
    """Fits the new parameters to the pretrained stream, as it is on a short text."""
    try:
        ids = tokenizer.encode(_PROBE).ids
    except Exception:  # a tokenizer for some other alphabet; tokenizers raises a bare Exception
        ids = []
    ids = ids if len(ids) > 1 else list(range(model.config.vocab_size))
    tokens = torch.tensor([ids[: min(64, model.config.max_seq_len)]], device=model.device)
    # At a fine-tune's learning rate, what the encoder reads would never outgrow its constant query.
    model.encoder.block.attention.out.weight.mul_(4 * math.sqrt(2 * model.config.n_layers))
    seen: list[Tensor] = []
    with model.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
        noise = torch.zeros(*tokens.shape, model.config.latent_bits, device=model.device)
        logits = model(tokens, noise=noise, last=1).bit_logits[0]
    # A pretrained stream has a large constant part, on which the bits would spend their budget.
    model.mapper.logit_projection.bias.sub_(logits.mean(0))
    rms = seen[0].square().mean(-1).sqrt()
    # The first position is an attention sink, with a norm far above the others'.
    model.table.weight.mul_(_TABLE_SHARE * (rms[1:] if len(rms) > 1 else rms).median() / TABLE_RMS)
