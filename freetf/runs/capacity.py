"""The memory that a run needs, and the micro-batch with which it fits its devices."""

import logging
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from freetf.config.schema import RunConfig
from freetf.devices import device_memory, is_out_of_memory
from freetf.distributed import on_every_rank
from freetf.errors import UserError
from freetf.lightning.module import MicroBatches
from freetf.lightning.optimizers import is_hidden_matrix, select_trainable
from freetf.model.config import FreeTransformerConfig
from freetf.model.latent import CPU_TILE, GPU_TILE
from freetf.model.ops import attention as short_attention
from freetf.model.ops.cross_entropy import chunk_tokens
from freetf.model.transformer import FreeTransformer, is_latent
from freetf.runs.cluster import Cluster
from freetf.runs.spec import RunSpec

log = logging.getLogger(__name__)

HOPELESS = 2  # times a device's memory. Below that the estimate may be at fault, or a CPU may swap.
USABLE = 0.75  # share of the memory that `auto` plans with; the runtime and the allocator need the rest

_SMALLER_PASS = (
    "set train.micro_batch_size below {rows:,} or to auto, which takes train.batch_size in more passes "
    "to the same result"
)
_SMALLER_RUN = (
    "even one sequence in a pass is too much. Lower the model's sizes, data.seq_len or train.batch_size, "
    "or save memory with trainer.activation_checkpointing=true, trainer=fsdp or train.lora_rank"
)
_SMALLER_LOADER = "lower train.micro_batch_size, the length of your loader's sequences, or the model's size"


