"""Saving a run's checkpoints in the background, and restoring one, under any strategy.

Lightning's checkpoints are pickles, are not atomic when sharded, and differ from one strategy to another.
Its AsyncCheckpointIO copies every tensor on its own device, and lets saves pile up. torch's `async_save`
copies all that a rank holds, which under DDP is everything on every rank, and its safetensors writer builds
the whole file in memory, twice over. The shards here are laid out as that writer's are, so torch reads them.
"""

import json
import logging
import math
import shutil
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer
from safetensors import safe_open
from safetensors.torch import save as to_safetensors
from torch import Tensor
from torch.distributed.tensor import DTensor

from freetf.advice import NEVER_FINITE, NO_LONGER_FINITE, TrainingHistory, scored_text
from freetf.console import note_progress
from freetf.data.corpus import Corpus
from freetf.distributed import TIMEOUT, failing_together, on_every_rank, on_first_rank, rank_and_size
from freetf.errors import SharedError, UserError
from freetf.io import partial_path, replacing, sync, writing
from freetf.lightning.callbacks import BetweenSteps, GracefulStop, LatentWarnings, Samples, Throughput
from freetf.lightning.datamodule import CorpusDataModule
from freetf.lightning.loggers import MetricsLogger
from freetf.lightning.optimizers import PEAK_LR
from freetf.lightning.parallel import assign
from freetf.model.lora import adapters
from freetf.model.rng import stream_key
from freetf.runs.components import starting_weights
from freetf.runs.folder import RunFolder, RunState, finite, read_state
from freetf.runs.spec import RunSpec
from freetf.weights import checkpoint, tensors
from freetf.weights.checkpoint import EXTRAS, Fingerprints, fingerprint_file, list_checkpoints
from freetf.weights.description import stored_class, write_description
from freetf.weights.folder import class_name
from freetf.weights.loading import open_base
from freetf.weights.locating import BEST
from freetf.weights.tensors import Weights, fill_tensors, in_memory, stored_tensors

log = logging.getLogger(__name__)

Parts = Mapping[str, Mapping[str, Tensor]]  # a checkpoint's subfolders; all ranks have the same names in them


