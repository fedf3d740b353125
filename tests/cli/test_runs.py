"""`freetf runs`, and all else that must be done before torch is loaded."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from freetf.cli import runs
from freetf.errors import UserError
from freetf.runs.folder import RunFolder
from tests.jobs import train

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


def test_runs_are_listed_with_their_state_and_differences(copy, capsys):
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
    done, begun = (json.loads(Path(f"runs/{name}/summary.json").read_text()) for name in ("done", "killed"))
    done, begun = ([f"{s['nll']:.4f}", "±", f"{s['stderr']['nll']:.4f}"] for s in (done, begun))
    assert [line.split() for line in table.splitlines()] == [
        ["run", "state", "step", "nll", "settings"],
        ["runs/crashed", "failed", "4/8", *begun, "optimizer.lr=0.02"],
        ["runs/deep/paused", "stopped", "4/8", *begun, "optimizer.lr=0.5"],
        ["runs/done", "finished", "8/8", *done, "optimizer.lr=0.02"],
        ["runs/killed", "failed", "5/8", *begun, "optimizer.lr=0.02"],
        ["runs/lost", "damaged", "-", "-", "-"],
        ["runs/modelless", "failed", "8/8", *done, "optimizer.lr=0.02"],
        *([f"runs/{name}", "damaged", "-", "-", "-"] for name in ("odd", "torn")),
        ["runs/unscored", "stopped", "4/8", "-", "optimizer.lr=0.02"],
    ]
    assert "in no order of merit" in notes
    assert "runs/crashed: out of memory" in notes and "runs/torn/config.yaml is missing or damaged" in notes
    assert "runs/modelless: all steps are made" in notes


def test_runs_are_ranked_by_pf_nll_and_only_on_one_text(copy, capsys):
    def scored(name, pf_nll, slack=0.0, text="one"):
        sums = {"weight": 1.0, "targets": [1] * len(pf_nll), "bytes": [1] * len(pf_nll), "pf_nll": pf_nll}
        sums["nll"] = [slack + (x or 0) for x in pf_nll]
        stored = {"format_version": 1, "step": 8, "particles": 4, "text": text, "sources": {"files": sums}}
        (copy(name, "finished") / "likelihood.json").write_text(json.dumps(stored))

    scored("baseline", [2.0, 4.0] * 4)
    scored("free", [1.5, 3.5] * 4, slack=1.0)
    scored("close", [1.0, 4.2] * 4, slack=1.0)
    scored("easy", [0.1, 0.2] * 4, text="two")
    scored("nan", [None, 0.2] * 4)
    for name in "ab":
        scored(f"short-{name}", [ord("z") - ord(name)], text="three")
    assert runs.run([]) == 0
    header, *lines = capsys.readouterr().out.split("\n\n")[0].splitlines()
    assert header.split() == ["run", "state", "step", "text", "rank", "pf_nll", "behind", "nll"]
    assert [(row[0], *row[3:6]) for row in map(str.split, lines)] == [
        ("runs/free", "1", "1", "2.5000"),
        ("runs/close", "1", "1", "2.6000"),
        ("runs/baseline", "1", "3", "3.0000"),
        ("runs/easy", "2", "-", "0.1500"),
        ("runs/short-a", "3", "-", "25.0000"),
        ("runs/short-b", "3", "-", "24.0000"),
        ("runs/nan", "-", "-", "-"),
    ]
    assert "+0.5000 ± 0.0000" in lines[2]


def test_answers_and_wrong_paths_come_before_torch_is_imported(copy):
    copy("a")
    Path("notes.txt").write_text("mine")
    answers = {
        "--version": f"freetf {version('freetf')}",
        "runs runs/busy": "running",
        "train --help": "seed",
    }
    refusals = {
        "train data=files data.path=none/*.txt": "Check data.path",
        "train data=mixture +data.sources.a.path=none": "data.sources.a.path",
        "train data.tokenizer=none.json": "none.json",
        "train init_from=runs/none data=stdlib": "does not exist",
        "train run_dir=notes.txt": "is a file",
        "train --config none.yaml": "none.yaml",
        "train resume=runs/none": "does not exist",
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


def test_a_run_that_cannot_go_on_is_refused(copy):
    copy("a")
    shutil.rmtree(copy("bare", "finished") / "checkpoints")
    for shard in copy("torn").glob("checkpoints/*/weights/*"):
        shard.write_bytes(b"")
    edit(copy("other") / "run.json", '"documents": "', '"documents": "0')
    refusals = {
        "resume=runs/a model.d_ff=16": "model.d_ff",
        "run_dir=runs/a": "different run",
        "resume=runs/a train.steps=2": "has reached step 4",
        "resume=runs/bare": "no checkpoint left",
        "resume=runs/torn": "is whole",
        "resume=runs/other": "the documents",
        "fork=runs/a optimizer=adamw": "optimizer.name",
        "fork=runs/a/checkpoints/step_000002": "no checkpoint",
    }
    for arguments, words in refusals.items():
        with pytest.raises(UserError, match=words):
            train(*arguments.split())
