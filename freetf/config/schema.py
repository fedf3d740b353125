"""The settings of `train` and `eval`. Every default is here; the files in conf/ hold only what differs.

A key is one field: its type, default, bounds and roles, and a comment that `--help` shows.
"""

# ruff: noqa: RUF009, as `setting` returns a dataclass field

from collections.abc import Iterator, Sequence
from dataclasses import Field, dataclass, fields, is_dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from freetf.config.keys import (
    NOT_NEGATIVE,
    POSITIVE,
    POSITIVE_OR_AUTO,
    SHARE,
    Bounds,
    Role,
    Section,
    Tree,
    at_most,
    between,
    one_of,
    setting,
)
from freetf.data.config import VALIDATION_KEYS, DataConfig
from freetf.model.config import NEEDS_ENCODER, FreeTransformerConfig

RESULT, STATE, LATENT = Role.RESULT, Role.STATE, Role.LATENT
SHAPE, FROM_DATA, WINDOW = Role.SHAPE, Role.FROM_DATA, Role.WINDOW
BOOKKEEPING, UNLISTED, ONE_JOB = Role.BOOKKEEPING, Role.UNLISTED, Role.ONE_JOB

TARGET = "_target_"  # Hydra's key for a class
MAX_DRAWS = 100_000  # of particles, samples or tries for one text
# The data or the starting model decides these fields of a model, so they are no keys.
NO_KEYS = ("eos_id", "stop_ids", "bos_id", "chat_prompts", "sampling", "base_model")
# The fields of ModuleOptions that only one latent_posterior uses.
ENCODER_OPTIONS = ("final_free_bits", "final_kl_floor", "latent_delay", "latent_delay_steps")
MODES_OPTIONS = ("codes_first",)
MODES_LR = 0.01  # of the codes' vectors, which are in units of the stream's RMS, whatever the model

_FEW_DRAWS, _FEW_PROCESSES = at_most(MAX_DRAWS), at_most(1024)
_FEW_ANSWERS = at_most(256)  # sameness compares all pairs
_DECAY_RATE = between(0, 0.99999)
_TAGS = Bounds("of 1 to 64 characters each", lambda tags: all(1 <= len(tag) <= 64 for tag in tags))

# Keys that say one thing in different ways: a section, the key that always has a value, and its alternatives.
_ALTERNATIVES = (
    ("train", "steps", ("epochs", "tokens", "max_epochs")),
    ("optimizer", "warmup", ("warmup_steps",)),
    ("optimizer", "decay", ("decay_steps",)),
    ("data", "seq_len", ("max_seq_len",)),
    ("data", None, VALIDATION_KEYS),
)

# The roles of the model's and the data's keys, whose classes know nothing of runs. The first match holds.
# The data's other keys say where it lies, which may change; its fingerprint says what it is.
_SECTION_ROLES = {
    "model.free_bits model.kl_floor": {RESULT, LATENT},
    "model.latent_groups": {RESULT, STATE, LATENT, SHAPE},
    "model.latent_* model.encoder_layers": {RESULT, STATE, LATENT},
    "model.d_* model.n_* model.head_dim model.*embedding*": {RESULT, STATE, SHAPE},
    "model.qkv_bias model.look_back model.norm_eps": {RESULT, STATE, SHAPE},
    "model.rope_theta": {RESULT, SHAPE},
    "model.vocab_size": {RESULT, SHAPE, FROM_DATA},
    "model.eos_id": {RESULT, UNLISTED, FROM_DATA},
    "model.max_seq_len data.seq_len": {RESULT, WINDOW},
    "model.rope_* data.mask_documents": {RESULT},
    "model.stop_ids model.sampling*": {UNLISTED},  # only generation reads them
    "model.base_model*": {BOOKKEEPING, UNLISTED},
    "model.bos_id model.chat_prompts": {UNLISTED},  # the fingerprint has them
    "model.chat_*": set(),  # and these
    "model.*": {RESULT, STATE},
    "data.tokenizer data.vocab_size data.eos_token": {STATE},
    "data.cache_dir": {BOOKKEEPING, UNLISTED},
}


