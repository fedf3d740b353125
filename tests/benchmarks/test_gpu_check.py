"""`python -m benchmarks.gpu`, at toy size on the CPU."""

import getpass
import os
import signal
import socket
import subprocess
import sys
import venv
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from benchmarks import cases, measure, models
from benchmarks.gpu import report
from benchmarks.gpu.__main__ import plan_measurements
from benchmarks.gpu.jobs import CHECKOUT, TURNS, Part, Schedule
from benchmarks.gpu.resuming import compare
from benchmarks.processes import Skipped
from benchmarks.workloads import WORKLOADS
from freetf.runs.settings import as_settings
from freetf.runs.spec import make_spec
from tests.benchmarks.parts import reaches

pytestmark = pytest.mark.slow

OURS = ["decode toy, batch 16", "freetf toy", "baseline toy", "modes toy"]
PEERS = ["Llama toy, compiled", "Llama decode toy, batch 16"]
AMPLE = 3600  # seconds


def command(tmp_path, *arguments, python=sys.executable):
    line = [python, "-m", "benchmarks.gpu", f"--output={tmp_path / 'report.md'}", f"--seconds={AMPLE}"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*line, *arguments], cwd=CHECKOUT, env=environment, **pipes)


def table(tmp_path, title):
    section = (tmp_path / "report.md").read_text().split(f"## {title}\n\n")[1].split("\n\n")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines()[2:]]
    return {name: cells for name, *cells in rows}


def part(name, *arguments):
    return Part(name, (f"tests.benchmarks.parts:{name}", *map(str, arguments)))


@pytest.fixture(scope="module")
def torch_alone(tmp_path_factory):
    """The Python of an environment that has torch, what torch requires, and nothing else: not even NumPy."""
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)
    (packages,), wanted, seen = folder.glob("lib/*/site-packages"), ["torch"], {"torch"}
    while wanted:
        found = distribution(wanted.pop())
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(found.locate_file(top))
        for need in map(Requirement, found.requires or ()):
            if need.name not in seen and (not need.marker or need.marker.evaluate({"extra": ""})):
                wanted.append(need.name)
                seen.add(need.name)
    return folder / "bin/python"


def test_the_whole_check_passes_at_toy_size(tmp_path):
    output = (job := command(tmp_path, "--toy")).communicate()[0]
    text, parts = (tmp_path / "report.md").read_text(), table(tmp_path, "Parts")
    assert job.returncode == 0, text
    assert parts.pop("tests 1 of 1")[0] == "skipped" and "needs a CUDA device" in output
    assert {name: row[0] for name, row in parts.items()} == dict.fromkeys(
        ["machine", "resume", *OURS, *PEERS], "passed"
    )
    figures = table(tmp_path, "Speed and memory")
    speed = {name: float(row[0].replace(",", "")) for name, row in figures.items()}
    ratio, _, other = figures["freetf toy"][-1].split("; ")[0].partition(" x ")
    assert float(ratio) == pytest.approx(speed[other] / speed["freetf toy"], rel=0.02, abs=0.01)
    assert list(speed) == OURS + PEERS and other == "baseline toy" and "Resuming from" in text


def test_the_measurements_need_torch_alone_and_the_rest_is_skipped(tmp_path, torch_alone):
    words = "tests", "resume", "decode", "freetf"  # the baseline takes freetf's path
    (job := command(tmp_path, "--toy", "--only", *words, python=torch_alone)).communicate()
    assert job.returncode == 0, (tmp_path / "report.md").read_text()
    assert list(table(tmp_path, "Speed and memory")) == OURS[:2]
    skipped = {name: row[2] for name, row in table(tmp_path, "Parts").items() if row[0] == "skipped"}
    lacks = {"tests 1 of 1": "pytest", "resume": "lightning", PEERS[1]: "transformers"}
    assert skipped == {name: f"needs the package {package}" for name, package in lacks.items()}