class RunCheckpoints(BetweenSteps):
    """The callback that fills the run folder: it logs each step, and saves a checkpoint when one is due.

    A fit begins with the checkpoint `resume_from`, or else with the weights of `init_from`. The Trainer
    needs this callback's `logger`, and its `throughput`, `stop`, `samples` and `warnings` before it.
    """

    def __init__(
        self, folder: RunFolder, spec: RunSpec, corpus: Corpus, stop: GracefulStop, resume_from: Path | None
    ) -> None:
        self.folder, self.spec, self.stop, self.resume_from = folder, spec, stop, resume_from
        self.config, self.tokenizer = spec.settings.train, corpus.tokenizer
        self.logger, self.throughput = MetricsLogger(folder.path), Throughput()
        self.warnings, self.state = LatentWarnings(), RunState()
        length, prompt = self.config.sample_tokens, corpus.sample_ids or corpus.sample_prompt
        upload = spec.settings.logger.samples
        self.samples = Samples(self.tokenizer, prompt, length, upload) if length and prompt else None
        self.log_error: UserError | None = None

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        """Sets the loop's counters here, since each strategy would load a checkpoint in its own way."""
        # Lightning may only now have started the other ranks.
        self.resume_from = on_first_rank(lambda: self.resume_from)
        self.held_out = on_first_rank(self.folder.is_held_out)
        self.state = state = read_state(self.resume_from) if self.resume_from else RunState()
        if every := self.config.milestone_every:  # those that a job without the key has left count too
            saved = on_first_rank(lambda: list(list_checkpoints(self.folder.path)))
            state.milestones = sorted({*state.milestones, *(step for step in saved if step % every == 0)})
        self.writer, self.first_step = CheckpointWriter(), state.step + 1
        if trainer.is_global_zero:
            self.warnings.history = TrainingHistory(
                module.model.config.vocab_size, self.folder.stream_metrics()
            )
        loop = trainer.fit_loop.epoch_loop
        loop.manual_optimization.optim_step_progress.total.ready = state.step
        loop.manual_optimization.optim_step_progress.total.completed = state.step
        loop.batch_progress.increment_by(state.step)
        loop.on_load_checkpoint({"_batches_that_stepped": state.step + 1})  # so loggers count steps from 1
        module.tokens, self.throughput.seconds = state.tokens, state.seconds
        if isinstance(data := getattr(trainer, "datamodule", None), CorpusDataModule):
            data.corpus.set_source_offsets(state.order)
            if state.samples is not None:
                data.load_state_dict({"step": state.step, "samples": state.samples})

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        base = (self.state.lora or {}).get("base")
        with failing_together():
            if self.resume_from is not None:
                restore(self.resume_from, trainer)
            elif self.spec.settings.init_from:
                weights, base = starting_weights(self.spec, module.model, self.folder.path)
                assign_weights(module.model, weights)
        if found := adapters(module.model):
            self.state.lora = {"scale": found[0].scale, "base": base}

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        super().on_train_batch_start(trainer, module)
        # A layer of the user's may draw random numbers, which a resumed run must draw again.
        torch.manual_seed(stream_key(self.spec.settings.seed, "step", module.global_step, module.global_rank))
        self.throughput.started = time.perf_counter()  # a save is no part of the step

    def after_step(self, trainer: Trainer, module: Any, last: bool) -> None:
        self._update_state(trainer.global_step, module)
        state, config, line = self.state, self.config, self.logger.line
        if trainer.is_global_zero:
            if state.skipped_in_a_row:
                log.warning(f"step {state.step} was skipped: its loss or gradient is not finite.")
            try:
                self.folder.append_metrics({"step": state.step} | line)
                if self.validated:
                    self.folder.write_summary(state.summary)
            except UserError as error:  # raised at the next save, where all ranks hear of it
                self.log_error, self.stop.wanted = self.log_error or error, True
        line.clear()
        if state.skipped_in_a_row >= min(config.max_skipped_steps, config.steps):
            cure = NO_LONGER_FINITE if state.skipped_in_a_row < state.step else NEVER_FINITE
            best = f" fork={self.folder.path / BEST} starts from step {state.best_step}."
            raise SharedError(
                f"the loss or gradient was not finite in {state.skipped_in_a_row} steps in a row, up to step "
                f"{state.step}. None of them changed the weights. {cure}{best if state.best_step else ''}"
            )
        spared = {state.best_step, *state.milestones}
        if last or state.step % config.checkpoint_every == 0 or state.step in spared:
            self._save(trainer, spared)
        elif state.step == self.first_step:  # which has made the optimizer's state
            self.writer.reserve(self._tensors(trainer))
        if last:
            self.writer.close()
        elif self.writer.has_failed():  # the save at the stop raises that, on all ranks at once
            self.stop.wanted = True

    def on_exception(self, *_: Any) -> None:
        """Waits for the save that has begun, since the folder must stay locked until that is over."""
        if hasattr(self, "writer"):
            try:
                self.writer.close()
            except (UserError, RuntimeError) as error:  # the second if a rank has died
                reason = f" ({error})" if isinstance(error, UserError) else ""
                log.warning(f"the last save did not finish{reason}.")

    def _save(self, trainer: Trainer, spared: Collection[int | None]) -> None:
        """Starts a save on all ranks. Once it is on the disk, older checkpoints are pruned."""
        on_first_rank(self._sync_metrics)
        model: Any = trainer.lightning_module.model
        config, model_class, run_dir = model.config, class_name(model), self.folder.path
        step, skipped = self.state.step, self.state.skipped_in_a_row
        extras = _pack_extras(trainer) if trainer.is_global_zero else None

        def describe(folder: Path) -> None:
            write_description(folder, config, self.tokenizer, step, model_class)
            if extras:
                with replacing(folder / EXTRAS) as partial:
                    partial.write_bytes(extras)

        def prune_older() -> None:
            if not skipped:  # else these weights may be beyond repair, unlike the older ones
                prune(run_dir, self.config.keep_checkpoints, spared)

        target = checkpoint.checkpoint_path(run_dir, step)
        self.writer.start(target, self._tensors(trainer), asdict(self.state), describe, prune_older)

    def _tensors(self, trainer: Trainer) -> Parts:
        """The tensors to save: all but those that a LoRA run's base model has, and no callback has thawed."""
        model: Any = trainer.lightning_module.model
        frozen = ((self.state.lora or {}).get("base") or {}).get("checksums", {})
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                frozen.pop(name, None)
        weights = {name: x for name, x in model.state_dict().items() if name not in frozen}
        return {checkpoint.MODEL: weights, checkpoint.OPTIMIZER: _training_tensors(trainer)}

    def _sync_metrics(self) -> None:
        """Called before a save, so that the metrics on the disk never lag behind a checkpoint."""
        if self.log_error:
            raise self.log_error
        self.folder.sync_metrics()

    def _update_state(self, step: int, module: Any) -> None:
        state = self.state
        if state.samples is not None:
            state.samples += self.config.batch_size
        state.step, state.tokens, state.seconds = step, module.tokens, self.throughput.seconds
        state.skipped_in_a_row = state.skipped_in_a_row + 1 if module.train_metrics["train/skipped"] else 0
        if (every := self.config.milestone_every) and step % every == 0:
            state.milestones.append(step)
        if self.validated or step == self.config.steps:  # a caller's data may have no validation
            progress = {"step": step, "tokens": state.tokens, "tokens_per_s": state.tokens / state.seconds}
            other_text = scored_text(state.summary) != scored_text(module.val_metrics)
            if self.validated and state.best_step and other_text:
                log.info(
                    "The validation's windows have changed, so the best checkpoint is chosen anew. "
                    f"That of step {state.best_step:,} is kept."
                )
                state.milestones = sorted({*state.milestones, state.best_step})
                state.best_step = state.best_nll = None
            state.summary = finite(module.val_metrics | progress) | (
                {} if self.held_out else {"held_out": False}
            )
            state.sample = self.samples.text if self.samples else state.sample
            nll = module.val_metrics.get("nll", math.nan)
            if nll < (math.inf if state.best_nll is None else state.best_nll):
                state.best_step, state.best_nll = step, nll


