"""A caller's own parts in `freetf.train` and in the command, with the run folder's guarantees."""

import csv
import json
import shlex
import shutil
import signal
from functools import partial

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import freetf
from examples.own_block import RippleTransformer
from freetf.cli import evaluation, generate
from freetf.errors import UserError
from freetf.runs.folder import RunFolder
from tests import hooks
from tests.jobs import (
    Job,
    assert_identical,
    column,
    contents,
    finish,
    history,
    rank_environments,
    saved_steps,
    train,
)

pytestmark = pytest.mark.slow

RIPPLE, BALANCED = "examples.own_block.RippleTransformer", "examples.extra_loss.BalancedBits"
SHORT = [
    "train.steps=6",
    "train.val_every=2",
    "train.sample_tokens=0",
    "train.val_tokens=32",
    "train.batch_size=3",
]


def test_the_function_is_the_command(tiny, run, unbroken):
    settings = {key: yaml.safe_load(value) for key, value in (text.split("=") for text in tiny)}
    outcome = freetf.train(settings | {"train": {"stop_at": 13}}, run)
    assert (outcome.step, outcome.metrics["step"], outcome.signal) == (13, 10, None)
    assert freetf.train(tiny, str(run)).metrics["nll"] == column(unbroken().run, "val/nll")[-1]
    assert_identical(run, unbroken().run)
    with pytest.raises(UserError, match=r"unknown key train\.stepz"):
        freetf.train({"train.stepz": 1}, run)


def test_several_loggers_get_the_steps_of_metrics_jsonl(tiny, run, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow = MLFlowLogger(tracking_uri=(tmp_path / "mlflow").as_uri())
    table = [f"+loggers.csv._target_={CSVLogger.__module__}.CSVLogger", f"+loggers.csv.save_dir={tmp_path}"]
    settings = [*tiny, *SHORT, "train.sample_tokens=2", "logger.samples=true"]
    freetf.train([*settings, "train.stop_at=2"], run, loggers=[mlflow], callbacks=[LearningRateMonitor()])
    freetf.train([*settings, *table], run, loggers=[mlflow], callbacks=[LearningRateMonitor()])
    (path,) = tmp_path.rglob("metrics.csv")
    rows = list(csv.DictReader(path.read_text().splitlines()))
    for key in ("train/loss", "val/nll"):
        expected = [(line["step"], line[key]) for line in history(run) if key in line]
        assert [
            (m.step, m.value) for m in mlflow.experiment.get_metric_history(mlflow.run_id, key)
        ] == expected
        assert [(int(r["step"]), float(r[key])) for r in rows if r[key]] == [e for e in expected if e[0] > 2]
    assert column(run, "lr-AdamW/pg1") == column(run, "train/lr")
    assert mlflow.experiment.get_run(mlflow.run_id).data.params["model/d_model"] == "16"
    assert len(mlflow.experiment.list_artifacts(mlflow.run_id, "samples")) == 3


def test_early_stopping_saves_and_counts_across_a_resume(tiny, run):
    def callbacks():
        return [EarlyStopping("val/nll", min_delta=100, patience=2), ModelCheckpoint(monitor="val/nll")]

    settings = [*tiny, *SHORT, "train.steps=20"]
    assert freetf.train([*settings, "train.stop_at=5"], run, callbacks=callbacks()).step == 5
    assert freetf.train(settings, run, callbacks=callbacks()).step == saved_steps(run)[-1] == 6
    assert list(run.glob("lightning/checkpoints/*.ckpt"))


class NoisyBlock(freetf.Block):
    def forward(self, x, context, source=None):
        return super().forward(torch.nn.functional.dropout(x, 0.1, self.training), context, source)


class NoisyTransformer(freetf.FreeTransformer):
    block_class = NoisyBlock


class WithHead(freetf.FreeTransformerModule):
    def __init__(self, model, **kwargs):
        super().__init__(model, **kwargs)
        self.head = torch.nn.Linear(4, 1)

    def loss(self, batch):
        out = self(batch)
        return out.loss + self.head(out.bit_logits).square().mean()


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        (torch.optim.Adafactor, partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[2, 4])),
        (partial(torch.optim.LBFGS, lr=0.1, max_iter=2), None),
        (freetf.OptimizerConfig("muon"), partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)),
    ],
    ids=["adafactor", "lbfgs", "muon"],
)
def test_own_optimizers_layers_and_dropout_resume_exactly(tiny, tmp_path, optimizer, scheduler):
    parts = {"model": NoisyTransformer, "module": partial(WithHead, optimizer=optimizer, scheduler=scheduler)}
    freetf.train([*tiny, *SHORT], tmp_path / "whole", **parts)
    for _ in range(2):
        torch.rand(1)
        freetf.train([*tiny, *SHORT, "train.stop_at=3"], tmp_path / "broken", **parts)
    assert history(tmp_path / "broken") == history(tmp_path / "whole")
    assert len(set(column(tmp_path / "whole", "train/lr"))) > 1 or scheduler is None