def test_without_a_gpu_it_describes_the_machine_and_fails(tmp_path):
    output = (job := command(tmp_path)).communicate()[0]
    assert job.returncode == 1 and "error: torch can use no GPU here" in output and "Traceback" not in output
    assert torch.__version__ in (tmp_path / "report.md").read_text()
    assert table(tmp_path, "Parts")["freetf 1.5B"][0] == "not run"


def test_a_signal_ends_the_parts_and_leaves_the_report(tmp_path):
    job = command(tmp_path, "--toy")
    children = Path(f"/proc/{job.pid}/task/{job.pid}/children")
    assert any("machine: passed" in line for line in job.stdout)
    while len(started := children.read_text().split()) < 3:
        assert job.poll() is None
    job.send_signal(signal.SIGTERM)
    job.communicate()
    assert job.returncode == 143 and all(reaches(pid, "Z") for pid in started)
    assert table(tmp_path, "Parts")["resume"][0] == "interrupted"


@pytest.mark.parametrize("argument", ["--only=nothing", "--seconds=0", "--seconds=nan", "--output=docs"])
def test_a_wrong_argument_is_refused_before_any_work(argument, tmp_path):
    output = (job := command(tmp_path, argument)).communicate()[0]
    assert job.returncode == 2 and argument.partition("=")[2] in output and "Checking" not in output


def test_every_way_to_fail_is_recorded_and_the_rest_goes_on(tmp_path):
    expected = [
        (part("raises", "a | b\nmore"), "failed", "RuntimeError: a | b"),
        (part("raises", "CUDA out of memory."), "out of memory", "RuntimeError: CUDA out of memory."),
        (part("imports", "no_such_package"), "skipped", "needs the package no_such_package"),
        (part("imports", "json.renamed"), "failed", "ModuleNotFoundError: No module named 'json.renamed'"),
        (part("dies"), "failed", "killed: Killed"),
    ]
    ended, hanging, late = [], part("hang", tmp_path / "pids"), part("dies")
    with Schedule(AMPLE, ended.append) as schedule:
        job = schedule.start(hanging)
        for each, _, _ in expected:
            schedule.measure(each, AMPLE)
        schedule.wait((tmp_path / "pids").exists)
        job.limit = schedule.deadline = 0
        schedule.finish()
        schedule.measure(late, AMPLE)
    expected += [(hanging, "out of time", "stopped after 0 s"), (late, "out of time", "not started")]
    assert [(each, each.status, each.note) for each in ended] == expected
    assert all(reaches(pid, "Z") for pid in (tmp_path / "pids").read_text().split())
    assert "Traceback" in ended[0].log and "a \\| b" in report.summary(ended[0], [], ended[1:], 0)


def test_other_parts_run_while_a_case_warms_up_and_pause_while_it_is_timed(tmp_path):
    with Schedule(AMPLE, lambda part: None) as schedule:
        schedule.start(part("hang", file := tmp_path / "pids"))
        schedule.wait(lambda: file.exists() and file.read_text())
        grandchild = file.read_text().split()[1]
        schedule.measure(case := part("watch", grandchild), AMPLE)
        assert case.result == {"ran beside": True, "alone": [True] * TURNS} and reaches(grandchild, "RS")
    assert reaches(grandchild, "Z")


def test_each_test_runs_in_one_share_and_its_failure_is_kept(tmp_path):
    (file := tmp_path / "test_mock.py").write_text(
        "import pytest\npytestmark = pytest.mark.gpu\n"
        "def test_a(): pass\ndef test_b(): assert 1 + 1 == 3\ndef test_c(): import no_such_package\n"
    )
    call = "benchmarks.gpu.testing:run_tests", str(file)
    shares = [Part("tests", (*call, index, "2", str(tmp_path / index))) for index in "01"]
    with pytest.MonkeyPatch.context() as patch, Schedule(AMPLE, lambda part: None) as schedule:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        for share in shares:
            schedule.start(share)
        schedule.finish()
    assert [(share.status, share.note) for share in shares] == [
        ("passed", "1 passed, 1 skipped; needs the package no_such_package"),
        ("failed", "1 failed"),
    ]
    assert "failed: " in shares[1].log and "assert (1 + 1) == 3" in shares[1].log


