"""`python -m benchmarks.lora [MODEL]`: the peak in tensors of a fine-tune, with LoRA and with nothing frozen.

Each is a whole run of two steps, from reading the model to writing `model/`.
"""

import logging
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measure import peak_tensor_memory
from freetf.cli.output import print_table, quiet_lightning
from freetf.runs.train import train

SETTINGS = """
model.latent_bits=4 data=files data.seq_len=64 train.batch_size=2 train.steps=2 train.val_tokens=128
train.sample_tokens=0 train.particles=0 logger=none trainer.devices=1
"""
TEXT = Path(__file__).parents[1] / "README.md"
CASES = {"nothing frozen": [], "LoRA of rank 8": ["train.lora_rank=8"]}

if __name__ == "__main__":
    quiet_lightning()
    logging.getLogger("freetf").setLevel(logging.ERROR)
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
    rows, peaks = [], []
    for case, keys in CASES.items():
        settings = [*SETTINGS.split(), f"init_from={name}", f"data.path={TEXT}", *keys]
        with tempfile.TemporaryDirectory() as folder:
            peaks.append(peak_tensor_memory(partial(train, settings, Path(folder))))
            stored = sum(file.stat().st_size for file in Path(folder).glob("checkpoints/*/*/*"))
        sizes = [f"{size / 1e6:,.0f} MB" for size in (stored, peaks[-1])]
        rows.append([case, *sizes, f"{peaks[-1] / peaks[0]:.2f}"])
    print_table(f"Peak memory in tensors, {name}", ["run", "checkpoint", "peak", "share"], rows)