class CheckpointWriter:
    """Writes one checkpoint at a time, in a thread. All ranks make one, and call it in the same order."""

    def __init__(self) -> None:
        # The thread's messages must not mix with those of training, nor wait for a GPU.
        self._group = dist.new_group(backend="gloo", timeout=TIMEOUT) if dist.is_initialized() else None
        self._snapshot = Snapshot()
        self._running: Future | None = None

    def reserve(self, parts: Parts) -> None:
        """Touches the snapshot's memory in the background, or the first save would pause for its pages."""
        copies = [copy for copy, _ in self._snapshot.allocate(parts)]
        self._running = _in_background(lambda: [copy.zero_() for copy in copies])

    def start(
        self,
        target: Path,
        parts: Parts,
        state: dict[str, Any],
        describe: Callable[[Path], None],
        then: Callable[[], None],
    ) -> None:
        """Copies `parts`, and returns while the thread writes them.

        On rank 0, `describe` adds the small files to a folder, and `then` runs once `target` is safe.
        """
        self.wait()
        self._snapshot.take(parts)
        self._running = _in_background(self._write, target, state, describe, then)

    def has_failed(self) -> bool:
        return self._running is not None and self._running.done() and self._running.exception() is not None

    def wait(self) -> None:
        """Waits until the save is over. If it has failed on any rank, all raise."""
        running, self._running = self._running, None
        if running is not None:
            running.result()

    def close(self) -> None:
        """Waits, and gives the copy's memory back."""
        try:
            self.wait()
        finally:
            self._snapshot = Snapshot()

    def _write(self, target: Path, state: dict[str, Any], describe: Callable, then: Callable) -> None:
        @writing(target)
        def publish() -> None:
            describe(partial)
            # Each rank has fingerprinted its own shards: another node's may not be visible here yet.
            files = {name: found for share in shares for name, found in share.items()}
            files |= {path.name: fingerprint_file(path) for path in partial.glob("*.*")}
            checkpoint.publish(partial, target, state, files)
            note_progress()
            then()

        @writing(target)
        def make_folder() -> Path:
            folder = partial_path(target)
            for part in (checkpoint.MODEL, checkpoint.OPTIMIZER):
                (folder / part).mkdir(parents=True)
            return folder

        try:
            partial = on_first_rank(make_folder, self._group)
            try:
                shares = on_every_rank(writing(target)(lambda: self._snapshot.write(partial)), self._group)
                on_first_rank(publish, self._group)
            except UserError:
                shutil.rmtree(partial, ignore_errors=True)
                raise
        except RuntimeError as error:
            # Only its neighbours notice a dead rank. They close their connections, so that the rest do too.
            if self._group is not None:
                dist.destroy_process_group(self._group)
                self._group = None
                traceback.clear_frames(error.__traceback__)  # which hold the last references to the group
            raise


