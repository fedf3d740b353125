"""Tasks of lm-evaluation-harness during training."""

import io
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from tokenizers import Tokenizer
from torch.distributed.fsdp import FSDPModule

from freetf.config.keys import flatten
from freetf.console import echo
from freetf.devices import explaining_memory, is_out_of_memory
from freetf.distributed import on_first_rank
from freetf.errors import UserError
from freetf.inference.tasks import TaskMetrics, TaskSuite
from freetf.lightning.callbacks import Throughput, evaluating
from freetf.lightning.loggers import log_now

log = logging.getLogger(__name__)

_MEMORY_CURE = "lower tasks.batch_size, tasks.max_length, tasks.draws or tasks.particles"


class Tasks(Callback):
    """Runs `tasks` after every `every` steps and after the last, and logs them as tasks/TASK/METRIC.

    `options` are those of `run_tasks`. The tokenizer is the data module's, unless one is given. A wrong
    name fails here, and data that cannot be loaded before the first step. The newest results are `metrics`.
    """

    def __init__(
        self, tasks: Sequence[str], every: int, tokenizer: Tokenizer | None = None, **options: Any
    ) -> None:
        if not (isinstance(every, int) and every > 0):
            raise UserError(f"every must be a positive number of steps, not {every}.")
        self.suite, self.every, self.tokenizer = TaskSuite(tasks, **options), every, tokenizer
        self.metrics: TaskMetrics = {}
        self._printed: set[str] = set()

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        tokenizer = self.tokenizer or getattr(getattr(trainer, "datamodule", None), "tokenizer", None)
        if tokenizer is None:
            raise UserError("tasks need a tokenizer, and the data has none: give Tasks one, as tokenizer=.")
        self.tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self.suite.adapter(module.model, self.tokenizer)
        with torch.random.fork_rng(devices=[]):
            on_first_rank(self.suite.load)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        step, started = trainer.global_step, time.perf_counter()
        if step % self.every and step != trainer.estimated_stepping_batches:
            return
        assert self.tokenizer is not None
        try:
            with evaluating(trainer, module.model), self._no_bars():
                self.metrics = self.suite.run(module.model, self.tokenizer)
        except Exception as error:  # a task is a program too, and this step has not been saved yet
            if isinstance(module.model, FSDPModule) and isinstance(error, RuntimeError):
                with explaining_memory(_MEMORY_CURE):
                    raise  # in mid-pass, where the other ranks wait for this one's shards
            cure = f"; {_MEMORY_CURE}." if is_out_of_memory(error) else ""
            log.warning(f"no task results at step {step}: {error}{cure}")
        else:
            self._log(trainer)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Throughput):
                callback.leave_out(time.perf_counter() - started)

    def _log(self, trainer: Trainer) -> None:
        """Gives the metrics to other callbacks, to the loggers and to the terminal."""
        flat = flatten({"tasks": self.metrics}, "/")
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in flat.items()})
        if not trainer.is_global_zero:
            return
        log_now(trainer, flat)
        # A group stands for its tasks, but a tag has no figures of its own.
        names = self.suite.names if self.metrics.keys() >= set(self.suite.names) else self.metrics
        for name in names:
            shown = {k: v for k, v in self.metrics[name].items() if k != "samples" and "_stderr" not in k}
            found = [f"{k} {v:.3f}" if isinstance(v, float) else f"{k} {v}" for k, v in shown.items()]
            log.info("  ".join([f"step {trainer.global_step}", f"{name}:", *found]))

    @contextmanager
    def _no_bars(self) -> Iterator[None]:
        """A block without the harness's bars, which would flood the log. Its warnings pass, once each."""
        try:
            with redirect_stderr(held := io.StringIO()):
                yield
        finally:
            for line in held.getvalue().split("\n"):
                if line and "\r" not in line and line not in self._printed:
                    self._printed.add(line)
                    echo(line, file=sys.stderr)
