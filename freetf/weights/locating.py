"""Finding the folder that a run, RUN/best, a model folder or a hub name stands for. It loads no torch."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from freetf import hub
from freetf.errors import UserError
from freetf.io import read_json
from freetf.weights import checkpoint

log = logging.getLogger(__name__)

CONFIG, RUN_CONFIG = "config.json", "config.yaml"  # of a model folder or checkpoint, and of a run folder
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"  # whole, or the list of its shards
BEST = "best"  # RUN/best names the checkpoint with the lowest held-out nll; there is no such file
RESTORE = "Restore it from a copy. In a run's model/, that run's `freetf train` command does so."
# No more than transformers fetches too, so that a model which it has cached opens offline.
_SMALL_FILES = [
    *(CONFIG, INDEX, "generation_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
]


def resolve(name: str | PathLike, weights: bool = True) -> Path:
    """The folder that holds the weights which `name` stands for, downloaded if it is a hub name.

    Without `weights` only its small files are, so that an unusable model is refused before the long wait.
    """
    path = Path(name).expanduser()
    try:
        if not path.exists():
            if path.name == BEST and (path.parent / RUN_CONFIG).is_file():
                return _best_checkpoint(path.parent)
            return download(str(name), weights)
        if (path / CONFIG).is_file():
            return path
    except OSError as error:
        raise UserError(
            f"cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error
    if (path / RUN_CONFIG).is_file() or (path / "model" / CONFIG).is_file():
        return _latest_weights(path)
    raise UserError(f"{path} is not a run folder, a checkpoint or a model folder: give one of those.")


@contextmanager
def holding(name: str | PathLike, weights: bool = True) -> Iterator[Path]:
    """Like `resolve`, but a job that is still training does not delete the folder before the block ends."""
    deleted = None  # between choosing and holding it
    while True:
        with checkpoint.held(source := resolve(name, weights)):
            if source.exists() or source == deleted:
                yield source
                return
        deleted = source


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of a model folder, ours or transformers'. They need not exist."""
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return [folder / WEIGHTS]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise UserError(f"{folder / INDEX} has no weight_map. Restore it from a copy.")
    return sorted({folder / Path(str(shard)).name for shard in shards.values()})


def find_run(source: Path) -> Path | None:
    """The run folder around a resolved model folder or checkpoint, if there is one."""
    source = source.absolute()
    run = source.parent.parent if source.parent.name == "checkpoints" else source.parent
    return run if (run / RUN_CONFIG).is_file() and (run / "checkpoints").is_dir() else None


def stored_step(source: Path) -> int:
    """The training step of a resolved model folder or checkpoint; 0 if it has none."""
    if not isinstance(step := read_config_json(source).get("step") or 0, int):
        raise UserError(f"the step in {source / CONFIG} is not a whole number. {RESTORE}")
    return step


def read_config_json(source: Path, version: int | None = None) -> dict[str, Any]:
    return read_json(source / CONFIG, version, RESTORE)


def _latest_weights(run: Path) -> Path:
    """The run's model folder, unless training has not got that far or has gone on since."""
    model = run / "model"
    exported = (model / CONFIG).is_file()
    if exported and stored_step(model) >= max(checkpoint.list_checkpoints(run), default=0):
        return model
    newest, faults = checkpoint.latest_valid_checkpoint(run, skip=checkpoint.TRAINING_STATE)
    for fault in faults:
        log.warning(fault)
    if newest is not None:
        return newest
    if exported:
        return model
    raise UserError(f"the run in {run} has no whole checkpoint yet: train it further.")


def _best_checkpoint(run: Path) -> Path:
    """The best checkpoint, as the newest records it. A link could lag after a kill, or be lost in a copy."""
    saved, step = checkpoint.list_checkpoints(run), None
    for path in reversed(saved.values()):
        with suppress(UserError, KeyError, TypeError):  # an older one knows the best up to its own step
            step = checkpoint.read_manifest(path)["state"]["best_step"]
            break
    if not isinstance(step, int):
        raise UserError(f"the run in {run} has no checkpoint with a validation: give {run} for its newest.")
    if step not in saved:
        raise UserError(f"the best checkpoint of {run}, at step {step}, is gone: give {run} for its newest.")
    return saved[step]


def download(name: str, weights: bool = True, revision: str | None = None) -> Path:
    """The folder of a hub repository in the hub's cache."""
    cure = "Give a run folder, a checkpoint, a model folder or a hub name."
    # A missing runs/a is a typing mistake, and is not to be sent to the hub.
    if (
        not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
        or name.startswith("runs/")
        or Path(name).parent.is_dir()
    ):
        raise UserError(f"{name} does not exist. {cure}")
    path = hub.download_snapshot(name, _SMALL_FILES, cure, revision)
    if not (path / CONFIG).is_file():
        raise UserError(f"the hub repository {name} has no {CONFIG}. {cure}")
    for file in weight_files(path) if weights else ():
        with suppress(hub.MissingFileError):  # the reader of the weights says what it needs
            if not file.exists():
                hub.download_file(name, file.name, cure, revision=path.name)  # which is the commit
    return path