@dataclass
class ModuleOptions(Section):
    """The keys of `train` that FreeTransformerModule takes as keyword arguments."""

    # sequences per forward pass; auto: as many as fit the memory; None: a device's whole share
    micro_batch_size: int | str | None = setting(None, POSITIVE_OR_AUTO)
    # weight of a penalty on the logits' squared log-sum-exp, such as 1e-4
    z_loss: float = setting(0.0, NOT_NEGATIVE, RESULT)
    # the KL budget moves linearly from model.free_bits to this
    final_free_bits: float | None = setting(None, NOT_NEGATIVE, RESULT, LATENT)
    # the KL floor moves linearly from model.kl_floor to this
    final_kl_floor: float | None = setting(None, SHARE, RESULT, LATENT)
    # positions at the start of each span that at first do not get its latent
    latent_delay: int = setting(0, NOT_NEGATIVE, RESULT, LATENT)
    latent_delay_steps: int = setting(300, POSITIVE, RESULT, LATENT)  # steps for which that holds
    # with new modes, the share of the steps in which only the codes' vectors train, on the replies' openings
    codes_first: float = setting(0.0, SHARE, RESULT, LATENT)

    # freeze the embedding and the blocks before the injection
    freeze_first_half: bool = setting(False, RESULT, STATE)
    # freeze the decoder, and train LoRA adapters of this rank; None: no LoRA
    lora_rank: int | None = setting(None, POSITIVE, RESULT, STATE)
    # an adapter's update is scaled by lora_alpha / lora_rank; None: by 1
    lora_alpha: float | None = setting(None, POSITIVE, RESULT, STATE)
    # with LoRA, train the embedding and the head too, for untrained markers
    lora_embeddings: bool = setting(False, RESULT, STATE)

    def conflicts(self, prefix: str) -> list[str]:
        found = []
        if self.lora_rank is None and self.lora_embeddings:
            found.append(f"{prefix}lora_embeddings needs {prefix}lora_rank: give that too, or leave it out")
        if self.lora_rank is None and self.lora_alpha is not None:
            found.append(f"{prefix}lora_alpha needs {prefix}lora_rank: give that too, or set it to null")
        return found

    def misfits(self, model: FreeTransformerConfig, prefix: str = "") -> list[str]:
        """What is wrong with these options for this model."""
        exact = model.latent_posterior == "exact"
        fault = NEEDS_ENCODER if exact else "needs modes: set latent_posterior=exact, or leave it out"
        found = [
            f"{prefix}{name} {fault}"
            for name in (ENCODER_OPTIONS if exact else MODES_OPTIONS)
            if model.latent_bits and getattr(self, name) != getattr(ModuleOptions, name)
        ]
        if model.has_encoder and self.latent_delay >= (span := model.latent_span or model.max_seq_len):
            found.append(
                f"{prefix}latent_delay ({self.latent_delay}) leaves the latent none of a span's {span} "
                "positions: lower it, or raise latent_span"
            )
        return found


