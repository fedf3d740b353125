import html
import json
import re
import shutil
import subprocess
import sys

import pytest

import freetf
from freetf.cli import train
from freetf.cli.experiments import report
from freetf.data.prompts import PromptEncoder
from freetf.errors import UserError
from freetf.experiments import run_reader
from freetf.experiments.run_reader import examine
from freetf.runs.listing import find_runs

pytestmark = pytest.mark.slow

LINE = "<b>5 € &amp; 猫</b>\n"
TINY = [
    "model=free_tiny", "model.d_model=16", "model.n_layers=2", "model.n_heads=2", "model.d_ff=32",
    "data=files", "data.tokenizer=bytes", "data.seq_len=64", "train.steps=4", "train.val_every=2",
    "train.batch_size=2", "train.val_tokens=128", "train.sample_tokens=0", "logger=none",
    "trainer.accelerator=cpu",
]  # fmt: skip


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A finished Free Transformer, and a baseline that stopped half way."""
    root = tmp_path_factory.mktemp("report")
    (root / "text.txt").write_text(LINE * 800, encoding="utf-8")
    shared = [*TINY, f"data.path={root / 'text.txt'}", f"data.cache_dir={root / 'cache'}"]
    train.run([*shared, "model.latent_bits=4", f"run_dir={root / 'runs' / 'free'}"])
    train.run([*shared, "model.latent_bits=0", "train.stop_at=2", f"run_dir={root / 'runs' / 'a' / 'plain'}"])
    return root / "runs"


def text_of(out):
    return html.unescape(re.sub("<[^>]*>", "", (out / "index.html").read_text(encoding="utf-8")))


def test_a_second_report_replaces_the_first_and_nothing_else(runs, tmp_path):
    (tmp_path / "mine.png").write_text("mine")
    assert report([str(runs), "--out", str(tmp_path), "--probe-tokens", "0"]) == 0
    text = text_of(tmp_path)
    assert "plain is unfinished, at step 2 of 4" in text and "steps differ" in text
    assert (
        (tmp_path / "2_nll.png").exists()
        and str(runs.parent) not in text
        and not (tmp_path / "diversity.png").exists()
    )

    assert report([str(runs / "free"), "--out", str(tmp_path), "--probe-tokens", "128"]) == 0
    names = {"index.html", "nll.png", "ce.png", "kl.png", "kl_per_bit.png", "mine.png"}
    names |= {
        f"{name}.png"
        for name in ("lr", "grad_norm", "reach", "reach_by_step", "bits", "diversity", "nll_by_seed")
    }
    assert {path.name for path in tmp_path.iterdir()} == names
    text = text_of(tmp_path)
    assert LINE in text and "Samples that share their latents" in text and "differ" not in text


def test_runs_are_found_below_around_and_behind_links_and_only_once(runs, tmp_path):
    assert find_runs([str(runs), str(runs / "free")]) == [runs / "a" / "plain", runs / "free"]
    assert find_runs([str(runs / "free" / "model")]) == [runs / "free"]
    (tmp_path / "link").symlink_to(runs / "free")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert find_runs([str(tmp_path)]) == [tmp_path / "link"]


def test_a_run_whose_data_or_weights_are_gone_shows_what_is_left(runs, tmp_path):
    copy = shutil.copytree(runs / "free", tmp_path / "copy")
    settings = (copy / "config.yaml").read_text()
    (copy / "config.yaml").write_text(settings.replace("text.txt", "gone.txt"))
    texts = examine(copy, 128)
    assert texts.samples and not texts.passages and "data cannot be read" in texts.notes[0]

    shutil.rmtree(copy / "model")
    shutil.rmtree(copy / "checkpoints")
    assert report([str(copy), "--out", str(tmp_path / "out")]) == 0
    assert tmp_path.name not in text_of(tmp_path / "out") and runs.parent.name not in text_of(
        tmp_path / "out"
    )
    assert "No samples" in text_of(tmp_path / "out") and (tmp_path / "out" / "nll.png").exists()


def test_each_probe_shows_its_progress(runs, caplog, monkeypatch):
    monkeypatch.setattr("freetf.console.LINE_EVERY", 0)
    caplog.set_level("INFO", "freetf")
    examine(runs / "free", 128)
    for title in ("reach", "bits", "temperature", "samples"):
        assert f"{title}..." in caplog.text and f"{title}: 1 of " in caplog.text


def test_a_moved_project_finds_its_data_and_leaves_the_old_place_alone(tmp_path):
    (old := tmp_path / "old").mkdir()
    (old / "text.txt").write_text(LINE * 800, encoding="utf-8")
    train.run([*TINY, f"data.path={old}/text.txt", f"data.cache_dir={old}/cache", f"run_dir={old}/runs/a"])
    found = examine(old.rename(tmp_path / "new") / "runs/a", 0)
    assert found.passages and not found.notes and not old.exists()


def test_a_chat_models_samples_begin_with_the_markers_that_it_was_trained_on(tmp_path, monkeypatch):
    rows = [
        {"messages": [{"role": "user", "content": f"{i}?"}, {"role": "assistant", "content": f"{i}!"}]}
        for i in range(60)
    ]
    (path := tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train.run([*TINY, f"data.path={path}", "train.particles=0", f"run_dir={tmp_path}/a"])
    prompts = []
    monkeypatch.setattr(run_reader, "generate", lambda _, __, given, **___: prompts.extend(given) or [])
    examine(tmp_path / "a", 0)
    model, tokenizer = freetf.load(tmp_path / "a")
    encoder = PromptEncoder(model.config, tokenizer)
    trained = [encoder.encode(row["messages"][:1]) for row in rows]
    assert prompts and all(ids in trained for ids in prompts)


@pytest.mark.parametrize("name", ["index.html", "kl.png"])
def test_a_file_of_the_users_is_kept(runs, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="would be lost"):
        report([str(runs), "--out", str(tmp_path)])
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


def test_a_wrong_path_is_explained(runs, tmp_path):
    out = ["--out", str(tmp_path / "out")]
    with pytest.raises(UserError, match="is not a folder"):
        report([str(tmp_path / "missing"), *out])
    with pytest.raises(UserError, match="holds no run"):
        report([str(tmp_path), *out])
    with pytest.raises(UserError, match="is a file"):
        report([str(runs), "--out", str(runs / "free" / "run.json")])


@pytest.mark.parametrize("command", ["report", "compare", "reproduce"])
def test_help_needs_no_heavy_import(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "freetf", command, "--help"],
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith(f"usage: freetf {command}")
    assert not re.search(r"\| +(torch|matplotlib|hydra)$", result.stderr, re.MULTILINE)
