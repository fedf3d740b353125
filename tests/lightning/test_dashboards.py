import html
import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import wandb
import yaml
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import freetf
from freetf.cli import evaluation
from freetf.config.schema import LoggerConfig
from freetf.lightning.loggers import open_dashboard
from freetf.runs.folder import RunFolder, read_state
from freetf.weights.checkpoint import checkpoint_path
from tests.jobs import assert_identical, column, launch, train
from tests.lightning.wandb_server import WandbServer

pytestmark = pytest.mark.slow

KEY = "0" * 40


def wandb_history(folder):
    command = [sys.executable, "-m", "wandb", "leet", "history", "--keys=step,train/loss,val/nll", folder]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_wandb_holds_a_resumed_runs_figures_and_sample_under_one_id(job, run, unbroken):
    for _ in range(2):
        launch([*job, "logger=wandb", "logger.samples=true", "train.stop_at=5"]).succeeded()
    parts = [wandb_history(folder) for folder in sorted(run.glob("wandb/offline-run-*"))]
    assert [part["run_id"] for part in parts] == [RunFolder(run).record()["id"]] * 2
    rows = [row for part in parts for row in part["rows"]]
    assert [row["step"] for row in rows] == [*column(run, "step"), 20]  # the last row has val/pf_nll
    for key in ("train/loss", "val/nll"):
        assert [row[key] for row in rows if key in row] == column(run, key)
    sample = html.escape(read_state(checkpoint_path(run, 20)).sample)
    assert sample and any(sample in page.read_bytes().decode() for page in run.glob("wandb/off*/**/*.html"))
    assert_identical(run, unbroken().run)


@pytest.fixture
def server(monkeypatch, tmp_path):
    """The real client, online, with a key, and a home folder and a server of its own."""
    wandb.teardown()
    for name in [name for name in os.environ if name.startswith("WANDB_") or name == "NETRC"]:
        monkeypatch.delenv(name)
    with WandbServer() as server:
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{server.host}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        yield server
        wandb.teardown()
        server.shutdown()


def log_steps(folder, *steps, **keys):
    with open_dashboard(LoggerConfig(**{"online": True} | keys), folder, "abc", {}) as dashboard:
        for step in steps:
            dashboard.log_metrics({"train/loss": 1 / step}, step)
        assert not dashboard.broken
    return dashboard


