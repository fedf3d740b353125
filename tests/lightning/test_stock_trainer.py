"""The module and the data module on a Trainer that knows nothing of freetf."""

import csv
import math
import signal
import sys
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import SimpleProfiler
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, TensorDataset

import freetf
from examples.extra_loss import BalancedBits
from examples.own_block import RippleTransformer
from freetf import (
    CorpusDataModule,
    DataConfig,
    FreeTransformer,
    FreeTransformerConfig,
    FreeTransformerModule,
    OptimizerConfig,
)
from freetf.errors import UserError
from freetf.inference.likelihood import WindowScorer
from freetf.lightning import parallel
from freetf.lightning.callbacks import LatentWarnings, Samples, Throughput
from tests.hooks import with_backend
from tests.jobs import Job, finish, rank_environments

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 257, "d_model": 16, "n_layers": 2, "n_heads": 2, "d_ff": 32, "latent_bits": 4}
MUON = OptimizerConfig(name="muon", lr=5e-3)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def corpus(path, **options):
    config = DataConfig(source="files", path=path, tokenizer="bytes", seq_len=16, val_fraction=0.1)
    return CorpusDataModule(config, **{"batch_size": 3} | options)


def fresh(kind=FreeTransformer, optimizer=MUON, **options):
    torch.manual_seed(0)
    return FreeTransformerModule(kind(FreeTransformerConfig(**SIZES)), optimizer, **options)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    checkpoints = any(isinstance(c, ModelCheckpoint) for c in options.get("callbacks", []))
    return L.Trainer(**quiet | {"accelerator": "cpu", "enable_checkpointing": checkpoints} | options)


def assert_equal(first, second, atol=0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=atol)


def test_the_readmes_program(text_file):
    data, module, best = corpus(text_file), fresh(), ModelCheckpoint(monitor="val/nll")
    fitter = L.Trainer(
        max_steps=8, val_check_interval=4, callbacks=[best, EarlyStopping("val/nll")], accelerator="cpu"
    )
    fitter.fit(module, datamodule=data)
    (found,) = fitter.validate(module, datamodule=data)
    expected = WindowScorer(module.model).metrics(data.corpus.validation(), data.corpus.weights)
    for name in ("nll", "latent_gain", "bits_per_byte", "scored_tokens"):
        assert found[f"val/{name}"] == pytest.approx(expected[name], abs=1e-6)
    assert fitter.global_step == 8 and best.best_model_score.item() == found["val/nll"]

    loaded = FreeTransformerModule.load_from_checkpoint(best.best_model_path)
    assert (loaded.optimizer, loaded.tokens) == (MUON, 8 * 3 * 16)
    freetf.save(loaded.model, data.tokenizer, "books-model")
    model, _ = freetf.load("books-model")
    assert_equal(model, module.model)
    assert model.config == module.model.config and model.config.eos_id == data.eos_id is not None
    assert loaded(torch.zeros(2, 5, dtype=torch.long)).logits.shape == (2, 5, 257)


@pytest.mark.parametrize(
    ("length", "saving", "workers"),
    [
        ({"max_steps": 8, "val_check_interval": 3}, {"monitor": "val/nll"}, 0),
        ({"max_steps": 8}, {"every_n_train_steps": 3}, 1),
        ({"max_epochs": 3, "limit_train_batches": 3}, {}, 0),
        ({"max_epochs": 2, "limit_train_batches": 4}, {"every_n_train_steps": 3}, 0),
    ],
    ids=str,
)
def test_a_fit_from_a_checkpoint_is_the_unbroken_one(text_file, length, saving, workers, recwarn):
    whole, resumed = fresh(final_free_bits=0.0), fresh(final_free_bits=0.0)
    keep = ModelCheckpoint("saved", "{step}", save_top_k=-1, **saving)
    trainer(**length, callbacks=[keep]).fit(whole, corpus(text_file))
    trainer(**length).fit(resumed, corpus(text_file, workers=workers), ckpt_path="saved/step=3.ckpt")
    assert_equal(resumed, whole)
    assert resumed.train_metrics == whole.train_metrics
    assert not any("not resumable" in str(warning.message) for warning in recwarn)


