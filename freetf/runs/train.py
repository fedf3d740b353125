"""A training job from start to end: check, prepare, begin or resume, fit, export."""

import logging
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import PyTorchProfiler
from torch.profiler import profile, schedule

from freetf.config.keys import ramp
from freetf.config.schema import RunConfig
from freetf.data.corpus import Corpus
from freetf.data.inventory import record_run
from freetf.devices import compiler_fault
from freetf.distributed import failing_together, on_first_rank
from freetf.errors import UserError
from freetf.inference.likelihood import Metrics
from freetf.io import replacing
from freetf.lightning.callbacks import BlockNorms, GracefulStop, ProgressDisplay
from freetf.lightning.loggers import ignore_logger_errors, open_dashboard
from freetf.lightning.module import FreeTransformerModule
from freetf.lightning.optimizers import lr_factor
from freetf.lightning.precision import Bf16Steps
from freetf.lightning.strategies import free_training_state
from freetf.model.lora import adapters
from freetf.model.transformer import FreeTransformer
from freetf.runs.capacity import Capacity, within_memory
from freetf.runs.checkpoints import RunCheckpoints, assign_weights
from freetf.runs.cluster import Cluster, explaining_lost_ranks, find_cluster, process_group
from freetf.runs.components import RunComponents, refuse_checkpoint_hooks, resumable
from freetf.runs.export import export
from freetf.runs.folder import MODEL, RunFolder, RunState, read_state
from freetf.runs.fork import Parent, find_parent
from freetf.runs.held_out import after_start
from freetf.runs.likelihood import add_likelihood
from freetf.runs.precision import has_bf16_steps
from freetf.runs.settings import as_settings
from freetf.runs.spec import RunSpec, make_spec
from freetf.weights.checkpoint import checkpoint_path
from freetf.weights.loading import load_for_scoring, open_checkpoint

log = logging.getLogger(__name__)

UNTRACED_STEPS, TRACED_STEPS = 3, 3  # of the profiler; the first ones compile and allocate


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
    steps: int  # of the whole run
    chat: bool  # whether it trained on conversations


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
    """Trains in `run_dir` as `freetf train` does, or resumes the run that is there.

    `settings` are the command's arguments, or the same keys as a dictionary. `model` and `module` are each
    a subclass, a function that builds one, or a built object, which replaces the keys for it and is trained
    in place. `data` is a CorpusDataModule, or your own loaders or data module. `callbacks` and `loggers`
    run beside freetf's. Every rank calls this.
    """
    requested = as_settings(settings, run_dir, own_data=data is not None)
    folder, cluster = RunFolder(Path(run_dir).expanduser()), find_cluster(requested.trainer)
    stop = GracefulStop(requested.train.stop_at, requested.train.max_minutes)
    dashboard = None

    @cache
    def take_lock() -> None:  # once, however often it is called
        lock.enter_context(folder.locked())

    with ExitStack() as signals, process_group(cluster), ExitStack() as lock, ExitStack() as dashboards:
        # 1. Refuse all that can be refused without the data, which may take hours to prepare.
        parent = on_first_rank(partial(find_parent, requested, folder))
        with failing_together():
            components = RunComponents(requested, model, module, data, callbacks, loggers)
            draft = _check(components.override(requested), components, folder, parent, cluster)
            # A second job is turned away before it reads any data. A new run has no folder until step 3.
            if cluster.rank == 0 and folder.path.exists():
                take_lock()

        # 2. Prepare the data, which settles the settings, and build the module.
        with failing_together():
            job = _prepare(draft, components, folder, parent, cluster)
        steps = job.settings.train.steps

        # 3. Rank 0 readies the folder, and finds the checkpoint from which all ranks go on.
        checkpoint, state = on_first_rank(partial(_begin, job, take_lock, lock))
        _check_nodes_agree(job)

        # 4. Train. From here on a signal saves and stops; until here it ended the job at once.
        signals.enter_context(stop.listening())
        if state.step < steps:
            dashboard = _open_loggers(job, state.step + 1, dashboards)
            state = _fit(job, checkpoint, state.step, stop, dashboard)
        elif isinstance(components.model, FreeTransformer):  # its caller gets it as if it was trained now
            assign_weights(components.model, open_checkpoint(checkpoint_path(folder.path, steps)))

        # 5. Export model/.
        if state.step == steps:  # a rank that Lightning started may not have met rank 0: see _begin
            on_first_rank(lambda: export(folder, state) if cluster.rank == 0 else None)
        complete = state.step == steps and not stop.signal
        still_open = dashboards.pop_all() if complete else ExitStack()  # a sweep reads the likelihood there

    # 6. Estimate the likelihood, with the folder unlocked and signals as they were: one ends this at no cost.
    with still_open:
        if complete and not stop.signal:
            state.summary = _with_likelihood(job, state.summary, dashboard)

    return Outcome(
        step=state.step,
        metrics=state.summary,
        signal=stop.signal,
        best_step=state.best_step,
        sample=state.sample,
        sample_prompt=job.corpus.sample_prompt,
        dashboard_url=dashboard.url if dashboard else None,
        steps=steps,
        chat=job.corpus.chat is not None,
    )


