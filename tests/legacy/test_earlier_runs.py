"""An earlier release's run is never begun again in silence, though defaults and folder names have changed."""

import re
import shutil
from pathlib import Path

import pytest
import yaml

from freetf.errors import UserError
from freetf.runs.folder import FORMAT_VERSION, RunFolder
from tests.jobs import column, contents, edit_json, names_in, train
from tests.test_stored_formats import FIXTURES, PAIRS, PAIRS_RUN

# The stored run's command, but for its rate, which stands in for a preset's that has changed since.
COMMAND = [*PAIRS.replace("optimizer.lr=0.02", "").split(), "data.path=pairs.jsonl", "data.seq_len=48"]
RUN = Path(PAIRS_RUN)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "unfinished_pairs_v2", tmp_path / "project"))


def advice(*command):
    """The `resume=RUN` that the command prints. It must change nothing."""
    before = contents(Path("runs"))
    with pytest.raises(UserError) as refusal:
        train(*command)
    assert contents(Path("runs")) == before
    return re.search(r"resume=[^\s,]+", str(refusal.value))[0]


@pytest.mark.parametrize("place", [[], [f"run_dir={RUN}"]], ids=["default folder", "run_dir"])
def test_the_old_command_prints_a_resume_that_keeps_the_stored_settings(place):
    assert advice(*COMMAND, *place, "optimizer=muon", "trainer.workers=0") == f"resume={RUN}"
    train(f"resume={RUN}")
    folder = RunFolder(RUN)
    assert folder.model_step() == 8 and folder.settings()["optimizer"]["lr"] == 0.02
    assert folder.record()["format_version"] == 1


@pytest.mark.parametrize("other", ["seed=1", "optimizer.lr=0.01", "optimizer=adamw", "train.steps=2"])
def test_another_command_starts_a_run_of_its_own(other):
    train(*COMMAND, other, "train.stop_at=1")
    assert len(names_in(Path("runs"))) == 3 and column(RUN, "step")[-1] == 4


def test_a_run_of_this_release_is_in_nobodys_way():
    edit_json(RUN / "run.json", format_version=FORMAT_VERSION)
    train(*COMMAND, "train.stop_at=1")
    assert len(names_in(Path("runs"))) == 3


@pytest.mark.parametrize(
    "place", [[], ["run_dir=runs/base-stdlib-abcdef"]], ids=["default folder", "run_dir"]
)
def test_a_tuning_run_on_the_default_data_is_named_in_the_refusal(place):
    run = RUN.rename("runs/base-stdlib-abcdef")
    stored = RunFolder(run).settings() | {"init_from": "base", "data": {"source": "stdlib"}}
    (run / "config.yaml").write_text(yaml.safe_dump(stored))
    assert advice("init_from=base", *place) == f"resume={run}"


SYNTHETIC = ["model=free_tiny", "data=synthetic", "optimizer=adamw", "train.steps=4"]


@pytest.mark.parametrize("version", [3, 4])
def test_a_run_of_each_version_resumes_and_is_found_by_a_later_release(version, monkeypatch):
    run = shutil.copytree(FIXTURES / f"unfinished_run_v{version}", Path("runs/free_tiny-synthetic-abcdef"))
    monkeypatch.setattr("freetf.legacy.default_folders.FORMAT_VERSION", version + 1)
    train(advice(*SYNTHETIC))
    assert column(run, "train/loss") == pytest.approx([4.47169, 4.19406, 3.81895, 3.98009], abs=1e-4)


def test_a_command_with_the_same_settings_keeps_its_earlier_folder_finished_or_not():
    command, before = [*COMMAND, "optimizer.lr=0.02"], names_in(Path("runs"))
    train(*command)
    assert RunFolder(RUN).is_finished()
    steps = column(RUN, "step")
    train(*command)
    assert names_in(Path("runs")) == before and column(RUN, "step") == steps


def test_a_finished_run_with_other_defaults_is_named_when_a_new_one_begins(caplog):
    train(f"resume={RUN}")
    train(*COMMAND, "train.stop_at=1")
    assert str(RUN) in caplog.text and len(names_in(Path("runs"))) == 3