def test_without_max_steps_an_epoch_is_one_pass(text_file):
    data, seen = corpus(text_file, batch_size=28), []

    class Spy(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen.extend(batch["sample_index"])

    trainer(max_epochs=2, callbacks=[Spy()]).fit(fresh(), data)
    assert data.corpus.train_windows // 28 == 3 and seen == list(range(2 * 3 * 28))
    with pytest.raises(UserError, match="max_steps"):
        trainer(max_epochs=1).fit(fresh(), CorpusDataModule(DataConfig(source="synthetic", seq_len=65)))


def test_loggers_the_profiler_and_our_callbacks_see_every_step(text_file, caplog):
    data, logger, profiler = corpus(text_file), CSVLogger("logs"), SimpleProfiler()
    samples = Samples(data.tokenizer, "abc", max_new_tokens=3)
    callbacks = [LearningRateMonitor(), Throughput(), samples, LatentWarnings()]
    module = fresh(optimizer=OptimizerConfig(lr=1e-9, warmup=0.5, final_lr=0.1))
    options = {"logger": logger, "log_every_n_steps": 1, "callbacks": callbacks, "profiler": profiler}
    trainer(max_steps=4, **options).fit(module, data)
    with open(f"{logger.log_dir}/metrics.csv") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))

    def column(key):
        return [float(row[key]) for row in rows if row[key]]

    assert (
        column("train/lr")
        == column("lr-AdamW/pg1")[-4:]
        == pytest.approx([5e-10, 1e-9, 5.5e-10, 1e-10], abs=1e-15)
    )
    assert column("tokens") == [48, 96, 144, 192] and len(column("val/nll")) == 1
    assert len(column("train/tokens_per_s")) == len(profiler.recorded_durations["optimizer_step"]) == 4
    assert samples.text.startswith("abc") and "The decoder ignores the latent" in caplog.text


def test_fast_dev_run(text_file):
    (fitter := trainer(fast_dev_run=True)).fit(module := fresh(), corpus(text_file))
    assert fitter.global_step == 1 and module.val_metrics["scored_tokens"] == 3 * 16


def test_mixed_precision_covers_the_forward_pass_and_not_the_update(text_file):
    exact, mixed, seen = fresh(), fresh(), []
    mixed.model.blocks[0].register_forward_hook(lambda block, inputs, out: seen.append(out.dtype))
    mixed.on_before_optimizer_step = lambda optimizer: seen.append(torch.is_autocast_enabled("cpu"))
    for module, precision in ((exact, "32-true"), (mixed, "bf16-mixed")):
        trainer(max_steps=2, precision=precision).fit(module, corpus(text_file))
    assert set(seen) == {torch.bfloat16, False} and mixed.model.norm.weight.dtype == torch.float32
    assert mixed.val_metrics["nll"] == pytest.approx(exact.val_metrics["nll"], abs=0.02)


# At the default eps, AdamW turns the rounding in a gradient of 1e-8 into a twentieth of a step.
STEADY = OptimizerConfig(name="muon", lr=5e-3, eps=1e-6)


def fit_on_two_ranks(text_file, sharded):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1) if sharded else "ddp"
    options = {"max_steps": 4, "devices": 2, "strategy": strategy}
    keep = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    whole, resumed = (fresh(optimizer=STEADY, micro_batch_size=1) for _ in range(2))
    trainer(**options, callbacks=[keep]).fit(whole, corpus(text_file))
    if sharded:
        options["strategy"] = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    (fitter := trainer(**options)).fit(resumed, corpus(text_file), ckpt_path="saved/step=2.ckpt")
    assert resumed.train_metrics == whole.train_metrics
    (found,) = fitter.validate(resumed, corpus(text_file), verbose=False)
    weights = {name: parallel.gather(value) for name, value in resumed.state_dict().items()}
    torch.save((weights, found), f"{fitter.global_rank}.pt")


