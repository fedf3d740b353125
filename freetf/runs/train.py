"""A training run from start to end: check, resume, fit, export."""

import logging
import signal
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy

from freetf.data.corpus import Corpus
from freetf.errors import UserError
from freetf.lightning.callbacks import Recorder, SaveAndStop, Validation
from freetf.lightning.datamodule import StepDataModule, Steps
from freetf.lightning.loggers import open_dashboard
from freetf.lightning.module import FreeTransformerModule
from freetf.model.cost import count_parameters
from freetf.runs.allocator import keep_freed_memory
from freetf.runs.folder import MODEL, RunFolder
from freetf.runs.identity import resolved_settings
from freetf.runs.launch import Cluster, find_cluster, joined, on_first_rank, together
from freetf.runs.progress import ProgressDisplay
from freetf.runs.saving import read_state
from freetf.runs.spec import RunSpec, make_spec
from freetf.runs.state import RunState
from freetf.runs.stopping import StopRequests
from freetf.settings import RunConfig
from freetf.weights import checkpoint
from freetf.weights.folder import WEIGHTS, read_description, write_folder

log = logging.getLogger(__name__)


@dataclass
class Outcome:
    state: RunState
    signal: signal.Signals | None
    sample_prompt: str
    dashboard_url: str | None = None


def train(settings: RunConfig, run_dir: Path) -> Outcome:
    """Every rank calls this. Only rank 0 writes to the run folder, but for the other ranks' shards."""
    stop, folder = StopRequests(settings.train.max_minutes), RunFolder(run_dir)
    cluster, steps = find_cluster(settings.trainer), settings.train.steps
    leader, url = cluster.rank == 0, None
    with joined(cluster), ExitStack() as stack:
        with together():
            spec = make_spec(settings, _newest_described(run_dir))
            if leader:
                folder.refuse_if_different(resolved_settings(spec))
            locked = leader and run_dir.exists()
            if locked:  # a second job is turned away before it reads any data
                stack.enter_context(folder.locked())
        with together():
            corpus = spec.prepare_data()
            corpus.require_batch(settings.train.batch_size)
        with together():
            if leader and not locked:
                stack.enter_context(folder.locked())
            opened = _open(folder, spec, corpus, cluster) if leader else (None, RunState())
        resume_from, state = on_first_rank(lambda: opened)
        if cluster.nodes > 1:
            _require_same_view(folder, corpus, cluster)

        stack.enter_context(stop.listening())
        if state.step < steps:
            callbacks: list[Callback] = [Validation(corpus), SaveAndStop(folder, corpus)]
            if leader:
                run_id, resolved = folder.record()["id"], resolved_settings(spec)
                dashboard = stack.enter_context(
                    open_dashboard(settings.logger, run_dir, run_id, resolved, state.step + 1)
                )
                url = dashboard.url
                callbacks.insert(1, Recorder(folder, dashboard))
                # After the save: Ctrl-C also ends a `| tee`, and the next line printed then fails.
                callbacks.append(ProgressDisplay())
            module = FreeTransformerModule(spec, cluster, stop, resume_from)
            _fit(module, corpus, callbacks)
            state = module.state
        if leader and state.step == steps:
            _export(folder, state)
    received = stop.signal or (signal.Signals(stop.received) if stop.received and leader else None)
    return Outcome(state, received, corpus.sample_prompt, url)


def _newest_described(run_dir: Path) -> Path | None:
    for path in reversed(checkpoint.list_checkpoints(run_dir).values()):
        with suppress(UserError):
            read_description(path)
            return path
    return None


def _require_same_view(folder: RunFolder, corpus: Corpus, cluster: Cluster) -> None:
    """Else shards would land on a node's own disk, or nodes would train on different data, unnoticed."""
    run_id, fingerprint = on_first_rank(lambda: (folder.record()["id"], corpus.fingerprint))
    with together():
        if corpus.fingerprint != fingerprint:
            raise UserError(f"rank {cluster.rank} reads other data than rank 0: give all nodes the same.")
        if not folder.becomes_visible(run_id):
            raise UserError(
                f"rank {cluster.rank} does not see rank 0's {folder.path}: "
                "put run_dir on a file system that all nodes share."
            )


