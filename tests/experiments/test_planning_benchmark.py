import json

import pytest

from freetf.cli.experiments import reproduce
from freetf.errors import UserError
from freetf.experiments import controls, planning

pytestmark = pytest.mark.slow

TOY = ["model.d_model=8", "model.d_ff=8", "train.steps=1", "train.batch_size=2"]
TOY += ["train.val_tokens=48", "train.particles=2"]


@pytest.fixture
def benchmark(tmp_path, monkeypatch, trained):
    monkeypatch.setattr(controls, "TIMED_STEPS", 1)
    monkeypatch.setattr(planning, "tune", lambda *_: {0.03: 1.0})
    for name, value in {"SAMPLES": 4, "PROMPTS": 2, "TEMPERATURES": (0, 1), "REACH_TOKENS": 64}.items():
        monkeypatch.setattr(planning, name, value)

    def run(experiment, *more):
        assert reproduce([f"experiment={experiment}", *TOY, f"--out={tmp_path}", *more]) == 0
        assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")
        return {
            model["name"]: model for model in json.loads((tmp_path / "benchmark.json").read_text())["models"]
        }

    return run


def test_the_rules_are_tried_in_each_way_beside_a_deeper_baseline_with_the_same_time(benchmark, tmp_path):
    models = benchmark("rules", "--seeds", "3")
    assert {name: [key for key in model["measures"] if "@" in key] for name, model in models.items()} == {
        "latent": ["pass@8, sampled", "pass@8, each latent"],
        "baseline": ["pass@8, sampled", "pass@8, beam search"],
        "baseline-prefix": ["pass@8, sampled"],
    }
    ratio = json.loads((tmp_path / "timing.json").read_text())["ratio"]
    assert (models["baseline"]["steps"], models["baseline"]["lr"]) == (max(1, round(ratio)), 0.03)
    stored = json.loads((tmp_path / "baseline-prefix-seed3/model/config.json").read_text())
    assert (stored["latent_bits"], stored["n_layers"]) == (0, 3)


def test_the_checks_give_nats_a_sequence(benchmark, tmp_path):
    measures = benchmark("checks", "--jobs", "2", "--seeds", "0")["latent"]["measures"]
    summary = json.loads((tmp_path / "latent-seed0/summary.json").read_text())
    assert measures["nll"]["mean"] == pytest.approx(24 * summary["nll"]) and measures["valid"]["mean"] == 0


def test_on_text_all_models_are_scored_on_the_same_windows(benchmark, tmp_path):
    (path := tmp_path / "text.txt").write_text("one two three four\n" * 200)
    data = ["data=files", f"data.path={path}", "data.val_fraction=0.2", "data.vocab_size=260"]
    models = benchmark("text_plan", *data, "train.val_tokens=256", "--seeds", "0")
    assert list(models["latent"]["measures"]) == ["nll", "pf_nll", "latent_gain", "far_reach"]
    stored = [json.loads((tmp_path / f"{name}-seed0/likelihood.json").read_text()) for name in models]
    assert len(stored) == 2 and stored[0]["text"] == stored[1]["text"]


def test_one_temperature_serves_all_seeds_and_repeats_do_not_win():
    def run(cold, warm):
        return {
            ("valid", 0): 1.0,
            ("distinct_valid", 0): cold,
            ("valid", 1): warm,
            ("distinct_valid", 1): warm,
        }

    found = planning.best_over_seeds([run(0.25, 0.2), run(0.01, 0.4)])["valid"]
    assert found == {
        "mean": pytest.approx(0.3),
        "stderr": pytest.approx(0.1),
        "temperature": 1,
        "seeds": [0.2, 0.4],
    }


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["experiment=checks", "model.latent_bits=0"], "trained anyway"),
        (["experiment=checks", "seed=1"], "--seeds"),
        (["experiment=text_plan", "train.particles=0"], "compared by pf_nll"),
    ],
)
def test_what_the_benchmark_sets_itself_is_refused(tmp_path, words, cause):
    with pytest.raises(UserError, match=cause):
        reproduce([*words, f"--out={tmp_path}"])
