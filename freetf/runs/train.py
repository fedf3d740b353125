"""A training run from start to end: check, resume, fit, export."""

import logging
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers import Logger

from freetf.data.uses import note_run
from freetf.errors import UserError
from freetf.lightning.callbacks import ProgressDisplay
from freetf.lightning.dashboards import open_dashboard, tolerated
from freetf.lightning.datamodule import CorpusDataModule
from freetf.lightning.norms import BlockNorms
from freetf.lightning.optimizers import lr_factor
from freetf.lightning.stopping import GracefulStop
from freetf.lightning.strategies import free_training_state
from freetf.lightning.tasks import Tasks
from freetf.model.lora import adapters
from freetf.model.transformer import FreeTransformer
from freetf.runs.assembly import Parts, refuse_checkpoint_hooks
from freetf.runs.capacity import Capacity, within_memory
from freetf.runs.checkpointing import RunCheckpoints
from freetf.runs.export import export, mend_model
from freetf.runs.folder import MODEL, RunFolder, RunState, read_state
from freetf.runs.forking import Parent, find_parent
from freetf.runs.launch import Cluster, failing_together, find_cluster, on_first_rank, process_group
from freetf.runs.length import describe_length, schedule_warning
from freetf.runs.likelihood import add_likelihood, affordable_tokens
from freetf.runs.lost_lines import warn_of_lost_lines
from freetf.runs.overrides import as_settings
from freetf.runs.profiling import step_profiler
from freetf.runs.saving import assign_weights
from freetf.runs.starting import starting_weights
from freetf.schedules import free_bits_at
from freetf.settings import RunConfig
from freetf.weights import checkpoint
from freetf.weights.loading import load_for_scoring
from freetf.weights.reading import open_checkpoint

log = logging.getLogger(__name__)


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
    settings, folder = as_settings(settings, run_dir), RunFolder(Path(run_dir).expanduser())
    stop = GracefulStop(settings.train.stop_at, settings.train.max_minutes)
    cluster = find_cluster(settings.trainer)
    leader, dashboard = cluster.rank == 0, None
    with ExitStack() as signals, process_group(cluster), ExitStack() as stack:
        parent = on_first_rank(partial(find_parent, settings, folder))
        with failing_together():
            newest = folder.newest_described()
            parts = Parts(settings, model, module, data, parent.checkpoint if parent else newest)
            callbacks, loggers = parts.with_configured(callbacks, loggers)
            if parent:
                parent.refuse_if_unfit(folder.path, parts.resolved())
            if leader:
                folder.refuse_if_different(parts.resolved())
            if not newest and (capacity := parts.capacity(cluster)):  # a finished run needs no memory
                capacity.checked_rows()
            tasks = _load_tasks(settings)
            locked = leader and folder.path.exists()
            if locked:  # a second job is turned away before it reads any data
                stack.enter_context(folder.locked())
        with failing_together():
            begun = parent.begun(parts.settings.data) if parent else folder.begun()
            source = parts.prepare_data(cluster.accelerator == "cuda", begun)
            trainee, resolved = parts.build_module(cluster.accelerator == "cuda"), parts.resolved()
            refuse_checkpoint_hooks(trainee, callbacks)
            if tasks:
                tasks.tokenizer, callbacks = source.tokenizer, [tasks, *callbacks]
            settings, steps = parts.settings, parts.settings.train.steps
        with failing_together():
            if leader and not locked:
                stack.enter_context(folder.locked())
            # A rank that Lightning starts for a script's second run must pass over a finished first one.
            late = newest and not leader and not torch.distributed.is_initialized()
            resume_from, state = None, read_state(newest) if newest and late else RunState()
            if leader:
                parameters = _count(trainee.model.parameters()) - _count(
                    *(a.parameters() for a in adapters(trainee.model))
                )
                if parent and not folder.holds_work():
                    parent.hand_over(folder, resolved, source.fingerprint, parameters)
                resume_from, state = folder.resume_point(resolved, source.fingerprint)
                log.info(source.describe())
                log.info(f"model: {parameters:,} parameters, on {cluster}\nrun folder: {folder.path}")
                if rank := trainee.options["lora_rank"]:
                    trained = _count(p for p in trainee.model.parameters() if p.requires_grad)
                    log.info(f"LoRA of rank {rank}: {trained:,} parameters train, the latent's included")
                _announce(folder, None if parent else resume_from, state, settings, source)
                if parent:
                    log.info(parent.describe(resolved, source.fingerprint))
                    _announce_fork(parent, resolved, settings, trainee)
                folder.begin(resolved, source.fingerprint, parameters, state)
                stack.enter_context(folder.noting_errors())
                if isinstance(parts.data, CorpusDataModule):
                    note_run(parts.data.config.cache_dir, folder.path, source.fingerprint)
                mend_model(folder, state.step)
                warn_of_lost_lines(folder)
        resume_from, state = on_first_rank(lambda: (resume_from, state))
        if cluster.nodes > 1:
            _require_same_view(folder, source.fingerprint, cluster.rank)

        signals.enter_context(stop.listening())
        if state.step < steps:
            if leader:
                run_id, first_step = folder.record()["id"], state.step + 1
                opened = open_dashboard(settings.logger, folder.path, run_id, resolved, first_step)
                dashboard = stack.enter_context(opened)
                for logger in loggers:
                    with tolerated():  # MLflow, for one, refuses a value that has changed since the last job
                        logger.log_hyperparams(resolved)
            starting = partial(starting_weights, parts.spec) if settings.init_from else None
            keeper = RunCheckpoints(
                folder, settings.train, settings.seed, source, stop, resume_from, starting
            )
            trainer = _trainer(cluster, settings, state.step, keeper, callbacks, [dashboard, *loggers])
            memory = within_memory(parts.capacity(cluster), trainee.micro_batches)
            with memory, parts.data_module() as data_module, _contained():
                trainer.fit(trainee, datamodule=data_module)
            free_training_state(trainer)
            if isinstance(parts.model, FreeTransformer) and settings.trainer.strategy != "fsdp":
                trainee.cpu()  # the caller gets it back where any fit would leave it
            state = keeper.state
        elif isinstance(parts.model, FreeTransformer):
            # The caller goes on with it, as if it had been trained now.
            assign_weights(parts.model, open_checkpoint(checkpoint.checkpoint_path(folder.path, steps)))
        if state.step == steps and (leader or torch.distributed.is_initialized()):
            on_first_rank(partial(export, folder, state))
    # Only now, with all else closed and signals as they were, so that one can end this at no cost.
    if leader and state.step == steps and not stop.signal and isinstance(parts.data, CorpusDataModule):
        state.summary = _with_likelihood(folder, state.summary, parts, cluster)
    url = dashboard.url if dashboard else None
    return Outcome(
        state.step,
        state.summary,
        stop.signal,
        state.best_step,
        state.sample,
        source.sample_prompt,
        url,
        steps,
        source.chat is not None,
    )


