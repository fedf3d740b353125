import errno
import threading
import time

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from safetensors.torch import load_file

import freetf
from freetf.console import PROGRESS_FILE
from freetf.errors import UserError
from freetf.runs import checkpoints
from freetf.runs.checkpoints import RunCheckpoints, Snapshot
from freetf.weights.checkpoint import checkpoint_path, read_manifest, verify
from tests.jobs import PATIENCE, column, names_in, saved_steps


def after_step(step, action):
    return LambdaCallback(
        on_train_batch_end=lambda trainer, *_: trainer.global_step == step and action(trainer)
    )


@pytest.fixture
def disk(monkeypatch):
    """An event that each write waits for."""
    ready, write = threading.Event(), Snapshot.write
    monkeypatch.setattr(Snapshot, "write", lambda *args: ready.wait(PATIENCE) and write(*args))
    yield ready
    ready.set()


def test_training_goes_on_during_a_save_and_does_not_change_it(
    tiny, run, unbroken, disk, tmp_path, monkeypatch
):
    reference = unbroken().run  # first, since preparing the data is progress too
    monkeypatch.setenv(PROGRESS_FILE, str(progress := tmp_path / "progress"))
    seen = []

    def look(trainer):
        seen.append((saved_steps(run), progress.exists()))
        disk.set()

    freetf.train([*tiny, "train.stop_at=14"], run, callbacks=[after_step(14, look)])
    assert seen == [([], False)] and saved_steps(run) == [10, 14] and progress.read_text()
    ours, theirs = (read_manifest(checkpoint_path(folder, 10)) for folder in (run, reference))
    assert ours["files"] == theirs["files"] and ours["state"]["tokens"] == theirs["state"]["tokens"]


def test_no_thread_outlives_its_save():
    """It would keep a team of OpenMP threads, which slows every later step."""
    thread = checkpoints._in_background(threading.current_thread).result()
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_an_error_waits_for_the_save_before_it(tiny, run, disk):
    def fail(trainer):
        threading.Timer(0.2, disk.set).start()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        freetf.train([*tiny, "train.checkpoint_every=2"], run, callbacks=[after_step(3, fail)])
    verify(checkpoint_path(run, 2))


def test_a_failed_save_ends_the_run_before_the_next_is_due(tiny, run, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def let_it_fail(trainer):
        (keeper,) = (callback for callback in trainer.callbacks if isinstance(callback, RunCheckpoints))
        while not keeper.writer.has_failed():
            time.sleep(0.01)

    monkeypatch.setattr(Snapshot, "write", full)
    with pytest.raises(UserError, match=f"cannot write {checkpoint_path(run, 4)}: No space"):
        freetf.train([*tiny, "train.checkpoint_every=4"], run, callbacks=[after_step(5, let_it_fail)])
    assert column(run, "step")[-1] <= 6 and names_in(run / "checkpoints") == []


def test_replicas_share_the_writing_evenly(unbroken):
    shards = list(checkpoint_path(unbroken("trainer=ddp", ranks=2).run, 10).glob("*/shard-*"))

    def numbers(paths):
        return sum(tensor.numel() for path in paths for tensor in load_file(path).values())

    first, second = (numbers(path for path in shards if f"shard-0000{rank}" in path.name) for rank in (1, 2))
    assert first + second == numbers(checkpoint_path(unbroken().run, 10).glob("*/shard-*"))
    assert first == pytest.approx(second, rel=0.01)
