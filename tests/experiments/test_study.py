import json
import os
import signal
from statistics import fmean

import pytest
import yaml

from freetf.cli import experiments as command
from freetf.errors import UserError
from freetf.experiments import study

TOY = """
model.d_model=8 model.n_layers=2 model.d_ff=8 model.latent_bits=2 model.latent_groups=1 data.tokenizer=bytes
data.seq_len=4 train.steps=1 train.batch_size=2 train.val_tokens=16 train.particles=2 train.particle_tokens=16
""".split()  # noqa: SIM905


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    monkeypatch.setattr("freetf.experiments.runner.TIMED_STEPS", 1)
    (tmp_path / "a b.txt").write_text("one two three four " * 40)
    return ["--corpus", f"{tmp_path}/a b.txt", "--out", f"{tmp_path}/out", "--budget", "0.5", *TOY]


def read(path):
    return json.loads(path.read_text())


def test_the_study_trains_its_controls_pairs_them_and_resumes(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(study.CorpusStudy, "_tune", lambda _, name, *__: 0.01 if name == "free" else 0.03)
    out, arguments = tmp_path / "out/a_b", [*arguments, "--seeds", "7"]
    with monkeypatch.context() as patch:
        patch.setattr(
            "freetf.lightning.callbacks.ProgressDisplay.on_train_batch_start",
            lambda *_: os.kill(os.getpid(), signal.SIGTERM),
        )
        assert command.run(arguments) == 128 + signal.SIGTERM
    timing = read(out / "timing.json")
    assert timing["ratio"] > 0 and not (tmp_path / "out/study.json").exists()
    (out / "timing.json").write_text(json.dumps(timing | {"ratio": 2}))
    assert command.run(arguments) == 0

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
        command.run([*arguments, "model.d_ff=16"])


def test_a_budget_is_the_best_only_if_it_is_clearly_so_on_every_corpus(likelihood):
    def plan(*scores):
        runs = [[{"windows": likelihood(own * 4)}] for own in scores]
        return [study.Arm("free", budget, False, 1, 0.1, [], own) for budget, own in enumerate(runs)]

    clear = plan([2.0, 3.0], [1.0, 2.1])
    assert study._best_budget([clear, clear]) == 1
    assert study._best_budget([clear, plan([2.0, 3.0], [3.0, 1.9])]) is None


def test_tuning_goes_on_until_the_best_rate_has_a_worse_one_on_each_side(arguments, tmp_path, monkeypatch):
    def scored(_, name, overrides):
        settings = dict(override.split("=") for override in overrides)
        assert settings["seed"] == "1000"
        ideal = 0.08 if "model.latent_bits" in settings else 0.02 / int(settings["train.steps"])
        return {"pf_nll": abs(float(settings["optimizer.lr"]) - ideal)}

    monkeypatch.setattr(study.CorpusStudy, "_train", scored)
    corpus = study.CorpusStudy(tmp_path / "out", ["data=files", f"data.path={arguments[1]}"], TOY)
    rates = {(arm.name, arm.long): arm.lr for arm in corpus.plan([2])}
    assert (rates["free-2", False], rates["free-0.5", True]) == (0.02, 0.005)
    assert {lr for (name, _), lr in rates.items() if name.startswith("baseline")} == {0.08}
    assert sorted(corpus.tuning["baseline-1"]) == [0.01, 0.02, 0.04, 0.08, 0.16]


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
        command.run([*arguments, *words])
    assert not (tmp_path / "out").exists()
