"""The Lightning Trainer that a run is fitted with."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar

from freetf.lightning.callbacks import ProgressDisplay
from freetf.lightning.norms import BlockNorms
from freetf.runs.checkpointing import RunCheckpoints
from freetf.runs.launch import Cluster
from freetf.runs.profiling import step_profiler
from freetf.settings import RunConfig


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
