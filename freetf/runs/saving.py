"""Saving and restoring a run, under any strategy.

Lightning's checkpoints are pickles, are not atomic when sharded, and differ from one strategy to another.
"""

import shutil
import uuid
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException
from torch.optim import Optimizer

from freetf.errors import SharedError, UserError
from freetf.model.transformer import FreeTransformer
from freetf.runs.launch import on_every_rank, on_first_rank
from freetf.runs.state import RunState
from freetf.storage import sync, write_error
from freetf.weights import checkpoint
from freetf.weights.folder import write_description

T = TypeVar("T")


def save_checkpoint(
    run_dir: Path, model: FreeTransformer, optimizers: list[Optimizer], tokenizer: Tokenizer, state: RunState
) -> Path:
    """All ranks call this. The checkpoint gets its name only once all of it is on the disk."""
    target = checkpoint.checkpoint_path(run_dir, state.step)

    def guarded(action: Callable[[], T]) -> Callable[[], T]:
        def run() -> T:
            try:
                return action()
            except OSError as error:
                raise write_error(target, error) from error

        return run

    def begin() -> Path:
        partial = _scratch_name(target)
        for part in (checkpoint.MODEL, checkpoint.OPTIMIZER):
            (partial / part).mkdir(parents=True)
        return partial

    def publish() -> None:
        write_description(partial, model.config, tokenizer, state.step)
        files = {name: found for share in shares for name, found in share.items()}
        files |= {path.name: checkpoint.fingerprint_file(path) for path in partial.glob("*.json")}
        checkpoint.write_manifest(partial, {"state": asdict(state)}, files)
        for part in (checkpoint.MODEL, checkpoint.OPTIMIZER):
            sync(partial / part)
        partial.rename(target)
        sync(target.parent)

    partial = on_first_rank(guarded(begin))
    try:
        try:
            checkpoint.write_tensors(partial / checkpoint.MODEL, _weights(model))
            checkpoint.write_tensors(partial / checkpoint.OPTIMIZER, _moments(model, optimizers))
        except CheckpointException as error:  # raised on every rank
            cause, _ = next(iter(error.failures.values()))
            raise SharedError(str(write_error(target, cause))) from None
        shares = on_every_rank(guarded(lambda: _fingerprint_share(partial)))
        on_first_rank(guarded(publish))
    except UserError:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    return target


def _fingerprint_share(folder: Path) -> dict[str, dict[str, int]]:
    """Of the shards that this rank wrote: another node's may not be visible here yet."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    paths = folder.glob(f"*/shard-{rank + 1:05d}-*.safetensors")
    return {path.relative_to(folder).as_posix(): checkpoint.fingerprint_file(path) for path in paths}


def _scratch_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def prune(run_dir: Path, keep: int, best_step: int | None) -> None:
    """Keeps the newest checkpoints and the best. One loses its name first, so none is ever half deleted."""
    for step, path in list(checkpoint.list_checkpoints(run_dir).items())[:-keep]:
        if step != best_step:
            try:
                doomed = path.rename(_scratch_name(path))
            except OSError as error:
                raise write_error(path, error) from error
            shutil.rmtree(doomed, ignore_errors=True)


def read_state(path: Path) -> RunState:
    stored = checkpoint.read_manifest(path)["state"]
    return RunState(**{field.name: stored[field.name] for field in fields(RunState) if field.name in stored})


def restore_weights(path: Path, model: FreeTransformer) -> RunState:
    checkpoint.fill_tensors(path / checkpoint.MODEL, _weights(model))
    return read_state(path)


def restore_optimizers(path: Path, model: FreeTransformer, optimizers: list[Optimizer]) -> None:
    parameters = dict(model.named_parameters())
    owners = {
        p: optimizer for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
    }
    for key, stored in checkpoint.stored_tensors(path / checkpoint.OPTIMIZER).items():
        name, moment = key.rsplit(".", 1)
        parameter = parameters[name]
        blank = torch.zeros((), device=parameter.device) if stored.ndim == 0 else torch.zeros_like(parameter)
        owners[parameter].state[parameter][moment] = blank
    checkpoint.fill_tensors(path / checkpoint.OPTIMIZER, _moments(model, optimizers))


def _weights(model: FreeTransformer) -> dict[str, Tensor]:
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def _moments(model: FreeTransformer, optimizers: list[Optimizer]) -> dict[str, Tensor]:
    names: dict[Any, str] = {parameter: name for name, parameter in model.named_parameters()}
    return {
        f"{names[parameter]}.{moment}": tensor
        for optimizer in optimizers
        for parameter, moments in optimizer.state.items()
        for moment, tensor in moments.items()
    }
