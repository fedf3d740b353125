"""The best checkpoint of a run that ends worse."""

import io
import shutil
from contextlib import redirect_stdout

import pytest

import freetf
from freetf.cli import export
from freetf.errors import UserError
from freetf.experiments.report.comparison import caveats, group_runs
from freetf.experiments.run_reader import examine, read_run
from freetf.runs.folder import read_state
from freetf.runs.listing import find_runs, named_weights
from freetf.weights.checkpoint import checkpoint_path
from freetf.weights.locating import resolve, stored_step
from tests.jobs import assert_same_weights, column, train


@pytest.fixture(scope="module")
def worse(tiny, tmp_path_factory):
    """A run whose rate rises until it blows up, its best step, and what it printed."""
    run = tmp_path_factory.mktemp("worse") / "run"
    keys = "train.steps=8 train.val_every=2 train.keep_checkpoints=1 train.particles=0 train.sample_tokens=0"
    with redirect_stdout(io.StringIO()) as out:
        train(*tiny, *keys.split(), "optimizer.lr=3", "optimizer.warmup=1", f"run_dir={run}")
    scores = column(run, "val/nll")
    best = 2 * (1 + scores.index(min(scores)))
    assert best < 8
    return run, best, out.getvalue()


def test_the_summary_and_the_report_tell_of_the_best(worse):
    run, best, printed = worse
    assert "clearly worse than the best" in printed and f"export {run}/best" in printed
    assert any(f"at step {best}." in text for text in caveats(group_runs([read_run(run)])))
    assert find_runs([f"{run}/best"]) == [run]
    assert examine(run, 0, named_weights([f"{run}/best"])[run.resolve()]).step == best


def test_the_best_opens_by_name_and_exports(worse, tiny, tmp_path):
    run, best, _ = worse
    assert resolve(run / "best") == checkpoint_path(run, best)
    assert export.run([f"{run}/best", str(tmp_path / "out")]) == 0
    assert_same_weights(tmp_path / "out", checkpoint_path(run, best))
    assert stored_step(tmp_path / "out") == best
    assert f"{min(column(run, 'val/nll')):.4f}" in (tmp_path / "out/README.md").read_text()
    for taken in (tmp_path / "out", run / "best"):
        with pytest.raises(UserError, match="choose"):
            export.run([str(run), str(taken)])

    still = ["train.steps=1", "optimizer.lr=1e-30", "train.particles=0", "train.sample_tokens=0"]
    outcome = freetf.train([*tiny, *still, f"init_from={run}/best"], tmp_path / "next")
    assert outcome.metrics["nll"] == pytest.approx(min(column(run, "val/nll")))


def test_a_best_that_is_gone_is_never_replaced_by_another(worse, run):
    shutil.copytree(worse[0], run)
    shutil.rmtree(checkpoint_path(run, worse[1]))
    with pytest.raises(UserError, match=f"at step {worse[1]}, is gone"):
        freetf.load(run / "best")


def test_the_best_is_chosen_among_identical_windows(job, run, capsys):
    keys = [*job, "train.steps=4", "train.val_every=2", "train.keep_checkpoints=1", "train.particles=0"]
    train(*keys, "train.val_tokens=16", "train.stop_at=2")
    manifest = checkpoint_path(run, 2) / "checkpoint.json"
    state = read_state(manifest.parent)
    assert (state.best_step, state.summary["scored_tokens"]) == (2, 16)
    train(*keys, "train.val_tokens=4096")
    first, last = column(run, "val/nll")
    assert first < last  # only since its one window is easier
    assert resolve(run / "best") == checkpoint_path(run, 4) and manifest.exists()
    assert "clearly worse" not in capsys.readouterr().out
