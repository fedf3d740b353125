import html
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from freetf.lightning.loggers import open_dashboard
from freetf.runs.folder import RunFolder, read_state
from freetf.settings import LoggerConfig
from freetf.weights.checkpoint import checkpoint_path
from tests.training.jobs import assert_identical, column, launch, train

KEY = "0" * 40


def wandb_history(folder):
    command = [sys.executable, "-m", "wandb", "leet", "history", "--keys=step,train/loss,val/nll", folder]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_wandb_holds_a_resumed_runs_figures_and_sample_under_one_id(job, run, unbroken):
    for _ in range(2):
        launch([*job, "logger=wandb", "train.stop_at=5"]).succeeded()
    parts = [wandb_history(folder) for folder in sorted(run.glob("wandb/offline-run-*"))]
    assert [part["run_id"] for part in parts] == [RunFolder(run).record()["id"]] * 2
    rows = [row for part in parts for row in part["rows"]]
    for key in ("step", "train/loss", "val/nll"):
        assert [row[key] for row in rows if key in row] == column(run, key)
    sample = html.escape(read_state(checkpoint_path(run, 20)).sample)
    assert sample and any(sample in page.read_bytes().decode() for page in run.glob("wandb/off*/**/*.html"))
    assert_identical(run, unbroken().run)


@pytest.fixture
def fake_wandb(monkeypatch, tmp_path):
    """Stands in for `wandb.init`, on a machine with no key, so that nothing can go online."""
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    settings = SimpleNamespace(mode="online", base_url="https://wandb.example")
    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=settings))
    monkeypatch.setattr(wandb, "init", init := mock.MagicMock())
    return SimpleNamespace(init=init, settings=settings)


def modes_tried(fake, folder):
    with open_dashboard(LoggerConfig(), folder, "abc", {}) as dashboard:
        assert not dashboard.broken
    modes = [call.kwargs["mode"] for call in fake.init.call_args_list]
    fake.init.reset_mock()
    return modes


def test_wandb_goes_online_only_with_a_key(fake_wandb, tmp_path, monkeypatch):
    assert modes_tried(fake_wandb, tmp_path) == ["offline"]  # online, wandb would ask for one
    (tmp_path / "netrc").write_text(f"machine other.example login user password {KEY}\n")
    assert modes_tried(fake_wandb, tmp_path) == ["offline"]
    (tmp_path / "netrc").write_text(f"machine wandb.example login user password {KEY}\n")
    assert modes_tried(fake_wandb, tmp_path) == ["online"]
    (tmp_path / "netrc").unlink()
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    assert modes_tried(fake_wandb, tmp_path) == ["online"]
    fake_wandb.settings.mode = "offline"
    assert modes_tried(fake_wandb, tmp_path) == ["offline"]


def test_wandb_out_of_reach_falls_back_to_offline(fake_wandb, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    fake_wandb.init.side_effect = [wandb.errors.CommError("no route"), mock.MagicMock()]
    assert modes_tried(fake_wandb, tmp_path) == ["online", "offline"]


def test_a_dashboard_that_fails_does_not_end_the_run(fake_wandb, job, run):
    fake_wandb.init.return_value.log.side_effect = OSError("broken")
    train(*job, "logger=wandb", "train.steps=3")
    assert column(run, "step") == [1, 2, 3]
    assert fake_wandb.init.return_value.log.call_count == 1


def test_tensorboard_shows_each_step_once_after_a_kill(job, run):
    arguments = [*job, "logger=tensorboard"]
    launch(arguments).succeeded()
    shutil.rmtree(checkpoint_path(run, 20))  # as if it was killed before that save
    launch(arguments).succeeded()
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert len(list((run / "tensorboard").iterdir())) == 2
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 21))
    for key in ("train/loss", "val/nll"):
        assert [event.value for event in events.Scalars(key)] == pytest.approx(column(run, key))
    text = events.Tensors("sample/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert text.split() == read_state(checkpoint_path(run, 20)).sample.split()
