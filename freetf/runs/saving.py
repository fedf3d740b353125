"""Saving and restoring a run, under any strategy.

Lightning's checkpoints are pickles, are not atomic when sharded, and differ from one strategy to another.
"""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from safetensors import safe_open
from safetensors.torch import save as to_safetensors
from tokenizers import Tokenizer
from torch import Tensor
from torch.distributed.tensor import DTensor

from freetf.errors import UserError
from freetf.lightning.optimizers import PEAK_LR
from freetf.lightning.parallel import assign
from freetf.runs.folder import RunState
from freetf.runs.writer import CheckpointWriter
from freetf.storage import replacing
from freetf.weights import checkpoint
from freetf.weights.folder import class_name, stored_class, write_description
from freetf.weights.lazy import Weights
from freetf.weights.reading import open_base
from freetf.weights.snapshot import Parts

log = logging.getLogger(__name__)

EXTRAS = "extras.safetensors"  # the state of the user's own optimizer, scheduler and callbacks


def save(
    writer: CheckpointWriter,
    run_dir: Path,
    trainer: Trainer,
    tokenizer: Tokenizer,
    state: RunState,
    then: Callable[[], None],
) -> None:
    """All ranks call this. It returns once all is copied; rank 0 calls `then` when that is on the disk."""
    model: Any = trainer.lightning_module.model
    config, step, model_class = model.config, state.step, class_name(model)
    extras = _pack_extras(trainer) if trainer.is_global_zero else None

    def describe(folder: Path) -> None:
        write_description(folder, config, tokenizer, step, model_class)
        if extras:
            with replacing(folder / EXTRAS) as partial:
                partial.write_bytes(extras)

    target = checkpoint.checkpoint_path(run_dir, step)
    writer.start(target, tensors_to_save(trainer, state), describe, asdict(state), then)


def tensors_to_save(trainer: Trainer, state: RunState) -> Parts:
    weights = _own_weights(trainer.lightning_module.model, state)
    return {checkpoint.MODEL: weights, checkpoint.OPTIMIZER: _training_tensors(trainer)}


def _own_weights(model: Any, state: RunState) -> dict[str, Tensor]:
    """All but those that a LoRA run's base model has, unless a callback has thawed them."""
    base = (state.lora or {}).get("base") or {"checksums": {}}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            base["checksums"].pop(name, None)
    return {name: x for name, x in model.state_dict().items() if name not in base["checksums"]}


def restore(path: Path, trainer: Trainer) -> None:
    """Fills the module, its optimizer, and whatever else of the Trainer's had state."""
    module, (optimizer,) = trainer.lightning_module, trainer.optimizers
    model: Any = module.model
    if (custom := stored_class(path)) and not class_name(model):
        raise UserError(f"{path} holds a {custom}: pass such a model to freetf.train again.")
    weights, stored = model.state_dict(), checkpoint.stored_tensors(path / checkpoint.MODEL)
    frozen = open_base(path)
    _require_fit({name: w.shape for name, w in weights.items()}, stored | frozen, [*weights, *stored])
    assign_weights(model, frozen)
    checkpoint.fill_tensors(path / checkpoint.MODEL, {name: weights[name] for name in stored})

    parameters, own = _parameters(trainer), _training_tensors(trainer)
    for key, like in checkpoint.stored_tensors(path / checkpoint.OPTIMIZER).items():
        name, moment = key.rsplit(".", 1)
        if key not in own:
            _require_fit({name: like.shape} if name in parameters else {}, {name: like}, [name])
            parameter = parameters[name]
            optimizer.state[parameter][moment] = (
                torch.zeros_like(parameter, dtype=like.dtype)
                if like.shape == parameter.shape
                else torch.zeros_like(like, device=parameter.device)
            )
    checkpoint.fill_tensors(path / checkpoint.OPTIMIZER, _training_tensors(trainer))

    extras = _read_extras(path / EXTRAS)
    for group, values in zip(optimizer.param_groups, extras.get("groups", ()), strict=False):
        group.update(values)
    for name, values in extras.get("state", {}).items():
        optimizer.state[parameters[name]].update(values)
    for name, owner in _stateful(trainer).items():
        if name in extras:
            owner.load_state_dict(extras[name])


