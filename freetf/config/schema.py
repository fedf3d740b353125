"""A run's settings. Every default is here; the files in conf/ hold only what differs."""

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache
from typing import Any

from freetf.data.config import DataConfig
from freetf.model.config import FreeTransformerConfig

TARGET = "_target_"  # Hydra's key for a class
MAX_DRAWS = 100_000  # of particles, samples or tries for one text
MAX_PROCESSES = 1024  # of ranks on a node, or of a rank's loader workers
# Keys that say one thing in different units. Where a later one of them is set, it replaces the first.
_ALTERNATIVES = (
    ("train", ("steps", "epochs", "tokens")),
    ("optimizer", ("warmup", "warmup_steps")),
    ("optimizer", ("decay", "decay_steps")),
)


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


def _at_most(settings: object, at: str, most: int, *names: str) -> list[str]:
    values = {name: getattr(settings, name) for name in names}
    return [
        f"{at}.{name} must be at most {most:,}, not {value:,}"
        for name, value in values.items()
        if isinstance(value, int) and value > most
    ]


def _one_of(value: str, key: str, *choices: str) -> list[str]:
    return [] if value in choices else [f"{key} must be one of {', '.join(choices)}, not {value!r}"]


@dataclass
class TrainConfig:
    steps: int = 300  # optimizer steps; the schedules span them
    batch_size: int = 8  # sequences per step, over all devices
    # sequences per forward pass; auto: as many as fit the memory; None: a device's whole share
    micro_batch_size: int | str | None = None
    val_every: int = 100  # steps between validations
    val_tokens: int | None = 32768  # held-out tokens in a validation, per source; None: all
    checkpoint_every: int = 100  # steps between checkpoints
    keep_checkpoints: int = 3  # how many of the newest are kept; the best is kept too
    sample_tokens: int = 64  # length of the sample at each validation; 0: none
    max_minutes: float | None = None  # save and stop after this long
    stop_at: int | None = None  # save and stop at this step, leaving the schedule as it is
    max_skipped_steps: int = 10  # non-finite steps in a row that end the run
    freeze_first_half: bool = False  # freeze the embedding and the blocks before the injection
    final_free_bits: float | None = None  # the KL budget moves linearly from model.free_bits to this
    particles: int = 16  # of the particle filter that scores the finished run; 0: none
    particle_tokens: int | None = None  # that the filter reads, per source; None: few enough to cost little
    epochs: float | None = None  # passes over the data, in place of steps
    tokens: float | None = None  # tokens to train on, in place of steps
    milestone_every: int | None = None  # steps between checkpoints that are never deleted; None: no such ones
    z_loss: float = 0.0  # weight of a penalty on the logits' squared log-sum-exp, such as 1e-4
    norms_every: int | None = None  # steps between logs of each block's norms; None: never
    lora_rank: int | None = None  # freeze the decoder, and train LoRA adapters of this rank; None: no LoRA
    lora_alpha: float | None = None  # an adapter's update is scaled by lora_alpha / lora_rank; None: by 1
    lora_embeddings: bool = False  # with LoRA, train the embedding and the head too, for untrained markers
    final_kl_floor: float | None = None  # the KL floor moves linearly from model.kl_floor to this
    latent_delay: int = 0  # positions at the start of each span that at first do not get its latent
    latent_delay_steps: int = 300  # steps for which that holds

    @property
    def length_key(self) -> str:
        """The key that decides how long the run is."""
        return "train.epochs" if self.epochs else "train.tokens" if self.tokens else "train.steps"

    def problems(self) -> list[str]:
        found = _positive(
            self, "train", "steps", "batch_size", "norms_every", "val_every", "val_tokens",
            "checkpoint_every", "keep_checkpoints", "max_minutes", "stop_at", "max_skipped_steps",
            "particle_tokens", "epochs", "tokens", "milestone_every", "lora_rank", "lora_alpha",
        ) + _within(self, "train", 0, math.inf, "sample_tokens", "final_free_bits", "particles")  # fmt: skip
        found += _within(self, "train", 0, 1, "final_kl_floor") + _positive(
            self, "train", "latent_delay_steps"
        )
        found += _within(self, "train", 0, math.inf, "latent_delay")
        size = self.micro_batch_size
        if size not in (None, "auto") and (isinstance(size, str) or size < 1):
            found.append(f"train.micro_batch_size must be positive or auto, not {size}")
        if not 0 <= self.z_loss < math.inf:
            found.append(f"train.z_loss must be finite and not negative, not {self.z_loss}")
        if self.epochs is not None and self.tokens is not None:
            found.append("train.epochs and train.tokens both give the run's length: set one to null")
        if self.lora_embeddings and self.lora_rank is None:
            found.append("train.lora_embeddings needs train.lora_rank: give that too, or leave it out")
        if self.lora_alpha is not None and self.lora_rank is None:
            found.append("train.lora_alpha needs train.lora_rank: give that too, or set it to null")
        return found


