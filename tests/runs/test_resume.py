import json
import re
import shutil

import pytest
import torch

from freetf.errors import UserError
from freetf.lightning.datamodule import CorpusDataModule
from freetf.runs.folder import RunFolder
from tests import hooks
from tests.jobs import (
    Job,
    assert_identical,
    assert_same_weights,
    column,
    contents,
    finish,
    history,
    launch,
    saved_steps,
    train,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_run_is_the_unbroken_one(job, run, unbroken, tmp_path, workers):
    arguments, batches = [*job, f"trainer.workers={workers}", "train.stop_at=5"], tmp_path / "batches"
    assert "Stopped at step 5" in launch(arguments, hooks=[hooks.record_batches(batches)]).succeeded()
    assert saved_steps(run) == [5] and not (run / "model").exists()
    launch(arguments, hooks=[hooks.record_batches(batches)]).succeeded()

    assert_identical(run, unbroken().run)
    assert column(run, "val/scored_tokens") == [7 * 16] * 2
    for step in range(1, 21):
        for name in ("tokens", "noise"):
            (found,), (wanted,) = (hooks.recorded_rows(f, step, name) for f in (batches, unbroken().batches))
            assert torch.equal(found, wanted)
    rows = [tuple(r) for s in range(1, 21) for r in hooks.recorded_rows(batches, s, "tokens")[0].tolist()]
    passes = [rows[start : start + 40] for start in (0, 40, 80)]
    assert len(set(rows)) == 40 and all(set(each) == set(rows) for each in passes)
    assert passes[0] != passes[1] != passes[2]


@pytest.mark.parametrize("variant", ["optimizer.name=muon", "train.freeze_first_half=true"])
def test_other_optimizer_states_resume_exactly(job, run, unbroken, variant):
    train(*job, variant, "train.stop_at=5")
    train(*job, variant)
    assert_identical(run, unbroken(variant).run)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (["model.d_ff=48", "seed=1"], r"seed \(0, now 1\); model\.d_ff \(32, now 48\)"),
        (["model.free_bits=2"], r"model\.free_bits"),
        (["optimizer.lr=1"], r"optimizer\.lr"),
        (["train.batch_size=4"], r"train\.batch_size"),
        (["data.max_tokens=320"], r"data\.max_tokens"),
        (["data.tokenizer=bpe", "data.vocab_size=260"], r"the tokenizer.* changed \(see data\.tokenizer"),
        (["train.steps=15"], r"has reached step 20"),
    ],
)
def test_a_different_run_is_refused(job, run, unbroken, changes, named):
    shutil.copytree(unbroken().run, run)
    before = contents(run)
    with pytest.raises(UserError, match=named):
        train(*job, *changes)
    assert contents(run) == before


def test_moved_data_resumes_and_edited_data_does_not(job, run, text_file, tmp_path):
    train(*job, "train.stop_at=2")
    moved = shutil.copy(text_file, tmp_path / "moved.txt")
    train(*job, f"data.path={moved}", "train.stop_at=3")
    assert column(run, "step") == [1, 2, 3]

    before = contents(run)
    moved.write_text("!" + text_file.read_text()[1:])
    with pytest.raises(UserError, match="the documents' texts"):
        train(*job, f"data.path={moved}")
    assert contents(run) == before


def test_a_resume_stops_at_a_damaged_cache_and_the_same_command_rebuilds_it(job, tmp_path):
    job = [*job, f"data.cache_dir={tmp_path}/cache"]
    train(*job, "train.stop_at=1")
    shard = max(tmp_path.glob("cache/*/shards/*/*.tokens"), key=lambda path: path.stat().st_size)
    shard.write_bytes(bytes(shard.stat().st_size))
    assert "Run the same command again" in launch([*job, "train.stop_at=2"]).error()
    assert "Stopped at step 2" in launch([*job, "train.stop_at=2"]).succeeded()


def test_a_folder_of_other_files_is_left_alone(job, run):
    run.mkdir()
    (run / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="not a run folder"):
        train(*job)
    assert contents(run) == {run / "config.yaml": b"mine"}


def test_raising_the_steps_goes_on_with_a_notice(job, run, unbroken):
    shutil.copytree(unbroken().run, run)
    assert "train.steps was 20 and is now 24" in launch([*job, "train.steps=24"]).succeeded()
    assert history(run)[:20] == history(unbroken().run)
    assert column(run, "step") == list(range(1, 25))
    assert json.loads((run / "summary.json").read_text())["step"] == 24
    assert_same_weights(run / "model", run / "checkpoints/step_000024")


@pytest.mark.parametrize(("ranks", "devices"), [(1, 1), (1, 2), (2, 2)])
def test_a_finished_run_is_not_trained_again(job, run, unbroken, ranks, devices):
    shutil.copytree(unbroken().run, run)
    shutil.rmtree(run / "model")  # as if it was killed after its last checkpoint
    output = launch([*job, f"trainer.devices={devices}"], ranks).succeeded()
    assert output.count("already finished") == 1
    assert RunFolder(run).metrics() == RunFolder(unbroken().run).metrics()
    assert_same_weights(run / "model", unbroken().run)


def test_a_run_whose_checkpoints_were_deleted_is_not_started_over(job, run, unbroken):
    shutil.copytree(unbroken().run, run)
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    with pytest.raises(UserError, match="no checkpoint left"):
        train(*job)
    assert contents(run) == before


def test_init_from_starts_a_new_run_that_outlives_its_origin(job, run, unbroken, tmp_path):
    origin = shutil.copytree(unbroken().run, tmp_path / "origin")
    arguments = [*job, f"init_from={origin}", "optimizer.lr=1e-30", "train.steps=2", "train.stop_at=1"]
    train(*arguments)
    shutil.rmtree(origin)
    train(*arguments)
    assert column(run, "step") == [1, 2]
    assert column(run, "val/nll") == pytest.approx(column(unbroken().run, "val/nll")[-1:], abs=1e-6)
    assert RunFolder(run).record()["id"] != RunFolder(unbroken().run).record()["id"]


def test_a_resume_holds_the_folder_while_it_prepares_its_data(job, run, monkeypatch):
    train(*job, "train.stop_at=1")
    setup, errors = CorpusDataModule.setup, []

    def start_a_second_job(self, stage):
        monkeypatch.setattr(CorpusDataModule, "setup", setup)
        errors.append(launch([*job, "train.stop_at=2"]).error())
        setup(self, stage)

    monkeypatch.setattr(CorpusDataModule, "setup", start_a_second_job)
    train(*job, "train.stop_at=2")
    assert "another job is running" in errors[0]


def test_a_live_job_holds_the_folder_and_a_dead_one_does_not(job, run, unbroken, tmp_path):
    reached = tmp_path / "reached"
    first = Job(["train", *job, "trainer.workers=1"], [hooks.pause(13, reached, tmp_path / "never")])
    try:
        while not (reached.exists() and saved_steps(run)):
            first.process.join(0.05)
            assert first.process.is_alive()
        before = contents(run)
        assert re.search("another job is running in .*run", launch(job, ranks=2).error())
        assert contents(run) == before
        first.process.kill()  # its loader worker lives on for a while
        assert column(run, "step")[-1] == 12
        assert "Resuming from" in launch(job).succeeded()
    finally:
        first.kill()
        finish(first)
    assert_identical(run, unbroken().run)
