"""A run that SIGTERM stops and a new process resumes, beside an unbroken one."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from freetf.cli.output import quiet_lightning
from freetf.runs.folder import RunFolder
from freetf.runs.train import train

STEPS, STOP = 12, 6
SETTINGS = f"train.steps={STEPS} train.val_every={STEPS} train.val_tokens=1024 trainer.devices=1 logger=none"
SIZES = {
    "default": "data.max_tokens=200000 train.particle_tokens=256",  # what `freetf train` alone would run
    "toy": "model=free_tiny data=synthetic train.particles=0 train.sample_tokens=0",
}
# Nats. A GPU adds in no fixed order, so even two unbroken runs drift apart. A CPU repeats itself exactly.
GPU_TOLERANCE = 0.03


class Terminate(Callback):
    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == STOP - 1:
            os.kill(os.getpid(), signal.SIGTERM)


def stop_and_resume(size: str, folder: str) -> dict[str, str]:
    quiet_lightning()
    settings = [*SETTINGS.split(), *SIZES[size].split(), f"data.cache_dir={Path(folder, 'cache')}"]
    unbroken, broken = Path(folder, "unbroken"), Path(folder, "broken")
    train(settings, unbroken)
    stopped = train(settings, broken, callbacks=[Terminate()])
    if (stopped.step, stopped.signal) != (STOP, signal.SIGTERM):
        raise AssertionError(f"SIGTERM came in step {STOP}, and the run ended at step {stopped.step}")
    if code := subprocess.call([sys.executable, "-m", "freetf", "train", *settings, f"run_dir={broken}"]):
        raise AssertionError(f"the resumed job ended with status {code}")
    return {"note": compare(RunFolder(unbroken).metrics(), RunFolder(broken).metrics())}


def compare(unbroken: list[dict[str, Any]], resumed: list[dict[str, Any]]) -> str:
    """Describes how close the two runs' metrics are, or raises."""
    for key in ("step", "tokens", "train/lr"):
        if (wanted := [line[key] for line in unbroken]) != (found := [line[key] for line in resumed]):
            raise AssertionError(f"the resumed run's {key} is {found}, and the unbroken run's {wanted}")
    losses = [[line["train/loss"] for line in run] + [run[-1]["val/nll"]] for run in (unbroken, resumed)]
    print("the steps' losses, then val/nll", f"unbroken: {losses[0]}", f"resumed:  {losses[1]}", sep="\n")
    if any(line["train/skipped"] for line in unbroken + resumed):
        raise AssertionError("a step was not finite")
    gaps = torch.tensor(losses, dtype=torch.float64).diff(dim=0).abs()[0]
    note = f"losses differ by up to {gaps[:STOP].max():.1e} before the stop, {gaps[STOP:].max():.1e} after"
    if not gaps.max() <= GPU_TOLERANCE * torch.cuda.is_available():
        raise AssertionError(note)
    if not losses[1][-2] < losses[1][0]:
        raise AssertionError("the loss did not fall")
    return note
