import json
from statistics import fmean
from types import SimpleNamespace

import pytest
import yaml

from freetf.cli import experiments as command
from freetf.errors import UserError
from freetf.experiments import controls, study
from freetf.experiments.runner import Experiment

pytestmark = pytest.mark.slow

TOY = """
model.d_model=8 model.n_layers=2 model.d_ff=8 model.latent_bits=2 model.latent_groups=1 data.tokenizer=bytes
data.seq_len=4 train.steps=1 train.batch_size=2 train.val_tokens=16 train.particles=2 train.particle_tokens=16
""".split()  # noqa: SIM905


@pytest.fixture
def arguments(tmp_path, monkeypatch, trained):
    monkeypatch.setattr(controls, "TIMED_STEPS", 1)
    (tmp_path / "a b.txt").write_text("one two three four " * 40)
    return ["--corpus", f"{tmp_path}/a b.txt", "--out", f"{tmp_path}/out", "--budget", "0.5", *TOY]


def read(path):
    return json.loads(path.read_text())


def test_the_study_trains_its_controls_pairs_them_and_resumes(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(study, "tune", lambda _, name, *__: {0.01 if name.startswith("free") else 0.03: 1.0})
    out, arguments = tmp_path / "out/a_b", [*arguments, "--jobs", "2", "--seeds", "7"]
    with pytest.raises(UserError, match="stopped before the last step"):
        command.study([*arguments, "train.stop_at=1"])
    timing = read(out / "timing.json")
    assert timing["ratio"] > 0 and not (tmp_path / "out/study.json").exists()
    (out / "timing.json").write_text(json.dumps(timing | {"ratio": 2}))
    assert command.study(arguments) == 0

    found, printed = read(tmp_path / "out/study.json")["corpora"]["a_b"], capsys.readouterr().out
    scores, trained = {}, []
    for row in found["models"]:
        run = out / f"{row['name']}-{row['steps']}-seed7"
        settings = yaml.safe_load((run / "config.yaml").read_text())
        model, lr = settings["model"], settings["optimizer"]["lr"]
        trained.append((model["latent_bits"] and model["free_bits"], model["n_layers"], row["steps"], lr))
        scores[row["name"], row["long"]] = read(run / "summary.json")["pf_nll"]
        assert row["pf_nll"] == scores[row["name"], row["long"]]
    short = [(0.5, 2, 1, 0.01), (0, 2, 1, 0.03), (0, 3, 1, 0.03), (0, 2, 2, 0.03)]
    assert trained == [*short, (0.5, 2, 4, 0.01), (0, 2, 4, 0.01), (0, 3, 4, 0.03), (0, 2, 8, 0.03)]
    assert len(found["differences"]) == 3 + 5
    for row in found["differences"]:
        expected = scores[row["model"], row["long"]] - scores[row["minus"], row["long"]]
        assert fmean(row["values"]) == pytest.approx(expected) and row["stderr"] > 0
        assert f"{row['mean']:+.3f} ± {row['stderr']:.3f}" in printed
    with pytest.raises(UserError, match="another --out"):
        command.study([*arguments, "model.d_ff=16"])


def test_a_study_of_modes_has_no_budgets(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(study, "tune", lambda *_: {0.01: 1.0})
    words = [word for word in arguments if not word.startswith(("model.latent_groups", "train.particle"))]
    words.append("model.latent_posterior=exact")
    with pytest.raises(UserError, match="leave out --budget"):
        command.study(words)
    assert command.study([*words[:4], *words[6:], "--seeds", "7"]) == 0
    found = read(tmp_path / "out/study.json")["corpora"]["a_b"]
    pairs = [(row["model"], row["minus"]) for row in found["differences"]]
    assert pairs == [("modes", "baseline"), *[("modes", "baseline-same-time")] * 2]
    assert "budget" not in capsys.readouterr().out.rpartition("paired differences")[2]


def test_a_budget_is_the_best_only_if_it_is_clearly_so(likelihood):
    def best(*scores):
        return study.best_budget({budget: [likelihood(own * 4)] for budget, own in enumerate(scores)})

    assert best([2.0, 3.0], [1.0, 2.1]) == 1
    assert best([2.0, 3.0], [3.0, 1.9]) is None


@pytest.mark.parametrize(("leaders", "best"), [((2, 2), 2), ((2, 0.5), None), ((2, None), None)])
def test_the_best_budget_leads_on_every_corpus(arguments, tmp_path, monkeypatch, leaders, best):
    results = iter(leaders)
    monkeypatch.setattr(study, "_study_corpus", lambda *_: {"best_free_bits": next(results)})
    (other := tmp_path / "other.txt").write_text("five six " * 80)
    found = study.run_study(tmp_path / "out", TOY, [0], 1, [arguments[1], str(other)], [2])
    assert found["best_free_bits"] == best


@pytest.mark.parametrize(
    ("ideal", "tried"), [(0.02, [0.01, 0.02, 0.04]), (0.08, [0.01, 0.02, 0.04, 0.08, 0.16])]
)
def test_tuning_goes_on_until_the_best_rate_has_a_worse_one_on_each_side(tmp_path, ideal, tried):
    def scored(overrides):
        settings = dict(override.split("=") for override in overrides)
        assert (settings["seed"], settings["train.steps"]) == ("1000", "3")
        return SimpleNamespace(summary=lambda name: {name: abs(float(settings["optimizer.lr"]) - ideal)})

    experiment = Experiment(tmp_path, ["optimizer.lr=0.02"])
    experiment.train = lambda arms: list(map(scored, arms.values()))
    scores = controls.tune(experiment, "free", ["train.steps=3"], "pf_nll")
    assert sorted(scores) == tried and controls.best_rate(scores) == ideal


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["seed=1"], "use --seeds"),
        (["data=stdlib"], "use --corpus"),
        (["--seeds", "1000"], "tunes the learning rates"),
        (["--budget", "-1"], "number of bits"),
        (["--corpus", "elsewhere/a_b"], "share a folder"),
        (["train.particles=0"], "above 0"),
        (["trainer.devices=2"], "one CPU process"),
    ],
)
def test_mistakes_are_refused_before_any_training(arguments, tmp_path, words, message):
    with pytest.raises(UserError, match=message):
        command.study([*arguments, *words])
    assert not (tmp_path / "out").exists()
