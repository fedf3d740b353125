"""`freetf runs`, and all else that must be done before torch is loaded."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from freetf.cli import runs
from freetf.runs.folder import RunFolder

ROOT = Path(__file__).parents[2]
# Runs each command, and prints its status and output.
PROGRAM = """
import contextlib, io, json, sys
sys.modules["torch"] = None  # so that an import of it raises
from freetf.cli.main import main
for command in json.loads(sys.argv[1]):
    sys.argv, text = ["freetf", *command.split()], io.StringIO()
    print(command, file=sys.stderr)
    try:
        with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
            main()
    except SystemExit as ending:
        print(json.dumps([ending.code, text.getvalue()]))
"""


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, kind="unfinished": shutil.copytree(
        ROOT / f"tests/fixtures/{kind}_run_v1", Path("runs", name)
    )


def test_runs_are_listed_best_first_with_their_state_and_differences(copy, capsys):
    copy("done", "finished")
    edit(copy("deep/paused") / "config.yaml", "lr: 0.02", "lr: 0.5")
    with (copy("killed") / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5}\n{"step": 6, "tr')
    (copy("crashed") / "error.txt").write_text("out of memory\n")
    (copy("modelless", "finished") / "model/config.json").write_text("")
    (copy("unscored") / "summary.json").write_text("{")
    (copy("torn") / "config.yaml").write_text("model: [")
    (copy("lost") / "run.json").unlink()
    (copy("odd") / "run.json").write_text('{"format_version": 1, "fingerprint": 3}')

    assert runs.run([]) == 0
    table, notes = capsys.readouterr().out.split("\n\n")
    assert [line.split() for line in table.splitlines()[1:]] == [
        ["runs/done", "finished", "8/8", "2.5011", "3.6083", "optimizer.lr=0.02"],
        ["runs/modelless", "failed", "8/8", "2.5011", "3.6083", "optimizer.lr=0.02"],
        ["runs/crashed", "failed", "4/8", "3.1017", "4.4748", "optimizer.lr=0.02"],
        ["runs/deep/paused", "stopped", "4/8", "3.1017", "4.4748", "optimizer.lr=0.5"],
        ["runs/killed", "failed", "5/8", "3.1017", "4.4748", "optimizer.lr=0.02"],
        *([f"runs/{name}", "damaged", "-", "-", "-"] for name in ("lost", "odd", "torn")),
        ["runs/unscored", "stopped", "4/8", "-", "-", "optimizer.lr=0.02"],
    ]
    assert "runs/crashed: out of memory" in notes and "runs/torn/config.yaml is missing or damaged" in notes
    assert "runs/modelless: all steps are made" in notes


def test_answers_and_refusals_come_before_torch_is_imported(copy):
    copy("a")
    Path("notes.txt").write_text("mine")
    shutil.rmtree(copy("bare", "finished") / "checkpoints")
    for shard in copy("torn").glob("checkpoints/*/weights/*"):
        shard.write_bytes(b"")
    edit(copy("other") / "run.json", '"documents": "', '"documents": "0')
    answers = {
        "--version": f"freetf {version('freetf')}",
        "runs runs/busy": "running",
        "train --help": "seed",
    }
    refusals = {
        "train data=files data.path=none/*.txt": "Check data.path",
        "train data=mixture +data.sources.a.path=none": "data.sources.a.path",
        "train data.tokenizer=none.json": "none.json",
        "train init_from=runs/none": "does not exist",
        "train run_dir=notes.txt": "is a file",
        "train --config none.yaml": "none.yaml",
        "train resume=runs/none": "does not exist",
        "train resume=runs/busy": "another job",
        "train resume=runs/a model.d_ff=16": "model.d_ff",
        "train run_dir=runs/a": "different run",
        "train resume=runs/a train.steps=2": "has reached step 4",
        "train resume=runs/bare": "no checkpoint left",
        "train resume=runs/torn": "is whole",
        "train resume=runs/other": "the documents",
        "train fork=runs/a/checkpoints/step_000002": "no checkpoint",
        "train fork=runs/a optimizer=adamw": "optimizer.name",
        "prepare data=files data.path=none": "none",
        "eval runs/none": "does not exist",
        "eval runs/a data=files data.path=none": "none",
        "generate runs/none --prompt a": "does not exist",
        "report runs/none": "not a folder",
    }
    with RunFolder(copy("busy")).locked():
        program = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{PROGRAM}"]
        lines = subprocess.check_output([*program, json.dumps([*answers, *refusals])], text=True).splitlines()
    for (command, words), line in zip((answers | refusals).items(), lines, strict=True):
        status, text = json.loads(line)
        assert (status, words in text) == (int(command in refusals), True), (command, text)
