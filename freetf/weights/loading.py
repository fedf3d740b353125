"""Opening whatever a user names: a run folder, a checkpoint, a model folder or a hub repository."""

from os import PathLike
from pathlib import Path

import torch
from tokenizers import Tokenizer

from freetf.model.precision import resolve_precision
from freetf.model.transformer import FreeTransformer
from freetf.weights import checkpoint, folder
from freetf.weights.locating import resolve


def load(
    path: str | PathLike, device: str | torch.device = "cpu", model_class: folder.ModelClass | None = None
) -> tuple[FreeTransformer, Tokenizer]:
    """The model, in eval mode, and its tokenizer. No code from `path` is ever run.

    A model that was saved from a subclass needs `model_class`: that class, or anything else that builds
    the model from its config, such as a `functools.partial`.
    """
    config, tokenizer = folder.read_description(source := resolve(path, weights=False))
    if model_class is None and (name := folder.stored_class(source)):
        raise folder.custom_class_error(path, name)
    source = source if Path(path).expanduser().exists() else resolve(path)
    read = checkpoint.read_weights if (source / checkpoint.MANIFEST).exists() else folder.read_model_file
    return folder.assemble(config, read(source), source, model_class).to(device), tokenizer


def load_for_sampling(
    path: str | PathLike, gpu: bool = True, model_class: folder.ModelClass | None = None
) -> tuple[FreeTransformer, Tokenizer]:
    """On a GPU, if one is wanted and present, in that device's usual precision."""
    device = torch.device("cuda" if gpu and torch.cuda.is_available() else "cpu")
    model, tokenizer = load(path, model_class=model_class)
    dtype = torch.bfloat16 if resolve_precision(device) == "bf16" else torch.float32
    return model.to(device, dtype), tokenizer
