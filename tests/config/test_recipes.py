"""--config, --config-dir, --key=value and --help."""

import logging
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from freetf.cli import sweep, train
from freetf.cli.help import describe_keys
from freetf.config.identity import changes
from freetf.config.schema import EvalConfig, RunConfig
from freetf.errors import UserError
from freetf.runs.folder import RunFolder
from freetf.runs.settings import as_settings, read_command
from freetf.runs.spec import make_spec
from tests.surface import help_text

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
OLD = ROOT / "tests/fixtures/unfinished_run_v1"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my conf/experiment").mkdir(parents=True)
    Path("my conf/experiment/mine.yaml").write_text("# @package _global_\ntrain:\n  steps: 2\n")


def read(*arguments, text=None):
    if text is not None:
        Path("mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        arguments += ("--config", "mine.yaml")
    return as_settings(arguments)


DOTTED = "model: free_tiny\nmodel.d_ff: 32\ndata: files\ndata.path: 1.10\noptimizer.lr: 1e-3\nseed: 010\n"


@pytest.mark.parametrize(
    "text",
    [
        DOTTED,
        DOTTED.replace("\n", "  # why\r\n").encode("utf-16"),
        "\ufeff---\ndefaults: [_self_, model: free_tiny, override /data: files]\ntrain:\nseed: '10'\n"
        "model:\n    d_ff: 32\ndata: {path: '1.10'}\noptimizer:\n  lr: .001\n",
    ],
)
def test_a_file_means_what_the_same_arguments_do(text):
    same = "model=free_tiny model.d_ff=32 data=files data.path=1.10 optimizer.lr=1e-3 seed=10"
    assert read(text=text) == read(*same.split())


def test_the_command_line_wins_over_the_file_and_the_file_over_presets():
    text = "model.d_ff: 32\nmodel.kl_floor: 1\noptimizer.lr: 0.5\ntrain.epochs: 2\nrun_dir: a\n"
    found = read("model=free_small", "train.steps=7", text=text)
    assert (found.model["d_ff"], found.model["kl_floor"], found.optimizer.lr) == (288, 1, 0.5)
    assert (found.train.steps, found.train.epochs, found.run_dir) == (7, None, "a")


def test_a_released_runs_config_gives_that_run_again_in_a_new_folder():
    settings, run_dir = read_command([f"--config={OLD}/config.yaml"])
    spec = make_spec(settings)
    assert set(changes(RunFolder(OLD).settings(), spec.resolved())) <= {"run_dir", "train.stop_at"}
    assert settings.train.stop_at is None and run_dir.name.startswith("config-")


@pytest.mark.parametrize("start", ["resume={}", "fork={}", "--config={}/config.yaml"])
@pytest.mark.parametrize("name", ["unfinished_run_v1", "unfinished_run_v3", "unfinished_run_v4"])
def test_a_stored_run_does_not_get_the_default_presets_newer_keys(name, start):
    found = read(start.format(shutil.copytree(OLD.with_name(name), name)))
    assert (found.model["look_back"], found.optimizer.projection_lr_scale) == (0, 1)


def test_presets_and_keys_replace_what_a_stored_config_worked_out():
    found = read(f"--config={OLD}/config.yaml", "model=free_small", "data=tinystories", "data.seq_len=512")
    wanted = read("data=tinystories", "data.seq_len=512")
    assert found.data == wanted.data and "vocab_size" not in found.model
    assert wanted.model.items() <= found.model.items() and make_spec(found).model.max_seq_len == 512
    assert found.optimizer.lr == RunFolder(OLD).settings()["optimizer"]["lr"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("train:\n  step: 4\n", "in mine.yaml, unknown key train.step: did you mean train.steps"),
        ("train.steps: many\n", "in mine.yaml, train.steps"),
        ("train.steps: 4\ntrain:\n  steps: 5\n", "train.steps twice"),
        ("model: free_tiny\nmodel:\n  d_ff: 8\n", "line 2.*dotted"),
        ("train:\n\tsteps: 4\n", "line 2.*spaces"),
        ("train.steps=4\n", "space after the colon"),
        ("# nothing\n", "sets nothing"),
        ("model: free_huge\n", "free_tiny"),
        ("model: 5\n", "a preset's name"),
        ("model:\n  - d_ff: 8\n", "is a list"),
        ("defaults: [base]\n", "choose a preset"),
        ("a: &a [*a]\n", "cannot read"),
        (b"data.path: caf\xe9\n", "UTF-8"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(text, words):
    with pytest.raises(UserError, match=words):
        read(text=text)


@pytest.mark.parametrize(
    ("section", "planted"),
    [("tasks", {"task_dir": "/x"}), ("hydra", {"searchpath": []})],
)
def test_a_folder_is_not_trusted_with_what_a_file_is(section, planted):
    config = shutil.copytree(OLD, Path("run")) / "config.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {section: planted}))
    with pytest.raises(UserError, match=section):
        read("resume=run")


def test_config_dir_adds_presets():
    assert read("--config-dir", "my conf", "experiment=mine").train.steps == 2
    assert read("--config-dir=my conf", text="experiment: mine\n").train.steps == 2
    Path("my conf/experiment/mine.yaml").write_text("train:\n  steps: 2\n")
    with pytest.raises(UserError, match="@package _global_"):
        read("--config-dir=my conf", "experiment=mine")
    Path("my conf/experiment/mine.yaml").write_text("train: [\n")
    with pytest.raises(UserError, match=r"mine\.yaml"):
        read("--config-dir=my conf", "experiment=mine")


def test_a_sweeps_jobs_get_its_file_and_presets_and_its_end_lists_them(monkeypatch, capsys):
    jobs = []

    def job(arguments, _):
        shutil.copytree(OLD, Path(arguments[-1].removeprefix("run_dir=")))
        jobs.append(arguments)
        if len(jobs) == 2:
            raise UserError("the job ended with status 1.")

    monkeypatch.setattr(sweep, "run_job", job)
    monkeypatch.setattr("sys.argv", ["freetf"])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setattr(logging.root, "handlers", [])  # Hydra sets its own
    Path("mine.yaml").write_text("model: free_tiny\nmodel.d_ff: 32\nrun_dir: out\n")
    with pytest.raises(UserError, match="status 1"):
        train.run(["-m", "--config", "mine.yaml", "--config-dir", "my conf", "experiment=mine", "--seed=0,1"])
    found = [read(*arguments) for arguments in jobs]
    assert [(s.seed, s.train.steps, s.model["d_ff"]) for s in found] == [(0, 2, 32), (1, 2, 32)]
    table = capsys.readouterr().out.partition("The sweep's runs:")[2].strip().partition("\n\n")[0]
    assert [line.split()[0] for line in table.splitlines()] == ["run", "out/seed-0", "out/seed-1"]
    with pytest.raises(UserError, match="more than 10,000"):
        train.run(["-m", "seed=range(0,100000000)"])


def test_a_wandb_agents_command_for_the_shipped_sweep(monkeypatch):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

    config = yaml.safe_load((ROOT / "examples/wandb_sweep.yaml").read_text())
    values = dict.fromkeys(config["parameters"], 2e-05) | {"optimizer.clip": None, "model.mlp_bias": True}
    flags = create_sweep_command_args({"args": {key: {"value": value} for key, value in values.items()}})
    command = create_sweep_command(config["command"])
    assert command[:2] + command[-1:] == ["freetf", "train", "${args}"]
    monkeypatch.setenv("WANDB_RUN_ID", "abc")
    found = read(*command[2:-1], *flags["args"])
    assert (found.optimizer.lr, found.model["free_bits"], found.run_dir) == (2e-05, 2e-05, "runs/sweep/abc")
    assert found.optimizer.clip is None and found.model["mlp_bias"] is True


@pytest.mark.parametrize("schema", [RunConfig, EvalConfig])
def test_every_key_has_a_description(schema):
    assert [key for key, description in describe_keys(schema).items() if not description] == []


def test_the_help_shows_the_values_that_a_run_would_have():
    arguments = ["model=free_tiny", "data.seq_len=99"]
    text = help_text("train", *arguments)
    shown, spec = yaml.safe_load(text.rsplit("\n\n", 1)[1]), make_spec(read(*arguments))
    wanted = {key: value for key, value in asdict(spec.model).items() if key in shown["model"]}
    assert shown["model"] == wanted | {"vocab_size": "(the tokenizer's)", "_target_": None}
    assert shown | {"model": {}} == asdict(spec.settings) | {"model": {}}
    assert "latent_bits: 16" in text and "# bits of the latent" in text
