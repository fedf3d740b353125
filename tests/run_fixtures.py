"""Fixtures for the tests that train: the settings of a tiny run, and its unbroken twin."""

import random
import string
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests import hooks
from tests.jobs import launch

# 20 steps of 6 are three passes over the 40 training windows; 7 windows are validated.
SETTINGS = """
data=files data.tokenizer=bytes data.seq_len=16 data.max_tokens=640 data.val_fraction=0.2
model=free_tiny model.d_model=16 model.n_layers=2 model.n_heads=2 model.n_kv_heads=1 model.d_ff=32
model.embedding_rank=8 model.tie_embeddings=true model.latent_bits=4 model.latent_groups=2
model.free_bits=0.1 optimizer.name=adamw optimizer.lr=3e-3 optimizer.schedule=cosine
train.steps=20 train.batch_size=6 train.micro_batch_size=2 train.val_every=10 train.val_tokens=112
train.checkpoint_every=10 train.sample_tokens=4 trainer.accelerator=cpu logger=none
"""


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "letters.txt"
    path.write_text("".join(random.Random(0).choices(string.ascii_lowercase, k=1500)))
    return path


@pytest.fixture(scope="session")
def tiny(text_file):
    """The overrides of a run that takes about a second."""
    return [*SETTINGS.split(), f"data.path={text_file}"]


@dataclass
class Reference:
    run: Path
    batches: Path


@pytest.fixture(scope="session")
def unbroken(tiny, tmp_path_factory):
    """Gives the finished run with these further overrides, which is made only once. Leave it as it is."""
    made = {}

    def get(*overrides, ranks=1):
        if (overrides, ranks) not in made:
            folder = tmp_path_factory.mktemp("unbroken")
            arguments = [*tiny, *overrides, f"run_dir={folder / 'run'}"]
            launch(arguments, ranks, [hooks.record_batches(folder / "batches")]).succeeded()
            made[overrides, ranks] = Reference(folder / "run", folder / "batches")
        return made[overrides, ranks]

    return get


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def job(tiny, run):
    return [*tiny, f"run_dir={run}"]
