import json
import math
import shutil
import struct

import pytest
from safetensors.torch import load_file, save_file

import freetf
from freetf.cli import evaluation, generate
from freetf.errors import UserError
from freetf.weights.checkpoint import checkpoint_path
from tests.jobs import assert_same_weights, column, contents, edit_json

pytestmark = pytest.mark.slow

WEIGHTS = "model.safetensors"


def overwrite(data):
    return lambda path: path.write_bytes(path.read_bytes()[: -len(data)] + data)


@pytest.fixture
def model(run, unbroken):
    """That of a finished run."""
    return shutil.copytree(unbroken().run, run) / "model"


@pytest.fixture
def resume(tiny, run, caplog):
    """Trains, and returns the warnings."""

    def call(*overrides):
        caplog.clear()
        freetf.train([*tiny, "train.particles=0", *overrides], run)
        return caplog.text

    return call


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (WEIGHTS, overwrite(bytes(64))),
        (WEIGHTS, overwrite(struct.pack("<f", math.nan))),
        (WEIGHTS, lambda path: path.write_bytes(b"")),
        ("config.json", overwrite(bytes(64))),
        ("config.json", lambda path: edit_json(path, d_ff=33)),
        ("config.json", lambda path: edit_json(path, step="20")),
        ("tokenizer.json", overwrite(bytes(64))),
    ],
)
def test_only_train_sets_a_damaged_file_aside_and_restores_it(model, run, tiny, caplog, name, damage):
    whole = contents(model)
    damage(model / name)
    before = contents(run)
    for command in (
        lambda: generate.run([str(run), "--prompt=a", "--device=cpu"]),
        lambda: evaluation.run([f"checkpoint={run}", "trainer.accelerator=cpu"]),
    ):
        with pytest.raises(UserError, match=str(model)):
            command()
    assert contents(run) == before
    freetf.train(tiny, run)
    assert f"{model / name if name == WEIGHTS else model} is damaged" in caplog.text
    assert contents(model) == whole
    (aside,) = run.glob(f"checkpoints/damaged_model_*/{name}")
    assert aside.read_bytes() == before[model / name]


def test_nothing_in_a_damaged_model_is_lost_when_the_run_goes_on(model, run, resume):
    (model / "config.json").write_text("{")
    (model / "notes.txt").write_text("mine")
    before = {path.name: data for path, data in contents(model).items()}
    assert "config.json is not valid JSON" in resume("train.steps=22")
    assert_same_weights(model, checkpoint_path(run, 22))
    (aside,) = run.glob("checkpoints/damaged_model_*")
    assert {path.name: data for path, data in contents(aside).items()} == before


def test_a_model_without_checkpoints_is_not_trained_over_for_its_config(model, run, resume):
    shutil.rmtree(run / "checkpoints")
    (model / "config.json").write_text("{")
    with pytest.raises(UserError, match="no checkpoint left"):
        resume()


def test_deliberate_edits_stay(model, run, resume):
    edit_json(model / "config.json", max_seq_len=99, license="mit")
    save_file({name: 2 * w for name, w in load_file(model / WEIGHTS).items()}, model / WEIGHTS)
    edited = contents(model)
    assert not resume() and contents(model) == edited

    (model / WEIGHTS).write_text("cut")
    (model / "chat_template.jinja").write_text("{{ messages }}")
    resume()
    assert json.loads((model / "config.json").read_text()) == json.loads(edited[model / "config.json"])
    resume("train.steps=21")
    stored = json.loads((model / "config.json").read_text())
    assert (stored["step"], stored["max_seq_len"], stored["license"]) == (21, 99, "mit")
    assert freetf.load(model)[0].config.chat_template == "{{ messages }}"
    assert_same_weights(model, checkpoint_path(run, 21))


def test_a_model_of_a_later_format_is_not_mistaken_for_damage(model, resume):
    edit_json(model / "config.json", format_version=99)
    before = contents(model)
    with pytest.raises(UserError, match="upgrade"):
        resume("train.steps=21")
    assert contents(model) == before


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("config.json", '"rope_theta": 1', '"rope_theta": 3'), ("checkpoint.json", '"step": 20', '"step": 21')],
)
def test_a_flipped_bit_in_a_checkpoints_json_is_noticed(model, run, name, old, new):
    path = checkpoint_path(run, 20) / name
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(UserError, match=f"{path} is .*damaged"):
        freetf.load(path.parent)


def test_lost_lines_of_the_metrics_do_not_stop_a_resume(model, run, resume):
    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run / "metrics.jsonl").write_bytes(b"".join([*lines[:4], bytes(len(lines[4])), *lines[5:-1]]))
    resume("train.steps=21")
    assert column(run, "step") == [1, 2, 3, 4, *range(7, 20), 21]
