"""`python -m benchmarks.mode_cost [KEY=VALUE ...]`: a step of `experiment=modes` beside its baseline's.

Both take turns on the same batches, with the decoder training. The default data is plain text, in which
every token is scored: the dearest case for modes.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

import freetf
from freetf.cli.output import print_table, quiet_lightning

TEXT = Path(__file__).parents[1] / "docs" / "model.md"
SETTINGS = """
experiment=modes data=files train.tokens=null train.steps=5 train.codes_first=0
train.val_tokens=512 logger=none
"""
CASES, TURNS = {"baseline": "model.latent_bits=0", "4 codes": "model.latent_bits=2"}, 2


class StepTimes(Callback):
    """Appends the seconds of each step but the first to a list."""

    def __init__(self, seconds: list[float]) -> None:
        self.seconds = seconds

    def on_train_batch_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step > 1:
            self.seconds.append(time.perf_counter() - self.start)


if __name__ == "__main__":
    quiet_lightning()
    seconds: dict[str, list[float]] = {name: [] for name in CASES}
    for name in list(CASES) * TURNS:
        with tempfile.TemporaryDirectory() as folder:
            settings = [*SETTINGS.split(), f"data.path={TEXT}", CASES[name], *sys.argv[1:]]
            freetf.train(settings, folder, callbacks=[StepTimes(seconds[name])])
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    rows = [[name, f"{s:.2f} s", f"{s / medians['baseline']:.2f}"] for name, s in medians.items()]
    print_table("A step of experiment=modes", ["model", "median", "ratio"], rows)
