"""The particle filter at the end of a run."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import freetf
from freetf.cli import evaluation, train
from freetf.inference.likelihood import summarise
from freetf.runs import likelihood
from freetf.runs.ranking import estimate, read_likelihood
from tests.jobs import launch

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHORT = ["train.steps=2", "train.sample_tokens=0", "train.particles=4"]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def test_a_finished_run_reports_what_eval_finds_on_the_same_windows(job, run, tmp_path, capsys, monkeypatch):
    assert train.run([*job, *SHORT]) == 0
    found, printed = summary(run), capsys.readouterr().out
    assert found["pf_nll"] < found["nll"] and found["scored_tokens"] == 112
    for text in (printed, (run / "model/README.md").read_text()):
        for name in ("nll", "pf_nll"):
            assert f"{found[name]:.4f} ± {found['stderr'][name]:.4f}" in text
    evaluation.run([f"checkpoint={run}", "particles=4", f"output={tmp_path}/a.json"])
    scored = json.loads((tmp_path / "a.json").read_text())
    for name in ("nll", "pf_nll", "pf_bits_per_byte"):
        assert (scored[name], scored["stderr"][name]) == pytest.approx(
            (found[name], found["stderr"][name]), rel=1e-4
        )

    with monkeypatch.context() as patch:
        patch.setattr(likelihood, "WindowScorer", None)  # it is not computed again
        shutil.rmtree(run / "model")
        assert freetf.train([*job, *SHORT], run).metrics == found == summary(run)
    assert "pf_nll" in (run / "model/README.md").read_text()
    assert "pf_nll" not in freetf.train([*job, *SHORT, "train.steps=3", "train.particles=0"], run).metrics
    assert read_likelihood(run, 3) is None and "pf_nll" not in summary(run)


def test_a_baseline_pairs_with_its_model(tiny, tmp_path):
    for name, bits in (("free", 4), ("baseline", 0)):
        freetf.train([*tiny, *SHORT, f"model.latent_bits={bits}"], tmp_path / name)
    free, baseline = (read_likelihood(tmp_path / name, 2) for name in ("free", "baseline"))
    assert free["text"] == baseline["text"] and len(free["sources"]["files"]["pf_nll"]) == 7
    assert baseline["sources"]["files"]["pf_nll"] == baseline["sources"]["files"]["nll"]


def end_when_filtering():
    likelihood.WindowScorer = lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM)


def test_a_kill_or_a_failure_loses_nothing_and_is_made_up(job, run, caplog, monkeypatch):
    assert launch([*job, *SHORT], 1, [end_when_filtering]).status == -signal.SIGTERM
    before = summary(run)
    assert before["step"] == 2 and "pf_nll" not in before and freetf.load(run / "model")

    def fail(*_, **__):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(likelihood, "WindowScorer", fail)
        assert freetf.train([*job, *SHORT], run).metrics == before == summary(run)
    assert "has no pf_nll (MemoryError)" in caplog.text
    whole = freetf.train([*job, *SHORT], run).metrics
    assert whole["pf_nll"] and whole["nll"] == before["nll"]

    # A model that is handed in was not trained by this job: it gets the final weights, and keeps its mode.
    (run / "likelihood.json").write_text("{")
    fresh = freetf.FreeTransformer(freetf.load(run)[0].config)
    assert freetf.train([*job, *SHORT], run, model=fresh).metrics == whole and fresh.training


def test_a_part_of_the_windows_gives_the_estimate_for_them_all(job, run, tmp_path, monkeypatch):
    monkeypatch.setattr(likelihood, "FEWEST_TARGETS", 80)
    found = freetf.train([*job, *SHORT, "train.val_tokens=null", "logger=tensorboard"], run).metrics
    stored = read_likelihood(run, 2)
    assert 5 <= stored["filtered"]["files"] < len(stored["sources"]["files"]["nll"]) / 2
    assert estimate([stored], "nll")["mean"] == pytest.approx(found["nll"])
    evaluation.run([f"checkpoint={run}", "particles=4", f"output={tmp_path}/a.json"])
    whole = json.loads((tmp_path / "a.json").read_text())["pf_nll"]
    assert found["pf_nll"] == pytest.approx(whole, abs=2 * found["stderr"]["pf_nll"])

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    sweep = yaml.safe_load((FIXTURES.parents[1] / "examples/wandb_sweep.yaml").read_text())
    (event,) = events.Scalars(sweep["metric"]["name"])
    assert (event.step, event.value) == (2, pytest.approx(found["pf_nll"])) and events.Scalars("val/nll")


@pytest.mark.parametrize(("text_spread", "gap_spread"), [(1.0, 0.05), (0.05, 0.3)])
def test_the_estimate_is_unbiased_and_its_error_is_the_spread_of_repeated_experiments(
    text_spread, gap_spread
):
    torch.manual_seed(0)
    targets, chosen, results = torch.full((64,), 10.0), [3, 20, 41, 60], []
    for _ in range(2000):
        nll = 10 * (3 + text_spread * torch.randn(64))
        filtered = nll[chosen] - 10 * (0.5 + gap_spread * torch.randn(4))
        sums = {
            "targets": targets,
            "pf_nll": likelihood.extend_to_all_windows(nll, targets, chosen, filtered),
        }
        found = summarise({"a": sums}, {"a": 1.0})
        results.append((found["pf_nll"], found["stderr"]["pf_nll"]))
    means, errors = torch.tensor(results).T
    assert float(means.mean()) == pytest.approx(2.5, abs=0.01)
    assert float(errors.square().mean().sqrt()) == pytest.approx(float(means.std()), rel=0.06)


def test_there_is_no_pf_nll_without_an_error_or_beside_an_nll_of_other_text(job, run, tmp_path, caplog):
    assert "pf_nll" not in freetf.train([*job, *SHORT, "train.val_tokens=16"], tmp_path / "one").metrics
    freetf.train([*job, *SHORT, "train.particles=0"], run)
    assert "pf_nll" not in freetf.train([*job, *SHORT, "train.val_tokens=64"], run).metrics
    assert "train.val_tokens must be that of the last validation" in caplog.text


def test_the_stored_format_opens():
    stored = read_likelihood(FIXTURES / "likelihood_v1", 2)
    sums = stored["sources"]["files"]
    assert estimate([stored])["mean"] == pytest.approx(sum(sums["pf_nll"]) / 64)