@dataclass
class TrainConfig(ModuleOptions):
    """How long a run is, and when it validates and saves."""

    steps: int = setting(300, POSITIVE)  # optimizer steps; the schedules span them
    epochs: float | None = setting(None, POSITIVE)  # passes over the data, in place of steps
    tokens: float | None = setting(None, POSITIVE)  # tokens to train on, in place of steps
    # for presets: the passes to which their steps are cut, though not below 300; None once you give a length
    max_epochs: float | None = setting(None, POSITIVE, UNLISTED)
    batch_size: int = setting(8, POSITIVE, RESULT)  # sequences per step, over all devices
    max_skipped_steps: int = setting(10, POSITIVE)  # non-finite steps in a row that end the run
    # save and stop after this long
    max_minutes: float | None = setting(None, POSITIVE, BOOKKEEPING, UNLISTED)
    # save and stop at this step, leaving the schedule as it is
    stop_at: int | None = setting(None, POSITIVE, BOOKKEEPING, UNLISTED, ONE_JOB)

    val_every: int = setting(100, POSITIVE, BOOKKEEPING)  # steps between validations
    # held-out tokens in a validation, per source; None: all
    val_tokens: int | None = setting(32768, POSITIVE)
    # length of the sample at each validation; 0: none
    sample_tokens: int = setting(64, NOT_NEGATIVE, BOOKKEEPING)
    # steps between logs of each block's norms; None: never
    norms_every: int | None = setting(None, POSITIVE, BOOKKEEPING)
    # of the particle filter that scores the finished run; 0: none
    particles: int = setting(16, NOT_NEGATIVE, _FEW_DRAWS, BOOKKEEPING)
    # that the filter reads, per source; None: few enough to cost little
    particle_tokens: int | None = setting(None, POSITIVE, BOOKKEEPING)

    checkpoint_every: int = setting(100, POSITIVE, BOOKKEEPING)  # steps between checkpoints
    # how many of the newest are kept; the best is kept too
    keep_checkpoints: int = setting(3, POSITIVE, BOOKKEEPING)
    # steps between checkpoints that are never deleted; None: no such ones
    milestone_every: int | None = setting(None, POSITIVE, BOOKKEEPING)

    @property
    def length_key(self) -> str:
        """The key that decides how long the run is."""
        return "train.epochs" if self.epochs else "train.tokens" if self.tokens else "train.steps"

    def conflicts(self, prefix: str) -> list[str]:
        found = super().conflicts(prefix)
        if self.epochs is not None and self.tokens is not None:
            found.append(f"{prefix}epochs and {prefix}tokens both give the run's length: set one to null")
        return found


@dataclass
class OptimizerConfig(Section):
    """The optimizer, its learning rates and their schedule."""

    name: str = setting("adamw", one_of("adamw", "muon"), STATE)  # adamw, or muon for the blocks' matrices
    lr: float = setting(3e-4, POSITIVE)  # the peak learning rate
    muon_lr: float | None = setting(None, POSITIVE)  # the rate of the hidden matrices under Muon; None: lr
    # the rate of all that the latent adds; None: as the rest
    latent_lr: float | None = setting(None, POSITIVE, LATENT)
    # the rate of the latent table and its gate, or of the modes' vectors; None: latent_lr; for modes 0.01
    table_lr: float | None = setting(None, POSITIVE, LATENT)
    # the rate of a factorised embedding's projection, as a multiple of its table's
    projection_lr_scale: float = setting(1.0, POSITIVE)
    # never applied to norms, biases, embeddings or the latent table
    weight_decay: float = setting(0.1, NOT_NEGATIVE)
    beta1: float = setting(0.9, _DECAY_RATE)  # AdamW's decay of the first moment
    beta2: float = setting(0.95, _DECAY_RATE)  # AdamW's decay of the second moment
    eps: float = setting(1e-8, POSITIVE)  # added to AdamW's denominator
    momentum: float = setting(0.95, _DECAY_RATE)  # Muon's momentum
    clip: float | None = setting(1.0, POSITIVE)  # the largest gradient norm; None: no clipping
    # cosine, or constant with a linear decay at the end
    schedule: str = setting("cosine", one_of("cosine", "constant"))
    warmup: float = setting(0.05, SHARE)  # share of train.steps in which the rate rises
    decay: float = setting(0.2, SHARE)  # share of train.steps in which the "constant" schedule falls
    final_lr: float = setting(0.1, SHARE)  # the last step's rate, as a share of the peak
    warmup_steps: int | None = setting(None, NOT_NEGATIVE)  # the warm-up in steps, in place of warmup
    decay_steps: int | None = setting(None, NOT_NEGATIVE)  # the decay in steps, in place of decay

    def warmup_length(self, steps: int) -> int:
        return round(self.warmup * steps) if self.warmup_steps is None else self.warmup_steps

    def decay_length(self, steps: int) -> int:
        wanted = round(self.decay * steps) if self.decay_steps is None else self.decay_steps
        return min(wanted, steps - self.warmup_length(steps))

    def conflicts(self, prefix: str) -> list[str]:
        if self.decay_steps is not None and self.schedule == "cosine":
            return [f"{prefix}decay_steps needs {prefix}schedule=constant: a cosine falls all the way"]
        return []


