"""The model card of a model folder or an export. It holds no training text and no local path."""

import logging
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from freetf.io import unique_suffix, write_text, writing
from freetf.model.config import ENCODER_FIELDS, FreeTransformerConfig
from freetf.weights.locating import weight_files
from freetf.weights.tensors import Weights, in_file

log = logging.getLogger(__name__)

CARD = "README.md"
_SEAL = b"\n<!-- freetf_crc32 "  # begins the last line, which has the checksum of the others
_MEANINGS = {
    "nll": "nats per token; exact without a latent, else a loose upper bound",
    "iw_nll": "the importance-weighted bound, tighter than `nll`",
    "pf_nll": "the particle filter's tighter bound: compare models by it",
    "bits_per_byte": "`nll` per byte of text, in bits",
    "pf_bits_per_byte": "`pf_nll` per byte of text, in bits",
    "ce": "with posterior latents; no likelihood",
    "kl_bits": "KL in bits per token",
    "prior_ce": "with latents from the prior",
    "latent_gain": "`prior_ce` - `ce`; 0: latent ignored",
    "code_bits": "bits that an example's code holds; 0: the codes are alike",
    "scored_tokens": "scored tokens behind these figures",
    "scored_examples": "scored examples behind them",
    "step": "optimizer steps",
    "tokens": "tokens trained on",
}

_USAGE = """\
```python
import freetf

model, tokenizer = freetf.load("FOLDER_OR_HUB_NAME"{ending}
print(freetf.generate(model, tokenizer, {arguments})[0].text)
```"""


def write_card(
    folder: Path,
    config: FreeTransformerConfig,
    parameters: int,
    metrics: Mapping[str, Any],
    model_class: str | None,
) -> None:
    """Writes a model folder's README.md. One that is not as freetf wrote it is kept under another name."""
    weights: Weights = {}
    for file in weight_files(folder) if config.has_modes else ():
        weights |= in_file(file)
    prompt = '"Once"' if config.chat_template is None else '[[{"role": "user", "content": "Hello!"}]]'
    usage = _USAGE.format(
        ending=f", model_class=...)  # {model_class}" if model_class else ")",
        arguments=f"{prompt}, code=0" if config.has_modes else prompt,
    )
    hidden = ("base_model", *(ENCODER_FIELDS if config.has_modes else ()))
    fields = {name: value for name, value in config.without_chat().items() if name not in hidden}
    sections = [
        _head(config, "freetf", parameters),
        usage,
        _codes(config, weights, None, 1.0),
        f"## {metrics_title(metrics)}\n\n{_metrics_table(metrics)}",
        "## Config\n\n| field | value |\n|---|---|\n"
        + "\n".join(f"| `{k}` | {v} |" for k, v in fields.items()),
    ]
    with writing(folder / CARD) as path:
        if path.is_file() and path.read_bytes() != _sealed(path.read_bytes().rpartition(_SEAL)[0]):
            kept = path.rename(path.with_stem(f"{path.stem}.{unique_suffix()}"))
            log.warning(f"{path} is written anew. The earlier one may have been edited, and is now {kept}.")
    write_text(path, _sealed(_joined(sections).encode()).decode())


def write_export_card(
    folder: Path,
    config: FreeTransformerConfig,
    weights: Weights,
    metrics: Mapping[str, Any],
    library: str,
    usage: str,
    code: int | None,
    strength: float,
) -> None:
    """Writes the README.md of an export for `library`. The config and the weights are freetf's."""
    mixed = " They are for all codes together, at strength 1." if config.has_modes else ""
    sections = [
        _head(config, library, sum(math.prod(weight.shape) for weight in weights.values())),
        usage,
        _codes(config, weights, code, strength),
        f"## {metrics_title(metrics)}\n\nfreetf measured these before the export.{mixed}",
        _metrics_table(metrics),
    ]
    write_text(folder / CARD, _joined(sections))


def metrics_title(metrics: Mapping[str, Any]) -> str:
    return "Held-out metrics" if metrics.get("held_out", True) else "Validation metrics"


def _head(config: FreeTransformerConfig, library: str, parameters: int) -> str:
    """The hub's metadata, the title, and where the model comes from."""
    base = config.base_model or {}
    metadata = {"library_name": library, "pipeline_tag": "text-generation"}
    metadata |= {key: base[key] for key in ("license", "license_name", "license_link") if key in base}
    origin = "Trained with freetf."
    if name := base.get("name"):
        if "/" in name:
            metadata["base_model"] = name
        shown = f"[{name}](https://huggingface.co/{name})" if "/" in name else f"`{name}`"
        licence = base.get("license_name") or base.get("license")
        origin = f"Trained with freetf from the base model {shown}, " + (
            f"whose licence is `{licence}`."
            if licence
            else "whose licence freetf could not read: look it up before you share this model."
        )
    kind = "Free Transformer (arXiv:2510.17558)" if config.latent_bits else "Llama-style decoder"
    title = f"# {kind}, {parameters:,} parameters"
    return _joined([f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---", title, origin])


def _codes(config: FreeTransformerConfig, weights: Weights, code: int | None, strength: float) -> str:
    """The section on a model's modes; nothing for another model."""
    if not config.has_modes:
        return ""
    shares, lengths = (weights[f"modes.{name}"].read().tolist() for name in ("shares", "lengths"))
    rows = [f"| {k} | {shares[k]:.1%} | {lengths[k]:.1f} |" for k in range(config.n_codes)]
    held = "" if code is None else f" This export holds code {code}."
    held += "" if strength == 1 else f" The strength is {strength:g}."
    return (
        f"## Codes\n\nA code chooses the kind of a whole answer.{held} The table has each code's share "
        "of the training examples, and their mean length in scored tokens.\n\n"
        "| code | share | length |\n|---|---|---|\n" + "\n".join(rows)
    )


def _joined(sections: list[str]) -> str:
    return "\n\n".join(section.strip() for section in sections if section) + "\n"


def _sealed(text: bytes) -> bytes:
    return text + _SEAL + f"{zlib.crc32(text):08x} -->\n".encode()


def meanings(metrics: Mapping[str, Any]) -> dict[str, str]:
    """The metrics to show, each with its meaning. With modes `nll` is exact, and `pf_nll` only repeats it."""
    if "code_bits" not in metrics:
        return _MEANINGS
    shown = {name: text for name, text in _MEANINGS.items() if not name.startswith("pf_")}
    return shown | {"nll": "nats per token; exact, as a sum over all codes"}


def _metrics_table(metrics: Mapping[str, Any]) -> str:
    def cell(name: str) -> str:
        value, error = metrics[name], metrics.get("stderr", {}).get(name)
        text = f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
        return text if error is None else f"{text} ± {error:.4f}"

    known = {name: text for name, text in meanings(metrics).items() if metrics.get(name) is not None}
    rows = [f"| `{name}` | {cell(name)} | {text} |" for name, text in known.items()]
    return "\n".join(["| metric | value | meaning |", "|---|---|---|", *rows]) if rows else "None recorded."
