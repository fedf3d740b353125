"""A run never overwrites or deletes a file that it did not write."""

import pytest

import freetf
from freetf.errors import UserError
from tests.jobs import contents, train

pytestmark = pytest.mark.slow

WRITTEN = "run.json config.yaml metrics.jsonl summary.json likelihood.json error.txt model/README.md".split()  # noqa: SIM905


@pytest.mark.parametrize("names", [WRITTEN, *([name] for name in WRITTEN)], ids=" ".join)
@pytest.mark.parametrize("text", ['{"format_version": 1, "step": 1}\n', "Notes"])
def test_a_folder_with_the_users_files_under_a_runs_names_is_refused(tiny, job, run, names, text):
    (run / "model" if WRITTEN[-1] in names else run).mkdir(parents=True)
    for name in names:
        (run / name).write_text(text)
    before = contents(run)
    with pytest.raises(UserError, match="is not a run folder"):
        train(*job)
    with pytest.raises(UserError, match="is not a run folder"):
        freetf.train(tiny, run)
    assert contents(run) == before


def test_files_under_other_names_stay(job, run):
    run.mkdir()
    (run / "notes.txt").write_text("Notes")
    train(*job, "train.steps=2", "train.stop_at=1")
    (download := run / "checkpoints/.download.partial").mkdir()
    train(*job, "train.steps=2")
    assert download.is_dir() and (run / "notes.txt").read_text() == "Notes"
