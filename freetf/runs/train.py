"""A training run from start to end: check, prepare, resume, fit, export."""

import logging
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import PyTorchProfiler
from torch.profiler import profile, schedule

from freetf.config.loading import as_settings
from freetf.config.schema import RunConfig, ramp
from freetf.data.inventory import note_run
from freetf.errors import UserError
from freetf.io import replacing
from freetf.lightning.callbacks import BlockNorms, GracefulStop, ProgressDisplay
from freetf.lightning.datamodule import CorpusDataModule
from freetf.lightning.loggers import open_dashboard, tolerated
from freetf.lightning.module import FreeTransformerModule
from freetf.lightning.optimizers import lr_factor
from freetf.lightning.parallel import free_training_state
from freetf.lightning.tasks import Tasks
from freetf.model.lora import adapters, decoder_names
from freetf.model.transformer import FreeTransformer
from freetf.runs.capacity import Capacity, within_memory
from freetf.runs.checkpoints import RunCheckpoints, assign_weights
from freetf.runs.cluster import (
    Cluster,
    explaining_lost_ranks,
    failing_together,
    find_cluster,
    on_first_rank,
    process_group,
)
from freetf.runs.components import Parts, refuse_checkpoint_hooks
from freetf.runs.export import export, mend_model
from freetf.runs.folder import MODEL, RunFolder, RunState, read_state, warn_of_lost_lines
from freetf.runs.fork import Parent, find_parent
from freetf.runs.likelihood import add_likelihood
from freetf.runs.spec import RunSpec, describe_length, schedule_warning
from freetf.weights import folder
from freetf.weights.checkpoint import checkpoint_path
from freetf.weights.description import is_ours
from freetf.weights.loading import as_base, load_for_scoring, open_checkpoint, open_weights
from freetf.weights.locating import resolve
from freetf.weights.pretrained import open_pretrained
from freetf.weights.tensors import Weights

log = logging.getLogger(__name__)


def starting_weights(
    spec: RunSpec, model: FreeTransformer, run_dir: Path
) -> tuple[Weights, dict[str, Any] | None]:
    """Those of `init_from`, unread. With LoRA, also what checkpoints say in place of the frozen ones."""
    name = str(spec.settings.init_from)
    if is_ours(origin := resolve(name)):
        if (custom := folder.stored_class(origin)) and not folder.class_name(model):
            raise folder.custom_class_error(name, custom)
        weights = open_weights(origin)
        if not custom:
            with torch.device("meta"):
                folder.require_fit(FreeTransformer(spec.model), weights, origin)
        elif lacking := [key for key in model.state_dict() if key not in weights and ".lora." not in key]:
            raise UserError(f"{origin} lacks {lacking[0]}: use the classes that it was saved with.")
    else:
        weights = open_pretrained(name, spec.settings.seed, spec.settings.model_fields)[1]
    if not adapters(model):
        return weights, None
    frozen = decoder_names(model) - {key for key, p in model.named_parameters() if p.requires_grad}
    return as_base(name, origin, weights, frozen, run_dir)


def announce_model(
    module: FreeTransformerModule, parameters: int, cluster: Cluster, folder: RunFolder
) -> None:
    log.info(f"model: {parameters:,} parameters, on {cluster}\nrun folder: {folder.path}")
    if rank := module.options["lora_rank"]:
        trained = sum(p.numel() for p in module.model.parameters() if p.requires_grad)
        log.info(f"LoRA of rank {rank}: {trained:,} parameters train, the latent's included")


def announce_length(settings: RunConfig, source: Any, state: RunState) -> None:
    train = settings.train
    samples = state.samples and state.samples + (train.steps - state.step) * train.batch_size
    log.info(describe_length(settings, None if state.order else source, samples))  # other data, other passes
    if warning := schedule_warning(settings):
        log.warning(warning)


def announce_resume(settings: RunConfig, folder: RunFolder, checkpoint: Path, step: int) -> None:
    """Call it while the folder still has the last job's settings."""
    steps = settings.train.steps
    if step == steps:
        log.info(
            f"This run has already finished its {steps} steps. "
            f"To go on, raise {settings.train.length_key} and give run_dir={folder.path}"
        )
        return
    log.info(f"Resuming from {checkpoint}")
    if (before := folder.settings()["train"]["steps"]) != steps:
        log.warning(f"train.steps was {before} and is now {steps}: the remaining schedule changes.")


def announce_jumps(settings: RunConfig, parent: Parent, module: FreeTransformerModule) -> None:
    """Both schedules span the run from step 1, so a change of theirs may make a jump at the fork."""
    step, steps, model = parent.state.step + 1, settings.train.steps, module.model.config
    if callable(module.optimizer) or module.scheduler:
        log.warning("your own optimizer or scheduler goes on from its stored state, with its stored rates.")
    elif before := parent.rate():
        after = settings.optimizer.lr * lr_factor(settings.optimizer, step, steps)
        log.info(f"At step {step} the learning rate goes from {before:.3g} to {after:.3g}.")
    budget = ramp(model.free_bits, settings.train.final_free_bits, step, steps)
    if model.latent_bits and budget != (before := parent.reached("free_bits")):
        log.info(f"At step {step} the KL budget goes from {before:.3g} to {budget:.3g} bits.")


PROFILE = "profile"
UNTRACED, TRACED = 3, 3  # steps; the first ones compile and allocate


