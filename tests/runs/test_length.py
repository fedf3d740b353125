import logging
import re
from types import SimpleNamespace

import pytest

import freetf
from freetf.config.identity import settings_hash
from freetf.config.schema import OptimizerConfig, TrainConfig
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError
from freetf.lightning.optimizers import lr_factor
from freetf.runs.folder import RunFolder
from freetf.runs.settings import as_settings, read_command
from freetf.runs.spec import count_steps, make_spec
from tests.jobs import assert_identical, saved_steps, train

pytestmark = pytest.mark.slow

QUICK = ["train.particles=0", "train.sample_tokens=0"]


@pytest.mark.parametrize(
    ("command", "steps"),
    [
        ("experiment=synthetic train.epochs=2", 9),  # over a preset's steps, and rounded up
        ("experiment=synthetic train.tokens=2.4e3", 10),
        ("train.epochs=0.07 train.batch_size=1", 7),
        ("train.epochs=2 train.steps=5", 5),
        ("train.steps=5 train.tokens=1 train.epochs=2", 25),
        ("train.tokens=160 train.epochs=null", 2),
    ],
)
def test_the_last_length_that_is_named_holds(command, steps):
    assert count_steps(as_settings(command).train, seq_len=10, windows=100) == steps


@pytest.mark.parametrize(
    ("command", "windows", "steps"),
    [
        ("", 12000, 1100),
        ("", None, 1100),
        ("", 1200, 600),
        ("", 50, 300),
        ("train.steps=1100", 1200, 1100),
        ("train.epochs=10", 1200, 1500),
        ("experiment=longer", 1200, 5000),
    ],
)
def test_only_the_default_length_is_cut_on_little_data(tmp_path, command, windows, steps):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/longer.yaml").write_text("# @package _global_\ntrain:\n  steps: 5000\n")
    corpus = SimpleNamespace(seq_len=256, tokenizer=byte_tokenizer(), eos_id=0, train_windows=windows)
    settled = make_spec(as_settings([f"--config-dir={tmp_path}", *command.split()])).settled(corpus)
    assert (settled.settings.train.steps, settled.settings.train.max_epochs) == (steps, None)


def test_a_run_that_may_be_cut_has_a_folder_of_its_own():
    assert settings_hash(as_settings("")) != settings_hash(as_settings("train.steps=1100"))


def test_only_a_preset_sets_the_cut():
    with pytest.raises(UserError, match=r"give train\.epochs"):
        as_settings("experiment=fineweb_124m train.max_epochs=1")
    assert as_settings("train.max_epochs=null").train.max_epochs is None


def test_lengths_that_cannot_be_counted_are_refused():
    assert "both give the run's length" in TrainConfig(epochs=1, tokens=100).problems()[0]
    with pytest.raises(UserError, match=r"lower train\.epochs"):
        count_steps(TrainConfig(epochs=1e308), 10, 100)
    with pytest.raises(UserError, match="endless"):
        count_steps(TrainConfig(epochs=1), 10, None)
    with pytest.raises(UserError, match="schedule=constant"):
        as_settings("model=free_tiny optimizer.decay_steps=5")


def test_each_length_has_a_default_folder_of_its_own():
    commands = ([], ["train.epochs=1"], ["train.epochs=2"], ["train.tokens=1"], ["optimizer.warmup_steps=0"])
    folders = [read_command(command)[1] for command in commands]
    assert len(set(folders)) == len(commands)
    assert read_command(["train.steps=7", "train.epochs=1"])[1] == folders[1]


def test_warmup_and_decay_in_steps_do_not_follow_the_length():
    config = OptimizerConfig(schedule="constant", final_lr=0, warmup_steps=2, decay_steps=4)
    for steps in (10, 1000):
        rates = [lr_factor(config, step, steps) for step in range(1, steps + 1)]
        assert rates == [0.5, *[1] * (steps - 5), 0.75, 0.5, 0.25, 0]
    assert lr_factor(OptimizerConfig(schedule="constant", warmup_steps=0), 1, 1000) == 1
    assert as_settings("optimizer.warmup_steps=3 optimizer.warmup=0.5").optimizer.warmup_length(100) == 50


def test_a_run_in_epochs_is_the_run_of_its_steps_and_resumes(unbroken, job, run, capsys, caplog):
    caplog.set_level(logging.INFO, "freetf")
    train(*job, "train.steps=3", "train.epochs=3", "train.stop_at=7")
    assert "at step 7 of 20" in capsys.readouterr().out
    assert "length: 20 steps, 1,920 tokens, 3.00 passes over the data" in caplog.text
    assert RunFolder(run).settings()["train"]["steps"] == 20
    train(*job, "train.tokens=1920", *QUICK[:1])
    assert_identical(run, unbroken().run)
    assert freetf.train([*job, *QUICK, "train.epochs=3.2"], run).step == 22
    stored = ["--config", str(run / "config.yaml")]
    assert as_settings(stored).train.epochs == 3.2
    assert as_settings([*stored, "train.steps=30"]).train.length_key == "train.steps"


def test_milestones_outlast_a_job_that_does_not_ask_for_them(job, run):
    keys = [*job, *QUICK, "train.keep_checkpoints=1", "train.val_every=100", "train.checkpoint_every=100"]
    train(*keys, "train.stop_at=3")
    train(*keys, "train.stop_at=7", "train.milestone_every=3")
    assert saved_steps(run) == [3, 6, 7]
    train(*keys, "train.steps=10")
    assert saved_steps(run) == [3, 6, 10]


def test_a_dry_run_counts_epochs_from_the_data_or_from_its_budget(tiny, capsys):
    train(*tiny, "train.epochs=3", "data.path=missing", "dry_run=true")
    assert re.search(r"max_tokens +20\b", capsys.readouterr().out)
    train(*tiny, "train.epochs=3", "data.max_tokens=null", "dry_run=true")
    spec = make_spec(as_settings([*tiny, "train.epochs=3", "data.max_tokens=null"]))
    assert re.search(rf"steps +{-(-spec.prepare_data().train_windows // 2)}\b", capsys.readouterr().out)
