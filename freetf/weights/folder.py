"""The model folder: config.json, model.safetensors, tokenizer.json and a model card."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.model.transformer import FreeTransformer
from freetf.storage import read_json, replacing, write_error, write_json, write_text
from freetf.weights.card import model_card

FORMAT_VERSION = 1
CONFIG, WEIGHTS, TOKENIZER, CARD = "config.json", "model.safetensors", "tokenizer.json", "README.md"


def save(
    model: FreeTransformer,
    tokenizer: Tokenizer,
    path: str | PathLike,
    figures: Mapping[str, Any] | None = None,
) -> None:
    """Writes a model folder. `figures`, such as a run's summary, go on its model card."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper prefixes every name
    folder = Path(path).expanduser()
    if not (folder / CONFIG).exists() and (
        found := [n for n in (WEIGHTS, TOKENIZER, CARD) if (folder / n).exists()]
    ):
        raise UserError(
            f"{folder} is no model folder, and its {found[0]} would be lost: choose another folder."
        )
    write_folder(folder, model.config, model.state_dict(), tokenizer, figures or {})


def write_folder(
    folder: Path,
    config: FreeTransformerConfig,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    figures: Mapping[str, Any],
) -> None:
    if (folder / CONFIG).exists() and not is_ours(folder):
        raise UserError(f"{folder} holds another kind of model: choose another folder.")
    with replacing(folder / WEIGHTS) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file({name: w.contiguous() for name, w in weights.items()}, partial, {"format": "pt"})
        except SafetensorError as error:
            raise write_error(folder / WEIGHTS, error) from error
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask
    write_text(folder / CARD, model_card(config, sum(w.numel() for w in weights.values()), figures))
    write_description(folder, config, tokenizer, figures.get("step"))


def write_description(
    folder: Path, config: FreeTransformerConfig, tokenizer: Tokenizer, step: int | None
) -> None:
    """What model folders and checkpoints share. The config goes last, and marks a folder as whole."""
    write_text(folder / TOKENIZER, tokenizer.to_str())
    header = {"format_version": FORMAT_VERSION, "model_type": "freetf", "step": step}
    write_json(folder / CONFIG, header | asdict(config))


def is_ours(folder: Path) -> bool:
    """Whether freetf wrote the folder's config.json."""
    return "format_version" in read_json(folder / CONFIG)


def read_description(folder: Path) -> tuple[FreeTransformerConfig, Tokenizer]:
    if not is_ours(folder):
        raise UserError(
            f"{folder} is not a freetf model. For a Llama or Qwen2 model, train with init_from, "
            "or call freetf.from_pretrained."
        )
    stored = read_json(folder / CONFIG, FORMAT_VERSION)
    try:
        config = FreeTransformerConfig(
            **{
                field.name: stored[field.name]
                for field in fields(FreeTransformerConfig)
                if field.name in stored
            }
        )
    except (TypeError, AttributeError) as error:
        raise UserError(f"{folder / CONFIG} has a value of the wrong type ({error}). Restore it.") from error
    try:
        return config, Tokenizer.from_file(str(folder / TOKENIZER))
    except Exception as error:  # tokenizers raises a bare Exception
        raise UserError(f"cannot read {folder / TOKENIZER}: {error}. Restore it from a copy.") from error


def read_weights(folder: Path) -> dict[str, Tensor]:
    try:
        return load_file(folder / WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {folder / WEIGHTS}: {error}. Restore it from a copy.") from error


def assemble(config: FreeTransformerConfig, weights: Mapping[str, Tensor], origin: object) -> FreeTransformer:
    """A model in eval mode that takes over `weights`; `origin` names them in errors."""
    with torch.device("meta"):
        model = FreeTransformer(config)
    wanted = {name: parameter.shape for name, parameter in model.named_parameters()}
    found = {name: weight.shape for name, weight in weights.items()}
    if wrong := sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
        raise UserError(
            f"the weights in {origin} do not fit the config: {len(wrong)} differ, such as {wrong[0]}. "
            "Use the config that they were saved with."
        )
    model.load_state_dict(weights, assign=True)
    return model.eval()