class _StepProfiler(PyTorchProfiler):
    STEP_FUNCTIONS = {"training_step"}  # noqa: RUF012, or a validation's batches would count as steps too


def step_profiler(run_dir: Path, rank: int, settings: RunConfig, step: int) -> PyTorchProfiler | None:
    """For a job that begins after `step`, if one is wanted. It writes a trace and a table for each rank."""
    if not settings.trainer.profiler:
        return None
    steps = min(end - step for end in (settings.train.steps, settings.train.stop_at) if end and end > step)
    folder, name = run_dir / PROFILE, f"{time.strftime('%Y%m%d-%H%M%S')}-rank{rank}"

    def write(trace: profile) -> None:
        with replacing(folder / f"{name}.json") as partial:
            trace.export_chrome_trace(str(partial))
        log.info(f"Wrote a trace for ui.perfetto.dev: {folder / name}.json")

    traced = min(TRACED, steps)
    untraced = min(UNTRACED, steps - traced)
    # Lightning follows a schedule only from the second step, so a very short job is traced whole. There is
    # no waiting phase, since torch fails if a job stops in one.
    plan = schedule(wait=0, warmup=untraced, active=traced, repeat=1) if untraced > 1 else None
    return _StepProfiler(folder, name, schedule=plan, on_trace_ready=write, record_module_names=False)


def build_trainer(
    cluster: Cluster,
    settings: RunConfig,
    step: int,
    keeper: RunCheckpoints,
    callbacks: Sequence[Callback],
    loggers: list,
) -> Trainer:
    def given(kind: type) -> bool:
        return any(isinstance(callback, kind) for callback in callbacks)

    # The display comes after the save: Ctrl-C also ends a `| tee`, and the next line printed then fails.
    display = ProgressDisplay() if cluster.rank == 0 and not given(ProgressBar) else None
    norms = BlockNorms(every) if (every := settings.train.norms_every) else None
    ours = [keeper.throughput, keeper.stop, keeper.samples, keeper.warnings, norms, keeper, display]
    with contained():
        return Trainer(
            **cluster.trainer_arguments(settings.trainer.strategy),
            max_steps=keeper.config.steps,
            val_check_interval=keeper.config.val_every,
            check_val_every_n_epoch=None,
            num_sanity_val_steps=0,
            log_every_n_steps=1,
            callbacks=[callback for callback in (*ours, *callbacks) if callback is not None],
            logger=[logger for logger in (keeper.logger, *loggers) if logger is not None],
            enable_checkpointing=given(Checkpoint),
            enable_progress_bar=given(ProgressBar),
            enable_model_summary=given(ModelSummary),
            enable_autolog_hparams=False,
            profiler=step_profiler(keeper.folder.path, cluster.rank, settings, step),
        )


@contextmanager
def contained() -> Iterator[None]:
    """Leaves the caller's generator as it was, and drops advice on options that are set on purpose."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.filterwarnings("ignore", module="lightning")
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # none is changed
        yield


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


@dataclass
class Outcome:
    """How a job ended."""

    step: int
    metrics: dict[str, Any]  # of the last validation
    signal: signal.Signals | None  # that stopped it
    best_step: int | None
    sample: str
    sample_prompt: str
    dashboard_url: str | None
    steps: int = 0  # of the whole run
    chat: bool = False  # whether it trained on conversations


def train(
    settings: Sequence[str] | Mapping[str, Any] | RunConfig,
    run_dir: str | PathLike,
    *,
    model: torch.nn.Module | Callable[..., FreeTransformer] | None = None,
    module: Callable | None = None,
    data: Any = None,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
) -> Outcome:
    """Trains in `run_dir`, or resumes the run there; docs/api.md has the arguments.

    Every rank calls this. Only rank 0 writes to the run folder, but for the other ranks' shards.
    """
    settings = as_settings(settings, run_dir, own_data=data is not None)
    folder = RunFolder(Path(run_dir).expanduser())
    stop = GracefulStop(settings.train.stop_at, settings.train.max_minutes)
    cluster = find_cluster(settings.trainer)
    with ExitStack() as signals, process_group(cluster), ExitStack() as held:
        parent = on_first_rank(partial(find_parent, settings, folder))
        with failing_together():
            origin = parent.checkpoint if parent else folder.newest_described()
            job = Job(Parts(settings, model, module, data, origin), folder, parent, cluster, held)
            job.check(callbacks, loggers)
        with failing_together():
            job.prepare()
        with failing_together():
            job.begin()
        job.join_ranks()

        signals.enter_context(stop.listening())  # until here a signal ends the job at once
        if job.finished:
            job.give_final_weights()
        else:
            job.fit(stop)
        if job.finished:
            job.export()
        estimating = job.finished and not stop.signal
        # A sweep reads the estimate on the dashboard.
        still_open = job.dashboards.pop_all() if estimating else ExitStack()
    # Only now, with the folder unlocked and signals as they were, so that one can end this at no cost.
    with still_open:
        if estimating and not stop.signal:
            job.estimate_likelihood()
    return Outcome(
        step=job.state.step,
        metrics=job.state.summary,
        signal=stop.signal,
        best_step=job.state.best_step,
        sample=job.state.sample,
        sample_prompt=job.source.sample_prompt,
        dashboard_url=job.dashboard_url,
        steps=job.settings.train.steps,
        chat=job.source.chat is not None,
    )