@dataclass(frozen=True)
class _Job:
    """All that is fixed once the data is prepared."""

    spec: RunSpec
    components: RunComponents
    folder: RunFolder
    parent: Parent | None  # of a fork that has yet to begin
    origin: dict[str, Any]  # for the record of a new run whose `init_from` is a run
    cluster: Cluster
    data: Any
    corpus: Corpus
    module: FreeTransformerModule

    @property
    def settings(self) -> RunConfig:
        return self.spec.settings

    @property
    def bf16_steps(self) -> bool:
        return has_bf16_steps(self.settings, self.module.model.config, self.cluster.gpu)


def _check(
    settings: RunConfig, components: RunComponents, folder: RunFolder, parent: Parent | None, cluster: Cluster
) -> RunSpec:
    """The spec as far as it is known without the data, if it suits the folder, the machine and the tasks."""
    latest = folder.latest_readable_checkpoint()
    draft = make_spec(settings, parent.checkpoint if parent else latest)
    if parent:
        parent.refuse_if_unfit(folder.path, components.resolved(draft))
    if cluster.rank == 0:
        folder.refuse_if_different(components.resolved(draft))
    if latest and folder.has_own_loader() and not components.has_own_loader:
        raise UserError(
            f"the run in {folder.path} has a loader of your own, and the kind of loader cannot change: "
            "resume it with freetf.train, and pass that loader as data."
        )
    if not (latest or components.has_own_loader):  # a run with a checkpoint may be finished, and need none
        Capacity.on(cluster, draft).checked_rows()
    compiles = cluster.gpu if settings.trainer.compile is None else settings.trainer.compile
    if compiles and (fault := compiler_fault(cluster.gpu)):
        raise UserError(f"compiling the model needs {fault}: install that, or set trainer.compile=false.")
    if components.tasks:
        components.tasks.suite.load()
    return draft


def _prepare(
    draft: RunSpec, components: RunComponents, folder: RunFolder, parent: Parent | None, cluster: Cluster
) -> _Job:
    """Prepares the data, and then builds the module, whose vocabulary and steps depend on it."""
    fingerprint = parent.compare_data(draft.settings.data) if parent else folder.stored_fingerprint()
    origin: dict[str, Any] = {}
    if fingerprint is None and not components.has_own_loader:
        fingerprint, origin = after_start(draft.settings)
    data, corpus = components.build_data(draft, cluster.gpu, fingerprint)
    spec = draft.settled(corpus)
    module = components.build_module(spec, cluster.gpu)
    refuse_checkpoint_hooks(module, components.callbacks)
    if components.tasks:
        components.tasks.tokenizer = corpus.tokenizer
    return _Job(spec, components, folder, parent, origin, cluster, data, corpus, module)


