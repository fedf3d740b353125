import tracemalloc
from statistics import stdev

import numpy as np
import pytest

from freetf.experiments.report.comparison import caveats, group_rows, group_runs, tables
from freetf.experiments.report.runs import MAX_POINTS, RunMetrics
from freetf.runs.ranking import difference


def cells(rows):
    """The first table's rows by column, and its notes."""
    table = tables(rows)[0]
    return [dict(zip(table.header, row, strict=True)) for row in table.rows], " ".join(table.notes)


def test_runs_that_differ_only_by_seed_or_bookkeeping_are_one_group(make_run):
    runs = [make_run("b", 1, nll=3.0), make_run("a", 0, nll=1.0, changes={"logger.name": "wandb"})]
    groups = group_runs(runs)
    (row,) = group_rows(groups)
    assert row["runs"] == ["a", "b"] and row["settings"] == {} and caveats(groups) == []
    assert row["nll"] == {"mean": 2.0, "std": pytest.approx(2**0.5), "values": [1.0, 3.0]}
    assert row["tokens_per_s"]["mean"] == 100  # the median, which the slow first step does not move


def test_labels_name_the_settings_that_differ_and_matter(make_run):
    runs = [
        make_run("a"),
        make_run("b", changes={"model.free_bits": 2.0}),
        make_run("c", latent_bits=0),
        make_run("d", 1, latent_bits=0, changes={"model.free_bits": 2.0}),
    ]
    assert [(group.label, len(group.runs)) for group in group_runs(runs)] == [
        ("Free Transformer, model.free_bits=0.5", 1),
        ("Free Transformer, model.free_bits=2.0", 1),
        ("baseline", 2),
    ]


def test_baselines_that_differ_only_in_the_latents_rates_are_one_group(make_run):
    runs = [
        make_run(
            f"{seed}", seed, latent_bits=0, changes={"optimizer.table_lr": lr, "optimizer.latent_lr": lr}
        )
        for seed, lr in enumerate((0.1, 0.2))
    ]
    assert [len(group.runs) for group in group_runs(runs)] == [2]


def test_a_label_that_would_list_many_settings_names_a_run(make_run):
    runs = [make_run(name, changes={f"model.size{i}": name for i in range(5)}) for name in "ab"]
    first, _ = group_runs(runs)
    assert first.label == "Free Transformer, a" and len(first.settings) == 5


def test_without_the_filter_nothing_is_ranked_and_ce_is_never_compared(make_run):
    runs = [make_run("f0", 0, nll=2.5), make_run("f1", 1, nll=3.5)]
    runs += [make_run("b1", 1, nll=3.0, latent_bits=0), make_run("b0", 0, nll=2.0, latent_bits=0)]
    rows = group_rows(group_runs(runs))
    assert not any(row["rank"] or row["difference"] or row["bound"] for row in rows)
    table, notes = cells(rows)
    assert table == [{"model": "Free Transformer", "seeds": "2"}, {"model": "baseline", "seeds": "2"}]
    assert "A rank needs a pf_nll" in notes
    assert "ce" not in rows[0] and not any("ce" in table.header for table in tables(rows))


@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"fingerprint": {"documents": "other"}}, "data"),
        ({"fingerprint": {"tokenizer": "other"}}, "tokenizers"),
        ({"scored_tokens": 7}, "validation tokens"),
        ({"step": 6, "changes": {"train.steps": 6}}, "steps"),
    ],
)
def test_an_unfair_comparison_is_named(make_run, change, what):
    groups = group_runs([make_run("a", **change), make_run("b", latent_bits=0)])
    (caveat,) = caveats(groups)
    assert caveat.startswith(f"The runs' {what} differ")


def test_equal_settings_on_changed_data_are_told_apart(make_run):
    groups = group_runs([make_run("a"), make_run("b", 1, fingerprint={"documents": "other"})])
    assert [group.label for group in groups] == ["Free Transformer, run=a", "Free Transformer, run=b"]


def test_runs_that_lag_or_diverged_stay_out_of_the_mean(make_run):
    runs = [make_run("done"), make_run("slow", 1, nll=9.0, step=2), make_run("nan", 2, nll=None)]
    groups = group_runs([*runs, make_run("new", 3, step=0)])
    assert group_rows(groups)[0]["nll"] == {"mean": 2.0, "std": None, "values": [2.0]}
    slow, diverged, new = caveats(groups)
    assert slow == "slow is unfinished, at step 2 of 4, and is left out of the table."
    assert "not finite" in diverged and "no validation yet" in new


def test_pf_nll_ranks_and_is_paired_by_window(make_run, likelihood):
    free = make_run("f", nll=2.5, likelihood=likelihood([0.9, 2.7, 4.8] * 3, slack=0.3))
    baseline = make_run("b", nll=2.0, latent_bits=0, likelihood=likelihood([1.0, 3.0, 5.0] * 3))
    rows = group_rows(group_runs([baseline, free]))
    assert [row["rank"] for row in rows] == [2, 1]
    (first, second), notes = cells(rows)
    assert (first["tokens"], first["pf_nll"]) == ("90", f"2.8000 ± {stdev([0.9, 2.7, 4.8] * 3) / 3:.4f}")
    assert first["pf_nll - baseline"] == f"-0.2000 ± {stdev([0.1, 0.3, 0.2] * 3) / 3:.4f}"
    assert second["pf_nll"].startswith("3.0000 ±") and "paired by window" in notes


