"""The particle filter at the end of a run."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import freetf
from freetf.cli import evaluation, train
from freetf.runs import likelihood
from freetf.runs.likelihood import affordable_tokens, filtered_metrics, read_likelihood
from tests.training.jobs import launch

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHORT = ["train.steps=2", "train.sample_tokens=0", "train.particles=4", "train.particle_tokens=64"]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def test_a_finished_run_reports_what_eval_finds_on_the_same_windows(job, run, tmp_path, capsys, monkeypatch):
    assert train.run([*job, *SHORT]) == 0
    found, printed = summary(run)["filtered"], capsys.readouterr().out
    assert summary(run)["pf_nll"] == found["pf_nll"] < found["nll"] != summary(run)["nll"]
    for text in (printed, (run / "model/README.md").read_text()):
        assert f"{found['pf_nll']:.4f}" in text and f"{found['nll']:.4f}" in text
    evaluation.run([f"checkpoint={run}", "particles=4", "max_tokens=64", f"output={tmp_path}/a.json"])
    scored = json.loads((tmp_path / "a.json").read_text())
    for name in ("nll", "pf_nll", "pf_bits_per_byte", "scored_tokens"):
        assert scored[name] == pytest.approx(found[name])

    with monkeypatch.context() as patch:
        patch.setattr(likelihood, "Scorer", None)  # it is not computed again
        shutil.rmtree(run / "model")
        assert freetf.train([*job, *SHORT], run).metrics["filtered"] == found == summary(run)["filtered"]
    assert "pf_nll" in (run / "model/README.md").read_text()
    assert "pf_nll" not in freetf.train([*job, *SHORT, "train.steps=3", "train.particles=0"], run).metrics
    assert read_likelihood(run, 3) is None and "pf_nll" not in summary(run)


def test_a_baseline_pairs_with_its_model(tiny, tmp_path):
    for name, bits in (("free", 4), ("baseline", 0)):
        freetf.train([*tiny, *SHORT, f"model.latent_bits={bits}"], tmp_path / name)
    free, baseline = (read_likelihood(tmp_path / name, 2) for name in ("free", "baseline"))
    assert free["text"] == baseline["text"] and len(free["sources"]["files"]["pf_nll"]) == 4
    assert baseline["sources"]["files"]["pf_nll"] == baseline["sources"]["files"]["nll"]


def end_when_filtering():
    likelihood.Scorer = lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM)


def test_a_kill_or_a_failure_loses_nothing_and_is_made_up(job, run, caplog, monkeypatch):
    assert launch([*job, *SHORT], 1, [end_when_filtering]).status == -signal.SIGTERM
    before = summary(run)
    assert before["step"] == 2 and "pf_nll" not in before and freetf.load(run / "model")

    def fail(*_, **__):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(likelihood, "Scorer", fail)
        assert freetf.train([*job, *SHORT], run).metrics == before == summary(run)
    assert "has no pf_nll (MemoryError)" in caplog.text
    whole = freetf.train([*job, *SHORT], run).metrics
    assert before.items() < whole.items()

    # A model that is handed in was not trained by this job: it gets the final weights, and keeps its mode.
    (run / "likelihood.json").write_text("{")
    fresh = freetf.FreeTransformer(freetf.load(run)[0].config)
    assert freetf.train([*job, *SHORT], run, model=fresh).metrics == whole and fresh.training


def test_its_share_of_a_run_is_bounded():
    assert affordable_tokens(300 * 8 * 256, 16, 1, 32768) == 4096
    assert affordable_tokens(300 * 8 * 256, 16, 3, None) == 1024
    assert affordable_tokens(10**12, 16, 1, 1000) == 1000


def test_the_stored_format_opens():
    stored = read_likelihood(FIXTURES / "likelihood_v1", 2)
    sums = stored["sources"]["files"]
    assert filtered_metrics(stored)["pf_nll"] == pytest.approx(sum(sums["pf_nll"]) / sum(sums["targets"]))
    assert filtered_metrics(stored)["scored_tokens"] == 64