@pytest.mark.parametrize("sharded", [False, True])
def test_two_processes_agree_with_one_and_resume(text_file, tmp_path, sharded):
    script = partial(fit_on_two_ranks, text_file, sharded)
    finish(*(Job([], env=env, cwd=tmp_path, script=script) for env in rank_environments(2))).succeeded()
    (fitter := trainer(max_steps=4)).fit(alone := fresh(optimizer=STEADY), corpus(text_file))
    (expected,) = fitter.validate(alone, corpus(text_file), verbose=False)
    for rank in range(2):
        weights, found = torch.load(f"{rank}.pt")
        torch.testing.assert_close(weights, alone.state_dict(), rtol=0, atol=1e-4)
        # Reach is a distance in tokens, and a ratio of sums that are tiny in so young a model.
        reach = {"val/reach": pytest.approx(expected["val/reach"], rel=1e-4)}
        assert found == {name: pytest.approx(value, abs=1e-4) for name, value in expected.items()} | reach


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ({"gradient_clip_val": 1}, "clip="),
        ({"accumulate_grad_batches": 2}, "micro_batch_size="),
        ({"max_epochs": -1, "max_steps": -1}, "max_steps"),
        ({"overfit_batches": 1}, "your own loader"),
    ],
    ids=str,
)
def test_a_trainer_option_that_cannot_apply_names_our_argument(text_file, option, named):
    with pytest.raises(UserError, match=named):
        trainer(**{"max_steps": 1} | option).fit(fresh(), corpus(text_file))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"optimizer": OptimizerConfig(name="sgd")}, "optimizer.name"),
        ({"optimizer": "muon"}, "OptimizerConfig"),
        ({"micro_batch_size": 0, "clip": -1}, "clip must be positive.*micro_batch_size"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused(arguments, named):
    with pytest.raises(UserError, match=named):
        fresh(**arguments)


def test_a_tokenizer_larger_than_the_vocabulary_is_refused(text_file):
    module = FreeTransformerModule(FreeTransformer(FreeTransformerConfig(**SIZES | {"vocab_size": 200})))
    with pytest.raises(UserError, match=r"257 tokens.* 200"):
        trainer(max_steps=1).fit(module, corpus(text_file))


def global_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    blocked, config = signal.pthread_sigmask(signal.SIG_BLOCK, []), torch._dynamo.config.get_config_copy()
    flags = torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()
    return handlers, blocked, config, flags, torch.get_num_threads(), torch.get_default_dtype()


def test_a_second_fit_works_and_leaves_the_process_as_it_was(text_file, tiny, monkeypatch):
    monkeypatch.setattr(torch, "compile", with_backend("eager"))
    before, data, module = global_state(), corpus(text_file), fresh(compile=True)
    for fits in (1, 2):
        trainer(max_steps=2, limit_val_batches=0).fit(module, data)
        assert module.tokens == fits * 2 * 48 and global_state() == before
        generator = torch.get_rng_state()
        assert freetf.train([*tiny, "train.steps=2", "train.sample_tokens=0"], f"run{fits}").step == 2
        assert global_state() == before and torch.equal(generator, torch.get_rng_state())


def test_lightning_cli(text_file, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    model = [f"--model.model.config.{key}={value}" for key, value in SIZES.items()]
    data = ["--data.config.source=files", f"--data.config.path={text_file}", "--data.config.tokenizer=bytes"]
    data += ["--data.config.seq_len=16", "--data.batch_size=3"]
    rest = ["--model.optimizer.name=muon", "--model.z_loss=0.5"]
    rest += ["--trainer.max_steps=2", "--trainer.accelerator=cpu"]
    cli = LightningCLI(FreeTransformerModule, CorpusDataModule, args=["fit", *model, *data, *rest])
    assert cli.trainer.global_step == 2 and cli.model.optimizer.name == "muon"
    loaded = FreeTransformerModule.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path)
    assert_equal(loaded, cli.model)
    assert loaded.options.z_loss == 0.5

    config = {"class_path": "examples.own_block.RippleTransformer", "init_args": {"config": SIZES}}
    optimizer = {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1}}
    again = [
        f"--config={cli.trainer.log_dir}/config.yaml",
        f"--model.model={config}",
        f"--optimizer={optimizer}",
    ]
    cli = LightningCLI(FreeTransformerModule, CorpusDataModule, args=["fit", *again])
    assert isinstance(cli.model.model, RippleTransformer) and cli.model.train_metrics["train/lr"] == 0.1