def own_data():
    ids = torch.randint(40, (10, 9), generator=torch.Generator().manual_seed(0))
    return DataLoader(ids, batch_size=3, shuffle=True), DataLoader(ids[:4], batch_size=2)


class OwnDataModule(L.LightningDataModule):
    def setup(self, stage):
        self.loaders = own_data()

    def train_dataloader(self):
        return self.loaders[0]

    def val_dataloader(self):
        return self.loaders[1]


def test_own_data_resumes_exactly_and_in_any_form(tiny, tmp_path):
    settings = [*tiny, *SHORT, "train.steps=10", "model.vocab_size=40"]
    freetf.train(settings, whole := tmp_path / "whole", data=own_data())
    for stop in (3, 5, 10):  # a pass has 4 batches
        freetf.train([*settings, f"train.stop_at={stop}"], tmp_path / "broken", data=OwnDataModule())
    assert_identical(tmp_path / "broken", whole)
    freetf.train(settings, tmp_path / "unvalidated", data=own_data()[0])
    assert column(tmp_path / "unvalidated", "train/loss") == column(whole, "train/loss")

    model, tokenizer = freetf.load(tmp_path / "unvalidated/model")
    (sample,) = freetf.generate(model, tokenizer, "3 14", max_new_tokens=2)
    assert sample.text.split() == [str(token) for token in sample.tokens]
    with pytest.raises(UserError, match="give data="):
        evaluation.run([f"checkpoint={whole}"])
    with pytest.raises(UserError, match="the kind of loader"):
        freetf.train([*settings, "model.vocab_size=257"], whole)


def train_on_own_data(settings):
    class Spy(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            torch.save(batch, f"batch-{trainer.global_step}-{trainer.global_rank}.pt")

    freetf.train(settings, "run", module=WithHead, data=own_data(), callbacks=[Spy()])


def test_sharded_ranks_share_out_own_data_and_train_the_modules_layers(tiny, tmp_path):
    """In the second step one rank has two micro-batches, and the other has one."""
    for stop in (1, 2):
        script = partial(train_on_own_data, [*tiny, "trainer=fsdp", "train.steps=2", f"train.stop_at={stop}"])
        finish(*(Job([], env=env, cwd=tmp_path, script=script) for env in rank_environments(2))).succeeded()
    rows = torch.cat([torch.load(path) for path in tmp_path.glob("batch-*.pt")])
    assert sorted(rows.tolist()) == sorted(own_data()[0].dataset.tolist())
    assert column(tmp_path / "run", "val/scored_tokens") == [4 * 8]
    assert column(tmp_path / "run", "tokens") == [6 * 8, 10 * 8]


def test_a_given_module_and_data_module_replace_their_settings(run, text_file):
    config = freetf.FreeTransformerConfig(
        vocab_size=257, d_model=16, n_layers=2, n_heads=2, d_ff=8, latent_bits=2
    )
    module = freetf.FreeTransformerModule(freetf.FreeTransformer(config), freetf.OptimizerConfig(lr=0.125))
    source = freetf.DataConfig(source="files", path=text_file, tokenizer="bytes", seq_len=8)
    settings = ["train.steps=2", "logger=none", "trainer.accelerator=cpu", "train.sample_tokens=0"]
    freetf.train(settings, run, model=module, data=freetf.CorpusDataModule(source, batch_size=5))
    stored = RunFolder(run).settings()
    assert (stored["optimizer"]["lr"], stored["train"]["batch_size"], stored["model"]["d_ff"]) == (
        0.125,
        5,
        8,
    )
    torch.testing.assert_close(freetf.load(run)[0].state_dict(), module.model.state_dict())
    assert evaluation.run([f"checkpoint={run}", "trainer.accelerator=cpu"]) == 0

    again = freetf.FreeTransformerModule(freetf.FreeTransformer(config), module.optimizer)
    freetf.train(settings, run, module=again, data=freetf.CorpusDataModule(source, batch_size=5))
    torch.testing.assert_close(again.state_dict(), module.state_dict())


def test_custom_classes_come_only_from_the_command_line(job, run, tmp_path, capsys):
    job, custom = (
        [*job, *SHORT],
        [f"+model._target_={RIPPLE}", f"+module._target_={BALANCED}", "+module.weight=2"],
    )
    train(*job, *custom, "train.stop_at=2")
    before = contents(run)
    with pytest.raises(UserError, match="Repeat these arguments") as refusal:
        train(*job)
    with pytest.raises(UserError, match=r"module\.weight \(2, now 3\)"):
        train(*job, *custom[:2], "+module.weight=3")
    with pytest.raises(UserError, match="RippleTransformer"):
        evaluation.run([f"checkpoint={run}"])
    assert contents(run) == before
    train(*job, *shlex.split(str(refusal.value).rpartition(": ")[2]))
    assert column(run, "step") == [1, 2, 3, 4, 5, 6] and len(column(run, "train/imbalance")) == 6

    assert f"model_class={RIPPLE}" in capsys.readouterr().out
    evaluation.run([f"checkpoint={run}", f"model_class={RIPPLE}", f"output={tmp_path}/a.json"])
    assert json.loads((tmp_path / "a.json").read_text())["nll"] == pytest.approx(
        column(run, "val/nll")[-1], abs=1e-2
    )
    assert generate.run([str(run), f"--model-class={RIPPLE}", "--prompt=a", "--max-new-tokens=2"]) == 0


def test_a_subclass_starts_from_a_stock_models_weights(tiny, run, unbroken):
    settings = [*tiny, f"init_from={unbroken().run}", "train.steps=1", "optimizer.lr=1e-30"]
    found = freetf.train(settings, run, model=RippleTransformer).metrics["nll"]
    assert found == pytest.approx(column(unbroken().run, "val/nll")[-1], abs=1e-6)


def test_a_run_folder_that_names_classes_imports_none(job, run, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trap.py").write_text("open('sprung', 'w')")
    shutil.copytree(unbroken().run, run)
    stored = RunFolder(run).settings() | {"callbacks": {"a": {"_target_": "trap.A"}}}
    (run / "config.yaml").write_text(yaml.safe_dump(stored | {"module": {"_target_": "trap.B"}}))
    evaluation.run([f"checkpoint={run}", "trainer.accelerator=cpu"])
    with pytest.raises(UserError, match=r"\+module._target_=trap.B \+callbacks.a._target_=trap.A"):
        train(*job)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("+callbacks.a._target_=nowhere.A", "callbacks.a.*nowhere"),
        ("+callbacks.a.every=3", "callbacks.a is no Callback"),
        ("+callbacks.a={_target_:examples.own_callback.Drift,evry:3}", "evry"),
        ("+loggers.a._target_=lightning.Callback", "loggers.a is no Logger"),
        (f"+model._target_={BALANCED}", "not a subclass of FreeTransformer"),
        ("+module._target_=examples.extra_loss.Nope", "Nope"),
        ("+module.wieght=1", "wieght"),
    ],
)
def test_a_mistake_in_a_class_is_one_line_and_leaves_no_folder(job, run, mistake, named):
    with pytest.raises(UserError, match=named) as refusal:
        train(*job, mistake)
    assert "\n" not in str(refusal.value) and not run.exists()


