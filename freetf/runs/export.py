"""A run's model/ folder. It is made from a checkpoint, so it needs no other rank and can be made again."""

import logging
from contextlib import suppress
from pathlib import Path

from freetf.errors import UserError
from freetf.io import NewerFormatError
from freetf.runs.folder import MODEL, RunFolder, RunState
from freetf.weights import tensors
from freetf.weights.checkpoint import checkpoint_path
from freetf.weights.description import read_description, stored_class
from freetf.weights.folder import open_model_folder, require_fit, write_model
from freetf.weights.loading import open_weights
from freetf.weights.locating import WEIGHTS, stored_step

log = logging.getLogger(__name__)


def export(folder: RunFolder, state: RunState) -> None:
    """Writes model/ from the last checkpoint, unless it holds that step and is whole.

    The user's edits of a valid description stay. Anything else that the user may have made is set aside.
    """
    if state.summary.get("nll", 0) is None:
        raise UserError("the last validation was not finite. Start again with a lower optimizer.lr.")
    folder.write_summary(state.summary)
    model, source = folder.path / MODEL, checkpoint_path(folder.path, state.step)
    with suppress(UserError):  # the fault is named below
        if folder.is_finished(state.step):
            return _check_description(model, open_model_folder(model))
    weights = open_weights(source)
    keep_edits = _keep_description(folder, weights)
    _spare_weights(folder)
    write_model(model, *read_description(source), weights, state.summary, stored_class(source), keep_edits)


def _check_description(model: Path, weights: tensors.Weights) -> None:
    """Raises a UserError unless the folder's small files are valid, and describe `weights`."""
    config, _ = read_description(model)
    stored_step(model)
    if not stored_class(model):
        require_fit(config, weights, model)


def _keep_description(folder: RunFolder, weights: tensors.Weights) -> bool:
    """Whether model/ has a description that suits `weights`. If not, the whole folder is set aside."""
    model = folder.path / MODEL
    if not (model.is_file() or any(model.glob("*"))):
        return False
    try:
        _check_description(model, weights)
    except NewerFormatError:
        raise
    except UserError as error:
        _set_aside(folder, model, "damaged", f"is damaged ({str(error).partition('. ')[0]})")
        return False
    return True


def _spare_weights(folder: RunFolder) -> None:
    """Sets the weights in model/ aside, unless they are as an earlier export left them."""
    if not (path := folder.path / MODEL / WEIGHTS).is_file():
        return
    try:
        # `freetf.save` leaves weights without a step, and other programs without a checksum.
        exported = tensors.verify(path) and folder.model_step()
    except UserError:
        return _set_aside(folder, path, "damaged", "is damaged")
    if not exported:
        _set_aside(folder, path, "replaced", "may have been edited")


def _set_aside(folder: RunFolder, path: Path, kind: str, fault: str) -> None:
    aside = folder.set_aside(path, f"{kind}_{MODEL}")
    log.warning(f"{path} {fault}. It moves to {aside}, and is made again from a checkpoint.")