@dataclass
class DeviceConfig(Section):
    """Where a job runs."""

    accelerator: str = setting("auto", one_of("auto", "cpu", "cuda"))  # cpu, cuda or auto
    # per node; auto: as the launcher says, else every GPU or one CPU process
    devices: int | str = setting("auto", POSITIVE_OR_AUTO, _FEW_PROCESSES)
    num_nodes: int | None = setting(None, POSITIVE)  # machines; None: as the launcher says, else 1
    # fp32 or bf16; auto: bf16 on a GPU; on a CPU fp32, but a new model's steps in bf16 where that is faster
    precision: str = setting("auto", one_of("auto", "fp32", "bf16"))


@dataclass
class TrainerConfig(DeviceConfig):
    """How a run is computed. None of it changes the result, beyond rounding."""

    strategy: str = setting("auto", one_of("auto", "ddp", "fsdp"))  # auto: ddp on several devices; or fsdp
    shard_within_node: bool = False  # with FSDP, shard within each node and replicate across nodes
    reduce_each_micro_batch: bool = False  # with FSDP, keep gradients sharded: less memory, more traffic
    activation_checkpointing: bool = False  # recompute each block in the backward pass
    compile: bool | None = None  # torch.compile each block; None: on a GPU
    # loader processes per device; None: 2 on a GPU, else 0
    workers: int | None = setting(None, NOT_NEGATIVE, _FEW_PROCESSES)
    # write a trace of a few of this job's steps to profile/ in the run folder
    profiler: bool = setting(False, BOOKKEEPING, ONE_JOB)

    def conflicts(self, prefix: str) -> list[str]:
        return [
            f"{prefix}{name} needs trainer=fsdp"
            for name in ("shard_within_node", "reduce_each_micro_batch")
            if getattr(self, name) and self.strategy != "fsdp"
        ]


@dataclass
class LoggerConfig(Section):
    """The dashboard."""

    name: str = setting("wandb", one_of("wandb", "tensorboard", "none"))  # wandb, tensorboard or none
    project: str = "freetf"  # on wandb; WANDB_PROJECT replaces this default
    entity: str | None = None  # the user or team on wandb
    run_name: str | None = None  # on wandb; None: WANDB_NAME, else the run folder's name
    tags: list[str] = setting(list, _TAGS)  # on wandb, such as [baseline,long]
    group: str | None = None  # of runs that wandb shows together
    notes: str | None = setting(None, UNLISTED)  # free text on wandb
    online: bool = False  # send the run to wandb's server, as logger=wandb does; else it stays in its folder
    samples: bool = False  # give wandb and MLflow the samples, whose prompts are held-out text


