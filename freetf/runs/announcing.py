"""What a job says of its run before the first step."""

import logging
from pathlib import Path
from typing import Any

from freetf.lightning.module import FreeTransformerModule
from freetf.lightning.optimizers import lr_factor
from freetf.runs.folder import RunFolder, RunState
from freetf.runs.forking import Parent
from freetf.runs.launch import Cluster
from freetf.runs.length import describe_length, schedule_warning
from freetf.schedules import ramp
from freetf.settings import RunConfig

log = logging.getLogger(__name__)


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