def _load_tasks(settings: RunConfig) -> Tasks | None:
    """Before the data is prepared, which may take hours."""
    if not (config := settings.tasks).names:
        return None
    tasks = Tasks(config.names, config.every or settings.train.val_every, **config.arguments())
    tasks.suite.load()
    return tasks


def _count(*groups: Iterable[torch.Tensor]) -> int:
    return sum(parameter.numel() for group in groups for parameter in group)


def _require_same_view(folder: RunFolder, fingerprint: Mapping[str, str], rank: int) -> None:
    """Else shards would land on a node's own disk, or nodes would train on different data, unnoticed."""
    run_id, first = on_first_rank(lambda: (folder.record()["id"], fingerprint))
    with failing_together():
        if fingerprint != first:
            raise UserError(f"rank {rank} reads other data than rank 0: give all nodes the same.")
        if not folder.becomes_visible(run_id):
            raise UserError(
                f"rank {rank} does not see rank 0's {folder.path}: "
                "put run_dir on a file system that all nodes share."
            )


def _announce(
    folder: RunFolder, resume_from: Path | None, state: RunState, settings: RunConfig, source: Any
) -> None:
    step, steps = state.step, settings.train.steps
    samples = state.samples and state.samples + (steps - step) * settings.train.batch_size
    log.info(describe_length(settings, None if state.order else source, samples))  # other data, other passes
    if warning := schedule_warning(settings):
        log.warning(warning)
    if step == steps:
        log.info(
            f"This run has already finished its {steps} steps. "
            f"To go on, raise {settings.train.length_key} and give run_dir={folder.path}"
        )
    elif resume_from:
        log.info(f"Resuming from {resume_from}")
        if (before := folder.settings()["train"]["steps"]) != steps:
            log.warning(f"train.steps was {before} and is now {steps}: the remaining schedule changes.")


def _announce_fork(parent: Parent, resolved: dict[str, Any], settings: RunConfig, trainee: Any) -> None:
    """Both schedules span the run from step 1, so a change of theirs may make a jump at the fork."""
    step, steps = parent.state.step + 1, settings.train.steps
    if callable(trainee.optimizer) or trainee.scheduler:
        log.warning("your own optimizer or scheduler goes on from its stored state, with its stored rates.")
    elif before := parent.rate():
        after = settings.optimizer.lr * lr_factor(settings.optimizer, step, steps)
        log.info(f"At step {step} the learning rate goes from {before:.3g} to {after:.3g}.")
    budget = free_bits_at(resolved["model"]["free_bits"], settings.train.final_free_bits, step, steps)
    if resolved["model"]["latent_bits"] and budget != parent.budget():
        log.info(f"At step {step} the KL budget goes from {parent.budget():.3g} to {budget:.3g} bits.")


def _trainer(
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
    with _contained():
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
def _contained() -> Iterator[None]:
    """Leaves the caller's generator as it was, and drops advice on options that are set on purpose."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.filterwarnings("ignore", module="lightning")
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # none is changed
        yield


def _with_likelihood(folder: RunFolder, summary: dict, parts: Parts, cluster: Cluster) -> dict:
    config, corpus = parts.settings.train, parts.data.corpus
    # A model that had to be sharded may not fit one device.
    if not config.particles or parts.settings.trainer.strategy == "fsdp" or "nll" not in summary:
        return summary

    def exported() -> FreeTransformer:
        if not isinstance(parts.model, FreeTransformer):
            device = torch.device(cluster.accelerator)
            return load_for_scoring(folder.path / MODEL, parts.model, device, cluster.precision)[0]
        afterwards.callback(parts.model.to, parts.model.device)  # it is the caller's, with the final weights
        afterwards.callback(parts.model.train, parts.model.training)
        return parts.model.to(cluster.accelerator).eval()

    trained = config.steps * config.batch_size * parts.settings.data.seq_len
    tokens = affordable_tokens(trained, config.particles, len(corpus.weights), config.val_tokens)
    with _contained(), ExitStack() as afterwards:
        return add_likelihood(
            folder,
            summary,
            exported,
            corpus,
            particles=config.particles,
            tokens=config.particle_tokens or tokens,
            # With no gradients, there is room for more rows than in training.
            batch_size=4 * Capacity.on(cluster, parts.spec).rows(),
            precision=cluster.precision,
        )
