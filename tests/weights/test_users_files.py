"""Nothing that writes a model or a result replaces what the user has put there."""

import json
import os
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import freetf
from freetf.cli import evaluation, export, train
from freetf.cli.output import command_line
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError
from freetf.io import write_json
from tests.jobs import contents, edit_json
from tests.tiny import tiny_model

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/finished_run_v1", tmp_path / "run")


def score(run, output):
    return evaluation.run([str(run), f"output={output}", "trainer.accelerator=cpu"])


@pytest.mark.parametrize("kind", ["pipe", "link", "dangling link"])
def test_a_pipe_or_a_link_is_refused(run, tmp_path, kind):
    path = tmp_path / "out/README.md"
    path.parent.mkdir()
    (tmp_path / "link").touch()
    os.mkfifo(path) if kind == "pipe" else path.symlink_to(tmp_path / kind)
    before = path.lstat()
    for write in (
        lambda: score(run, path),
        lambda: write_json(path, {}),
        lambda: freetf.save(*freetf.load(run), path.parent),
        lambda: export.run([str(run), str(path.parent)]),
    ):
        with pytest.raises(UserError):
            write()
    assert os.path.samestat(path.lstat(), before) and list(path.parent.iterdir()) == [path]


def test_eval_replaces_only_its_own_output_and_keeps_it_private(run, tmp_path):
    path, mine = tmp_path / "job.json", '{"checkpoint": "runs/a", "step": 3, "tasks": ["mine"]}'
    path.write_text(mine)
    with pytest.raises(UserError, match="would be lost"):
        score(run, path)
    assert path.read_text() == mine
    path.write_text("")
    path.chmod(0o600)
    assert score(run, path) == score(run, path) == 0
    assert "nll" in json.loads(path.read_text()) and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_an_export_has_the_edits_of_the_runs_model_and_can_follow_a_killed_one(run, tmp_path):
    edit_json(run / "model/config.json", stop_ids=[3])
    (run / "model/chat_template.jinja").write_text("{{ messages }}")
    (out := tmp_path / "out").mkdir()
    (out / ".model.safetensors.0123abcd.partial").touch()
    export.run([str(run), str(out)])
    config = freetf.load(out)[0].config
    assert config == freetf.load(run)[0].config and config.stop_ids == [3] and config.chat_template
    assert not list(out.glob(".*"))


@pytest.mark.parametrize("over_a_model", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.jinja", "{{ mine }}"),
        ("tokenizer_config.json", '{"chat_template": "{{ mine }}"}'),
        ("generation_config.json", '{"do_sample": true}'),
        ("config.json", '{"format_version": 1}'),
    ],
)
def test_saving_refuses_to_drop_a_file(tmp_path, name, text, over_a_model):
    if over_a_model:
        freetf.save(tiny_model(), byte_tokenizer(), tmp_path)
    (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="choose another folder"):
        freetf.save(tiny_model(), byte_tokenizer(), tmp_path)
    assert contents(tmp_path) == before


def test_saving_leaves_a_checkpoint_alone(run):
    with pytest.raises(UserError, match="is a checkpoint"):
        freetf.save(*freetf.load(run), run / "checkpoints/step_000008")


def test_saving_over_a_model_keeps_the_users_card_and_settings(tmp_path):
    model = tiny_model(chat_template="{{ messages }}", sampling={"temperature": 0.5})
    for _ in range(2):
        freetf.save(model, byte_tokenizer(), tmp_path)
    assert not list(tmp_path.glob("README.*.md"))
    card = (tmp_path / "README.md").read_text().replace("## Config", "My notes.\n\n## Config")
    (tmp_path / "README.md").write_text(card)
    for name in ("tokenizer_config.json", "generation_config.json"):
        edit_json(tmp_path / name, mine=1)
    model.config = replace(model.config, sampling={"temperature": 0})
    freetf.save(model, byte_tokenizer(), tmp_path)
    assert [path.read_text() for path in tmp_path.glob("README.*.md")] == [card]
    assert json.loads((tmp_path / "generation_config.json").read_text()) == {"mine": 1, "do_sample": False}
    assert json.loads((tmp_path / "tokenizer_config.json").read_text()) == {"mine": 1}


@pytest.mark.parametrize("tool", ["freetf", "safetensors"])
def test_training_further_sets_edited_weights_aside(run, tool):
    def train_to(step):
        train.run([f"resume={run}", f"train.steps={step}", "train.particles=0"])

    train_to(9)
    shutil.rmtree(
        *run.glob("checkpoints/replaced_model_*"), ignore_errors=True
    )  # the fixture has no checksum
    train_to(10)
    assert not list(run.glob("checkpoints/replaced_model_*"))
    model, tokenizer = freetf.load(run)
    torch.nn.init.zeros_(model.norm.weight)
    if tool == "freetf":
        freetf.save(model, tokenizer, run / "model")
    else:
        save_file(model.state_dict(), run / "model/model.safetensors")
    train_to(11)
    (kept,) = run.glob("checkpoints/replaced_model_*/model.safetensors")
    assert not load_file(kept)["norm.weight"].any() and freetf.load(run)[0].norm.weight.all()


def test_a_printed_command_names_only_a_script_that_exists(monkeypatch):
    monkeypatch.setattr("sys.argv", [str(ROOT / "scripts/train.py")])
    assert "scripts/eval.py" in command_line("eval")
    assert command_line("export", "a").endswith("freetf export a")