@pytest.mark.parametrize("fault", ["missing", "other text", "other weights", "one window", "seven windows"])
def test_without_enough_shared_text_there_is_no_rank_and_no_difference(make_run, likelihood, fault):
    windows = {"one window": 1, "seven windows": 7}.get(fault, 8)
    own = likelihood([1.0] * windows, text="two" if fault == "other text" else "one")
    if fault == "other weights":
        own["sources"]["a"]["weight"] = 0.5
    free = make_run("f", nll=2.5, likelihood=None if fault == "missing" else own)
    rows = group_rows(
        group_runs([free, make_run("b", latent_bits=0, likelihood=likelihood([3.0] * windows))])
    )
    assert not any(row["rank"] or row["difference"] for row in rows)
    assert ("text" in cells(rows)[0][0]) == fault.startswith("other")


def test_one_run_without_the_filters_result_leaves_the_others_their_rank(make_run, likelihood):
    runs = [
        make_run("old", nll=0.2, variant="old"),
        make_run("new", nll=2.5, likelihood=likelihood([1.0, 2.0] * 4)),
        make_run("b", latent_bits=0, likelihood=likelihood([2.0, 2.0] * 4)),
    ]
    assert [row["rank"] for row in group_rows(group_runs(runs))] == [None, 1, 2]


def test_a_sweep_is_measured_against_its_best_run_and_a_gap_within_its_error_is_a_tie(make_run, likelihood):
    scores = {1: [3.0, 3.0], 2: [2.0, 2.0], 3: [1.6, 2.5]}
    runs = [
        make_run(f"{lr}", nll=5 - lr, changes={"optimizer.lr": lr}, likelihood=likelihood(own * 4))
        for lr, own in scores.items()
    ]
    rows, _ = cells(group_rows(group_runs(runs)))
    assert [(row["model"][-1], row["rank"], row["pf_nll - best"][:7]) for row in rows] == [
        ("2", "1", "-"),
        ("3", "1", "+0.0500"),
        ("1", "3", "+1.0000"),
    ]


def test_models_with_unequal_seeds_use_them_all(likelihood):
    found = difference([likelihood([x, x + 2]) for x in (1.0, 2.0, 3.0)], [likelihood([0.0, 2.0])])
    assert (found["mean"], found["stderr"]) == pytest.approx((2, 1 / 3**0.5))


@pytest.mark.parametrize("spreads", [(0.0, 1.0, 0.1), (0.5, 0.0, 0.1), (0.2, 1.0, 2.0)])
def test_the_standard_error_is_the_spread_of_repeated_experiments(likelihood, spreads):
    """Seeds, windows, and both together each add noise of their own."""
    rng, zero = np.random.default_rng(0), likelihood([0.0] * 12)
    results = []
    for _ in range(600):
        gaps = sum(
            rng.normal(0, s, shape) for s, shape in zip(spreads, ((4, 1), (1, 12), (4, 12)), strict=True)
        )
        results.append(difference([likelihood(row) for row in gaps.tolist()], [zero] * 4))
    claimed = np.mean([result["stderr"] ** 2 for result in results]) ** 0.5
    assert claimed == pytest.approx(stdev(result["mean"] for result in results), rel=0.1)


def test_sources_count_by_their_weights_and_windows_by_their_targets():
    def run(*sums):
        parts = zip("ab", (0.25, 0.75), ([1, 3], [2]), sums, strict=True)
        return {"sources": {name: {"weight": w, "targets": n, "pf_nll": x} for name, w, n, x in parts}}

    found = difference([run([2, 6], [9])], [run([0, 0], [1])])
    assert (found["mean"], found["stderr"]) == (0.25 * 2 + 0.75 * 4, 0)


def test_a_long_history_keeps_its_shape_and_its_spikes_in_little_memory():
    def records(steps):
        for step in range(1, steps + 1):
            yield {
                "step": step,
                "train/lr": step,
                "train/grad_norm": 99 * (step == 77),
                "train/tokens_per_s": step,
            }

    tracemalloc.start()
    history = RunMetrics(records(40_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    curve = history.curves["train/lr"].means
    assert peak < 700_000 and MAX_POINTS / 2 < len(curve) <= MAX_POINTS
    assert all(step == value for step, value in curve) and curve[-1][0] > 39_500
    assert max(value for _, value in history.curves["train/grad_norm"].peaks) == 99
    assert history.tokens_per_s == pytest.approx(20_000, abs=8)
    assert RunMetrics(records(150)).curves["train/lr"].means == [(step, step) for step in range(1, 151)]


def test_a_repeated_seed_is_named(make_run):
    (caveat,) = caveats(group_runs([make_run("a"), make_run("copy")]))
    assert "repeat a seed" in caveat


def test_the_budget_moves_to_final_free_bits(make_run):
    moving = make_run("a", changes={"train.final_free_bits": 0.0})
    assert [moving.budget(step) for step in (0, 1, 4)] == [0.5, 0.375, 0.0]
    assert make_run("b").budget(4) == 0.5