def _begin(job: _Job, take_lock: Callable[[], None], lock: ExitStack) -> tuple[Path | None, RunState]:
    """Readies the folder. Returns the checkpoint to resume from, and its state.

    Until `lock` closes, the folder is locked, and an error is recorded in it.
    """
    folder = job.folder
    if job.cluster.rank != 0:
        # Lightning has started this rank, which has yet to meet rank 0. If that was for a script's second
        # run, it must pass over the finished first one.
        latest = folder.latest_readable_checkpoint()
        return None, read_state(latest) if latest else RunState()

    resolved, fingerprint = job.components.resolved(job.spec), job.corpus.fingerprint
    parameters = _count_exported_parameters(job.module.model)
    take_lock()
    if job.parent and not folder.has_steps():
        job.parent.copy_checkpoint_to(folder, resolved, fingerprint, parameters)
    folder.refuse_if_different(resolved, fingerprint)
    checkpoint, state = folder.resume_point(resolved)

    _announce_job(job, parameters, state)
    if job.parent:
        log.info(job.parent.describe(resolved, fingerprint))
        _announce_schedule_jumps(job, job.parent)
    elif checkpoint:
        _announce_resume(job, checkpoint, state.step)

    folder.begin(resolved, fingerprint, parameters, state, job.origin)
    lock.enter_context(folder.recording_errors())
    lock.enter_context(explaining_lost_ranks())  # so that the folder records our words, not gloo's
    if not job.components.has_own_loader:
        record_run(job.settings.data.cache_dir, folder.path, fingerprint)
    return checkpoint, state


def _check_nodes_agree(job: _Job) -> None:
    """Refuses nodes that would train on different data, or write their shards to disks of their own."""
    if job.cluster.nodes == 1:
        return
    folder, rank, fingerprint = job.folder, job.cluster.rank, job.corpus.fingerprint
    run_id, first = on_first_rank(lambda: (folder.record()["id"], fingerprint))
    with failing_together():
        if fingerprint != first:
            raise UserError(f"rank {rank} reads other data than rank 0: give all nodes the same.")
        if not folder.becomes_visible(run_id):
            raise UserError(
                f"rank {rank} does not see rank 0's {folder.path}: "
                "put run_dir on a file system that all nodes share."
            )


def _open_loggers(job: _Job, first_step: int, dashboards: ExitStack) -> Any:
    """Hands the settings to the caller's loggers. Returns the dashboard, which only rank 0 has."""
    if job.cluster.rank != 0:
        return None
    folder, resolved = job.folder, job.components.resolved(job.spec)
    dashboard = dashboards.enter_context(
        open_dashboard(job.settings.logger, folder.path, folder.record()["id"], resolved, first_step)
    )
    for logger in job.components.loggers:
        with ignore_logger_errors():  # MLflow, for one, refuses a value that has changed since the last job
            logger.log_hyperparams(resolved)
    return dashboard


def _fit(job: _Job, checkpoint: Path | None, step: int, stop: GracefulStop, dashboard: Any) -> RunState:
    """Trains from `checkpoint`, which is at `step`, until the end or a stop. Returns the state then."""
    settings, module = job.settings, job.module
    saver = RunCheckpoints(job.folder, job.spec, job.corpus, stop, checkpoint)
    capacity = None if job.components.has_own_loader else Capacity.on(job.cluster, job.spec)
    with _isolated():
        trainer = _build_trainer(job, step, saver, dashboard)
    memory = within_memory(capacity, module.micro_batches)
    with memory, resumable(job.data, settings.seed) as data, _isolated():
        trainer.fit(module, datamodule=data)
    free_training_state(trainer)
    if isinstance(job.components.model, FreeTransformer) and settings.trainer.strategy != "fsdp":
        module.cpu()  # the caller gets it back where any fit would leave it
    return saver.state


