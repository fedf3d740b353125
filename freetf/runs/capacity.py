"""Whether a run fits its devices' memory, with what micro-batch, and what to lower if it does not."""

import logging
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from freetf.errors import UserError
from freetf.lightning.micro_batches import MicroBatches
from freetf.memory import device_memory, is_out_of_memory
from freetf.model.config import FreeTransformerConfig
from freetf.runs.estimate import estimate_memory
from freetf.runs.launch import Cluster, on_every_rank
from freetf.runs.spec import RunSpec
from freetf.settings import RunConfig

log = logging.getLogger(__name__)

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