class Snapshot:
    """This rank's share of a checkpoint, on the host. The memory is reused, as new pages are slow to get."""

    def __init__(self) -> None:
        self._copies: dict[str, dict[str, Tensor]] = {}
        self._offsets: dict[tuple[str, str], list[int]] = {}  # of each copy in its whole tensor

    @torch.no_grad()
    def take(self, parts: Parts) -> None:
        for copy, tensor in self.allocate(parts):
            copy.copy_(tensor)

    @torch.no_grad()
    def allocate(self, parts: Parts) -> list[tuple[Tensor, Tensor]]:
        """A pair for each piece that this rank writes: the room for its copy, and the piece."""
        before, self._copies, pairs = self._copies, {part: {} for part in parts}, []
        for part, name in _own_share(parts):
            tensor = parts[part][name]
            offsets = [0] * tensor.dim()
            if isinstance(tensor, DTensor):
                offsets, tensor = list(tensor.__create_chunk_list__()[0].offsets), tensor.to_local()
            copy = before.get(part, {}).pop(name, None)
            if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
                copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._copies[part][name], self._offsets[part, name] = copy, offsets
            pairs.append((copy, tensor))
        return pairs

    def write(self, folder: Path) -> Fingerprints:
        """Writes and syncs a shard for each part, and returns their fingerprints."""
        files = {}
        for part, copies in self._copies.items():
            if not copies:
                continue
            name = f"{part}/shard-{rank_and_size()[0] + 1:05d}-model-00001-of-00001.safetensors"
            places = {key: {"saved_offsets": self._offsets[part, key]} for key in copies}
            metadata = {"DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(places)}
            (folder / part).mkdir(parents=True, exist_ok=True)  # rank 0's may not be visible here yet
            tensors.write(folder / name, in_memory(copies), metadata, checksum=False)
            sync(folder / name)
            files[name] = fingerprint_file(folder / name)
        return files


def _own_share(parts: Parts) -> list[tuple[str, str]]:
    """The pieces that this rank writes. Of the ranks that hold a piece, the least loaded one takes it."""
    sizes = {(part, name): x.numel() * x.itemsize for part in parts for name, x in parts[part].items()}
    loads: dict[int, list[int]] = {}
    own = []
    for part, name in sorted(sizes, key=lambda key: (-sizes[key], key)):
        index, count = _replica(parts[part][name])
        load = loads.setdefault(count, [0] * count)
        load[taker := load.index(min(load))] += sizes[part, name]
        if taker == index:
            own.append((part, name))
    return own


def _replica(tensor: Tensor) -> tuple[int, int]:
    """This rank's index among those that hold the same piece of the tensor, and their number."""
    if not isinstance(tensor, DTensor):
        return rank_and_size()
    mesh, index, count = tensor.device_mesh, 0, 1
    for dim, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            index, count = index * mesh.size(dim) + mesh.get_local_rank(dim), count * mesh.size(dim)
    return index, count


def _in_background(function: Callable, *arguments: Any) -> Future:
    """Calls `function` in a thread that ends with the call, and takes its OpenMP team with it.

    While more OpenMP threads exist than cores, all of them sleep between operations, and a CPU step is slow.
    """
    thread = ThreadPoolExecutor(1, "checkpoints")
    running = thread.submit(function, *arguments)
    thread.shutdown(wait=False)
    return running


def prune(run_dir: Path, keep: int, spared: Collection[int | None]) -> None:
    """Deletes all checkpoints but the `keep` newest, those of the `spared` steps, and those being read."""
    for step, path in list(checkpoint.list_checkpoints(run_dir).items())[:-keep]:
        if step in spared:
            continue
        with checkpoint.held(path, exclusive=True) as unread, writing(path):
            if not unread:
                continue
            doomed = path.rename(partial_path(path))  # so that none is half deleted under its name
        shutil.rmtree(doomed, ignore_errors=True)


def restore(path: Path, trainer: Trainer) -> None:
    """Loads a checkpoint into the Trainer's module, optimizer, schedulers and callbacks."""
    module, (optimizer,) = trainer.lightning_module, trainer.optimizers
    model: Any = module.model
    if (custom := stored_class(path)) and not class_name(model):
        raise UserError(f"{path} holds a {custom}: pass such a model to freetf.train again.")
    weights, stored = model.state_dict(), stored_tensors(path / checkpoint.MODEL)
    frozen = open_base(path)
    _require_fit({name: w.shape for name, w in weights.items()}, stored | frozen, [*weights, *stored])
    assign_weights(model, frozen)
    fill_tensors(path / checkpoint.MODEL, {name: weights[name] for name in stored})

    extras = _read_extras(path / EXTRAS)
    for group, values in zip(optimizer.param_groups, extras.get("groups", ()), strict=False):
        group.update(values)
    # The state goes where torch's `load_state_dict` puts it. That would also cast it to the parameter's type.
    counts_on_device = {
        p: group.get("fused") or group.get("capturable")
        for group in optimizer.param_groups
        for p in group["params"]
    }
    parameters, own = _parameters(trainer), _training_tensors(trainer)
    for key, like in stored_tensors(path / checkpoint.OPTIMIZER).items():
        name, moment = key.rsplit(".", 1)
        if key not in own:
            _require_fit({name: like.shape} if name in parameters else {}, {name: like}, [name])
            parameter = parameters[name]
            on_host = moment == "step" and not counts_on_device.get(parameter)
            optimizer.state[parameter][moment] = torch.zeros_like(
                parameter if like.shape == parameter.shape else like,
                dtype=like.dtype,
                device="cpu" if on_host else parameter.device,
            )
    fill_tensors(path / checkpoint.OPTIMIZER, _training_tensors(trainer))
    for name, values in extras.get("state", {}).items():
        optimizer.state[parameters[name]].update(move_data_to_device(values, parameters[name].device))
    for name, owner in _stateful(trainer).items():
        if name in extras:
            owner.load_state_dict(extras[name])


@torch.no_grad()
def assign_weights(model: torch.nn.Module, weights: Weights) -> None:
    """Copies `weights` into the model, one at a time. Tensors that a subclass or LoRA adds stay."""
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
    """The callbacks and schedulers, by their names in extras.safetensors."""
    callbacks = {f"callback {callback.state_key}": callback for callback in trainer.callbacks}  # type: ignore[attr-defined]
    return callbacks | {f"scheduler {i}": c.scheduler for i, c in enumerate(trainer.lr_scheduler_configs)}


def _pack_extras(trainer: Trainer) -> bytes | None:
    """The bytes of extras.safetensors: the states' tensors, with the states as JSON in the header."""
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
