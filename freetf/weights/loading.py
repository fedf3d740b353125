"""Opening whatever a user names: a run folder, a checkpoint, a model folder or a hub repository."""

import os
import zlib
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from freetf.devices import count_gpus
from freetf.errors import UserError
from freetf.model.layers import Linear
from freetf.model.precision import resolve_precision
from freetf.model.transformer import FreeTransformer
from freetf.weights import checkpoint, folder, llama
from freetf.weights.description import is_ours, read_description, stored_class
from freetf.weights.locating import CONFIG, download, holding, resolve
from freetf.weights.pretrained import open_pretrained
from freetf.weights.tensors import Weights, in_shards, merged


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
    """The model and its tokenizer, on a GPU if one is wanted and present, in the device's precision."""
    device = torch.device("cuda" if gpu and count_gpus() else "cpu")
    dtype = torch.bfloat16 if resolve_precision(device) == "bf16" else torch.float32
    return _load_or_import(path, model_class, device, dtype)


def load_for_scoring(
    path: str | PathLike, model_class: folder.ModelClass | None, device: torch.device, precision: str
) -> tuple[FreeTransformer, Tokenizer]:
    """The model and its tokenizer for autocast, which would otherwise cast the weights for each token."""
    if precision != "bf16" or model_class in (None, FreeTransformer):
        return _load_or_import(path, model_class, device, torch.bfloat16 if precision == "bf16" else None)
    model, tokenizer = _load_or_import(path, model_class, device)
    for module in model.modules():  # what another class adds may need its float32
        if isinstance(module, Linear):
            module.bfloat16()
    return model, tokenizer


def _load_or_import(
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


def _load(
    path: str | PathLike,
    source: Path,
    model_class: folder.ModelClass | None,
    device: str | torch.device,
    dtype: torch.dtype | None,
) -> tuple[FreeTransformer, Tokenizer]:
    config, tokenizer = read_description(source)
    if model_class is None and (name := stored_class(source)):
        raise folder.custom_class_error(path, name)
    if not Path(path).expanduser().parent.is_dir():  # a hub name, of which only the small files are here yet
        source = resolve(path)
    return folder.assemble(config, open_weights(source), source, model_class, device, dtype), tokenizer


def open_weights(source: Path, within: tuple[Path, ...] = ()) -> Weights:
    """The weights of a model folder or checkpoint, with any adapters merged.

    `within` are the LoRA checkpoints that have it as their base.
    """
    if not (source / checkpoint.MANIFEST).exists():
        return folder.open_model_folder(source)
    weights, lora = open_checkpoint(source, within), _lora_state(source)
    return merged(weights, lora["scale"]) if lora else weights


def open_checkpoint(source: Path, within: tuple[Path, ...] = ()) -> Weights:
    """A checkpoint's weights as they were being trained, with any adapters apart."""
    with checkpoint.explaining_deletion(source):
        checkpoint.verify(source, skip=checkpoint.TRAINING_STATE)
        return open_base(source, within) | in_shards(source / checkpoint.MODEL)


@dataclass
class LoraBase:
    """A LoRA checkpoint's record of its base model, which holds the frozen tensors."""

    name: str  # on the hub, or an absolute path
    revision: str | None  # the hub's commit
    from_run: str | None  # the path as seen from the run folder, for when both have moved
    checksums: dict[str, int]  # of each tensor that is left out


def open_base(source: Path, within: tuple[Path, ...] = ()) -> Weights:
    """The tensors that a checkpoint leaves to its base model, if any. Each is checked as it is read."""
    if not (stored := _lora_state(source).get("base")):
        return {}
    base = LoraBase(**stored)
    place = _base_folder(base, source)

    def refusal(fault: str) -> UserError:
        return UserError(
            f"{source} holds only what LoRA trained, and its base model {place or base.name} {fault}. "
            "Put that model back as it was. The model/ folder of a finished run does not need it."
        )

    def checked(name: str) -> Tensor:
        if _checksum(tensor := weights[name].read()) != base.checksums[name]:
            raise refusal(f"has changed ({name} differs)")
        return tensor

    if source.resolve() in within:
        raise refusal("has been replaced by a run that builds on it")
    if place is None and base.revision is None:
        raise refusal("is missing")
    try:
        origin = place or download(base.name, revision=base.revision)
        weights = _open_base_model(origin, base.name, source, (*within, source.resolve()))
    except UserError as error:
        raise refusal(f"cannot be opened ({str(error).rstrip('.')})") from error
    if lacking := sorted(base.checksums.keys() - weights.keys()):
        raise refusal(f"has changed ({lacking[0]} is missing)")
    return {name: replace(weights[name], read=partial(checked, name)) for name in base.checksums}


def as_base(
    name: str, origin: Path, weights: Weights, frozen: Collection[str], run_dir: Path
) -> tuple[Weights, dict[str, Any]]:
    """The `weights` of a starting model, and a `LoraBase` whose checksums are noted as they are read.

    `origin` is the folder that the user's `name` stands for.
    """
    if Path(name).expanduser().parent.is_dir():  # which no hub name has
        path = origin.resolve()
        base = asdict(LoraBase(str(path), None, os.path.relpath(path, run_dir.resolve()), {}))
    else:
        base = asdict(LoraBase(name, origin.name, None, {}))  # the hub's cache names a snapshot by its commit

    def noted(name: str) -> Tensor:
        base["checksums"][name] = _checksum(tensor := weights[name].read())
        return tensor

    left = [name for name, weight in weights.items() if name in frozen and not weight.computed]
    return weights | {name: replace(weights[name], read=partial(noted, name)) for name in left}, base


def _lora_state(source: Path) -> dict[str, Any]:
    return checkpoint.read_manifest(source)["state"].get("lora") or {}


def _base_folder(base: LoraBase, source: Path) -> Path | None:
    """The base model's folder; None if it is gone, or on the hub."""
    if base.from_run is None:
        return None
    places = ((source.resolve().parent.parent / base.from_run).resolve(), Path(base.name))
    return next((place for place in places if (place / CONFIG).is_file()), None)


def _open_base_model(origin: Path, name: str, source: Path, within: tuple[Path, ...]) -> Weights:
    if is_ours(origin):
        return open_weights(origin, within)
    plain = replace(read_description(source)[0], latent_bits=0, embedding_rank=None)
    return llama.convert_weights(origin, name, plain)


def _checksum(tensor: Tensor) -> int:
    """CRC-32 of the tensor as float32."""
    return zlib.crc32(tensor.float().contiguous().numpy().data)
