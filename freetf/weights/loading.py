"""Opening whatever a user names: a run folder, a checkpoint, a model folder or a hub repository."""

from os import PathLike
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from freetf.gpus import count_gpus
from freetf.model.layers import Linear
from freetf.model.precision import resolve_precision
from freetf.model.transformer import FreeTransformer
from freetf.weights import folder
from freetf.weights.description import is_ours, read_description
from freetf.weights.lazy import read_all
from freetf.weights.locating import holding, resolve
from freetf.weights.pretrained import open_pretrained
from freetf.weights.reading import open_weights


def load(
    path: str | PathLike, device: str | torch.device = "cpu", model_class: folder.ModelClass | None = None
) -> tuple[FreeTransformer, Tokenizer]:
    """The model, in eval mode, and its tokenizer. No code from `path` is ever run.

    A model that was saved from a subclass needs `model_class`: that class, or anything else that builds
    the model from its config, such as a `functools.partial`.
    """
    with holding(path, weights=False) as source:
        return _load(path, source, model_class, device, None)


def load_for_sampling(
    path: str | PathLike, gpu: bool = True, model_class: folder.ModelClass | None = None
) -> tuple[FreeTransformer, Tokenizer]:
    """On a GPU, if one is wanted and present, in that device's usual precision."""
    device = torch.device("cuda" if gpu and count_gpus() else "cpu")
    dtype = torch.bfloat16 if resolve_precision(device) == "bf16" else torch.float32
    return load_or_import(path, model_class, device, dtype)


def load_for_scoring(
    path: str | PathLike, model_class: folder.ModelClass | None, device: torch.device, precision: str
) -> tuple[FreeTransformer, Tokenizer]:
    """For a model that runs under autocast, which would otherwise cast its weights anew for each token."""
    if precision != "bf16" or model_class in (None, FreeTransformer):
        return load_or_import(path, model_class, device, torch.bfloat16 if precision == "bf16" else None)
    model, tokenizer = load_or_import(path, model_class, device)
    for module in model.modules():  # what another class adds may need its float32
        if isinstance(module, Linear):
            module.bfloat16()
    return model, tokenizer


def load_or_import(
    path: str | PathLike,
    model_class: folder.ModelClass | None,
    device: torch.device,
    dtype: torch.dtype | None = None,
) -> tuple[FreeTransformer, Tokenizer]:
    """A freetf model, or a model of transformers as the plain decoder that it is."""
    with holding(path, weights=False) as source:
        if is_ours(source):
            return _load(path, source, model_class, device, dtype)
    config, weights, tokenizer = open_pretrained(path, 0, {"latent_bits": 0})
    return folder.assemble(config, weights, path, model_class, device, dtype), tokenizer


def read_weights(source: Path) -> dict[str, Tensor]:
    """All that a model folder would hold of a resolved checkpoint or model folder, on the CPU."""
    return read_all(open_weights(source))


def _load(
    path: str | PathLike,
    source: Path,
    model_class: folder.ModelClass | None,
    device: str | torch.device,
    dtype: torch.dtype | None,
) -> tuple[FreeTransformer, Tokenizer]:
    config, tokenizer = read_description(source)
    if model_class is None and (name := folder.stored_class(source)):
        raise folder.custom_class_error(path, name)
    if not Path(path).expanduser().parent.is_dir():  # a hub name, of which only the small files are here yet
        source = resolve(path)
    return folder.assemble(config, open_weights(source), source, model_class, device, dtype), tokenizer
