"""Which folder a user's name stands for. Importing this does not load torch."""

import logging
import re
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from freetf.errors import UserError, gated_error
from freetf.storage import read_json
from freetf.weights import checkpoint

log = logging.getLogger(__name__)

CONFIG, RUN_CONFIG = "config.json", "config.yaml"  # of a model folder or checkpoint, and of a run folder
BEST = "best"  # RUN/best names the checkpoint with the lowest held-out nll; there is no such file
RESTORE = "Restore it from a copy. In a run's model/, that run's `freetf train` command does so."


def resolve(name: str | PathLike, weights: bool = True) -> Path:
    """The folder that holds the weights which `name` stands for, downloaded if it is a hub name.

    Without `weights` only its small files are, so that an unusable model is refused before the long wait.
    """
    path = Path(name).expanduser()
    try:
        if not path.exists():
            if path.name == BEST and (path.parent / RUN_CONFIG).is_file():
                return _best(path.parent)
            return download(str(name), weights)
        if (path / CONFIG).is_file():
            return path
    except OSError as error:
        raise UserError(
            f"cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error
    if (path / RUN_CONFIG).is_file() or (path / "model" / CONFIG).is_file():
        return _latest(path)
    raise UserError(f"{path} is not a run folder, a checkpoint or a model folder: give one of those.")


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


def _latest(run: Path) -> Path:
    """The run's model folder, unless training has not got that far or has gone on since."""
    model = run / "model"
    finished = (model / CONFIG).is_file()
    if finished and stored_step(model) >= max(checkpoint.list_checkpoints(run), default=0):
        return model
    newest, faults = checkpoint.newest_whole(run)
    for fault in faults:
        log.warning(fault)
    if newest is not None:
        return newest
    if finished:
        return model
    raise UserError(f"the run in {run} has no whole checkpoint yet: train it further.")


def _best(run: Path) -> Path:
    """As the newest checkpoint records it. A link could lag behind after a kill, and is lost in a copy."""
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
    missing = f"{name} does not exist"
    cure = "Give a run folder, a checkpoint, a model folder or a hub name."
    # A missing runs/a is a typing mistake, and is not to be sent to the hub.
    if (
        not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
        or name.startswith("runs/")
        or Path(name).parent.is_dir()
    ):
        raise UserError(f"{missing}. {cure}")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    try:
        patterns = ["*.json", "*.jinja", *["model*.safetensors"] * weights]
        nested = ["*/*.json", "*/*.safetensors"]
        path = Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=nested)
        )
    except GatedRepoError as error:
        raise gated_error(name) from error
    except Exception as error:  # the hub's client and its HTTP library share no base class
        raise UserError(
            f"{missing}, and the hub did not serve it ({type(error).__name__}). {cure}"
        ) from error
    if not (path / CONFIG).is_file():
        raise UserError(f"the hub repository {name} has no {CONFIG}. {cure}")
    return path
