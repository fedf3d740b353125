import json

import pytest

from freetf.cli.experiments import reproduce
from freetf.errors import UserError

pytestmark = pytest.mark.slow

TINY = [
    "model.d_model=16", "model.n_layers=2", "model.n_heads=2", "model.d_ff=32", "model.latent_bits=4",
    "train.steps=2", "train.batch_size=2", "train.val_tokens=128", "train.sample_tokens=0", "logger=none",
    "trainer.accelerator=cpu",
]  # fmt: skip


def test_the_experiment_resumes_measures_and_draws(tmp_path, trained, capsys, monkeypatch):
    from freetf.inference import probes

    monkeypatch.setitem(probes.synthetic_agreement.__kwdefaults__, "groups", 2)
    out = tmp_path / "it's a, b"
    arguments = ["--out", str(out), *TINY]
    with pytest.raises(UserError, match="stopped before the last step"):
        reproduce([*arguments, "train.stop_at=1"])
    assert not (out / "synthetic.json").exists()
    assert reproduce(arguments) == 0

    results = json.loads((out / "synthetic.json").read_text())
    assert [row["free_bits"] for row in results["runs"]] == [None, 1 / 64, 1 / 8, 1, 8]
    printed = capsys.readouterr().out
    for row in results["runs"]:
        summary = json.loads((out / row["name"] / "summary.json").read_text())
        assert row["nll_per_sequence"] == pytest.approx(64 * summary["nll"])
        assert f"{row['nll_per_sequence']:.2f}" in printed and set(probes.MEASURES) <= set(row)
    assert "1/64 bit" in printed
    assert 0 < (out / "synthetic.png").stat().st_size < 300_000

    trained.clear()
    assert reproduce(arguments) == 0
    assert json.loads((out / "synthetic.json").read_text()) == results
    with pytest.raises(UserError, match=r"different run: seed .*another --out"):
        reproduce([*arguments, "seed=1"])
    assert trained == []

    (out / "kappa-1/likelihood.json").unlink()
    assert reproduce(arguments) == 0
    assert trained == ["kappa-1"] and (out / "kappa-1/likelihood.json").exists()


def test_with_seeds_each_budget_has_a_run_for_each(tmp_path, trained, monkeypatch):
    from freetf.inference import probes

    monkeypatch.setitem(probes.synthetic_agreement.__kwdefaults__, "groups", 2)
    monkeypatch.setattr("freetf.experiments.reproduce.BUDGETS", {"kappa-1_8": 1 / 8})
    assert reproduce(["--out", str(tmp_path), *TINY, "train.particles=0", "--seeds", "4", "2"]) == 0
    assert trained == ["baseline-seed4", "kappa-1_8-seed4", "baseline-seed2", "kappa-1_8-seed2"]
    runs = json.loads((tmp_path / "synthetic.json").read_text())["runs"]
    assert [(row["free_bits"], row["seed"]) for row in runs] == [(None, 4), (None, 2), (1 / 8, 4), (1 / 8, 2)]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("model.free_bits=2", "varies the budget itself"),
        ("model.latent_bits=0", "trained anyway"),
        ("run_dir=a", "use --out"),
        ("data=stdlib", "freetf compare"),
        ("train.step=3", "did you mean train.steps"),
        ("--jobs=0", "positive integer"),
    ],
)
def test_a_mistake_is_refused_before_any_training(tmp_path, trained, argument, message):
    with pytest.raises(UserError, match=message):
        reproduce(["--out", str(tmp_path), *TINY, argument])
    assert trained == [] and list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["synthetic.png", "synthetic.json"])
def test_a_file_of_the_users_is_kept(tmp_path, trained, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="would be lost"):
        reproduce(["--out", str(tmp_path), *TINY])
    assert trained == [] and (tmp_path / name).read_text() == "mine"
