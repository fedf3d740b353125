"""The memory that a run needs, and the micro-batch with which it fits its devices."""

import logging
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from freetf.config.schema import RunConfig
from freetf.devices import device_memory, is_out_of_memory
from freetf.distributed import on_every_rank
from freetf.errors import UserError
from freetf.lightning.module import MicroBatches
from freetf.model.config import FreeTransformerConfig
from freetf.runs.cluster import Cluster
from freetf.runs.memory import estimate_memory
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
