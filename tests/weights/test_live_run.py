"""Reading a run that is not finished, and whose job may delete checkpoints at any time."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

import freetf
from freetf.cli import evaluation, export, generate
from freetf.errors import UserError
from freetf.runs.checkpoints import prune
from freetf.weights import checkpoint, loading, locating, tensors
from freetf.weights.loading import open_weights
from freetf.weights.tensors import read_all

FIXTURES = Path(__file__).parents[1] / "fixtures"
READERS = {
    "load": lambda run: freetf.load(run),
    "export": lambda run: export.run([str(run), f"{run}-out"]),
    "generate": lambda run: generate.run([str(run), "--prompt=K>", "--max-new-tokens=2", "--device=cpu"]),
    "eval": lambda run: evaluation.run([str(run), "trainer.accelerator=cpu"]),
}


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURES / "unfinished_run_v1", tmp_path / "run")


def save_and_prune(run):
    """What a job that keeps one checkpoint does at each save."""
    step, newest = list(checkpoint.list_checkpoints(run).items())[-1]
    shutil.copytree(newest, checkpoint.checkpoint_path(run, step + 1))
    prune(run, 1, ())


@pytest.mark.parametrize("reader", READERS)
def test_a_job_spares_the_checkpoint_that_is_being_read(run, monkeypatch, caplog, reader):
    fill = tensors.fill_tensors
    monkeypatch.setattr(tensors, "fill_tensors", lambda *given: (save_and_prune(run), fill(*given)))
    READERS[reader](run)
    assert not caplog.text and min(checkpoint.list_checkpoints(run)) == 4
    prune(run, 1, ())
    assert len(checkpoint.list_checkpoints(run)) == 1


@pytest.mark.parametrize("moment", [0, 1])
def test_a_checkpoint_that_goes_before_it_is_held_gives_way_to_a_newer_one(run, monkeypatch, caplog, moment):
    held, calls = checkpoint.held, []

    def late(folder, exclusive=False):
        calls.append(folder)
        if len(calls) == moment + 1:
            save_and_prune(run)
        return held(folder, exclusive)

    monkeypatch.setattr(checkpoint, "held", late)
    with locating.holding(run) as source:
        assert source.name == "step_000005" and not caplog.text


def test_a_deletion_that_no_lock_prevents_is_explained(run):
    weights = open_weights(locating.resolve(run))
    save_and_prune(run)
    with pytest.raises(UserError, match="step_000004 was deleted while it was read"):
        read_all(weights)


@pytest.mark.parametrize("reader", READERS)
def test_the_weights_are_verified_once_and_the_optimizers_state_is_not_read(run, monkeypatch, reader):
    reads, opened = Counter(), Path.open

    def counted(path, *args, **kwargs):
        if path.suffix == ".safetensors":
            reads[path.parent.name] += 1
        return opened(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", counted)
    READERS[reader](run)
    assert (reads["weights"], reads["optimizer"]) == (1, 0)


def test_weights_that_are_damaged_after_a_load_are_passed_over(run, caplog):
    loading.load(run)
    (shard,) = run.glob("checkpoints/step_000004/weights/*")
    shard.write_bytes(shard.read_bytes()[:-4] + b"flip")
    assert locating.resolve(run).name == "step_000003" and "damaged" in caplog.text
