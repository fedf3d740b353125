"""`python -m benchmarks.coverage`, at toy size on made-up records."""

import csv
import itertools
from types import SimpleNamespace

import pytest

from benchmarks import coverage
from benchmarks.reference_sets import Task, hold_out, read_e2e


@pytest.mark.slow
def test_codes_and_beams_cover_two_styles_that_random_codes_do_not(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(coverage, "time", SimpleNamespace(process_time=itertools.count().__next__))
    with (tmp_path / "records.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["mr", "ref"])
        for area, food in itertools.product(range(6), range(4)):
            # At even shares, any noise would tip two greedy answers different ways.
            for text in ["We warmly recommend it."] * 2 + ["Stay far away from this place!"]:
                rows.writerow([f"area[{area}], food[{food}]", text])
    task = Task(*hold_out(read_e2e([tmp_path / "records.csv"]), 3), slots=True)
    assert len(task.train) == 21 and not task.train.keys() & task.test.keys()

    sizes = coverage.Sizes(pretraining=30, tuning=20, batch=9, limit=10, prompts=3)
    results = coverage.compare("Toy", task, sizes, seeds=[1, 2], bits=1)

    for name in ("codes", "beams"):
        assert [scores["coverage"] for scores in results[name]] == pytest.approx([100, 100])
    assert coverage.coverage_lead(results["codes"], results["random codes"])[0] > 10
    assert {scores["seconds"] for seeds in results.values() for scores in seeds} == {sizes.tuning}
    assert "is not reached" in capsys.readouterr().out  # a tie with beams
