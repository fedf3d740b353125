"""The model folder: config.json, model.safetensors, tokenizer.json and a model card."""

import logging
import math
import os
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.model.initialisation import own_class, seeded
from freetf.model.lora import adapters
from freetf.model.transformer import FreeTransformer
from freetf.storage import check_folder, replacing, write_json, write_text
from freetf.weights import checkpoint, tensor_file
from freetf.weights.card import CARD, model_card, replace_card
from freetf.weights.chat_files import read_chat_fields, write_chat_files
from freetf.weights.description import COMPANIONS, FORMAT_VERSION, TOKENIZER, config_entries, is_ours
from freetf.weights.lazy import Weights, in_file, in_memory, merged, read_all
from freetf.weights.locating import CONFIG, RESTORE, WEIGHTS, read_config_json, weight_files
from freetf.weights.sampling_file import read_sampling, write_sampling

log = logging.getLogger(__name__)

ModelClass = Callable[[FreeTransformerConfig], FreeTransformer]


def save(
    model: FreeTransformer,
    tokenizer: Tokenizer,
    path: str | PathLike,
    figures: Mapping[str, Any] | None = None,
) -> None:
    """Writes a model folder, with any LoRA adapters merged. `figures`, such as a summary, go on its card."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper prefixes every name
    tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)  # from transformers
    folder = Path(path).expanduser()
    _require_room(folder, model.config)
    weights, figures = in_memory(model.state_dict()), figures or {}
    if lora := adapters(model):
        weights = merged(weights, lora[0].scale)
    write_weights(folder, weights)
    write_card(folder, model.config, weights, figures, class_name(model))
    write_description(folder, model.config, tokenizer, figures.get("step"), class_name(model))


def _require_room(folder: Path, config: FreeTransformerConfig) -> None:
    """Only the files of an earlier model may be replaced, and none that the new model has no match for."""
    check_folder(folder)
    found = [path for name in (CONFIG, WEIGHTS, CARD, *COMPANIONS) if os.path.lexists(path := folder / name)]
    if odd := [path for path in found if path.is_symlink() or not path.is_file()]:
        raise UserError(f"{odd[0]} is not a plain file, and would be lost: choose another folder.")
    if not found:
        return
    if found[0].name != CONFIG:
        raise UserError(
            f"{folder} is no model folder, and its {found[0].name} would be lost: choose another folder."
        )
    if not is_ours(folder):
        raise UserError(f"{folder} holds another kind of model: choose another folder.")
    if (folder / checkpoint.MANIFEST).exists():
        raise UserError(f"{folder} is a checkpoint, which its run needs as it is: choose another folder.")
    if config.chat_template is None and read_chat_fields(folder):
        raise UserError(
            f"{folder} has a chat template, and this model has none: remove it, or choose another folder."
        )
    if not config.sampling and read_sampling(folder):
        raise UserError(
            f"{folder} has sampling settings, and this model has none: remove them, or choose another folder."
        )


def class_name(model: FreeTransformer) -> str | None:
    """What a folder says of the model's class, such as "pkg.MyModel". None for the stock model."""
    classes = dict.fromkeys(own_class(module) for module in model.modules())
    custom = [c for c in classes if issubclass(c, torch.nn.Module) and not c.__module__.startswith("freetf.")]
    names = [f"{c.__module__}.{c.__qualname__}" for c in custom]
    if not custom:
        return None
    return names[0] if issubclass(custom[0], FreeTransformer) else f"FreeTransformer with {', '.join(names)}"


def stored_class(folder: Path) -> str | None:
    """The `class_name` of the model in a model folder or checkpoint."""
    return read_config_json(folder).get("model_class")


def custom_class_error(origin: object, name: str) -> UserError:
    return UserError(
        f"{origin} holds a {name!r}, and freetf never imports code that a folder names: "
        "open it in Python, with freetf.load(path, model_class=YourModel)."
    )


def write_weights(folder: Path, weights: Weights) -> None:
    with replacing(folder / WEIGHTS) as partial:
        tensor_file.write(partial, weights)


def write_card(
    folder: Path,
    config: FreeTransformerConfig,
    weights: Weights,
    metrics: Mapping[str, Any],
    model_class: str | None,
) -> None:
    parameters = sum(math.prod(weight.shape) for weight in weights.values())
    replace_card(folder, model_card(config, parameters, metrics, model_class))


def write_description(
    folder: Path,
    config: FreeTransformerConfig,
    tokenizer: Tokenizer,
    step: int | None,
    model_class: str | None = None,
) -> None:
    """What model folders and checkpoints share. The config goes last, and marks a folder as whole."""
    write_text(folder / TOKENIZER, tokenizer.to_str())
    write_chat_files(folder, config)
    write_sampling(folder, config.sampling)
    header = {"format_version": FORMAT_VERSION, "model_type": "freetf", "step": step}
    if model_class is not None:
        header["model_class"] = model_class
    write_json(folder / CONFIG, header | config_entries(config))


def open_model_file(folder: Path) -> Weights:
    """The weights of a model folder, which transformers' `save_pretrained` may have sharded."""
    return {name: weight for path in weight_files(folder) for name, weight in _open_file(path).items()}


def _open_file(path: Path) -> Weights:
    checked, weights = tensor_file.verify(path), in_file(path, RESTORE)
    if not checked and (name := next((k for k, w in weights.items() if not w.read().isfinite().all()), None)):
        log.warning(f"{name} in {path} is not finite. The file has no checksum, and may be damaged.")
    return weights


def assemble(
    config: FreeTransformerConfig,
    weights: Weights,
    origin: object,
    model_class: ModelClass | None = None,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
) -> FreeTransformer:
    """A model in eval mode with `weights`, which go to `device` one by one. `origin` names them in errors."""
    # Another class is built in earnest, for what it does not store, such as non-persistent buffers.
    with torch.device("meta" if model_class is None else device), seeded(0, ""):
        model = (model_class or FreeTransformer)(config)
    require_fit(model, weights, origin)
    if model_class is None:
        model.load_state_dict(read_all(weights, device, dtype), assign=True)
    else:
        for name, target in model.to(device, dtype).state_dict().items():
            target.copy_(weights[name].read())
    return model.eval()


def require_fit(model: FreeTransformer, weights: Weights, origin: object) -> None:
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    found = {name: weight.shape for name, weight in weights.items()}
    if wrong := sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
        raise UserError(
            f"the weights in {origin} do not fit the config: {len(wrong)} differ, such as {wrong[0]}. "
            "Use the config and the model_class that they were saved with."
        )
