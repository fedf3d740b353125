"""A step's micro-batches, which may shrink when the memory runs out."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from freetf.inference.batches import split_rows
from freetf.memory import is_out_of_memory

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class MicroBatches:
    size: int | None  # rows in a pass; None for a batch's all
    automatic: bool
    # Whether the work has begun an exchange with other ranks. They would take a second try's for its rest.
    committed: bool = False

    def run(self, work: Callable[[list[dict[str, Any]]], T], batch: dict[str, Any], sharded: bool) -> T:
        """`work` on the parts of `batch`. If automatic, it starts again with halves when the memory runs out.

        A `sharded` model exchanges its weights in every pass, so it never starts again.
        """
        while True:
            parts, self.committed = split_rows(batch, self.size), sharded
            rows = len(parts[0]["tokens"])
            try:
                return work(parts)
            except (MemoryError, RuntimeError) as error:
                if self.committed or not (self.automatic and rows > 1 and is_out_of_memory(error)):
                    raise
            gc.collect()  # only now, since the error's traceback held the activations
            self.size = -(-rows // 2)
            log.warning(f"out of memory with {rows} sequences in a pass: going on with {self.size}.")