def test_a_checkpoint_of_custom_classes_needs_them(text_file):
    module = BalancedBits(RippleTransformer(FreeTransformerConfig(**SIZES)), weight=0.25)
    (fitter := trainer(max_steps=1)).fit(module, corpus(text_file))
    fitter.save_checkpoint("a.ckpt")
    with pytest.raises(UserError, match=r"RippleTransformer.*model="):
        BalancedBits.load_from_checkpoint("a.ckpt")
    model = RippleTransformer(FreeTransformerConfig(**SIZES))
    loaded = BalancedBits.load_from_checkpoint("a.ckpt", model=model)
    assert_equal(loaded, module)
    assert loaded.weight == 0.25 and loaded.model.config == module.model.config


def test_every_form_of_batch_trains_alike():
    ids = torch.randint(257, (4, 9))
    forms = [
        ids,
        TensorDataset(ids.int()),
        [{"tokens": row[:-1], "targets": row[1:]} for row in ids],
        [{"input_ids": row} for row in ids],
        [{"input_ids": row, "labels": row, "attention_mask": torch.ones(9)} for row in ids],
    ]
    modules = [fresh() for _ in forms]
    for module, form in zip(modules, forms, strict=True):
        trainer(max_epochs=1).fit(module, DataLoader(form, 2), DataLoader(form, 3))
        assert_equal(module, modules[0])
        assert module.val_metrics == modules[0].val_metrics
    assert module.val_metrics["scored_tokens"] == 32 and "bits_per_byte" not in module.val_metrics


def test_loss_gets_each_micro_batch_with_the_loaders_other_entries():
    seen = []

    class Spy(FreeTransformerModule):
        def loss(self, batch):
            seen.append((batch["name"], batch["tokens"].shape, batch["noise"].shape))
            return self.model(batch["tokens"], batch["targets"]).loss

    module = Spy(fresh().model, micro_batch_size=2)
    rows = [{"input_ids": torch.randint(257, (6,)), "name": name} for name in "abc"]
    trainer(max_steps=1).fit(module, DataLoader(rows, 3))
    assert seen == [(["a", "b"], (2, 5), (2, 5, 4)), (["c"], (1, 5), (1, 5, 4))]
    assert module.train_metrics["train/ce"] == pytest.approx(math.log(257), abs=0.5)


def test_an_optimizer_that_evaluates_often_and_a_scheduler_that_watches_validation():
    plateau = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.99, factor=0.5)
    module = fresh(optimizer=partial(torch.optim.LBFGS, lr=0.5, max_iter=3), scheduler=plateau)
    loader = DataLoader(torch.arange(18).view(2, 9), 2)
    (fitter := trainer(max_epochs=3)).fit(module, loader, loader)
    assert (fitter.global_step, module.tokens, module.train_metrics["train/lr"]) == (3, 48, 0.25)
    assert module.val_metrics["ce"] < 4


def test_a_corpus_loader_without_its_data_module_is_refused(text_file):
    with pytest.raises(UserError, match="datamodule="):
        trainer(max_epochs=2).fit(fresh(), corpus(text_file).train_dataloader())


def test_the_logged_rate_is_the_one_that_was_used():
    loader, used = DataLoader(torch.arange(18).view(2, 9), 2), []

    def spied(lr):
        module = fresh(optimizer=OptimizerConfig(lr=lr, final_lr=1))
        module.on_before_optimizer_step = lambda optimizer: used.append(optimizer.param_groups[0]["lr"])
        return module

    (fitter := trainer(max_steps=1)).fit(spied(1e-2), loader)
    fitter.save_checkpoint("a.ckpt")
    trainer(max_steps=2).fit(module := spied(1e-4), loader, ckpt_path="a.ckpt")
    assert used == [1e-2, module.train_metrics["train/lr"]] == [1e-2, 1e-2]
    Tuner(trainer(max_steps=9)).lr_find(spied(1e-2), loader, min_lr=1e-7, num_training=3, update_attr=False)
    assert used[2] < 1e-4 and used[2] < used[3] < used[4]