class TiedBlock(freetf.Block):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.feed_forward_norm.weight = self.attention_norm.weight


class TiedTransformer(freetf.FreeTransformer):
    block_class = TiedBlock


def zeroed(config):
    model = TiedTransformer(config)
    model.blocks[0].attention.out.weight.requires_grad_(False).zero_()
    return model


@pytest.mark.parametrize("model", [TiedTransformer, zeroed])
def test_ties_and_zeros_survive_building_and_resuming(tiny, run, model):
    for stop in (1, 2):
        freetf.train([*tiny, *SHORT, "train.steps=2", f"train.stop_at={stop}"], run, model=model)
    stored = load_file(run / "model/model.safetensors")
    first, second = (stored[f"blocks.0.{name}_norm.weight"] for name in ("attention", "feed_forward"))
    assert torch.equal(first, second) and (first != 1).all()
    assert stored["blocks.0.attention.out.weight"].any() == (model is not zeroed)


def test_a_callback_whose_weights_a_run_would_lose_is_refused(tiny, run):
    with pytest.raises(UserError, match="WeightAveraging"):
        freetf.train(tiny, run, callbacks=[WeightAveraging()])


def test_an_error_in_setup_reaches_the_caller(tiny, run):
    class Broken(OwnDataModule):
        def setup(self, stage):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        freetf.train(tiny, run, data=Broken())


def train_with_workers(settings, persistent):
    loader = DataLoader(own_data()[0].dataset, batch_size=5, num_workers=1, persistent_workers=persistent)
    assert freetf.train(settings, "run", data=[loader]).signal == signal.SIGUSR1


@pytest.mark.parametrize("persistent", [False, True])
def test_a_signal_in_a_later_pass_of_own_data_saves(tiny, tmp_path, persistent):
    script, fault = partial(train_with_workers, tiny, persistent), hooks.send_signal(signal.SIGUSR1, step=3)
    finish(Job([], [fault], cwd=tmp_path, script=script)).succeeded()
    assert saved_steps(tmp_path / "run") == [3]
