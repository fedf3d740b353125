"""The devices of a job, whoever launched it, and how its ranks agree."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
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
from freetf.settings import DeviceConfig

T = TypeVar("T")

TIMEOUT = timedelta(minutes=30)  # how long a rank waits for the others; the same as Lightning's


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
    if all(name in env for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")):  # torchrun, or one like it
        environment, rank, size = TorchElasticEnvironment(), int(env["RANK"]), int(env["WORLD_SIZE"])
        devices = int(env.get("LOCAL_WORLD_SIZE", size // (config.num_nodes or 1)))
        nodes = size // devices
    elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        if "," in env.get("SLURM_STEP_TASKS_PER_NODE", ""):
            raise SharedError("the nodes run different numbers of tasks: give SLURM --ntasks-per-node.")
        nodes = int(env["SLURM_STEP_NUM_NODES"])
        devices = int(env["SLURM_STEP_NUM_TASKS"]) // nodes
        env["SLURM_NTASKS_PER_NODE"] = str(devices)  # Lightning needs it, and --ntasks does not set it
        # Lightning's own requeue would save from inside the signal handler, in mid-step.
        environment, rank = SLURMEnvironment(auto_requeue=False), int(env["SLURM_PROCID"])
    else:
        env.pop("RANK", None)  # some schedulers set it alone, and every rank started here would inherit it
        environment, nodes, rank = LightningEnvironment(), 1, int(env.get("LOCAL_RANK", 0))
        devices = config.devices if isinstance(config.devices, int) else gpus if accelerator == "cuda" else 1
        if config.num_nodes not in (None, 1):
            raise UserError(
                f"trainer.num_nodes={config.num_nodes} needs a launcher: start the job with torchrun, "
                "or with srun and one task for each device."
            )
    if config.devices not in ("auto", devices) or config.num_nodes not in (None, nodes):
        raise SharedError(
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


@contextmanager
def joined(cluster: Cluster) -> Iterator[None]:
    """Ranks that a launcher started meet at once, so that an error of one ends them all. Otherwise
    Lightning starts the other ranks later, when rank 0 has made its checks.
    """
    environment = cluster.environment
    if cluster.size > 1 and not isinstance(environment, LightningEnvironment):
        os.environ.update(MASTER_ADDR=environment.main_address, MASTER_PORT=str(environment.main_port))
        on_gpu = cluster.accelerator == "cuda"
        if on_gpu:
            torch.cuda.set_device(environment.local_rank())
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, rank=cluster.rank, world_size=cluster.size, timeout=TIMEOUT)
    try:
        yield
    except SharedError:
        _leave()
        raise
    _leave()  # not after other errors: the ranks that are still at work would never answer


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def together() -> Iterator[None]:
    """A block with no collective call in it. If it raises a UserError on any rank, all raise."""
    failure = None
    try:
        yield
    except UserError as error:
        failure = error

    def report() -> None:
        if failure:
            raise failure

    on_every_rank(report)


def on_every_rank(action: Callable[[], T]) -> list[T]:
    """Each rank's result of `action`. If it raises a UserError on any rank, all raise."""
    outcome: T | UserError
    try:
        outcome = action()
    except UserError as error:
        outcome = error
    outcomes: list = [outcome]
    if dist.is_initialized():
        outcomes *= dist.get_world_size()
        dist.all_gather_object(outcomes, outcome)
    elif isinstance(outcome, UserError):
        raise outcome
    for found in outcomes:
        if isinstance(found, UserError):
            raise SharedError(str(found))
    return outcomes


def on_first_rank(action: Callable[[], T]) -> T:
    """Runs `action` on rank 0, and gives every rank its result or its error."""
    first = not dist.is_initialized() or dist.get_rank() == 0
    return on_every_rank(action if first else lambda: None)[0]  # type: ignore[return-value]
