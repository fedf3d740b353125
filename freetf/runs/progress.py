"""A bar on a terminal, and a line now and then in a log file."""

import time
from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer
from rich import get_console
from rich.progress import BarColumn, Progress, TextColumn

from freetf.lightning.callbacks import StepCallback
from freetf.lightning.module import FreeTransformerModule

LINE_EVERY = 20  # seconds


class ProgressDisplay(StepCallback):
    """Lightning's own bar would count from the last resume."""

    def __init__(self) -> None:
        self.console = get_console()
        columns = BarColumn(bar_width=14), TextColumn("{task.description}", markup=False)
        self.bar = Progress(
            *columns, refresh_per_second=2, transient=True, disable=not self.console.is_terminal
        )
        self.printed = -float(LINE_EVERY)
        self.first: tuple[int, float] | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.task = self.bar.add_task(
            "starting", total=module.settings.train.steps, completed=module.state.step
        )
        self.bar.start()

    def after_step(self, module: FreeTransformerModule) -> None:
        record, steps, now = module.record, module.settings.train.steps, time.monotonic()
        step = record["step"]
        self.first = self.first or (step, now)  # the first step may have compiled, so the pace leaves it out
        left = "?"
        if step > self.first[0]:
            left = str(
                timedelta(seconds=round((now - self.first[1]) / (step - self.first[0]) * (steps - step)))
            )
        text = (
            f"{step}/{steps}  loss {record['train/loss']:.3f}  KL {record['train/kl_bits']:.2f} bits  "
            f"{record['train/tokens_per_s']:,.0f} tokens/s  {left} left"
        )
        self.bar.update(self.task, completed=step, description=text)
        if self.bar.disable and now - self.printed >= LINE_EVERY:
            self.printed = now
            self.console.out(f"step {text}", highlight=False)
        if "val/nll" in record:
            figures = "  ".join(
                f"{n} {record[f'val/{n}']:.3f}" for n in ("nll", "bits_per_byte", "latent_gain")
            )
            self.console.out(f"step {step}  held out: {figures}", highlight=False)

    def on_train_end(self, *_: Any) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
