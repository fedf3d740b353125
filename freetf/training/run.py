"""A training run from start to end: check, resume, fit, export."""

import logging
import signal
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy

from freetf.data.corpus import Corpus
from freetf.errors import UserError
from freetf.model.cost import count_parameters
from freetf.training.callbacks import Recorder, SaveAndStop, Validation
from freetf.training.checkpoints import read_state
from freetf.training.cluster import Cluster, find_cluster
from freetf.training.config import RunConfig
from freetf.training.dashboards import open_dashboard
from freetf.training.datamodule import StepDataModule, Steps
from freetf.training.identity import resolved_settings
from freetf.training.module import FreeTransformerModule
from freetf.training.plan import Plan, make_plan
from freetf.training.progress import ProgressDisplay
from freetf.training.run_folder import MODEL, RunFolder
from freetf.training.state import RunState
from freetf.training.stopping import StopRequests
from freetf.weights import checkpoint
from freetf.weights.folder import CONFIG, read_description, write_folder
from freetf.weights.loading import stored_step

log = logging.getLogger(__name__)


@dataclass
class Outcome:
    state: RunState
    signal: signal.Signals | None
    sample_prompt: str
    dashboard_url: str | None = None


def train(settings: RunConfig, run_dir: Path) -> Outcome:
    """Every rank calls this. Only rank 0 touches the run folder, but for writing its shards."""
    stop, cluster, folder = (
        StopRequests(settings.train.max_minutes),
        find_cluster(settings.trainer),
        RunFolder(run_dir),
    )
    leader = cluster.rank == 0
    described = [path for path in checkpoint.list_checkpoints(run_dir).values() if _is_described(path)]
    plan = make_plan(settings, described[-1] if described else None)
    if leader:
        folder.refuse_if_different(resolved_settings(plan))
    with ExitStack() as stack:
        if leader and run_dir.exists():  # so that a second job is turned away before it reads any data
            stack.enter_context(folder.locked())
        corpus = plan.prepare_data()
        corpus.require_batch(settings.train.batch_size)
        callbacks: list[Callback] = [Validation(corpus), SaveAndStop(folder, corpus)]
        resume_from, state, url = None, RunState(), None
        if leader:
            stack.enter_context(folder.locked())
            resume_from, state = _open(folder, plan, corpus, cluster)
        if leader and state.step < settings.train.steps:
            run_id, resolved = folder.record()["id"], resolved_settings(plan)
            dashboard = stack.enter_context(
                open_dashboard(settings.logger, run_dir, run_id, resolved, state.step + 1)
            )
            callbacks[1:1] = [Recorder(folder, dashboard), ProgressDisplay()]
            url = dashboard.url
        stack.enter_context(stop.listening())
        # Ranks from a launcher meet even if nothing is left to do, as only rank 0 knows that.
        if state.step < settings.train.steps or cluster.environment.creates_processes_externally:
            module = FreeTransformerModule(plan, cluster, stop, resume_from)
            _fit(module, corpus, callbacks if state.step < settings.train.steps else [])
            state = module.state
        if leader and state.step == settings.train.steps:
            _export(folder, state)
    if dist.is_initialized():
        if stop.signal:  # a launcher kills all ranks once one has exited with an error, so wait for rank 0
            dist.barrier()
        dist.destroy_process_group()
    received = stop.signal or (signal.Signals(stop.received) if stop.received and leader else None)
    return Outcome(state, received, corpus.sample_prompt, url)


def _is_described(path: Path) -> bool:
    try:
        read_description(path)
    except UserError:
        return False
    return True


def _open(folder: RunFolder, plan: Plan, corpus: Corpus, cluster: Cluster) -> tuple[Path | None, RunState]:
    """Checks that the folder may go on with this run, and only then changes it."""
    settings, steps = resolved_settings(plan), plan.settings.train.steps
    folder.refuse_if_different(settings, corpus.fingerprint)
    resume_from = folder.resume_point()
    state = read_state(resume_from) if resume_from else RunState()
    if steps < state.step or steps == state.step != state.summary.get("step"):
        raise UserError(
            f"the run in {folder.path} has reached step {state.step}: raise train.steps above that."
        )
    parameters = count_parameters(plan.model)
    log.info(corpus.describe())
    log.info(f"model: {parameters:,} parameters, on {cluster}\nrun folder: {folder.path}")
    if state.step == steps:
        log.info(f"This run has already finished its {steps} steps. To go on, raise train.steps.")
    elif resume_from:
        log.info(f"Resuming from {resume_from}")
        if (before := folder.settings()["train"]["steps"]) != steps:
            log.warning(f"train.steps was {before} and is now {steps}: the remaining schedule changes.")
    folder.begin(settings, corpus.fingerprint, parameters, state.step)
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
    steps = Steps(
        corpus,
        settings.seed,
        settings.train.batch_size,
        settings.train.micro_batch_size,
        module.plan.model.latent_bits,
        cluster.rank,
        cluster.size,
    )
    workers = (2 if on_gpu else 0) if settings.trainer.workers is None else settings.trainer.workers
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # advice on options that are set on purpose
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
    if not (target / CONFIG).exists() or stored_step(target) != state.step:
        config, tokenizer = read_description(source)
        write_folder(target, config, checkpoint.read_weights(source), tokenizer, state.summary)
