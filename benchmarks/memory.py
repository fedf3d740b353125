"""`python -m benchmarks.memory`: dry_run's estimate beside the measured peak of tensors in a real run."""

import logging
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measure import CUDA, peak_tensor_memory
from freetf.cli.output import print_table, quiet_lightning
from freetf.runs.memory import estimate_memory
from freetf.runs.settings import as_settings
from freetf.runs.spec import make_spec
from freetf.runs.train import train

SHORT = ["logger=none", "train.steps=2", "train.val_tokens=256", "train.sample_tokens=0", "trainer.devices=1"]
CASES = [
    "model=free_small",
    "model=free_small optimizer=adamw train.micro_batch_size=2",
    "model=free_small model.latent_groups=1 trainer.activation_checkpointing=true",
]

if __name__ == "__main__":
    quiet_lightning()
    logging.getLogger("freetf").setLevel(logging.ERROR)
    rows = []
    for case in CASES:
        settings = as_settings([*case.split(), *SHORT])
        estimate = sum(estimate_memory(make_spec(settings).model, settings, 1, 1, CUDA).values())
        with tempfile.TemporaryDirectory() as folder:
            measured = peak_tensor_memory(partial(train, settings, Path(folder)))
        rows.append([case, f"{estimate / 1e6:,.0f} MB", f"{measured / 1e6:,.0f} MB"])
    print_table("Peak memory in tensors", ["run", "estimated", "measured"], rows)
