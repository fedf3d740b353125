"""The callback that keeps a run folder: it resumes from it, and logs and saves to it between steps."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor

from freetf.advice import Course, non_finite_cure, scored_text
from freetf.data.corpus import Corpus
from freetf.errors import SharedError, UserError
from freetf.lightning.callbacks import BetweenSteps, LatentWarnings, Samples, Throughput, advice_settings
from freetf.lightning.datamodule import CorpusDataModule
from freetf.lightning.stopping import GracefulStop
from freetf.model.lora import adapters
from freetf.model.noise import stream_key
from freetf.runs import saving
from freetf.runs.folder import RunFolder, RunState, finite, read_state
from freetf.runs.launch import failing_together, on_first_rank
from freetf.runs.writer import CheckpointWriter, prune
from freetf.settings import TrainConfig
from freetf.weights.checkpoint import list_checkpoints
from freetf.weights.lazy import Weights
from freetf.weights.locating import BEST

log = logging.getLogger(__name__)

_COUNTS = ("tokens", "skipped", "live_bits", "scored_tokens", "scored_bytes")


class MetricsLogger(Logger):
    """Collects all that is logged in a step, which becomes one line of metrics.jsonl."""

    name, version = "lightning", ""  # a ModelCheckpoint of the user's writes below these

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.line: dict[str, float] = {}

    @property
    def save_dir(self) -> str:
        return str(self.run_dir)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """config.yaml holds them."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
            if name != "epoch" and isinstance(value, int | float):
                counted = name.rpartition("/")[2] in _COUNTS and float(value).is_integer()
                self.line[name] = int(value) if counted else value


class RunCheckpoints(BetweenSteps):
    """The Trainer needs its `throughput`, `stop`, `samples` and `warnings` before it, and its `logger`."""

    def __init__(
        self,
        folder: RunFolder,
        config: TrainConfig,
        seed: int,
        corpus: Corpus,
        stop: GracefulStop,
        resume_from: Path | None,
        starting_weights: Callable[[Any, Path], tuple[Weights, dict[str, Any] | None]] | None,
        upload_samples: bool,
    ) -> None:
        self.folder, self.config, self.seed, self.tokenizer = folder, config, seed, corpus.tokenizer
        self.stop, length, prompt = stop, config.sample_tokens, corpus.sample_ids or corpus.sample_prompt
        self.samples = (
            Samples(corpus.tokenizer, prompt, length, upload_samples) if length and prompt else None
        )
        self.resume_from, self.starting_weights = resume_from, starting_weights
        self.logger, self.throughput, self.state = MetricsLogger(folder.path), Throughput(), RunState()
        self.warnings = LatentWarnings()

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        """Sets the loop's counters here, since each strategy would load a checkpoint in its own way."""
        self.resume_from = on_first_rank(
            lambda: self.resume_from
        )  # Lightning may only now have started ranks
        self.state = state = read_state(self.resume_from) if self.resume_from else RunState()
        if every := self.config.milestone_every:  # those that a job without the key has left count too
            saved = on_first_rank(lambda: list(list_checkpoints(self.folder.path)))
            state.milestones = sorted({*state.milestones, *(step for step in saved if step % every == 0)})
        self.writer, self.first_step = CheckpointWriter(), state.step + 1
        if trainer.is_global_zero:
            self.warnings.course = Course(module.model.config.vocab_size, self.folder.stream_metrics())
        loop = trainer.fit_loop.epoch_loop
        loop.manual_optimization.optim_step_progress.total.ready = state.step
        loop.manual_optimization.optim_step_progress.total.completed = state.step
        loop.batch_progress.increment_by(state.step)
        loop.on_load_checkpoint({"_batches_that_stepped": state.step + 1})  # so loggers count steps from 1
        module.tokens, self.throughput.seconds = state.tokens, state.seconds
        if isinstance(data := getattr(trainer, "datamodule", None), CorpusDataModule):
            data.corpus.carry_on(state.order)
            if state.samples is not None:
                data.load_state_dict({"step": state.step, "samples": state.samples})

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        base = (self.state.lora or {}).get("base")
        with failing_together():
            if self.resume_from is not None:
                saving.restore(self.resume_from, trainer)
            elif self.starting_weights is not None:
                weights, base = self.starting_weights(module.model, self.folder.path)
                saving.assign_weights(module.model, weights)
        if found := adapters(module.model):
            self.state.lora = {"scale": found[0].scale, "base": base}

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        super().on_train_batch_start(trainer, module)
        # A layer of the user's may draw random numbers, which a resumed run must draw again.
        torch.manual_seed(stream_key(self.seed, "step", trainer.global_step, trainer.global_rank))
        self.throughput.started = time.perf_counter()  # a save is no part of the step

    def after_step(self, trainer: Trainer, module: Any, last: bool) -> None:
        self._update_state(trainer.global_step, module)
        state, config, line = self.state, self.config, self.logger.line
        if trainer.is_global_zero:
            if state.skipped_in_a_row:
                log.warning(f"step {state.step} was skipped: its loss or gradient is not finite.")
            if not self.folder.append({"step": state.step} | line, state.summary if self.validated else None):
                self.stop.wanted = True
        line.clear()
        if state.skipped_in_a_row >= min(config.max_skipped_steps, config.steps):
            cure = non_finite_cure(advice_settings(trainer, module), state.skipped_in_a_row < state.step)
            best = f" fork={self.folder.path / BEST} starts from step {state.best_step}."
            raise SharedError(
                f"the loss or gradient was not finite in {state.skipped_in_a_row} steps in a row, up to step "
                f"{state.step}. None of them changed the weights. {cure}{best if state.best_step else ''}"
            )
        spared = {state.best_step, *state.milestones}
        if last or state.step % config.checkpoint_every == 0 or state.step in spared:
            on_first_rank(self.folder.flush)
            # After a skipped step these weights may be beyond repair, unlike the older ones.
            pruning = partial(prune, self.folder.path, config.keep_checkpoints, spared)
            then = (lambda: None) if state.skipped_in_a_row else pruning
            saving.save(self.writer, self.folder.path, trainer, self.tokenizer, state, then)
        elif state.step == self.first_step:  # which has made the optimizer's state
            self.writer.reserve(saving.tensors_to_save(trainer, state))
        if last:
            self.writer.close()
        elif self.writer.has_failed():  # the save at the stop raises that, on all ranks at once
            self.stop.wanted = True

    def on_exception(self, *_: Any) -> None:
        """The folder must stay locked until the save that has begun is over."""
        if hasattr(self, "writer"):
            try:
                self.writer.close()
            except (UserError, RuntimeError) as error:  # the second if a rank has died
                reason = f" ({error})" if isinstance(error, UserError) else ""
                log.warning(f"the last save did not finish{reason}.")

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
            if (
                self.validated
                and state.best_step
                and scored_text(state.summary) != scored_text(module.val_metrics)
            ):
                log.info(
                    "The validation's windows have changed, so the best checkpoint is chosen anew. "
                    f"That of step {state.best_step:,} is kept."
                )
                state.milestones = sorted({*state.milestones, state.best_step})
                state.best_step = state.best_nll = None
            state.summary = finite(module.val_metrics | progress)
            state.sample = self.samples.text if self.samples else state.sample
            nll = module.val_metrics.get("nll", math.nan)
            if nll < (math.inf if state.best_nll is None else state.best_nll):
                state.best_step, state.best_nll = step, nll