@torch.no_grad()
def assign_weights(model: torch.nn.Module, weights: Weights) -> None:
    """Reads one at a time. What a subclass or LoRA adds to the starting model stays as it was."""
    targets = model.state_dict()
    _require_fit({name: w.shape for name, w in targets.items()}, weights, list(weights))
    for name, weight in weights.items():
        assign(targets[name], weight.read().to(targets[name].dtype))


def _require_fit(shapes: Mapping[str, torch.Size], stored: Mapping[str, Any], names: list[str]) -> None:
    for name in names:
        if name not in stored or shapes.get(name) != stored[name].shape:
            raise UserError(
                f"the stored {name} does not fit: use the classes as they were when it was saved."
            )


def _parameters(trainer: Trainer) -> dict[str, Tensor]:
    named = trainer.lightning_module.named_parameters(prefix="module")
    return {name.removeprefix("module.model."): parameter for name, parameter in named}


def _training_tensors(trainer: Trainer) -> dict[str, Tensor]:
    """The optimizer's moments, and the tensors that a subclass of the module has beside the model."""
    beside = trainer.lightning_module.state_dict(prefix="module.")
    return {name: tensor for name, tensor in beside.items() if not name.startswith("module.model.")} | {
        f"{name}.{moment}": value
        for name, parameter in _parameters(trainer).items()
        for moment, value in trainer.optimizers[0].state.get(parameter, {}).items()
        if isinstance(value, Tensor)
    }


def _stateful(trainer: Trainer) -> dict[str, Any]:
    callbacks = {f"callback {callback.state_key}": callback for callback in trainer.callbacks}  # type: ignore[attr-defined]
    return callbacks | {f"scheduler {i}": c.scheduler for i, c in enumerate(trainer.lr_scheduler_configs)}


def _pack_extras(trainer: Trainer) -> bytes | None:
    """As JSON in the header of a file that holds their tensors."""
    (optimizer,) = trainer.optimizers
    tensors: dict[str, Tensor] = {}
    packed: dict[str, Any] = {}
    states = {name: owner.state_dict() for name, owner in _stateful(trainer).items()}
    if trainer.lr_scheduler_configs or PEAK_LR not in optimizer.param_groups[0]:
        states["groups"] = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        states["state"] = {
            name: {k: v for k, v in optimizer.state.get(parameter, {}).items() if not isinstance(v, Tensor)}
            for name, parameter in _parameters(trainer).items()
        }

    def pack(value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, DTensor):
            tensors[key := str(len(tensors))] = value.detach().cpu().contiguous().clone()
            return {"tensor": key}
        if isinstance(value, Mapping):  # its keys need not be strings
            return {"items": pack(list(value.items()))}
        if isinstance(value, list | tuple):
            return {"tuple" if isinstance(value, tuple) else "list": [pack(item) for item in value]}
        if value is None or isinstance(value, str | int | float):
            return value
        raise TypeError(type(value).__name__)

    for name, state in states.items():
        try:
            packed |= {name: pack(state)} if state else {}
        except TypeError as error:
            log.warning(
                f"the state of the {name} is not saved: it holds a {error}, not only numbers and tensors."
            )
    return to_safetensors(tensors, {"states": json.dumps(packed)}) if packed else None


def _read_extras(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    with safe_open(path, "pt") as file:
        # A view of the file is aligned otherwise than a new tensor, which would change how sums are rounded.
        makers: dict[str, Callable] = {
            "tensor": lambda key: file.get_tensor(key).clone(),
            "items": dict,
            "list": list,
            "tuple": tuple,
        }

        def unpack(tagged: dict) -> Any:
            kind = next(iter(tagged))
            return makers[kind](tagged[kind]) if kind in makers else tagged

        return json.loads(file.metadata()["states"], object_hook=unpack)
