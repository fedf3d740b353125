"""The model folder: model.safetensors, the model's description, and a model card."""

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
from freetf.io import check_folder, replacing
from freetf.model.config import FreeTransformerConfig
from freetf.model.lora import adapters
from freetf.model.rng import seeded, unsharded_class
from freetf.model.transformer import FreeTransformer
from freetf.weights import checkpoint, tensors
from freetf.weights.card import CARD, write_card
from freetf.weights.description import COMPANIONS, is_ours, read_chat_fields, read_sampling, write_description
from freetf.weights.locating import CONFIG, WEIGHTS, weight_files
from freetf.weights.tensors import Weights, in_file, in_memory, merged, read_all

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
    weights = in_memory(model.state_dict())
    if lora := adapters(model):
        weights = merged(weights, lora[0].scale)
    write_model(folder, model.config, tokenizer, weights, figures or {}, class_name(model))


def write_model(
    folder: Path,
    config: FreeTransformerConfig,
    tokenizer: Tokenizer,
    weights: Weights,
    metrics: Mapping[str, Any],
    model_class: str | None,
    keep_edits: bool = False,
) -> None:
    """Writes a model folder, one tensor at a time. `metrics` go on its card, and give its `step`."""
    with replacing(folder / WEIGHTS) as partial:
        tensors.write(partial, weights)
    write_card(folder, config, sum(math.prod(w.shape) for w in weights.values()), metrics, model_class)
    write_description(folder, config, tokenizer, metrics.get("step"), model_class, keep_edits)


def _require_room(folder: Path, config: FreeTransformerConfig) -> None:
    """Refuses a folder in which a save would lose anything but an earlier model's matching files."""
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
    """The name that a folder stores for the model's class, such as "pkg.MyModel"; None if it is stock."""
    classes = dict.fromkeys(unsharded_class(module) for module in model.modules())
    custom = [c for c in classes if issubclass(c, torch.nn.Module) and not c.__module__.startswith("freetf.")]
    names = [f"{c.__module__}.{c.__qualname__}" for c in custom]
    if not custom:
        return None
    return names[0] if issubclass(custom[0], FreeTransformer) else f"FreeTransformer with {', '.join(names)}"


def custom_class_error(origin: object, name: str) -> UserError:
    return UserError(
        f"{origin} holds a {name!r}, and freetf never imports code that a folder names: "
        "open it in Python, with freetf.load(path, model_class=YourModel)."
    )


def open_model_folder(folder: Path) -> Weights:
    """The verified weights of a model folder, which transformers' `save_pretrained` may have sharded."""
    weights: Weights = {}
    for path in weight_files(folder):
        has_checksum, shard = tensors.verify(path), in_file(path)
        not_finite = (name for name, weight in shard.items() if not weight.read().isfinite().all())
        if not has_checksum and (name := next(not_finite, None)):
            log.warning(f"{name} in {path} is not finite. The file has no checksum, and may be damaged.")
        weights |= shard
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


def require_fit(model: FreeTransformer | FreeTransformerConfig, weights: Weights, origin: object) -> None:
    """Raises unless `weights` have the names and shapes of the model's, or of the stock model of a config."""
    if isinstance(model, FreeTransformerConfig):
        with torch.device("meta"):
            model = FreeTransformer(model)
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    found = {name: weight.shape for name, weight in weights.items()}
    if wrong := sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
        raise UserError(
            f"the weights in {origin} do not fit the config: {len(wrong)} differ, such as {wrong[0]}. "
            "Use the config and the model_class that they were saved with."
        )