@dataclass
class OptimizerConfig:
    name: str = "adamw"  # adamw, or muon for the blocks' matrices
    lr: float = 3e-4  # the peak learning rate
    muon_lr: float | None = None  # the rate of the hidden matrices under Muon; None: lr
    latent_lr: float | None = None  # the rate of all that the latent adds; None: as the rest
    table_lr: float | None = None  # the rate of the latent table and its gate; None: as the latent's
    weight_decay: float = 0.1  # never applied to norms, biases, embeddings or the latent table
    beta1: float = 0.9  # AdamW's decay of the first moment
    beta2: float = 0.95  # AdamW's decay of the second moment
    eps: float = 1e-8  # added to AdamW's denominator
    momentum: float = 0.95  # Muon's momentum
    clip: float | None = 1.0  # the largest gradient norm; None: no clipping
    schedule: str = "cosine"  # cosine, or constant with a linear decay at the end
    warmup: float = 0.05  # share of train.steps in which the rate rises
    decay: float = 0.2  # share of train.steps in which the "constant" schedule falls
    final_lr: float = 0.1  # the last step's rate, as a share of the peak
    warmup_steps: int | None = None  # steps in which the rate rises, in place of warmup
    decay_steps: int | None = None  # steps in which the "constant" schedule falls, in place of decay

    def warmup_length(self, steps: int) -> int:
        return round(self.warmup * steps) if self.warmup_steps is None else self.warmup_steps

    def decay_length(self, steps: int) -> int:
        wanted = round(self.decay * steps) if self.decay_steps is None else self.decay_steps
        return min(wanted, steps - self.warmup_length(steps))

    def problems(self) -> list[str]:
        return (
            _one_of(self.name, "optimizer.name", "adamw", "muon")
            + _one_of(self.schedule, "optimizer.schedule", "cosine", "constant")
            + _positive(self, "optimizer", "lr", "muon_lr", "latent_lr", "table_lr", "eps", "clip")
            + _within(self, "optimizer", 0, math.inf, "weight_decay", "warmup_steps", "decay_steps")
            + _within(self, "optimizer", 0, 0.99999, "beta1", "beta2", "momentum")
            + _within(self, "optimizer", 0, 1, "warmup", "decay", "final_lr")
            + ["optimizer.decay_steps needs optimizer.schedule=constant: a cosine falls all the way"]
            * (self.decay_steps is not None and self.schedule == "cosine")
        )


@dataclass
class DeviceConfig:
    """Where a job runs."""

    accelerator: str = "auto"  # cpu, cuda or auto
    devices: int | str = "auto"  # per node; auto: as the launcher says, else every GPU or one CPU process
    num_nodes: int | None = None  # machines; None: as the launcher says, else 1
    precision: str = "auto"  # fp32 or bf16; auto: bf16 autocast on a GPU, fp32 on a CPU

    def problems(self) -> list[str]:
        counted = self.devices == "auto" or (isinstance(self.devices, int) and self.devices > 0)
        return (
            _one_of(self.accelerator, "trainer.accelerator", "auto", "cpu", "cuda")
            + _one_of(self.precision, "trainer.precision", "auto", "fp32", "bf16")
            + _positive(self, "trainer", "num_nodes")
            + _at_most(self, "trainer", MAX_PROCESSES, "devices")
            + ([] if counted else [f"trainer.devices must be auto or positive, not {self.devices}"])
        )


@dataclass
class TrainerConfig(DeviceConfig):
    """How a run is computed. None of it changes the result, beyond rounding."""

    strategy: str = "auto"  # ddp or fsdp; auto: ddp on several devices
    shard_within_node: bool = False  # with FSDP, shard within each node and replicate across nodes
    activation_checkpointing: bool = False  # recompute each block in the backward pass
    compile: bool | None = None  # torch.compile each block; None: on a GPU
    workers: int | None = None  # loader processes per device; None: 2 on a GPU, else 0
    profiler: bool = False  # write a trace of a few of this job's steps to profile/ in the run folder
    reduce_each_micro_batch: bool = False  # with FSDP, keep gradients sharded: less memory, more traffic

    def problems(self) -> list[str]:
        return (
            super().problems()
            + _one_of(self.strategy, "trainer.strategy", "auto", "ddp", "fsdp")
            + _within(self, "trainer", 0, math.inf, "workers")
            + _at_most(self, "trainer", MAX_PROCESSES, "workers")
            + [
                f"trainer.{name} needs trainer=fsdp"
                for name in ("shard_within_node", "reduce_each_micro_batch")
                if getattr(self, name) and self.strategy != "fsdp"
            ]
        )