@dataclass(kw_only=True)
class TaskOptions(Section):
    """How lm-evaluation-harness tasks are run, by `freetf eval` and during training."""

    task_dir: str | None = None  # a folder of your own task files
    # examples before each question; None: each task's own
    num_fewshot: int | None = setting(None, between(0, 2**32 - 1))
    limit: float | None = setting(None, POSITIVE)  # examples per task or prompts, or their share
    # latent draws to average, in place of the particle filter
    draws: int | None = setting(None, POSITIVE, _FEW_DRAWS)
    # of the particle filter; 0: 16 for tasks, and none for a text
    particles: int = setting(0, NOT_NEGATIVE, _FEW_DRAWS)
    batch_size: int = setting(8, POSITIVE)  # rows per forward pass and device
    seed: int = setting(0, between(0, 2**32 - 1))  # decides the latent draws
    allow_code: bool = False  # permit tasks that run what the model wrote
    chat: bool | None = None  # put the tasks' prompts into the chat template; None: if tuned so on pairs
    repeats: int = setting(1, POSITIVE, _FEW_DRAWS)  # tries at each row of a task that generates, for pass@k
    # of generated text; 0: greedy; None: each task's own, and for answers 0 with codes, or the model's
    temperature: float | None = setting(None, NOT_NEGATIVE)
    # the most tokens that a task has the model read at once; None: max_seq_len
    max_length: int | None = setting(None, POSITIVE)
    think_end_token: str | None = None  # the text that ends an answer's reasoning; None: <think> to </think>
    # the most tokens of reasoning, beyond a task's limit; 0: it counts as answer
    think_tokens: int = setting(4096, NOT_NEGATIVE)

    def arguments(self) -> dict[str, Any]:
        """The options as `run_tasks` takes them."""
        return {entry.name: getattr(self, entry.name) for entry in fields(TaskOptions)}

    def conflicts(self, prefix: str) -> list[str]:
        if self.particles > 0 and (self.draws or 1) > 1:
            return ["particles take the place of draws: give only one of the two"]
        if self.limit and self.limit > 1 and self.limit % 1:
            return [f"{prefix}limit must be a number of rows, or a share between 0 and 1, not {self.limit}"]
        return []


@dataclass
class TasksConfig(TaskOptions):
    """The tasks that run during training."""

    names: list[str] = setting(list)  # tasks to run during training, as in [a,b]
    every: int | None = setting(None, POSITIVE)  # steps between two runs of them; None: train.val_every


@dataclass
class RunConfig(Section):
    """The settings of `freetf train`. A section's roles hold for all of its keys."""

    # Only the fields of FreeTransformerConfig that were set: the data, or `init_from`, decides others.
    model: dict[str, Any] = setting(dict)
    data: DataConfig = setting(DataConfig)
    train: TrainConfig = setting(TrainConfig)
    optimizer: OptimizerConfig = setting(OptimizerConfig, RESULT)
    trainer: TrainerConfig = setting(TrainerConfig)
    logger: LoggerConfig = setting(LoggerConfig, BOOKKEEPING)
    tasks: TasksConfig = setting(TasksConfig)
    # the run's folder; None: a name under runs/ that follows from the settings
    run_dir: str | None = setting(None, BOOKKEEPING, UNLISTED, ONE_JOB)
    # decides the initial weights, the sample order and the latent noise
    seed: int = setting(0, between(0, 2**63 - 1), RESULT)
    # a run, model folder or pretrained decoder whose weights to start from
    init_from: str | None = setting(None, RESULT, STATE)
    # a run folder to go on in, with its stored settings
    resume: str | None = setting(None, BOOKKEEPING, UNLISTED, ONE_JOB)
    fork: str | None = setting(None, RESULT)  # a checkpoint to branch off from, with its run's settings
    cooldown: int | None = setting(None, RESULT)  # with fork, the steps in which the rate falls to its end
    dry_run: bool = setting(False, BOOKKEEPING)  # only print what the run would cost
    module: dict[str, Any] = setting(dict, RESULT)  # your module's `_target_` and arguments
    callbacks: dict[str, Any] = setting(dict)  # by name, each a `_target_` and arguments
    loggers: dict[str, Any] = setting(dict)  # by name, each a `_target_` and arguments

    @property
    def model_fields(self) -> dict[str, Any]:
        return {key: value for key, value in self.model.items() if key != TARGET}


