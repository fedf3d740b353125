import json
from statistics import fmean

import pytest
import yaml

from freetf.cli.experiments import compare
from freetf.errors import UserError

pytestmark = pytest.mark.slow

TINY = [
    "data=synthetic", "model=free_tiny", "model.d_model=16", "model.n_layers=2", "model.n_heads=2",
    "model.d_ff=32", "model.latent_bits=4", "train.steps=2", "train.batch_size=2", "train.val_tokens=520",
    "train.sample_tokens=0", "logger=none", "trainer.accelerator=cpu",
]  # fmt: skip


def test_each_model_is_trained_for_each_seed_and_compared(tmp_path, trained, capsys):
    added = "wide:model.free_bits=2 model.d_ff=48"
    assert (
        compare(
            ["--probe-tokens", "0", "--variant", added, "--out", str(tmp_path), "--seeds", "3", "5", *TINY]
        )
        == 0
    )

    results = json.loads((tmp_path / "comparison.json").read_text())
    rows = {row["label"]: row for row in results["models"]}
    expected = {
        "free-token": {"latent_bits": 4, "free_bits_scope": "token", "n_layers": 2},
        "free-sequence": {"latent_bits": 4, "free_bits_scope": "sequence", "n_layers": 2},
        "baseline": {"latent_bits": 0, "n_layers": 2},
        "baseline-deeper": {"latent_bits": 0, "n_layers": 3},
        "wide": {"latent_bits": 4, "free_bits": 2, "d_ff": 48},
    }
    assert list(rows) == list(expected) and results["warnings"] == []
    printed, page = capsys.readouterr().out, (tmp_path / "report" / "index.html").read_text()
    for name, row in rows.items():
        folders = [tmp_path / f"{name}-seed{seed}" for seed in (3, 5)]
        settings = [yaml.safe_load((folder / "config.yaml").read_text()) for folder in folders]
        assert [s["seed"] for s in settings] == row["seeds"] == [3, 5]
        assert all(expected[name].items() <= s["model"].items() for s in settings)
        nll = [json.loads((folder / "summary.json").read_text())["nll"] for folder in folders]
        assert row["nll"]["values"] == nll
        assert f"{fmean(nll):.4f} ±" in printed and f"{fmean(nll):.4f} ±" in page
    assert str(tmp_path) not in page + json.dumps(results)

    def pf_nll(name):
        return fmean(
            json.loads(path.read_text())["pf_nll"] for path in tmp_path.glob(f"{name}-seed?/summary.json")
        )

    ranks = [rows[name]["rank"] for name in sorted(rows, key=pf_nll)]
    assert ranks == sorted(ranks) and ranks[0] == 1
    difference = rows["wide"]["difference"]
    assert difference["tightest"]["mean"] == pytest.approx(pf_nll("wide") - pf_nll("baseline"))
    assert difference["error"] == "windows and seeds" and f"{pf_nll('wide'):.4f} ±" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["seed=1"], "use --seeds"),
        (["model.free_bits_scope=token"], "both scopes"),
        (["model.latent_bits=0"], "no latent to compare"),
        (["--seeds", "1", "1"], "different whole numbers"),
        (["--seeds", "one"], "different whole numbers"),
        (["--variant", "../up:train.steps=1"], "NAME:KEY=VALUE"),
        (["--variant", "bare"], "NAME:KEY=VALUE"),
        (["--variant", "baseline:train.steps=1"], "another name"),
        (["--variant", "a:run_dir=b"], "use --out"),
        (["--seeds", "0", "--variant", "last:model.n_heads=3"], "multiple of n_heads"),
    ],
)
def test_a_mistake_is_refused_before_any_training(tmp_path, trained, arguments, message):
    with pytest.raises(UserError, match=message):
        compare([*TINY, "--out", str(tmp_path), *arguments])
    assert trained == [] and list(tmp_path.iterdir()) == []


def test_modes_are_ranked_against_their_baseline(tmp_path, trained):
    modes = [*TINY, "model.latent_posterior=exact", "model.latent_bits=1"]
    assert compare(["--probe-tokens", "0", "--out", str(tmp_path), "--seeds", "3", *modes]) == 0
    rows = json.loads((tmp_path / "comparison.json").read_text())["models"]
    assert [row["label"] for row in rows] == ["modes", "baseline"] and all(row["rank"] for row in rows)
    assert rows[0]["bound"]["tightest"]["mean"] == pytest.approx(rows[0]["nll"]["mean"])
