"""A run's model/ folder. It is made from a checkpoint, so it needs no other rank and can be made again."""

import logging
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from freetf.errors import UserError
from freetf.io import NewerFormatError, read_json, replacing, write_json, writing
from freetf.model.transformer import FreeTransformer
from freetf.runs.folder import MODEL, RunFolder, RunState
from freetf.weights import folder as files
from freetf.weights import tensors
from freetf.weights.checkpoint import checkpoint_path
from freetf.weights.description import (
    COMPANIONS,
    GENERATION_CONFIG,
    TEMPLATE,
    TOKENIZER_CONFIG,
    read_chat_fields,
    read_config,
    read_description,
    read_sampling,
    read_tokenizer,
)
from freetf.weights.folder import CONFIG, TOKENIZER, WEIGHTS
from freetf.weights.loading import open_weights
from freetf.weights.locating import stored_step
from freetf.weights.tensors import Weights

log = logging.getLogger(__name__)


def export(folder: RunFolder, state: RunState) -> None:
    """Brings model/ to the last step, one tensor at a time. The user's edits of its settings stay."""
    if state.summary.get("nll", 0) is None:
        raise UserError("the last validation was not finite. Start again with a lower optimizer.lr.")
    folder.write_summary(state.summary)
    if folder.model_step() == state.step:
        return
    model, source = folder.path / MODEL, checkpoint_path(folder.path, state.step)
    weights, edits = open_weights(source), _edits(folder, source)
    if (model / WEIGHTS).is_file() and not _is_as_exported(folder):
        _set_aside(
            model / WEIGHTS,
            source.with_name(f"replaced_{MODEL}_{uuid.uuid4().hex[:8]}"),
            "may have been edited",
        )
    files.write_weights(model, weights)
    files.write_card(
        model,
        read_description(source)[0],
        folder.record()["parameters"],
        state.summary,
        files.stored_class(source),
    )
    _copy_missing(source, model, *COMPANIONS)  # they are the same at every step
    write_json(model / CONFIG, read_json(source / CONFIG) | edits)  # last, as it marks the folder as whole
    if edits:
        log.info(f"{model / CONFIG} keeps its own {', '.join(edits)}.")


def mend_model(folder: RunFolder, step: int) -> None:
    """Sets the damaged files of model/ aside, and restores them from the whole checkpoint of `step`.

    What only another step could give is left to the export.
    """
    model, source = folder.path / MODEL, checkpoint_path(folder.path, step)
    aside = source.with_name(f"damaged_{MODEL}_{uuid.uuid4().hex[:8]}")

    def set_aside(fault: str, *paths: Path) -> None:
        for path in (path for path in paths if path.exists()):
            _set_aside(path, aside, fault)

    def checked(read: Callable[[Path], Any], *names: str) -> Any:
        try:
            return read(model)
        except NewerFormatError:
            raise
        except UserError:
            set_aside("is damaged", *(model / name for name in names))
            _copy_missing(source, model, *(name for name in names if name not in (CONFIG, WEIGHTS)))
            return None

    if not model.is_dir():
        return set_aside("is not a folder", model)
    described = (model / CONFIG).exists()
    config = checked(read_config, CONFIG)  # first, since it may be of a later format
    checked(stored_step, CONFIG)
    checked(read_chat_fields, TEMPLATE, TOKENIZER_CONFIG)
    checked(read_sampling, GENERATION_CONFIG)
    checked(read_tokenizer, TOKENIZER)
    weights = checked(files.open_model_file, WEIGHTS)
    if config and weights and (model / CONFIG).exists() and not files.stored_class(model):
        with torch.device("meta"):
            empty = FreeTransformer(config)
        checked(lambda origin: files.require_fit(empty, weights, origin), CONFIG)
    if (model / CONFIG).exists():
        if not weights and folder.model_step() == step:
            files.write_weights(model, open_weights(source))
    elif weights and described:  # with the config, the weights' step is lost
        if _equal(weights, open_weights(source)):
            _copy_missing(source, model, CONFIG)
        else:
            set_aside("is not the newest checkpoint's", model / WEIGHTS)


def _set_aside(path: Path, aside: Path, fault: str) -> None:
    with writing(path):
        aside.mkdir(exist_ok=True)
        path.rename(aside / path.name)
    log.warning(f"{path} {fault}. It moves to {aside}, and is made again from a checkpoint.")


def _is_as_exported(folder: RunFolder) -> bool:
    """`freetf.save` leaves the weights in model/ without a step, and other programs without a checksum."""
    return folder.model_step() != 0 and tensors.stored_checksum(folder.path / MODEL / WEIGHTS) is not None


def _edits(folder: RunFolder, source: Path) -> dict[str, Any]:
    """Where model/config.json differs from that of its own checkpoint or, if that is gone, of `source`."""
    if (step := folder.model_step()) is None:
        return {}
    written = read_json(source / CONFIG)
    with suppress(UserError):
        written = read_json(checkpoint_path(folder.path, step) / CONFIG)
    found = read_json(folder.path / MODEL / CONFIG)
    own = found.keys() - {"step", "format_version"}
    return {key: value for key, value in found.items() if key in own and written.get(key) != value}


def _copy_missing(source: Path, model: Path, *names: str) -> None:
    for name in names:
        if (source / name).exists() and not (model / name).exists():
            with replacing(model / name) as partial:
                shutil.copyfile(source / name, partial)


def _equal(first: Weights, second: Weights) -> bool:
    return first.keys() == second.keys() and all(
        torch.equal(first[k].read(), second[k].read()) for k in first
    )