@dataclass
class EvalConfig(TaskOptions):
    """The settings of `freetf eval`."""

    checkpoint: str | None = None  # a run folder, a checkpoint, a model folder or a hub name
    model_class: str | None = None  # such as my_blocks.MyModel, if the checkpoint holds a custom class
    output: str | None = None  # a JSON file for the results
    all_checkpoints: bool = False  # score each of the run's checkpoints, and log to its dashboard
    data: DataConfig = setting(DataConfig)
    # auto: the run's own data as training validated it, all of any other files, else their held-out part
    split: str = setting("auto", one_of("auto", "val", "all"))
    max_tokens: int | None = setting(None, POSITIVE)  # held-out tokens to score, per source; None: all
    stride: int | None = setting(None, POSITIVE)  # the step of a sliding window; None: windows do not overlap
    # posterior draws for the importance-weighted bound, which takes 2 or more
    samples: int = setting(1, POSITIVE, _FEW_DRAWS)
    tasks: list[str] = setting(list)  # lm-evaluation-harness tasks, as in [a,b]
    # answers to each of the data's prompts, which its replies judge; auto: one for each code, or 4 samples
    answers: int | str | None = setting(None, POSITIVE_OR_AUTO, _FEW_ANSWERS)
    strength: float = 1.0  # for the answers of modes, scales each code's distance from the mean of the codes
    # the most tokens of an answer; None: twice those of the longest reference
    max_new_tokens: int | None = setting(None, POSITIVE)
    # how BLEU finds words: 13a or intl; zh for Chinese; char for other scripts without spaces
    bleu_tokenizer: str = setting("13a", one_of("13a", "intl", "zh", "char"))
    trainer: DeviceConfig = setting(DeviceConfig)

    def conflicts(self, prefix: str) -> list[str]:
        found = super().conflicts(prefix)

        def refuse(names: str, reason: str) -> None:
            given = [name for name in names.split() if getattr(self, name) != getattr(EvalConfig, name)]
            found.extend(f"{name} {reason}" for name in given)

        if not self.tasks and (self.chat or self.repeats > 1):
            found.append("chat and repeats apply to tasks: give tasks=[...], or leave them out")
        if not self.tasks and not self.answers:
            refuse(
                "temperature", "applies to tasks and answers: give tasks=[...] or answers=K, or leave it out"
            )
            refuse("max_length", "applies to tasks and answers: set data.seq_len for the windows of a text")
        if self.answers:
            unused = "max_tokens stride samples" + ("" if self.tasks else " particles draws num_fewshot chat")
            refuse(unused, "does not apply to answers: leave it out")
        else:
            refuse(
                "strength max_new_tokens bleu_tokenizer",
                "applies to answers: give answers=K, or leave it out",
            )
        return found


def build(schema: Any, values: Tree) -> Any:
    """The instance of a dataclass that holds a tree of values."""
    sections = {f.name: build(f.type, values[f.name]) for f in fields(schema) if is_dataclass(f.type)}
    return schema(**values | sections)


def drop_alternatives(values: Tree, *layers: Sequence[str]) -> None:
    """Of keys that replace each other, leaves what the user gave last, whatever a preset says.

    `layers` are the keys of a file and then of the command line, each in its order.
    """
    one_by_one = [[key] for layer in layers for key in layer]
    for section, main, others in _ALTERNATIVES:
        part = values.get(section, {})
        # The data's keys that are given together all count: a window can grow from one size to another.
        for layer in reversed(layers if section == "data" else one_by_one):
            given = {name for name in (main, *others) if f"{section}.{name}" in layer}
            if any(part[name] is not None for name in given):
                part |= {name: None for name in others if name not in given}
                break


def list_keys(schema: type, prefix: str = "") -> Iterator[tuple[str, type, Field]]:
    """Each dotted key, with the class that has its field, and that field."""
    for entry in fields(schema):
        if schema is RunConfig and entry.name == "model":
            yield from (
                key for key in list_keys(FreeTransformerConfig, "model.") if key[2].name not in NO_KEYS
            )
        elif isinstance(entry.type, type) and is_dataclass(entry.type):
            yield from list_keys(entry.type, f"{prefix}{entry.name}.")
        else:
            yield prefix + entry.name, schema, entry


@cache
def has_role(key: str, role: Role) -> bool:
    """Whether a dotted key of `train`, or its section, has this role. An unknown key has its section's."""
    for patterns, roles in _SECTION_ROLES.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return role in roles
    schema: Any = RunConfig
    for name in key.split("."):
        if (entry := getattr(schema, "__dataclass_fields__", {}).get(name)) is None:
            break
        if role in entry.metadata.get("roles", ()):
            return True
        schema = entry.type
    return False
