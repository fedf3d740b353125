"""`python -m benchmarks.saving [KEY=VALUE ...]`: how long a save holds up a model of 100M parameters.

It needs only `freetf.train`, so it also measures another commit: PYTHONPATH=CHECKOUT python -P THIS_FILE.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

import freetf
from freetf.cli.output import print_table, quiet_lightning
from freetf.process import keep_freed_memory

SAVES, EVERY = 3, 7
SETTINGS = f"""
data=synthetic model=free_tiny model.d_model=1024 model.n_layers=7 model.n_heads=16 model.n_kv_heads=16
model.d_ff=2816 optimizer=adamw optimizer.name=adamw train.batch_size=1 train.sample_tokens=0 logger=none
train.steps=1000 train.val_every=1000 train.checkpoint_every={EVERY} train.stop_at={(SAVES + 1) * EVERY}
train.keep_checkpoints=1
"""


class Clock(Callback):
    """A callback of the user's comes after the run's own, so a save falls between its end and its start."""

    def __init__(self) -> None:
        self.starts: list[float] = []
        self.ends: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.starts.append(time.perf_counter())

    def on_train_batch_end(self, *_: Any) -> None:
        self.ends.append(time.perf_counter())

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.on_train_batch_start()
        self.first_rank, self.parameters = trainer.is_global_zero, sum(p.numel() for p in module.parameters())


def main() -> None:
    quiet_lightning()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        freetf.train([*SETTINGS.split(), *sys.argv[1:]], Path(folder, "run"), callbacks=[clock := Clock()])
    if not clock.first_rank:
        return
    gaps = [start - end for start, end in zip(clock.starts[1:], clock.ends, strict=True)]
    first, *later, last = gaps[EVERY - 1 :: EVERY]
    steps = [end - start for start, end in zip(clock.starts, clock.ends, strict=False)]
    # By the last two steps before a save, the work in the background is over.
    quiet = statistics.median(steps[EVERY - 2 :: EVERY] + steps[EVERY - 1 :: EVERY])
    slowed = [sum(steps[at : at + EVERY]) - EVERY * quiet for at in range(EVERY, len(steps), EVERY)]
    rows = {
        "a step": [quiet],
        "the pause at the first save": [first],
        "the pause at a later save": later,
        "added to the steps after a save": slowed,
        "the last save, which is awaited": [last],
    }
    print_table(
        f"Saving {clock.parameters:,} parameters, with {Path(freetf.__file__).parent}",
        ["", "seconds", "range"],
        [
            [k, f"{statistics.median(v):.2f}", f"{min(v):.2f} to {max(v):.2f}" * (len(v) > 1)]
            for k, v in rows.items()
        ],
    )


if __name__ == "__main__":
    main()
