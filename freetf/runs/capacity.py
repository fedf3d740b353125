"""Whether a run fits its devices' memory, with what micro-batch, and what to lower if it does not."""

import logging
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from freetf.config.schema import RunConfig
from freetf.devices import device_memory, is_out_of_memory
from freetf.errors import UserError
from freetf.lightning.module import MicroBatches
from freetf.lightning.optimizers import choose_trained, is_hidden_matrix
from freetf.model.config import FreeTransformerConfig
from freetf.model.latent import CPU_TILE, GPU_TILE
from freetf.model.ops import attention as short_attention
from freetf.model.ops.cross_entropy import chunk_tokens
from freetf.model.transformer import FreeTransformer, is_latent
from freetf.runs.cluster import Cluster, on_every_rank
from freetf.runs.spec import RunSpec

log = logging.getLogger(__name__)


def estimate_memory(
    config: FreeTransformerConfig, settings: RunConfig, devices: int, nodes: int, gpu: bool
) -> dict[str, float]:
    """Bytes of tensors at the peak of a step, by kind. The runtime and the allocator's slack come on top."""
    c, trainer, train = config, settings.trainer, settings.train
    model = _twin(c, settings)
    named = dict(model.named_parameters())
    sizes = {name: p.numel() * _copies(name, c) for name, p in named.items()}
    total = sum(sizes.values())
    trained = sum(sizes[name] for name, p in named.items() if p.requires_grad)
    hidden = sum(sizes[name] for name, p in named.items() if p.requires_grad and is_hidden_matrix(name, p))
    blocks = c.n_layers + bool(c.latent_bits) * c.encoder_layers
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
    per_block += c.qk_norm * size * tokens * (width + kv_width)
    if not (gpu or bf16) and settings.data.seq_len in short_attention.LENGTHS:  # it keeps its weights
        per_block += size * tokens * c.n_heads * (settings.data.seq_len + short_attention.BLOCK) // 2
    if trainer.activation_checkpointing:
        activations = blocks * size * tokens * c.d_model + per_block
    else:
        activations = (blocks - train.freeze_first_half * c.first_half_layers) * per_block
    if sharded:  # the whole root, the block in use and the next
        copies = size * (total - blocks * block + 2 * block)
    else:  # autocast's, which the backward pass reads
        copies = bf16 * 2 * block * (1 if trainer.activation_checkpointing else blocks)

    head = c.vocab_size * (c.embedding_rank if c.embedding_rank and c.tie_embeddings else c.d_model)
    head *= all(p.requires_grad for p in (model.head or model.embedding).parameters())  # for its gradient
    logits = min(tokens, chunk_tokens(c.vocab_size, gpu)) * c.vocab_size
    tile_tokens, tile_rows = GPU_TILE if gpu else CPU_TILE
    scores = min(tokens, tile_tokens) * min(table // c.d_model, tile_rows * c.latent_groups)
    scratch = max(2 * size * logits + (4 + 2 * bf16) * head, 8 * head, 2 * size * scores + 4 * table)

    # Unless they are kept between micro-batches, gradients appear only as the activations are freed.
    gradients = 4 * trained / (1 if accumulates and not trainer.reduce_each_micro_batch else shards)
    kept = accumulates or (devices * nodes > 1 and not sharded)
    return {
        "weights": 4 * total / shards + copies,
        "gradients": gradients if kept else max(0, gradients - activations - copies),
        "optimizer": (8 * trained - 4 * hidden * (settings.optimizer.name == "muon")) / shards,
        "activations": activations,
        "scratch": scratch,
    }


def estimate_host_memory(
    config: FreeTransformerConfig, settings: RunConfig, devices: int, nodes: int, gpu: bool
) -> dict[str, float]:
    """Bytes of tensors that the ranks of a node together keep in its main memory, by purpose."""
    stored = latent = largest = 0  # numbers in a checkpoint, in the latent's parts, and in any one tensor
    for name, p in _twin(config, settings).named_parameters():
        moments = 1 if settings.optimizer.name == "muon" and is_hidden_matrix(name, p) else 2
        saved = 1 + moments if p.requires_grad else settings.train.lora_rank is None
        stored += saved * p.numel() * _copies(name, config)
        latent += is_latent(name) * p.numel()
        largest = max(largest, p.numel())
    # A tensor as its file has it and in float32, beside the new latent that an import is given.
    loading = 2 * largest + (latent if settings.init_from else 0)
    found = {"loading weights": 4.0 * loading * devices, "saving": 4 * stored / nodes}
    if gpu:
        return found
    training = sum(estimate_memory(config, settings, devices, nodes, gpu).values())
    return {"training": devices * training} | found


def _twin(config: FreeTransformerConfig, settings: RunConfig) -> FreeTransformer:
    """The run's model on the meta device. Four blocks have every kind, and a million would take an hour."""
    if config.n_layers > 4:
        config = replace(config, n_layers=4, nope_layers=None, latent_layer=None)
    with torch.device("meta"):
        model = FreeTransformer(config)
    train = settings.train
    choose_trained(
        model,
        train.freeze_first_half,
        train.lora_rank,
        train.lora_alpha,
        train.lora_embeddings,
        settings.seed,
    )
    return model


def _copies(name: str, config: FreeTransformerConfig) -> int:
    """For how many of a model's parameters this one of its four-block twin stands."""
    layers, first_half = config.n_layers, config.first_half_layers
    if layers > 4 and name.startswith("blocks.0."):
        return first_half - 1
    return layers - first_half - 1 if layers > 4 and name.startswith("blocks.3.") else 1


HOPELESS = 2  # times a device's memory. Below that the estimate may be at fault, or a CPU may swap.
USABLE = 0.75  # share of the memory that `auto` plans with; the runtime and the allocator need the rest
MOST_PARAMETERS = 10**12
# A model of middling size. The keys that lie furthest above it are the ones to name.
_MIDDLING = {
    "d_model": 1024, "d_ff": 4096, "n_layers": 16, "vocab_size": 65536, "head_dim": 128, "n_heads": 32,
    "embedding_rank": 1024,
}  # fmt: skip
_MIDDLING_SEQ_LEN = 2048


@dataclass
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
        gpu = cluster.accelerator == "cuda"
        memory = device_memory(cluster.accelerator) / (1 if gpu else cluster.devices)
        return cls(spec.model, spec.settings, cluster.devices, cluster.nodes, gpu, memory)

    @property
    def share(self) -> int:
        return -(-self.settings.train.batch_size // (self.devices * self.nodes))

    def estimate(self, rows: int) -> dict[str, float]:
        settings = replace(self.settings, train=replace(self.settings.train, micro_batch_size=rows))
        return estimate_memory(self.config, settings, self.devices, self.nodes, self.gpu)

    def rows(self) -> int:
        """As set; for `auto`, the fewest passes that fit, in equal parts."""
        if not isinstance(size := self.settings.train.micro_batch_size, str):
            return min(size or self.share, self.share)
        if self.needed(self.share) <= (room := USABLE * self.memory):
            return self.share
        most = max(1, bisect_right(range(1, min(self.share, 2**20)), room, key=self.needed))
        passes = -(-self.share // most)
        return -(-self.share // passes)

    def checked_rows(self) -> int:
        """`rows`, unless they are far beyond the memory."""
        if self.needed(rows := self.rows()) > HOPELESS * self.memory:
            raise UserError(self._shortage(rows))
        return rows

    def warn_if_tight(self, rows: int) -> None:
        if self.needed(rows) > self.memory:
            log.warning(self._shortage(rows))

    def cure(self, rows: int) -> str:
        """What to change when `rows` take too much, the least costly first. None of it is set already."""
        trainer, whole = self.settings.trainer, self.needed(rows)
        if self._batch_bytes() > min(whole, self.memory) / 2:
            return f"lower train.batch_size ({self.settings.train.batch_size:,})"
        cures = []
        if rows > 1 and self.needed(1) <= self.memory:
            auto = " or to auto" * (self.settings.train.micro_batch_size != "auto")
            cures.append(
                f"set train.micro_batch_size below {rows:,}{auto}, which takes train.batch_size in "
                "more passes to the same result"
            )
        activations = self._buildable() and self.estimate(1 if not cures else rows)["activations"]
        if activations > min(whole, self.memory) / 4 and not trainer.activation_checkpointing:
            cures.append("set trainer.activation_checkpointing=true")
        if self.devices * self.nodes > 1 and trainer.strategy != "fsdp":
            cures.append("shard the model with trainer=fsdp")
        elif self.devices * self.nodes > 1 and rows < self.share and not trainer.reduce_each_micro_batch:
            cures.insert(0, "set trainer.reduce_each_micro_batch=true")
        return ", or ".join([*cures, self._smaller(whole)])

    def _smaller(self, whole: float) -> str:
        """The sizes that have most to do with the `whole` bytes."""
        c, seq_len = self.config, self.settings.data.seq_len
        rows = c.latent_groups * 2 ** (c.latent_bits // c.latent_groups) if c.latent_bits else 0
        if 16 * rows * c.d_model > whole / 2:  # with its gradient and moments
            return f"raise model.latent_groups or lower model.latent_bits, for a table of under {rows:,} rows"
        if self.settings.init_from:
            lora = "set train.lora_rank, or " * (self.settings.train.lora_rank is None)
            return f"{lora}lower data.seq_len ({seq_len:,}), or choose a smaller model as init_from"
        excess = {f"data.seq_len ({seq_len:,})": seq_len / _MIDDLING_SEQ_LEN} | {
            f"model.{key} ({value:,})": value / usual
            for key, usual in _MIDDLING.items()
            if (value := getattr(c, key))
        }
        worst = sorted(excess, key=excess.__getitem__, reverse=True)[:3]
        return "lower " + " or ".join(key for key in worst if excess[key] >= excess[worst[0]] / 4)

    def _shortage(self, rows: int) -> str:
        where = "GPU" if self.gpu else "process"
        return (
            f"training needs {'about' if self._buildable() else 'over'} {self.needed(rows) / 1e9:,.1f} GB "
            f"of memory, and each {where} has {self.memory / 1e9:,.1f} GB: {self.cure(rows)}."
        )

    def needed(self, rows: int) -> float:
        """Bytes on each device."""
        if not self._buildable():
            return 4 * _decoder_parameters(self.config)
        return sum(self.estimate(rows).values()) + self._batch_bytes()

    def _buildable(self) -> bool:
        """The estimate builds blocks on the meta device, where absurd sizes overflow or take for ever."""
        return _decoder_parameters(self.config) < MOST_PARAMETERS

    def _batch_bytes(self) -> int:
        """A step's ids, targets and noise, which no micro-batch makes smaller."""
        return self.share * self.settings.data.seq_len * (16 + 4 * self.config.latent_bits)


@contextmanager
def within_memory(capacity: Capacity | None, micro_batches: MicroBatches) -> Iterator[None]:
    """Around a fit, on every rank. There is no `capacity` for a loader whose batches are unknown."""
    if capacity:
        rows = min(on_every_rank(capacity.checked_rows))  # under FSDP all must make equally many passes
        capacity.warn_if_tight(rows)
        if micro_batches.automatic:
            micro_batches.size = rows
            log.info(f"micro-batch: {rows:,} of a device's {capacity.share:,} sequences")
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cure = "lower train.micro_batch_size, the length of your loader's sequences, or the model's size"
        if capacity:
            cure = capacity.cure(min(micro_batches.size or rows, rows))
        raise UserError(f"out of memory: {cure}.") from error


def _decoder_parameters(c: FreeTransformerConfig) -> int:
    """A lower bound, from the sizes alone."""
    block = c.d_model * (2 * c.n_heads * c.head_size + 3 * c.d_ff)
    rank = c.embedding_rank
    return c.n_layers * block + (rank * (c.vocab_size + c.d_model) if rank else c.vocab_size * c.d_model)