def test_the_report_holds_nothing_private(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abc123")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setenv("HOME", "/people/x y")
    monkeypatch.setattr(sys, "prefix", "/envs/ml")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu7.lab.example")
    texts = {
        f'File "{CHECKOUT}/freetf/hf.py", {sys.prefix}/lib': 'File "<clone>/freetf/hf.py", <python>/lib',
        "/people/x y/.cache /home/bob/a file:///people/x y": "~/.cache ~/a file://~",
        "key=hf_abc123 https://me:pw@proxy/ false": "key=<secret> https://<secret>@proxy/ false",
        "torchinductor_ada, adamw, gpu7:12 gpu7.lab.example": "torchinductor_<user>, adamw, <host>:12 <host>",
        "at 192.0.2.1. torch 2.11.0": "at <address>. torch 2.11.0",
    }
    for private, public in texts.items():
        told = Part("a", (), note=private, log=private)
        for text in (report.summary(told, [], [], 0), report.logs([told])):
            assert public in text and private not in text


def test_the_workloads_are_the_recipes():
    for work in (WORKLOADS["124M"], WORKLOADS["1.5B"]):
        settings = as_settings([f"experiment={work.recipe}"])
        assert work.config == replace(make_spec(settings).model, vocab_size=settings.data.vocab_size)
        assert work.micro_rows == settings.train.micro_batch_size
    names = [each.name for each in plan_measurements(toy=False)]
    assert cases.CASES.keys() >= set(names) >= {n for each in plan_measurements(False) for n in each.against}


def test_the_script_trains_the_bare_loops_model(monkeypatch):
    monkeypatch.setattr(cases, "CUDA", False)
    assert make_spec(as_settings(cases.like_the_loop())).model == cases.GROUPED


def test_a_small_gpu_gets_a_smaller_micro_batch_or_skips_the_case(monkeypatch):
    monkeypatch.setattr(cases, "CUDA", True)
    assert [cases.first_micro_rows(WORKLOADS["1.5B"], room) for room in (78e9, 44e9, 38e9)] == [4, 2, 1]
    with pytest.raises(Skipped, match="room for 20 GB"):
        cases.first_micro_rows(WORKLOADS["1.5B"], 20e9)


def test_a_case_halves_its_micro_batch_when_memory_runs_out_and_refuses_nan(monkeypatch):
    def build(config, factor=1.0):
        model, loss = models.freetf(config)

        def cramped(ids):
            if len(ids) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return loss(ids) * factor

        return model, cramped

    turns = iter([True, False] * 2)
    monkeypatch.setattr(measure, "wait_for_turn", lambda: next(turns))
    result = cases.train(build, WORKLOADS["toy"].config, 8, 8)
    assert (result.micro_rows, result.tokens, len(result.seconds)) == (2, 8 * 48, 1)
    with pytest.raises(FloatingPointError):
        cases.train(lambda config: build(config, torch.nan), WORKLOADS["toy"].config, 2, 2)


@pytest.mark.parametrize("change", [{"train/loss": 1.1}, {"train/lr": 0.2}, {"train/loss": float("nan")}])
def test_a_resumed_run_that_departs_is_noticed(change):
    line = {"tokens": 1, "train/lr": 0.1, "train/skipped": 0, "val/nll": 1.0}
    run = [line | {"step": step, "train/loss": 8 / step} for step in range(1, 13)]
    assert "0.0e+00 after" in compare(run, run)
    with pytest.raises(AssertionError):
        compare(run, [each | change if each["step"] == 8 else each for each in run])
