"""The devices of a job, whoever launched it, and how its ranks agree."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from freetf.errors import SharedError, UserError
from freetf.model.precision import resolve_precision
from freetf.training.config import DeviceConfig

T = TypeVar("T")


@dataclass
class Cluster:
    environment: ClusterEnvironment
    accelerator: str
    devices: int  # per node
    nodes: int
    rank: int
    precision: str

    @property
    def size(self) -> int:
        return self.devices * self.nodes

    def __str__(self) -> str:
        kind = "GPU" if self.accelerator == "cuda" else "CPU process"
        plural = ("s" if self.accelerator == "cuda" else "es") * (self.size > 1)
        return (
            f"{self.size} {kind}{plural}"
            + f" on {self.nodes} nodes" * (self.nodes > 1)
            + f", {self.precision}"
        )


def find_cluster(config: DeviceConfig) -> Cluster:
    env, gpus = os.environ, torch.cuda.device_count()
    accelerator = config.accelerator if config.accelerator != "auto" else "cuda" if gpus else "cpu"
    environment: ClusterEnvironment
    if TorchElasticEnvironment.detect():
        environment, rank = TorchElasticEnvironment(), int(env["RANK"])
        devices = int(env["LOCAL_WORLD_SIZE"])
        nodes = int(env["WORLD_SIZE"]) // devices
    elif "SLURM_STEP_ID" in env and int(env.get("SLURM_NTASKS", 1)) > 1:
        # Lightning's own requeue would save from inside the signal handler, in mid-step.
        environment, rank = SLURMEnvironment(auto_requeue=False), int(env["SLURM_PROCID"])
        nodes = int(env["SLURM_NNODES"])
        devices = int(env["SLURM_NTASKS"]) // nodes
    else:
        environment, nodes = LightningEnvironment(), config.num_nodes or 1
        devices = config.devices if isinstance(config.devices, int) else gpus if accelerator == "cuda" else 1
        rank = int(env.get("NODE_RANK", 0)) * devices + int(env.get("LOCAL_RANK", 0))
        if nodes > 1 and "NODE_RANK" not in env:
            raise UserError(
                f"trainer.num_nodes={nodes} needs a launcher: start the job with torchrun or srun."
            )
    if config.devices not in ("auto", devices) or config.num_nodes not in (None, nodes):
        raise UserError(
            f"the launcher started {devices} processes on each of {nodes} nodes: "
            "leave out trainer.devices and trainer.num_nodes, or set them to match."
        )
    if accelerator == "cuda" and not 0 < devices <= gpus:
        raise UserError(
            f"the job needs {max(devices, 1)} GPUs on this node, and sees {gpus}: "
            "lower trainer.devices, or set trainer.accelerator=cpu."
        )
    precision = resolve_precision(torch.device(accelerator), config.precision)
    return Cluster(environment, accelerator, devices, nodes, rank, precision)


def on_every_rank(action: Callable[[], T]) -> list[T]:
    """Each rank's result of `action`. If it raises a UserError on any rank, all raise, and none is left waiting."""
    outcome: T | UserError
    try:
        outcome = action()
    except UserError as error:
        outcome = error
    outcomes: list = [outcome]
    if dist.is_initialized():
        outcomes *= dist.get_world_size()
        dist.all_gather_object(outcomes, outcome)
    for found in outcomes:
        if isinstance(found, UserError):
            raise SharedError(str(found))
    return outcomes


def on_first_rank(action: Callable[[], T]) -> T:
    """Runs `action` on rank 0, and gives every rank its result or its error."""
    first = not dist.is_initialized() or dist.get_rank() == 0
    return on_every_rank(action if first else lambda: None)[0]  # type: ignore[return-value]
