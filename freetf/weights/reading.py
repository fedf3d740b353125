"""The weights of a model folder or checkpoint. Those that LoRA froze come from the run's base model."""

import os
import zlib
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from freetf.errors import UserError
from freetf.weights import checkpoint, folder, llama
from freetf.weights.description import is_ours, read_description
from freetf.weights.lazy import Weights, in_shards, merged
from freetf.weights.locating import download


@dataclass
class Base:
    """What a LoRA checkpoint says of the model that it leaves its frozen tensors to."""

    name: str  # on the hub, or an absolute path
    revision: str | None  # the hub's commit
    from_run: str | None  # the path as seen from the run folder, for when both have moved
    checksums: dict[str, int]  # of each tensor that is left out


def open_weights(source: Path, within: tuple[Path, ...] = ()) -> Weights:
    """Those of the plain model, with any adapters merged. `within` are the checkpoints that build on it."""
    if not (source / checkpoint.MANIFEST).exists():
        return folder.open_model_file(source)
    weights, lora = open_checkpoint(source, within), _lora(source)
    return merged(weights, lora["scale"]) if lora else weights


def open_checkpoint(source: Path, within: tuple[Path, ...] = ()) -> Weights:
    """Those of the model as it was being trained."""
    with checkpoint.explaining_deletion(source):
        checkpoint.verify(source, checkpoint.MODEL)
        return open_base(source, within) | in_shards(source / checkpoint.MODEL)


def open_base(source: Path, within: tuple[Path, ...] = ()) -> Weights:
    """The tensors that a checkpoint leaves to its base model, if any. Each is checked as it is read."""
    if not (stored := _lora(source).get("base")):
        return {}
    base = Base(**stored)
    place = _place(base, source)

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
        weights = _open_origin(origin, base.name, source, (*within, source.resolve()))
    except UserError as error:
        raise refusal(f"cannot be opened ({str(error).rstrip('.')})") from error
    if lacking := sorted(base.checksums.keys() - weights.keys()):
        raise refusal(f"has changed ({lacking[0]} is missing)")
    return {name: replace(weights[name], read=partial(checked, name)) for name in base.checksums}


def as_base(
    name: str, origin: Path, weights: Weights, frozen: Collection[str], run_dir: Path
) -> tuple[Weights, dict[str, Any]]:
    """The `weights` of a starting model, and a `Base` whose checksums are noted as they are read.

    `origin` is the folder that the user's `name` stands for.
    """
    if Path(name).expanduser().parent.is_dir():  # which no hub name has
        path = origin.resolve()
        base = asdict(Base(str(path), None, os.path.relpath(path, run_dir.resolve()), {}))
    else:
        base = asdict(Base(name, origin.name, None, {}))  # the hub's cache names a snapshot by its commit

    def noted(name: str) -> Tensor:
        base["checksums"][name] = _checksum(tensor := weights[name].read())
        return tensor

    left = [name for name, weight in weights.items() if name in frozen and not weight.computed]
    return weights | {name: replace(weights[name], read=partial(noted, name)) for name in left}, base


def _lora(source: Path) -> dict[str, Any]:
    return checkpoint.read_manifest(source)["state"].get("lora") or {}


def _place(base: Base, source: Path) -> Path | None:
    """The base model's folder; None if it is gone, or on the hub."""
    if base.from_run is None:
        return None
    places = ((source.resolve().parent.parent / base.from_run).resolve(), Path(base.name))
    return next((place for place in places if (place / folder.CONFIG).is_file()), None)


def _open_origin(origin: Path, name: str, source: Path, within: tuple[Path, ...]) -> Weights:
    if is_ours(origin):
        return open_weights(origin, within)
    plain = replace(read_description(source)[0], latent_bits=0, embedding_rank=None)
    return llama.convert_weights(origin, name, plain, llama.read_fields(origin, name)["tie_embeddings"])


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.float().contiguous().numpy().data)
