"""A run's settings. Every default is here; the files in conf/ hold only what differs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from freetf.data.config import DataConfig

TARGET = "_target_"  # Hydra's key for a class


def flatten(tree: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}{separator}{inner}": leaf for inner, leaf in flatten(value, separator).items()}
        else:
            flat[key] = value
    return flat


def _positive(settings: object, at: str, *names: str) -> list[str]:
    values = {name: getattr(settings, name) for name in names}
    return [
        f"{at}.{name} must be positive, not {value}"
        for name, value in values.items()
        if value is not None and not 0 < value < math.inf
    ]


def _within(settings: object, at: str, low: float, high: float, *names: str) -> list[str]:
    values = {name: getattr(settings, name) for name in names}
    bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    return [
        f"{at}.{name} must be {bounds}, not {value}"
        for name, value in values.items()
        if value is not None and not low <= value <= high
    ]


def _one_of(value: str, key: str, *choices: str) -> list[str]:
    return [] if value in choices else [f"{key} must be one of {', '.join(choices)}, not {value!r}"]


@dataclass
class TrainConfig:
    steps: int = 300
    batch_size: int = 8  # sequences per step, over all devices
    micro_batch_size: int | None = None  # sequences per forward pass; None: a device's whole share
    val_every: int = 100
    val_tokens: int | None = 32768  # per source; None: all held-out text
    checkpoint_every: int = 100
    keep_checkpoints: int = 3  # the newest ones; the best is kept too
    sample_tokens: int = 64  # length of the sample at each validation; 0: none
    max_minutes: float | None = None  # save and stop after this long
    stop_at: int | None = None  # save and stop at this step, leaving the schedule as it is
    max_skipped_steps: int = 10  # non-finite steps in a row that end the run
    freeze_first_half: bool = False
    final_free_bits: float | None = None  # the budget moves linearly from model.free_bits to this
    particles: int = 16  # of the particle filter that scores the finished run; 0: none
    particle_tokens: int | None = None  # that it scores, per source; None: few enough to cost little

    def problems(self) -> list[str]:
        return _positive(
            self, "train", "steps", "batch_size", "micro_batch_size", "val_every", "val_tokens",
            "checkpoint_every", "keep_checkpoints", "max_minutes", "stop_at", "max_skipped_steps",
            "particle_tokens",
        ) + _within(self, "train", 0, math.inf, "sample_tokens", "final_free_bits", "particles")  # fmt: skip


@dataclass
class OptimizerConfig:
    name: str = "adamw"
    lr: float = 3e-4
    muon_lr: float | None = None  # of the hidden matrices under Muon; None: lr
    latent_lr: float | None = None  # of all that the latent adds to the decoder; None: as the rest
    table_lr: float | None = None  # of the latent table and its gate; None: as the rest of the latent
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    momentum: float = 0.95  # Muon's
    clip: float | None = 1.0  # the largest gradient norm
    schedule: str = "cosine"
    warmup: float = 0.05  # share of train.steps
    decay: float = 0.2  # share of train.steps at the end of the "constant" schedule
    final_lr: float = 0.1  # share of the peak

    def problems(self) -> list[str]:
        return (
            _one_of(self.name, "optimizer.name", "adamw", "muon")
            + _one_of(self.schedule, "optimizer.schedule", "cosine", "constant")
            + _positive(self, "optimizer", "lr", "muon_lr", "latent_lr", "table_lr", "eps", "clip")
            + _within(self, "optimizer", 0, math.inf, "weight_decay")
            + _within(self, "optimizer", 0, 0.99999, "beta1", "beta2", "momentum")
            + _within(self, "optimizer", 0, 1, "warmup", "decay", "final_lr")
        )


@dataclass
class DeviceConfig:
    """Where a job runs."""

    accelerator: str = "auto"
    devices: int | str = "auto"  # per node; auto: as the launcher says, else every GPU or one CPU process
    num_nodes: int | None = None  # None: as the launcher says, else 1
    precision: str = "auto"

    def problems(self) -> list[str]:
        counted = self.devices == "auto" or (isinstance(self.devices, int) and self.devices > 0)
        return (
            _one_of(self.accelerator, "trainer.accelerator", "auto", "cpu", "cuda")
            + _one_of(self.precision, "trainer.precision", "auto", "fp32", "bf16")
            + _positive(self, "trainer", "num_nodes")
            + ([] if counted else [f"trainer.devices must be auto or positive, not {self.devices}"])
        )


@dataclass
class TrainerConfig(DeviceConfig):
    """How a run is computed. None of it changes the result, beyond rounding."""

    strategy: str = "auto"  # auto: ddp on several devices
    shard_within_node: bool = False  # FSDP: replicate across nodes
    activation_checkpointing: bool = False
    compile: bool | None = None  # None: on a GPU
    workers: int | None = None  # loader processes per device; None: 2 on a GPU, else 0

    def problems(self) -> list[str]:
        return (
            super().problems()
            + _one_of(self.strategy, "trainer.strategy", "auto", "ddp", "fsdp")
            + _within(self, "trainer", 0, math.inf, "workers")
            + ["trainer.shard_within_node needs trainer=fsdp"]
            * (self.shard_within_node and self.strategy != "fsdp")
        )


@dataclass
class LoggerConfig:
    name: str = "wandb"
    project: str = "freetf"
    entity: str | None = None

    def problems(self) -> list[str]:
        return _one_of(self.name, "logger.name", "wandb", "tensorboard", "none")


@dataclass
class RunConfig:
    # Only the fields of FreeTransformerConfig that were set: the data, or `init_from`, decides others.
    model: dict[str, Any] = field(default_factory=dict)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    run_dir: str | None = None  # None: a name under runs/ that follows from the settings
    seed: int = 0
    init_from: str | None = None
    dry_run: bool = False
    # Code of the user's: a `_target_` with its arguments, and for the last two, any number of them by name.
    module: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)
    loggers: dict[str, Any] = field(default_factory=dict)

    @property
    def model_fields(self) -> dict[str, Any]:
        return {key: value for key, value in self.model.items() if key != TARGET}

    def problems(self) -> list[str]:
        parts = (self.train, self.optimizer, self.trainer, self.logger)
        found = [problem for part in parts for problem in part.problems()]
        return found + [f"seed must be from 0 to 2^63 - 1, not {self.seed}"] * (not 0 <= self.seed < 2**63)


@dataclass
class EvalConfig:
    checkpoint: str | None = None
    model_class: str | None = None  # such as my_blocks.MyModel, if the checkpoint holds a custom class
    output: str | None = None  # a JSON file
    all_checkpoints: bool = False  # score each of the run's checkpoints, and log to its dashboard
    data: DataConfig = field(default_factory=DataConfig)
    # auto: the run's own data as training validated it, all of any other files, else their held-out part
    split: str = "auto"
    max_tokens: int | None = None  # per source
    stride: int | None = None  # of a sliding window; None: windows do not overlap
    samples: int = 1  # posterior draws for the importance-weighted bound, which takes 2 or more
    particles: int = 0  # of the particle filter, for pf_nll and the tasks' likelihoods; 0: none
    batch_size: int = 8  # per device
    seed: int = 0
    tasks: list[str] = field(default_factory=list)
    task_dir: str | None = None
    num_fewshot: int | None = None  # None: each task's own
    limit: float | None = None  # examples per task, or their share if below 1
    draws: int = 1  # latent draws per continuation
    allow_code: bool = False  # for tasks that run what the model wrote
    trainer: DeviceConfig = field(default_factory=DeviceConfig)

    def problems(self) -> list[str]:
        found = (
            _one_of(self.split, ".split", "auto", "val", "all")
            + _positive(self, "", "max_tokens", "stride", "samples", "batch_size", "limit", "draws")
            + _within(self, "", 0, 2**32 - 1, "seed", "num_fewshot", "particles")
            + ["particles take the place of draws: give only one of the two"]
            * (self.particles > 0 and self.draws > 1)
        )
        return [problem.removeprefix(".") for problem in found] + self.trainer.problems()