def test_an_optimizer_from_an_override_is_not_clipped_and_a_loaded_model_trains_and_tests():
    class Plain(FreeTransformerModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    module, loader = Plain(fresh().model.eval()), DataLoader([{"input_ids": torch.arange(3)}])
    (fitter := trainer(max_steps=1)).fit(module, loader)
    norm = torch.nn.utils.get_total_norm([p.grad for p in module.parameters()])
    assert norm == pytest.approx(module.train_metrics["train/grad_norm"]) and norm > 1
    assert module.model.blocks[0].training
    assert fitter.test(module, loader, verbose=False)[0]["test/scored_tokens"] == 2
    assert fitter.predict(module, loader)[0].ce.shape == (1, 2)


def test_the_kl_floor_moves_to_its_final_value_in_training_alone(text_file):
    module, floors = fresh(final_kl_floor=0.8), []
    module.model.register_forward_pre_hook(lambda _, a, given: floors.append(given), with_kwargs=True)
    trainer(max_steps=4, limit_val_batches=0).fit(module, corpus(text_file))
    assert [given["kl_floor"] for given in floors] == pytest.approx([0.2, 0.4, 0.6, 0.8])
    tokens = torch.arange(8).view(1, 8)
    inputs = {"targets": tokens + 1, "noise": torch.rand(1, 8, 4), "free_bits": 4.0}
    free, priced = module(tokens, **inputs), module(tokens, **inputs, kl_floor=0.8)
    assert free.loss.item() == pytest.approx(free.ce.mean().item())
    assert priced.loss.item() == pytest.approx((free.ce + 0.8 * free.kl).mean().item())
    with pytest.raises(UserError, match="final_kl_floor must be from 0 to 1"):
        fresh(final_kl_floor=2)


def test_the_latents_delay_holds_for_its_steps_and_in_training_alone(text_file):
    model, delays = FreeTransformer(FreeTransformerConfig(**SIZES, latent_span=4)), []
    model.register_forward_pre_hook(lambda m, _, given: delays.append(given.get("delay")), with_kwargs=True)
    module = FreeTransformerModule(model, latent_delay=3, latent_delay_steps=2)
    module(torch.ones(1, 4, dtype=torch.long))
    trainer(max_steps=3, limit_val_batches=0).fit(module, corpus(text_file))
    assert delays == [None, 3, 3, None]
    with pytest.raises(UserError, match="none of a span's 4 positions"):
        FreeTransformerModule(model, latent_delay=4)
    with pytest.raises(UserError, match=r"train\.latent_delay \(1\)"):
        freetf.train("train.latent_delay=1", "run")


def test_the_stock_module_opens_the_checkpoint_of_a_subclass(text_file):
    module = BalancedBits(FreeTransformer(FreeTransformerConfig(**SIZES)), weight=0.25)
    (fitter := trainer(max_steps=1)).fit(module, corpus(text_file))
    fitter.save_checkpoint("a.ckpt")
    assert_equal(FreeTransformerModule.load_from_checkpoint("a.ckpt"), module)
    assert_equal(FreeTransformerModule.load_from_checkpoint("a.ckpt", model=fresh().model), module)
    with pytest.raises(TypeError, match="weight"):
        fresh(weight=0.25)
    with pytest.raises(TypeError, match="cannot be called on an instance"):
        fresh().load_from_checkpoint("a.ckpt")


def validate_then_fit(text_file):
    torch.distributed.get_backend = lambda *_: "other"  # on gloo alone, Lightning keeps out of inference mode
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    fitter, module = trainer(max_steps=1, devices=2, strategy=strategy), fresh()
    fitter.validate(module, corpus(text_file), verbose=False)
    fitter.fit(module, corpus(text_file))


def test_a_sharded_model_validates_before_it_fits(text_file, tmp_path):
    script = partial(validate_then_fit, text_file)
    finish(*(Job([], env=env, cwd=tmp_path, script=script) for env in rank_environments(2))).succeeded()


@pytest.mark.parametrize(("final", "first_warned"), [(None, 4), (2.0, 8)])
def test_a_rising_budget_gives_the_latent_longer_to_wake(text_file, final, first_warned):
    warnings, warned = LatentWarnings(), []

    class Spy(L.Callback):
        def on_validation_end(self, trainer, module):
            warned.extend(trainer.global_step for _ in warnings.warned)

    model = FreeTransformer(FreeTransformerConfig(**SIZES | {"latent_init": "gated"}))
    module = FreeTransformerModule(model, final_free_bits=final)
    trainer(max_steps=10, val_check_interval=4, callbacks=[warnings, Spy()]).fit(module, corpus(text_file))
    assert warned[0] == first_warned
