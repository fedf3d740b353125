import pytest

from freetf.experiments.report.comparison import COLUMNS, caveats, cells, group_runs, summarise


def test_runs_that_differ_only_by_seed_or_bookkeeping_are_one_group(make_run):
    runs = [make_run("b", 1, nll=3.0), make_run("a", 0, nll=1.0, changes={"logger.name": "wandb"})]
    groups = group_runs(runs)
    (row,) = summarise(groups)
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


def test_a_label_that_would_list_many_settings_names_a_run(make_run):
    runs = [make_run(name, changes={f"model.size{i}": name for i in range(5)}) for name in "ab"]
    first, _ = group_runs(runs)
    assert first.label == "Free Transformer, a" and len(first.settings) == 5


def test_differences_pair_equal_seeds_and_ce_is_not_compared(make_run):
    runs = [make_run("f0", 0, nll=2.5), make_run("f1", 1, nll=3.5), make_run("f2", 2, nll=9.0)]
    runs += [make_run("b1", 1, nll=3.0, latent_bits=0), make_run("b0", 0, nll=2.0, latent_bits=0)]
    free, baseline = summarise(group_runs(runs))
    assert free["nll_minus_baseline"] == {"mean": 0.5, "std": 0.0, "values": [0.5, 0.5]}
    assert baseline["nll_minus_baseline"] is None
    assert dict(zip(COLUMNS, cells(free), strict=True))["nll - baseline"] == "+0.5000 ± 0.0000"
    assert "ce" not in free and "ce" not in COLUMNS


@pytest.mark.parametrize(
    ("difference", "what"),
    [
        ({"fingerprint": {"documents": "other"}}, "data"),
        ({"fingerprint": {"tokenizer": "other"}}, "tokenizers"),
        ({"scored_tokens": 7}, "validation tokens"),
        ({"step": 6, "changes": {"train.steps": 6}}, "steps"),
    ],
)
def test_an_unfair_comparison_is_named_and_gets_no_difference(make_run, difference, what):
    groups = group_runs([make_run("a", **difference), make_run("b", latent_bits=0)])
    (caveat,) = caveats(groups)
    assert caveat.startswith(f"The runs' {what} differ")
    assert summarise(groups)[0]["nll_minus_baseline"] is None


def test_equal_settings_on_changed_data_are_told_apart(make_run):
    groups = group_runs([make_run("a"), make_run("b", 1, fingerprint={"documents": "other"})])
    assert [group.label for group in groups] == ["Free Transformer, run=a", "Free Transformer, run=b"]


def test_runs_that_lag_or_diverged_stay_out_of_the_mean(make_run):
    runs = [make_run("done"), make_run("slow", 1, nll=9.0, step=2), make_run("nan", 2, nll=None)]
    groups = group_runs([*runs, make_run("new", 3, step=0)])
    assert summarise(groups)[0]["nll"] == {"mean": 2.0, "std": None, "values": [2.0]}
    slow, diverged, new = caveats(groups)
    assert slow == "slow is unfinished, at step 2 of 4, and is left out of the table."
    assert "not finite" in diverged and "no validation yet" in new


def test_a_repeated_seed_is_named(make_run):
    (caveat,) = caveats(group_runs([make_run("a"), make_run("copy")]))
    assert "repeat a seed" in caveat


def test_the_budget_moves_to_final_free_bits(make_run):
    moving = make_run("a", changes={"train.final_free_bits": 0.0})
    assert [moving.budget(step) for step in (0, 1, 4)] == [0.5, 0.375, 0.0]
    assert make_run("b").budget(4) == 0.5
