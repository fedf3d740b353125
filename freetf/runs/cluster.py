"""The devices and processes of a job, whether torchrun, SLURM or Lightning launched it."""

import atexit
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.utilities.distributed import _destroy_dist_connection
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import ModelParallelStrategy

from freetf.config.schema import DeviceConfig
from freetf.devices import count_gpus
from freetf.distributed import LOST_RANK, PARENT_PID, TIMEOUT, launched_rank
from freetf.errors import SharedError, UserError
from freetf.lightning.strategies import OneDeviceStrategy, ReplicatedStrategy
from freetf.model.precision import resolve_precision

# gloo raises a plain RuntimeError, and NCCL one type for all of its faults, so only their words tell.
_LOST_CONTACT = re.compile(
    r"(?:gloo|NCCL).*?(Connection (?:closed|reset) by (?:remote )?peer|Broken pipe|Timed out waiting \d+ms"
    r"|Application timeout|remote process exited)",
    re.DOTALL,
)


@dataclass
class Cluster:
    """The devices that a job runs on, and this process's rank among them."""

    environment: ClusterEnvironment
    accelerator: str
    devices: int  # per node
    nodes: int
    rank: int
    precision: str

    @property
    def size(self) -> int:
        return self.devices * self.nodes

    @property
    def gpu(self) -> bool:
        return self.accelerator == "cuda"

    def trainer_arguments(self, name: str, plugin: Precision | None = None) -> dict[str, Any]:
        """A Trainer's arguments for these devices, the `trainer.strategy` of this `name`, and a `plugin`."""
        strategy: Any = OneDeviceStrategy("cuda:0" if self.gpu else "cpu")
        if name == "fsdp":
            strategy = ModelParallelStrategy(data_parallel_size=self.size, tensor_parallel_size=1)
        elif name == "ddp" or self.size > 1:
            # The flag also keeps DDP from reordering its buckets after the first step, which would change
            # the rounding of the first step after a resume.
            strategy = ReplicatedStrategy(find_unused_parameters=True, gradient_as_bucket_view=True)
        if not (alone := isinstance(strategy, OneDeviceStrategy)):
            strategy.cluster_environment = self.environment
        return {
            "accelerator": self.accelerator,
            "devices": self.devices,
            "num_nodes": self.nodes,
            "precision": None if plugin else "bf16-mixed" if self.precision == "bf16" else "32-true",
            "strategy": strategy,
            "plugins": [one for one in (self.environment if alone else None, plugin) if one],
        }

    def __str__(self) -> str:
        one, many = ("GPU", "GPUs") if self.gpu else ("CPU process", "CPU processes")
        nodes = f" on {self.nodes} nodes" if self.nodes > 1 else ""
        return f"{self.size} {many if self.size > 1 else one}{nodes}, {self.precision}"


def find_cluster(config: DeviceConfig) -> Cluster:
    """The cluster that the launcher's environment variables, or else the `trainer` settings, describe."""
    env, gpus = os.environ, count_gpus(config.accelerator)
    accelerator = config.accelerator if config.accelerator != "auto" else "cuda" if gpus else "cpu"
    environment: ClusterEnvironment
    if all(name in env for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")):  # torchrun, or one like it
        environment, size = TorchElasticEnvironment(), int(env["WORLD_SIZE"])
        devices = int(env.get("LOCAL_WORLD_SIZE", size // (config.num_nodes or 1)))
        nodes = size // devices
    elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        if "," in env.get("SLURM_STEP_TASKS_PER_NODE", ""):
            raise SharedError("the nodes run different numbers of tasks: give SLURM --ntasks-per-node.")
        nodes = int(env["SLURM_STEP_NUM_NODES"])
        devices = int(env["SLURM_STEP_NUM_TASKS"]) // nodes
        env["SLURM_NTASKS_PER_NODE"] = str(devices)  # Lightning needs it, and --ntasks does not set it
        for name in ("RANK", "LOCAL_RANK"):  # set alone, they are left over from something else
            env.pop(name, None)
        # Lightning's own requeue would save from inside the signal handler, in mid-step.
        environment = SLURMEnvironment(auto_requeue=False)
    else:
        env.pop("RANK", None)  # some schedulers set it alone, and every rank started here would inherit it
        environment, nodes = LightningEnvironment(), 1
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
    return Cluster(environment, accelerator, devices, nodes, launched_rank(), precision)


@contextmanager
def process_group(cluster: Cluster) -> Iterator[None]:
    """Connects the ranks that a launcher started, so that from here on an error of one ends them all.

    Without a launcher, Lightning starts the other ranks later, when rank 0 has made its checks.
    """
    environment = cluster.environment
    os.environ[PARENT_PID] = str(os.getpid())
    if cluster.size > 1 and not isinstance(environment, LightningEnvironment) and not dist.is_initialized():
        os.environ.update(MASTER_ADDR=environment.main_address, MASTER_PORT=str(environment.main_port))
        if cluster.gpu:
            torch.cuda.set_device(environment.local_rank())
        backend = "nccl" if cluster.gpu else "gloo"
        with _explaining_failed_rendezvous(environment):
            dist.init_process_group(backend, rank=cluster.rank, world_size=cluster.size, timeout=TIMEOUT)
    # The group outlasts the block: a second one in the same processes could meet the first one's address.
    together = True
    try:
        with _explaining_failed_rendezvous(environment), explaining_lost_ranks():
            yield
    except BaseException as error:
        together = isinstance(error, SharedError)
        raise
    finally:
        atexit.unregister(_destroy_dist_connection)  # Lightning registers it when it starts NCCL
        if together:  # or it would wait for ranks that are still at work
            atexit.register(_destroy_dist_connection)


@contextmanager
def _explaining_failed_rendezvous(environment: ClusterEnvironment) -> Iterator[None]:
    try:
        yield
    except (dist.DistNetworkError, dist.DistStoreError) as error:
        if dist.is_initialized():
            raise
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"the ranks could not meet at {environment.main_address}:{environment.main_port} ({reason}). "
            "See that all have started and can reach that, or set MASTER_PORT to a free port."
        ) from error


@contextmanager
def explaining_lost_ranks() -> Iterator[None]:
    """Turns a lost connection into a UserError, on each rank, since the lost one may be rank 0."""
    try:
        yield
    except RuntimeError as error:
        if lost := _LOST_CONTACT.search(str(error)):
            raise UserError(LOST_RANK.format(lost[1])) from error
        raise