@dataclass(frozen=True)
class Capacity:
    """A run on its devices. `rows` are the sequences in one forward pass."""

    config: FreeTransformerConfig
    settings: RunConfig
    devices: int  # per node
    nodes: int
    gpu: bool
    memory: float  # bytes for each rank

    @classmethod
    def on(cls, cluster: Cluster, spec: RunSpec) -> "Capacity":
        memory = device_memory(cluster.accelerator) / (1 if cluster.gpu else cluster.devices)
        return cls(spec.model, spec.settings, cluster.devices, cluster.nodes, cluster.gpu, memory)

    @property
    def share(self) -> int:
        """A device's sequences in a step."""
        return -(-self.settings.train.batch_size // (self.devices * self.nodes))

    def estimate(self, rows: int) -> dict[str, float]:
        """`estimate_memory` for this micro-batch."""
        settings = replace(self.settings, train=replace(self.settings.train, micro_batch_size=rows))
        return estimate_memory(self.config, settings, self.devices, self.nodes, self.gpu)

    def needed(self, rows: int) -> float:
        """Bytes on each device, with a step's ids, targets and noise, which no micro-batch makes smaller."""
        batch = self.share * self.settings.data.seq_len * (16 + 4 * self.config.latent_bits)
        return sum(self.estimate(rows).values()) + batch

    def rows(self) -> int:
        """The micro-batch as it is set; for `auto`, that of the fewest equal passes that fit."""
        if not isinstance(size := self.settings.train.micro_batch_size, str):
            return min(size or self.share, self.share)
        if self.needed(self.share) <= (room := USABLE * self.memory):
            return self.share
        most = max(1, bisect_right(range(1, min(self.share, 2**20)), room, key=self.needed))
        passes = -(-self.share // most)
        return -(-self.share // passes)

    def checked_rows(self) -> int:
        """`rows`, or a UserError if they are far beyond the memory."""
        if self.needed(rows := self.rows()) > HOPELESS * self.memory:
            raise UserError(self.describe_shortage(rows))
        return rows

    def describe_shortage(self, rows: int) -> str:
        return (
            f"training needs about {self.needed(rows) / 1e9:,.1f} GB of memory, and each "
            f"{'GPU' if self.gpu else 'process'} has {self.memory / 1e9:,.1f} GB: {self.cure(rows)}."
        )

    def cure(self, rows: int) -> str:
        """What to change when `rows` take too much memory."""
        return _SMALLER_PASS.format(rows=rows) if rows > 1 and self.needed(1) <= self.memory else _SMALLER_RUN


@contextmanager
def within_memory(capacity: Capacity | None, micro_batches: MicroBatches) -> Iterator[None]:
    """Chooses an automatic micro-batch, and explains a fit that runs out of memory. All ranks enter it.

    There is no `capacity` for a loader whose batches are unknown.
    """
    if capacity:
        rows = min(on_every_rank(capacity.checked_rows))  # under FSDP all must make equally many passes
        if capacity.needed(rows) > capacity.memory:
            log.warning(capacity.describe_shortage(rows))
        if micro_batches.automatic:
            micro_batches.size = rows
            log.info(f"micro-batch: {rows:,} of a device's {capacity.share:,} sequences")
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cure = capacity.cure(min(micro_batches.size or rows, rows)) if capacity else _SMALLER_LOADER
        raise UserError(f"out of memory: {cure}.") from error


def estimate_memory(
    config: FreeTransformerConfig, settings: RunConfig, devices: int, nodes: int, gpu: bool
) -> dict[str, float]:
    """Bytes of tensors at the peak of a step, by kind. The runtime and the allocator's slack come on top."""
    c, trainer, train = config, settings.trainer, settings.train
    model = _four_block_twin(c, settings)
    named = dict(model.named_parameters())
    sizes = {name: p.numel() * _copies(name, c) for name, p in named.items()}
    total = sum(sizes.values())
    trained = sum(sizes[name] for name, p in named.items() if p.requires_grad)
    hidden = sum(sizes[name] for name, p in named.items() if p.requires_grad and is_hidden_matrix(name, p))
    blocks = c.n_layers + (c.encoder_layers if c.latent_bits else 0)
    block = sum(p.numel() for p in model.blocks[0].parameters())
    table = model.table.weight.numel() if c.latent_bits else 0

    bf16 = trainer.precision == "bf16" or (gpu and trainer.precision == "auto")
    size = 2 if bf16 else 4
    sharded = trainer.strategy == "fsdp"
    shards = (devices if trainer.shard_within_node else devices * nodes) if sharded else 1
    share = -(-train.batch_size // (devices * nodes))
    rows = min(train.micro_batch_size, share) if isinstance(train.micro_batch_size, int) else share
    tokens, accumulates = rows * settings.data.seq_len, rows < share

    width, kv_width = c.n_heads * c.head_size, c.kv_heads * c.head_size
    per_block = size * tokens * (4 * c.d_model + 2 * width + 3 * kv_width + 3 * c.d_ff)
    if c.qk_norm:
        per_block += size * tokens * (width + kv_width)
    if not (gpu or bf16) and settings.data.seq_len in short_attention.LENGTHS:  # it keeps its weights
        per_block += size * tokens * c.n_heads * (settings.data.seq_len + short_attention.BLOCK) // 2
    if trainer.activation_checkpointing:
        activations = blocks * size * tokens * c.d_model + per_block
    else:
        activations = (blocks - (c.first_half_layers if train.freeze_first_half else 0)) * per_block
    if sharded:  # the whole root, the block in use and the next
        copies = size * (total - blocks * block + 2 * block)
    else:  # autocast's, which the backward pass reads
        copies = 2 * block * (1 if trainer.activation_checkpointing else blocks) if bf16 else 0

    head = c.vocab_size * (c.embedding_rank if c.embedding_rank and c.tie_embeddings else c.d_model)
    if not all(p.requires_grad for p in (model.head or model.embedding).parameters()):
        head = 0  # only its gradient takes scratch memory
    logits = min(tokens, chunk_tokens(c.vocab_size, gpu)) * c.vocab_size
    tile_tokens, tile_rows = GPU_TILE if gpu else CPU_TILE
    scores = min(tokens, tile_tokens) * min(table // c.d_model, tile_rows * c.latent_groups)
    scratch = max(2 * size * logits + (6 if bf16 else 4) * head, 8 * head, 2 * size * scores + 4 * table)

    # Unless they are kept between micro-batches, gradients appear only as the activations are freed.
    gradients = 4 * trained / (1 if accumulates and not trainer.reduce_each_micro_batch else shards)
    kept = accumulates or (devices * nodes > 1 and not sharded)
    moments = 2 * trained - (hidden if settings.optimizer.name == "muon" else 0)
    return {
        "weights": 4 * total / shards + copies,
        "gradients": gradients if kept else max(0, gradients - activations - copies),
        "optimizer": 4 * moments / shards,
        "activations": activations,
        "scratch": scratch,
    }


def estimate_host_memory(
    config: FreeTransformerConfig, settings: RunConfig, devices: int, nodes: int, gpu: bool
) -> dict[str, float]:
    """Bytes of tensors that the ranks of a node together keep in its main memory, by purpose."""
    stored = latent = largest = 0  # numbers in a checkpoint, in the latent's parts, and in any one tensor
    for name, p in _four_block_twin(config, settings).named_parameters():
        moments = 1 if settings.optimizer.name == "muon" and is_hidden_matrix(name, p) else 2
        if p.requires_grad:
            stored += (1 + moments) * p.numel() * _copies(name, config)
        elif settings.train.lora_rank is None:  # LoRA's checkpoints leave the frozen weights out
            stored += p.numel() * _copies(name, config)
        if is_latent(name):
            latent += p.numel()
        largest = max(largest, p.numel())
    # A tensor as its file has it and in float32, beside the new latent that an import is given.
    loading = 2 * largest + (latent if settings.init_from else 0)
    found = {"loading weights": 4.0 * loading * devices, "saving": 4 * stored / nodes}
    if gpu:
        return found
    training = sum(estimate_memory(config, settings, devices, nodes, gpu).values())
    return {"training": devices * training} | found


def _four_block_twin(config: FreeTransformerConfig, settings: RunConfig) -> FreeTransformer:
    """The run's model on the meta device. Four blocks have every kind, and a thousand are slow to build."""
    if config.n_layers > 4:
        config = replace(config, n_layers=4, nope_layers=None, latent_layer=None)
    with torch.device("meta"):
        model = FreeTransformer(config)
    select_trainable(model, settings.train, settings.seed)
    return model


def _copies(name: str, config: FreeTransformerConfig) -> int:
    """For how many of a model's parameters this one of its four-block twin stands."""
    layers, first_half = config.n_layers, config.first_half_layers
    if layers > 4 and name.startswith("blocks.0."):
        return first_half - 1
    return layers - first_half - 1 if layers > 4 and name.startswith("blocks.3.") else 1