@dataclass
class LoggerConfig:
    name: str = "wandb"  # the dashboard: wandb, tensorboard or none
    project: str = "freetf"  # on wandb; WANDB_PROJECT replaces this default
    entity: str | None = None  # the user or team on wandb
    run_name: str | None = None  # on wandb; None: WANDB_NAME, else the run folder's name
    tags: list[str] = field(default_factory=list)  # on wandb, such as [baseline,long]
    group: str | None = None  # of runs that wandb shows together
    notes: str | None = None  # free text on wandb
    online: bool = False  # send the run to wandb's server, as logger=wandb does; else it stays in its folder
    samples: bool = False  # give wandb and MLflow the samples, whose prompts are held-out text

    def problems(self) -> list[str]:
        return _one_of(self.name, "logger.name", "wandb", "tensorboard", "none") + [
            f"logger.tags must have 1 to 64 characters each, not {tag!r}"
            for tag in self.tags
            if not 1 <= len(tag) <= 64
        ]


@dataclass
class TaskOptions:
    """How lm-evaluation-harness tasks are run, by `freetf eval` and during training."""

    task_dir: str | None = None  # a folder of your own task files
    num_fewshot: int | None = None  # examples before each question; None: each task's own
    limit: float | None = None  # examples per task, or their share if below 1
    draws: int | None = None  # latent draws to average, in place of the particle filter
    particles: int = 0  # of the particle filter; 0: 16 for tasks, and none for a text
    batch_size: int = 8  # rows per forward pass and device
    seed: int = 0  # decides the latent draws
    allow_code: bool = False  # permit tasks that run what the model wrote
    chat: bool | None = None  # put the tasks' prompts into the chat template; None: if tuned so on pairs
    repeats: int = 1  # tries at each row of a task that generates, for pass@k
    temperature: float | None = None  # of the tasks that generate; 0: greedy; None: each task's own
    max_length: int | None = None  # the most tokens that a task has the model read at once; None: max_seq_len
    think_end_token: str | None = None  # the text that ends an answer's reasoning; None: <think> to </think>
    think_tokens: int = 4096  # the most tokens of reasoning, beyond a task's limit; 0: it counts as answer

    def arguments(self) -> dict[str, Any]:
        """As `run_tasks` takes them."""
        given = {f.name: getattr(self, f.name) for f in fields(TaskOptions)}
        return {"include_path": given.pop("task_dir")} | given

    def option_problems(self, at: str) -> list[str]:
        return (
            _positive(self, at, "batch_size", "limit", "draws", "repeats", "max_length")
            + _within(self, at, 0, 2**32 - 1, "seed", "num_fewshot")
            + _within(self, at, 0, math.inf, "particles", "temperature", "think_tokens")
            + _at_most(self, at, MAX_DRAWS, "draws", "particles", "repeats")
            + ["particles take the place of draws: give only one of the two"]
            * (self.particles > 0 and (self.draws or 1) > 1)
        )


@dataclass
class TasksConfig(TaskOptions):
    names: list[str] = field(default_factory=list)  # tasks to run during training, as in [a,b]
    every: int | None = None  # steps between two runs of them; None: train.val_every

    def problems(self) -> list[str]:
        return self.option_problems("tasks") + _positive(self, "tasks", "every")