def _build_trainer(job: _Job, step: int, saver: RunCheckpoints, dashboard: Any) -> Trainer:
    settings, components = job.settings, job.components

    def given(kind: type) -> bool:
        return any(isinstance(callback, kind) for callback in components.callbacks)

    norms = BlockNorms(every) if (every := settings.train.norms_every) else None
    shown = job.cluster.rank == 0 and not given(ProgressBar)
    display = ProgressDisplay(job.folder.is_held_out()) if shown else None
    # The display comes after the save: Ctrl-C also ends a `| tee`, and the next line printed then fails.
    ours = [saver.throughput, saver.stop, saver.samples, saver.warnings, norms, saver, display]
    callbacks = [*ours, components.tasks, *components.callbacks]
    return Trainer(
        **job.cluster.trainer_arguments(settings.trainer.strategy, Bf16Steps() if job.bf16_steps else None),
        max_steps=settings.train.steps,
        val_check_interval=settings.train.val_every,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        callbacks=[callback for callback in callbacks if callback is not None],
        logger=[logger for logger in (saver.logger, dashboard, *components.loggers) if logger is not None],
        enable_checkpointing=given(Checkpoint),
        enable_progress_bar=given(ProgressBar),
        enable_model_summary=given(ModelSummary),
        enable_autolog_hparams=False,
        profiler=_build_profiler(job, step) if settings.trainer.profiler else None,
    )


class _StepProfiler(PyTorchProfiler):
    STEP_FUNCTIONS = {"training_step"}  # noqa: RUF012, or a validation's batches would count as steps too


def _build_profiler(job: _Job, step: int) -> PyTorchProfiler:
    """The profiler of a job that begins after `step`. It writes a trace and a table for each rank."""
    config = job.settings.train
    steps = min(end - step for end in (config.steps, config.stop_at) if end and end > step)
    folder, name = job.folder.path / "profile", f"{time.strftime('%Y%m%d-%H%M%S')}-rank{job.cluster.rank}"

    def write(trace: profile) -> None:
        with replacing(folder / f"{name}.json") as scratch:
            trace.export_chrome_trace(str(scratch))
        log.info(f"Wrote a trace for ui.perfetto.dev: {folder / name}.json")

    traced = min(TRACED_STEPS, steps)
    untraced = min(UNTRACED_STEPS, steps - traced)
    # Lightning follows a schedule only from the second step, so a very short job is traced whole. There is
    # no waiting phase, since torch fails if a job stops in one.
    plan = schedule(wait=0, warmup=untraced, active=traced, repeat=1) if untraced > 1 else None
    return _StepProfiler(folder, name, schedule=plan, on_trace_ready=write, record_module_names=False)


def _with_likelihood(job: _Job, summary: Metrics, dashboard: Any) -> Metrics:
    """A finished run's summary with the particle filter's estimate, which rank 0 also stores and logs."""
    cluster, settings, model = job.cluster, job.settings, job.components.model
    wanted = settings.train.particles and "nll" in summary and not job.components.has_own_loader
    # A model that had to be sharded may not fit one device.
    if not wanted or cluster.rank != 0 or settings.trainer.strategy == "fsdp":
        return summary

    def final_model() -> FreeTransformer:
        if not isinstance(model, FreeTransformer):
            device = torch.device(cluster.accelerator)
            return load_for_scoring(job.folder.path / MODEL, model, device, cluster.precision)[0]
        afterwards.callback(model.to, model.device)  # it is the caller's, with the final weights
        afterwards.callback(model.train, model.training)
        return model.to(cluster.accelerator).eval()

    rows = 4 * Capacity.on(cluster, job.spec).rows()  # without gradients there is room for more
    with _isolated(), ExitStack() as afterwards:
        summary = add_likelihood(
            job.folder,
            summary,
            final_model,
            job.corpus,
            settings.train,
            batch_size=rows,
            precision=cluster.precision,
        )
    if dashboard and "pf_nll" in summary:
        logged = {f"val/{name}": summary[name] for name in ("pf_nll", "pf_bits_per_byte")}
        logged["val/pf_nll_stderr"] = summary["stderr"]["pf_nll"]
        dashboard.log_metrics({k: v for k, v in logged.items() if v is not None}, settings.train.steps)
    return summary