def test_wandb_goes_online_only_with_a_key_and_says_which(server, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("WANDB_API_KEY")
    caplog.set_level("INFO", "freetf")
    netrc = tmp_path / ".netrc"
    netrc.write_text(f"machine other.example login user password {KEY}\n")
    assert log_steps(tmp_path, 1).url is None and not server.run  # online, wandb would ask for one
    assert "wandb: offline, since it has no key" in caplog.text
    netrc.write_text(f"machine {server.host} login user password {KEY}\n")
    netrc.chmod(0o640)  # which Python's own parser refuses
    url = log_steps(tmp_path, 1, 2).url
    assert url.endswith("/team/freetf/runs/abc") and f"wandb: online, at {url}" in caplog.text
    assert [row["step"] for row in server.rows()] == [1, 2] and server.exit_code == 0


def test_a_key_alone_sends_nothing_at_a_start_a_resume_or_an_evaluation(server, job, run):
    train(*(word for word in job if word != "logger=none"), "train.steps=2", "train.stop_at=1")
    stored = RunFolder(run).settings()
    (run / "config.yaml").write_text(
        yaml.safe_dump(stored | {"logger": {"name": "wandb"}})
    )  # as releases did
    train(f"resume={run}")
    evaluation.run([str(run), "all_checkpoints=true", "trainer.accelerator=cpu"])
    assert server.requests == 0 and list(run.glob("wandb/offline-run-*"))


@pytest.mark.parametrize("asked", [False, True])
def test_text_reaches_wandb_and_mlflow_only_on_request(tiny, run, asked):
    own = [mock.MagicMock(spec=kind) for kind in (WandbLogger, MLFlowLogger)]
    keys = ["logger=wandb", f"logger.samples={asked}", "train.steps=2", "train.particles=0"]
    assert freetf.train([*tiny, *keys], run, loggers=own).sample
    assert bool(list(run.glob("wandb/**/*.html"))) == asked
    assert any("sample" in str(call) for call in own[0].log_metrics.call_args_list) == asked
    assert own[1].experiment.log_text.called == asked


@pytest.mark.parametrize(("name", "value"), [("WANDB_MODE", "online"), ("WANDB_SWEEP_ID", "sweep")])
def test_wandbs_own_variables_ask_to_go_online(server, tmp_path, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert log_steps(tmp_path, 1, online=False).url and server.rows()


def test_an_online_run_stays_so_at_a_resume(server, job, run):
    train(*job, "logger=wandb", "train.steps=2", "train.stop_at=1")
    train(f"resume={run}")
    assert {row["step"] for row in server.rows()} == {1, 2}


@pytest.mark.parametrize("status", [401, 503])
def test_wandb_out_of_reach_falls_back_to_offline(server, tmp_path, monkeypatch, caplog, status):
    server.status = status
    for name in ("WANDB_INIT_TIMEOUT", "WANDB_FINISH_TIMEOUT", "WANDB_HTTP_TIMEOUT"):
        monkeypatch.setenv(name, "2")
    log_steps(tmp_path, 1, 2)
    assert "logging offline" in caplog.text and "dashboard failed" not in caplog.text
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    assert [row["step"] for row in wandb_history(folder)["rows"]] == [1, 2]


def test_syncing_a_resumed_offline_run_keeps_its_earlier_history(server, tmp_path):
    with mock.patch.dict(os.environ, WANDB_MODE="offline"):
        log_steps(tmp_path, 1, 2, 3)
        log_steps(tmp_path, 4, 5)
    assert not server.run
    for folder in sorted(tmp_path.glob("wandb/offline-run-*")):
        command = [sys.executable, "-m", "wandb", "sync", folder]
        subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)  # it logs to ./wandb
    assert [row["step"] for row in server.rows()] == [1, 2, 3, 4, 5]


def test_an_outage_does_not_hold_up_the_end(server, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("freetf.lightning.loggers.FINISH_SECONDS", 1)
    with open_dashboard(LoggerConfig(online=True), tmp_path, "abc", {}) as dashboard:
        server.status = 503
        dashboard.log_metrics({"train/loss": 1.0}, 1)
    (folder,) = tmp_path.glob("wandb/run-*")
    assert f"`wandb sync` on {folder}" in caplog.text and not server.rows()
    assert [row["step"] for row in wandb_history(folder)["rows"]] == [1]


def test_a_crash_is_reported_as_one(server, tmp_path):
    with pytest.raises(ZeroDivisionError):
        log_steps(tmp_path, 1, 0)
    assert server.exit_code == 1


def test_keys_outrank_wandbs_variables_and_those_the_defaults(server, tmp_path, monkeypatch):
    def shown(**keys):
        server.run.clear()
        log_steps(tmp_path, **keys)
        names = ("name", "project", "displayName", "tags", "groupName", "notes")
        return [server.run.get(name) or None for name in names]

    assert shown() == ["abc", "freetf", tmp_path.name, None, None, None]
    wandb.teardown()
    variables = {"RUN_ID": "i", "PROJECT": "p", "NAME": "n", "TAGS": "a,b", "RUN_GROUP": "g", "NOTES": "o"}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert shown() == ["i", "p", "n", ["a", "b"], "g", "o"]
    keys = {"project": "P", "run_name": "N", "tags": ["C"], "group": "G", "notes": "O"}
    assert shown(**keys) == ["i", "P", "N", ["C"], "G", "O"]


def test_a_run_keeps_the_id_that_a_sweep_agent_gave_it(job, run, monkeypatch):
    with monkeypatch.context() as agent:
        agent.setenv("WANDB_RUN_ID", "trial7")
        train(*job, "train.steps=2", "train.stop_at=1")
    train(*job, "train.steps=2")
    assert RunFolder(run).record()["id"] == "trial7"


def test_a_dashboard_that_fails_does_not_end_the_run(job, run, monkeypatch):
    monkeypatch.setattr(wandb, "setup", mock.MagicMock())
    monkeypatch.setattr(wandb, "init", init := mock.MagicMock())
    init.return_value.log.side_effect = OSError("broken")
    train(*job, "logger=wandb", "train.steps=3")
    assert column(run, "step") == [1, 2, 3]
    assert init.return_value.log.call_count == 1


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