@dataclass
class RunConfig:
    # Only the fields of FreeTransformerConfig that were set: the data, or `init_from`, decides others.
    model: dict[str, Any] = field(default_factory=dict)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    run_dir: str | None = None  # the run's folder; None: a name under runs/ that follows from the settings
    seed: int = 0  # decides the initial weights, the sample order and the latent noise
    init_from: str | None = None  # a run, model folder or pretrained decoder whose weights to start from
    resume: str | None = None  # a run folder to go on in, with its stored settings
    fork: str | None = None  # a checkpoint to branch off from, with its run's settings
    cooldown: int | None = None  # with fork, the steps in which the learning rate falls to its end
    dry_run: bool = False  # only print what the run would cost
    module: dict[str, Any] = field(default_factory=dict)  # your module's `_target_` and arguments
    callbacks: dict[str, Any] = field(default_factory=dict)  # by name, each a `_target_` and arguments
    loggers: dict[str, Any] = field(default_factory=dict)  # by name, each a `_target_` and arguments
    tasks: TasksConfig = field(default_factory=TasksConfig)

    @property
    def model_fields(self) -> dict[str, Any]:
        return {key: value for key, value in self.model.items() if key != TARGET}

    def with_last_choices(self, keys: Sequence[str]) -> "RunConfig":
        """Of keys that replace each other, the last among the user's `keys` holds, whatever a preset says."""
        settings = self
        for section, names in _ALTERNATIVES:
            part = getattr(settings, section)
            given = {f"{section}.{name}": name for name in names if getattr(part, name) is not None}
            if chosen := [given[key] for key in keys if key in given]:
                rivals = {name: None for name in names[1:] if name != chosen[-1]}
                settings = replace(settings, **{section: replace(part, **rivals)})
        return settings

    def problems(self) -> list[str]:
        parts = (self.train, self.optimizer, self.trainer, self.logger, self.tasks)
        found = [problem for part in parts for problem in part.problems()]
        found += _at_most(self.train, "train", MAX_DRAWS, "particles")
        return found + [f"seed must be from 0 to 2^63 - 1, not {self.seed}"] * (not 0 <= self.seed < 2**63)


@dataclass
class EvalConfig(TaskOptions):
    checkpoint: str | None = None  # a run folder, a checkpoint, a model folder or a hub name
    model_class: str | None = None  # such as my_blocks.MyModel, if the checkpoint holds a custom class
    output: str | None = None  # a JSON file for the results
    all_checkpoints: bool = False  # score each of the run's checkpoints, and log to its dashboard
    data: DataConfig = field(default_factory=DataConfig)
    # auto: the run's own data as training validated it, all of any other files, else their held-out part
    split: str = "auto"
    max_tokens: int | None = None  # held-out tokens to score, per source; None: all
    stride: int | None = None  # the step of a sliding window; None: windows do not overlap
    samples: int = 1  # posterior draws for the importance-weighted bound, which takes 2 or more
    tasks: list[str] = field(default_factory=list)  # lm-evaluation-harness tasks, as in [a,b]
    trainer: DeviceConfig = field(default_factory=DeviceConfig)

    def problems(self) -> list[str]:
        found = (
            _one_of(self.split, ".split", "auto", "val", "all")
            + _positive(self, "", "max_tokens", "stride", "samples")
            + _at_most(self, "", MAX_DRAWS, "samples")
            + self.option_problems("")
            + ["chat, repeats and temperature apply to tasks: give tasks=[...], or leave them out"]
            * (not self.tasks and (self.chat or self.repeats > 1 or self.temperature is not None))
            + ["max_length applies to tasks: give tasks=[...], or set data.seq_len for the windows of a text"]
            * (not self.tasks and self.max_length is not None)
        )
        return [problem.removeprefix(".") for problem in found] + self.trainer.problems()


def ramp(first: float, final: float | None, step: int, steps: int) -> float:
    """The KL budget or floor after `step` of `steps`: a line from `first` to `final`, if that is set."""
    return first if final is None else first + (final - first) * step / steps


# The data or the starting model decides these fields of a model.
NO_KEYS = ("eos_id", "stop_ids", "bos_id", "chat_prompts", "sampling")
_source = cache(inspect.getsource)


@dataclass
class Key:
    owner: type
    name: str
    type: Any

    @property
    def description(self) -> str:
        """The comment that ends the field's line, or else the comment lines right above it."""
        if self.name == TARGET:
            return "a FreeTransformer class of your own, such as my_blocks.MyModel"
        pattern = rf"^((?:    # .*\n)*)    {self.name}: .*?(?:  # (.*))?$"
        for owner in self.owner.__mro__[:-1]:
            if found := re.search(pattern, _source(owner), re.MULTILINE):
                return found[2] or " ".join(found[1].replace("    # ", "").split())
        return ""


def list_keys(schema: type, prefix: str = "") -> dict[str, Key]:
    """By dotted name."""
    keys: dict[str, Key] = {}
    for entry in fields(schema):
        if schema is RunConfig and entry.name == "model":
            model = list_keys(FreeTransformerConfig, "model.")
            keys |= {name: key for name, key in model.items() if key.name not in NO_KEYS}
            keys[f"model.{TARGET}"] = Key(schema, TARGET, str)
        elif isinstance(entry.type, type) and is_dataclass(entry.type):
            keys |= list_keys(entry.type, f"{prefix}{entry.name}.")
        else:
            keys[prefix + entry.name] = Key(schema, entry.name, entry.type)
    return keys