@contextmanager
def _isolated() -> Iterator[None]:
    """Leaves the caller's RNG as it was, and drops Lightning's advice on options that are set on purpose."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.filterwarnings("ignore", module="lightning")
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # none is changed
        yield


def _count_exported_parameters(model: FreeTransformer) -> int:
    """The model's parameters without LoRA's adapters, which the export merges."""
    added = sum(p.numel() for adapter in adapters(model) for p in adapter.parameters())
    return sum(p.numel() for p in model.parameters()) - added


def _announce_job(job: _Job, parameters: int, state: RunState) -> None:
    """Logs the data, the model and the length, and warns of a schedule that has no room in the run."""
    config, optimizer = job.settings.train, job.settings.optimizer
    log.info(job.corpus.describe())
    where = f"{job.cluster} with steps in bf16" if job.bf16_steps else job.cluster
    log.info(f"model: {parameters:,} parameters, on {where}\nrun folder: {job.folder.path}")
    if rank := job.module.options.lora_rank:
        trained = sum(p.numel() for p in job.module.model.parameters() if p.requires_grad)
        log.info(f"LoRA of rank {rank}: {trained:,} parameters train, the latent's included")
    log.info(f"length: {_describe_length(job, state)}")

    steps, warmup = config.steps, optimizer.warmup_length(config.steps)
    if optimizer.warmup_steps is not None and warmup > steps:
        log.warning(
            f"optimizer.warmup_steps={warmup} outlasts the {steps} steps: the peak rate is never reached."
        )
    elif (decay := optimizer.decay_steps) is not None and decay > steps - warmup:
        log.warning(f"optimizer.decay_steps={decay} is cut to the {steps - warmup} after the warm-up.")


def _describe_length(job: _Job, state: RunState) -> str:
    """The run's steps; and its tokens and passes, unless a loader or a fork's other data hides them."""
    config, corpus = job.settings.train, job.corpus
    if job.components.has_own_loader or state.order:
        return f"{config.steps:,} steps"
    seen = state.step * config.batch_size if state.samples is None else state.samples
    samples = seen + (config.steps - state.step) * config.batch_size
    text = f"{config.steps:,} steps, {samples * job.settings.data.seq_len:,} tokens"
    passes = {}
    for name, windows in corpus.source_windows.items():
        count = samples * corpus.weights[name] / windows
        passes[name] = f"{count:,.2f}" if count >= 0.1 else f"{count:.2g}"
    if len(passes) > 1:
        return f"{text}; passes: " + ", ".join(f"{count} over {name}" for name, count in passes.items())
    return text + "".join(f", {count} passes over the data" for count in passes.values())


def _announce_resume(job: _Job, checkpoint: Path, step: int) -> None:
    """Logs where the run goes on. The folder must still have the last job's settings."""
    config = job.settings.train
    if step == config.steps:
        log.info(
            f"This run has already finished its {step} steps. "
            f"To go on, raise {config.length_key} and give run_dir={job.folder.path}"
        )
        return
    log.info(f"Resuming from {checkpoint}")
    if (before := job.folder.settings()["train"]["steps"]) != config.steps:
        log.warning(f"train.steps was {before} and is now {config.steps}: the remaining schedule changes.")


def _announce_schedule_jumps(job: _Job, parent: Parent) -> None:
    """Logs how the learning rate and the KL budget jump at a fork, since schedules span a run from step 1."""
    settings, module = job.settings, job.module
    step, steps, model = parent.state.step + 1, settings.train.steps, module.model.config
    if callable(module.optimizer) or module.scheduler:
        log.warning("your own optimizer or scheduler goes on from its stored state, with its stored rates.")
    elif before := parent.learning_rate():
        after = settings.optimizer.lr * lr_factor(settings.optimizer, step, steps)
        log.info(f"At step {step} the learning rate goes from {before:.3g} to {after:.3g}.")
    budget = ramp(model.free_bits, settings.train.final_free_bits, step, steps)
    if model.latent_bits and budget != (before := parent.ramped("free_bits")):
        log.info(f"At step {step} the KL budget goes from {before:.3g} to {budget:.3g} bits.")
