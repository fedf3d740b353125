"""The model folder: config.json, model.safetensors, tokenizer.json and a model card."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig
from freetf.model.initialisation import own_class, seeded
from freetf.model.lora import adapters
from freetf.model.transformer import FreeTransformer
from freetf.storage import read_json, replacing, write_error, write_json, write_text
from freetf.weights.card import model_card
from freetf.weights.lazy import Weights, in_file, in_memory, merged, read_all
from freetf.weights.locating import CONFIG

FORMAT_VERSION = 1
# Only for a folder that names a class, which a reader of version 1 would open as the stock model.
CUSTOM_VERSION = 2
# Only for a model with `qk_norm` or `nope_layers`, which an earlier reader would not heed.
ATTENTION_VERSION = 3
WEIGHTS, TOKENIZER, CARD = "model.safetensors", "tokenizer.json", "README.md"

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
    if not (folder / CONFIG).exists() and (
        found := [n for n in (WEIGHTS, TOKENIZER, CARD) if (folder / n).exists()]
    ):
        raise UserError(
            f"{folder} is no model folder, and its {found[0]} would be lost: choose another folder."
        )
    weights = weights_to_store(model)
    if found := adapters(model):
        weights = {name: w.read().cpu() for name, w in merged(in_memory(weights), found[0].scale).items()}
    write_folder(folder, model.config, weights, tokenizer, figures or {}, class_name(model))


def weights_to_store(model: FreeTransformer) -> dict[str, Tensor]:
    """Its `state_dict`, with a copy for each further name of a tied tensor, as safetensors wants."""
    tensors = model.state_dict(keep_vars=True)
    kept = set({id(tensor): name for name, tensor in tensors.items()}.values())
    return {name: x.detach() if name in kept else x.detach().clone() for name, x in tensors.items()}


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
    return read_json(folder / CONFIG).get("model_class")


def custom_class_error(origin: object, name: str) -> UserError:
    return UserError(
        f"{origin} holds a {name!r}, and freetf never imports code that a folder names: "
        "open it in Python, with freetf.load(path, model_class=YourModel)."
    )


def write_folder(
    folder: Path,
    config: FreeTransformerConfig,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    metrics: Mapping[str, Any],
    model_class: str | None = None,
) -> None:
    if (folder / CONFIG).exists() and not is_ours(folder):
        raise UserError(f"{folder} holds another kind of model: choose another folder.")
    # safetensors refuses tensors that share memory, as those of a module that is used twice do.
    owners = {w.untyped_storage().data_ptr(): name for name, w in weights.items()}.values()
    tensors = {name: (w if name in owners else w.clone()).contiguous() for name, w in weights.items()}
    with replacing(folder / WEIGHTS) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file(tensors, partial, {"format": "pt"})
        except SafetensorError as error:
            raise write_error(folder / WEIGHTS, error) from error
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask
    write_text(
        folder / CARD, model_card(config, sum(w.numel() for w in weights.values()), metrics, model_class)
    )
    write_description(folder, config, tokenizer, metrics.get("step"), model_class)


def write_description(
    folder: Path,
    config: FreeTransformerConfig,
    tokenizer: Tokenizer,
    step: int | None,
    model_class: str | None = None,
) -> None:
    """What model folders and checkpoints share. The config goes last, and marks a folder as whole."""
    write_text(folder / TOKENIZER, tokenizer.to_str())
    header = {"format_version": FORMAT_VERSION, "model_type": "freetf", "step": step}
    if model_class is not None:
        header |= {"format_version": CUSTOM_VERSION, "model_class": model_class}
    if config.qk_norm or config.nope_layers:
        header["format_version"] = ATTENTION_VERSION
    write_json(folder / CONFIG, header | asdict(config))


def is_ours(folder: Path) -> bool:
    """Whether freetf wrote the folder's config.json."""
    return "format_version" in read_json(folder / CONFIG)


def read_description(folder: Path) -> tuple[FreeTransformerConfig, Tokenizer]:
    if not is_ours(folder):
        raise UserError(
            f"{folder} is not a freetf model. For a model of transformers, train with init_from, "
            "or call freetf.from_pretrained."
        )
    stored = read_json(folder / CONFIG, ATTENTION_VERSION)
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


def open_model_file(folder: Path) -> Weights:
    return in_file(folder / WEIGHTS, "Restore it from a copy.")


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
