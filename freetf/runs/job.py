"""The stages of one job of a run, in the order in which `train` goes through them on every rank."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger

from freetf.data.uses import note_run
from freetf.errors import UserError
from freetf.lightning.dashboards import open_dashboard, tolerated
from freetf.lightning.datamodule import CorpusDataModule
from freetf.lightning.stopping import GracefulStop
from freetf.lightning.strategies import free_training_state
from freetf.lightning.tasks import Tasks
from freetf.model.lora import adapters
from freetf.model.transformer import FreeTransformer
from freetf.runs.announcing import announce_jumps, announce_length, announce_model, announce_resume
from freetf.runs.assembly import Parts, refuse_checkpoint_hooks
from freetf.runs.capacity import Capacity, within_memory
from freetf.runs.checkpointing import RunCheckpoints
from freetf.runs.export import export, mend_model
from freetf.runs.folder import MODEL, RunFolder, RunState, read_state
from freetf.runs.forking import Parent
from freetf.runs.launch import Cluster, explaining_lost_ranks, failing_together, on_first_rank
from freetf.runs.likelihood import add_likelihood
from freetf.runs.lost_lines import warn_of_lost_lines
from freetf.runs.saving import assign_weights
from freetf.runs.starting import starting_weights
from freetf.runs.trainer import build_trainer, contained
from freetf.settings import RunConfig
from freetf.weights.checkpoint import checkpoint_path
from freetf.weights.loading import load_for_scoring
from freetf.weights.reading import open_checkpoint

log = logging.getLogger(__name__)


class Job:
    """`parent` is that of a fork which has yet to begin. `held` keeps the lock and `dashboards` open."""

    def __init__(
        self, parts: Parts, folder: RunFolder, parent: Parent | None, cluster: Cluster, held: ExitStack
    ) -> None:
        self.parts, self.folder, self.parent, self.cluster, self.held = parts, folder, parent, cluster, held
        self.leader, self.locked = cluster.rank == 0, False
        self.state = RunState()
        self.resume_from: Path | None = None
        self.dashboard_url: str | None = None
        self.dashboard: Any = None
        self.dashboards = ExitStack()

    @property
    def settings(self) -> RunConfig:
        """Their `train.steps` is settled once the data is prepared."""
        return self.parts.settings

    @property
    def finished(self) -> bool:
        return self.state.step == self.settings.train.steps

    def check(self, callbacks: Sequence[Callback], loggers: Sequence[Logger]) -> None:
        """Makes every refusal that needs no data, since preparing that may take hours."""
        parts, folder, tasks = self.parts, self.folder, self.settings.tasks
        self.callbacks, self.loggers = parts.with_configured(callbacks, loggers)
        if self.parent:
            self.parent.refuse_if_unfit(folder.path, parts.resolved())
        if self.leader:
            folder.refuse_if_different(parts.resolved())
        self.newest = folder.newest_described()
        if not self.newest and (capacity := parts.capacity(self.cluster)):  # a finished run needs no memory
            capacity.checked_rows()
        self.tasks = None
        if tasks.names:
            self.tasks = Tasks(tasks.names, tasks.every or self.settings.train.val_every, **tasks.arguments())
            self.tasks.suite.load()
        if folder.path.exists():  # a second job is turned away before it reads any data
            self._lock()

    def prepare(self) -> None:
        """The data, and then the module, whose vocabulary and steps depend on it."""
        parts, gpu = self.parts, self.cluster.accelerator == "cuda"
        begun = self.parent.begun(self.settings.data) if self.parent else self.folder.begun()
        self.source = parts.prepare_data(gpu, begun)
        self.module, self.resolved = parts.build_module(gpu), parts.resolved()
        refuse_checkpoint_hooks(self.module, self.callbacks)
        if self.tasks:
            self.tasks.tokenizer = self.source.tokenizer
            self.callbacks.insert(0, self.tasks)

    def begin(self) -> None:
        """Rank 0 finds where the run stands, says so, and readies the folder to go on from there."""
        if not self.leader:
            # A rank that Lightning starts for a script's second run must pass over a finished first one.
            if self.newest and not dist.is_initialized():
                self.state = read_state(self.newest)
            return
        folder, resolved, fingerprint = self.folder, self.resolved, self.source.fingerprint
        parameters = _count_parameters(self.module.model)
        self._lock()
        if self.parent and not folder.holds_work():
            self.parent.hand_over(folder, resolved, fingerprint, parameters)
        self.resume_from, self.state = folder.resume_point(resolved, fingerprint)
        self._announce(parameters)
        folder.begin(resolved, fingerprint, parameters, self.state)
        self.held.enter_context(folder.noting_errors())
        self.held.enter_context(explaining_lost_ranks())  # so that the folder notes our words, not gloo's
        if isinstance(data := self.parts.data, CorpusDataModule):
            note_run(data.config.cache_dir, folder.path, fingerprint)
        mend_model(folder, self.state.step)
        warn_of_lost_lines(folder)

    def join_ranks(self) -> None:
        """All go on from where rank 0 stands, and must see its data and its folder."""
        self.resume_from, self.state = on_first_rank(lambda: (self.resume_from, self.state))
        if self.cluster.nodes == 1:
            return
        # Else shards would land on a node's own disk, or nodes would train on different data, unnoticed.
        rank, fingerprint = self.cluster.rank, self.source.fingerprint
        run_id, first = on_first_rank(lambda: (self.folder.record()["id"], fingerprint))
        with failing_together():
            if fingerprint != first:
                raise UserError(f"rank {rank} reads other data than rank 0: give all nodes the same.")
            if not self.folder.becomes_visible(run_id):
                raise UserError(
                    f"rank {rank} does not see rank 0's {self.folder.path}: "
                    "put run_dir on a file system that all nodes share."
                )

    def fit(self, stop: GracefulStop) -> None:
        parts, settings, module = self.parts, self.settings, self.module
        loggers = [self._open_dashboard() if self.leader else None, *self.loggers]
        starting = partial(starting_weights, parts.spec) if settings.init_from else None
        keeper = RunCheckpoints(
            self.folder,
            settings.train,
            settings.seed,
            self.source,
            stop,
            self.resume_from,
            starting,
            settings.logger.samples,
        )
        trainer = build_trainer(self.cluster, settings, self.state.step, keeper, self.callbacks, loggers)
        memory = within_memory(parts.capacity(self.cluster), module.micro_batches)
        with memory, parts.data_module() as data_module, contained():
            trainer.fit(module, datamodule=data_module)
        free_training_state(trainer)
        if isinstance(parts.model, FreeTransformer) and settings.trainer.strategy != "fsdp":
            module.cpu()  # the caller gets it back where any fit would leave it
        self.state = keeper.state

    def give_final_weights(self) -> None:
        """A caller who built the model goes on with it, as if it had been trained now."""
        if isinstance(model := self.parts.model, FreeTransformer):
            assign_weights(model, open_checkpoint(checkpoint_path(self.folder.path, self.state.step)))

    def export(self) -> None:
        if self.leader or dist.is_initialized():
            on_first_rank(partial(export, self.folder, self.state))

    def estimate_likelihood(self) -> None:
        """Rank 0 adds the particle filter's result to the summary and the dashboard."""
        parts, cluster, config = self.parts, self.cluster, self.settings.train
        scored = isinstance(parts.data, CorpusDataModule) and "nll" in self.state.summary
        # A model that had to be sharded may not fit one device.
        if not (self.leader and scored and config.particles) or self.settings.trainer.strategy == "fsdp":
            return

        def exported() -> FreeTransformer:
            if not isinstance(model := parts.model, FreeTransformer):
                device = torch.device(cluster.accelerator)
                return load_for_scoring(self.folder.path / MODEL, model, device, cluster.precision)[0]
            afterwards.callback(model.to, model.device)  # it is the caller's, with the final weights
            afterwards.callback(model.train, model.training)
            return model.to(cluster.accelerator).eval()

        with contained(), ExitStack() as afterwards:
            self.state.summary = add_likelihood(
                self.folder,
                self.state.summary,
                exported,
                self.source,
                config,
                # With no gradients, there is room for more rows than in training.
                batch_size=4 * Capacity.on(cluster, parts.spec).rows(),
                precision=cluster.precision,
            )
        if self.dashboard and "pf_nll" in (summary := self.state.summary):
            logged = {f"val/{name}": summary[name] for name in ("pf_nll", "pf_bits_per_byte")}
            logged["val/pf_nll_stderr"] = summary["stderr"]["pf_nll"]
            self.dashboard.log_metrics({k: v for k, v in logged.items() if v is not None}, self.state.step)

    def _lock(self) -> None:
        if self.leader and not self.locked:
            self.held.enter_context(self.folder.locked())
            self.locked = True

    def _announce(self, parameters: int) -> None:
        log.info(self.source.describe())
        announce_model(self.module, parameters, self.cluster, self.folder)
        announce_length(self.settings, self.source, self.state)
        if self.parent:
            log.info(self.parent.describe(self.resolved, self.source.fingerprint))
            announce_jumps(self.settings, self.parent, self.module)
        elif self.resume_from:
            announce_resume(self.settings, self.folder, self.resume_from, self.state.step)

    def _open_dashboard(self) -> Any:
        """Also hands the settings to the caller's loggers."""
        run_id, first_step = self.folder.record()["id"], self.state.step + 1
        opened = open_dashboard(self.settings.logger, self.folder.path, run_id, self.resolved, first_step)
        self.dashboard = dashboard = self.held.enter_context(self.dashboards).enter_context(opened)
        self.dashboard_url = dashboard.url if dashboard else None
        for logger in self.loggers:
            with tolerated():  # MLflow, for one, refuses a value that has changed since the last job
                logger.log_hyperparams(self.resolved)
        return dashboard


def _count_parameters(model: FreeTransformer) -> int:
    """Without LoRA's adapters, which the exported model has merged."""
    added = sum(p.numel() for adapter in adapters(model) for p in adapter.parameters())
    return sum(p.numel() for p in model.parameters()) - added