def _open(folder: RunFolder, spec: RunSpec, corpus: Corpus, cluster: Cluster) -> tuple[Path | None, RunState]:
    """Checks that the folder may go on with this run, and only then changes it."""
    settings, steps = resolved_settings(spec), spec.settings.train.steps
    folder.refuse_if_different(settings, corpus.fingerprint)
    resume_from = folder.resume_point()
    state = read_state(resume_from) if resume_from else RunState()
    if steps < state.step or steps == state.step != state.summary.get("step"):
        raise UserError(
            f"the run in {folder.path} has reached step {state.step}: raise train.steps above that."
        )
    parameters = count_parameters(spec.model)
    log.info(corpus.describe())
    log.info(f"model: {parameters:,} parameters, on {cluster}\nrun folder: {folder.path}")
    if state.step == steps:
        log.info(
            f"This run has already finished its {steps} steps. "
            f"To go on, raise train.steps and give run_dir={folder.path}"
        )
    elif resume_from:
        log.info(f"Resuming from {resume_from}")
        if (before := folder.settings()["train"]["steps"]) != steps:
            log.warning(f"train.steps was {before} and is now {steps}: the remaining schedule changes.")
    folder.begin(settings, corpus.fingerprint, parameters, state)
    return resume_from, state


def _strategy(name: str, cluster: Cluster) -> Strategy | str:
    if name == "fsdp":
        return ModelParallelStrategy(data_parallel_size=cluster.size, tensor_parallel_size=1)
    if name == "ddp" or cluster.size > 1:
        # No parameter is unused. The flag keeps DDP from reordering its buckets after the first step,
        # which would change the rounding of the first step after a resume.
        return DDPStrategy(find_unused_parameters=True, gradient_as_bucket_view=True)
    return "auto"


def _fit(module: FreeTransformerModule, corpus: Corpus, callbacks: list[Callback]) -> None:
    settings, cluster = module.settings, module.cluster
    on_gpu = cluster.accelerator == "cuda"
    if not on_gpu:
        keep_freed_memory()
    steps = Steps(
        corpus,
        settings.seed,
        settings.train.batch_size,
        settings.train.micro_batch_size,
        module.spec.model.latent_bits,
        cluster.rank,
        cluster.size,
    )
    workers = (2 if on_gpu else 0) if settings.trainer.workers is None else settings.trainer.workers
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # advice on options that are set on purpose
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # none is changed
        strategy = _strategy(settings.trainer.strategy, cluster)
        if isinstance(strategy, Strategy):
            strategy.cluster_environment = cluster.environment  # type: ignore[attr-defined]
        trainer = Trainer(
            accelerator=cluster.accelerator,
            devices=cluster.devices,
            num_nodes=cluster.nodes,
            strategy=strategy,
            plugins=[cluster.environment] if strategy == "auto" else None,
            callbacks=callbacks,
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
        )
        # Lightning's SIGTERM handler saves nothing, and makes a collective call that can hang the job.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        trainer.fit(module, datamodule=StepDataModule(steps, workers, pin_memory=on_gpu))


def _export(folder: RunFolder, state: RunState) -> None:
    """From the last checkpoint, so that it needs no other rank and can be made up after a crash."""
    if state.summary["nll"] is None:
        raise UserError("the last validation was not finite. Start again with a lower optimizer.lr.")
    folder.write_summary(state.summary)
    target, source = folder.path / MODEL, checkpoint.checkpoint_path(folder.path, state.step)
    if folder.model_step() != state.step or not (target / WEIGHTS).exists():
        config, tokenizer = read_description(source)
        write_folder(target, config, checkpoint.read_weights(source), tokenizer, state.summary)
