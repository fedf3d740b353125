import json
import shutil
from pathlib import Path

import lightning as L
import pytest
import torch

import freetf
from freetf import FreeTransformerModule
from freetf.cli import evaluation, generate
from freetf.config.schema import RunConfig, TrainConfig
from freetf.data.tokenizer import byte_tokenizer
from freetf.errors import UserError
from freetf.model.transformer import is_latent
from freetf.runs.memory import estimate_host_memory, estimate_memory
from freetf.weights.checkpoint import checkpoint_path
from freetf.weights.tensors import in_shards, stored_tensors
from tests.jobs import assert_agrees, assert_identical, assert_same_weights, column, launch, train
from tests.tiny import tiny_model

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
LORA = ["train.lora_rank=2", "train.lora_alpha=6", "train.steps=4", "train.val_every=2", "train.particles=2"]


@pytest.fixture(scope="module")
def tuning(tiny, unbroken):
    return [*tiny, *LORA, "train.checkpoint_every=2", f"init_from={unbroken().run}"]


@pytest.fixture(scope="module")
def tuned(tuning, tmp_path_factory):
    run = tmp_path_factory.mktemp("lora") / "run"
    train(*tuning, f"run_dir={run}")
    return run


def test_checkpoints_hold_what_trains_and_the_model_is_merged(tuned, unbroken):
    before, after = (freetf.load(run)[0].state_dict() for run in (unbroken().run, tuned))
    last = checkpoint_path(tuned, 4)
    stored = {name: tensor.read() for name, tensor in in_shards(last / "weights").items()}
    adapters = {name for name in stored if ".lora." in name}
    assert len(adapters) == 2 * 5 * 2 and stored.keys() - adapters == set(filter(is_latent, before))
    assert {name.rpartition(".")[0] for name in stored_tensors(last / "optimizer")} == stored.keys()
    assert after.keys() == before.keys()
    for name, weight in before.items():
        if (up := stored.get(name.replace(".weight", ".lora.up"))) is not None and not is_latent(name):
            assert up.any()
            torch.testing.assert_close(
                after[name], weight + 3 * up @ stored[name.replace("weight", "lora.down")]
            )
        else:
            assert torch.equal(after[name], weight) != is_latent(name), name
    assert_same_weights(last, tuned / "model")
    assert json.loads((tuned / "run.json").read_text())["parameters"] == sum(map(torch.numel, after.values()))
    assert json.loads((last / "checkpoint.json").read_text())["format_version"] == 2


def test_the_commands_take_such_a_checkpoint(tuned, tuning, run, tmp_path, capsys):
    middle, output = checkpoint_path(tuned, 2), tmp_path / "figures.json"
    evaluation.run([f"checkpoint={middle}", f"output={output}", "trainer.accelerator=cpu"])
    assert json.loads(output.read_text())["nll"] == pytest.approx(column(tuned, "val/nll")[0], abs=1e-5)
    capsys.readouterr()
    generate.run([str(middle), "--prompt=a", "--max-new-tokens=5", "--ignore-eos", "--json", "--device=cpu"])
    assert len(json.loads(capsys.readouterr().out)["codes"]) >= 5
    train(*tuning, f"init_from={middle}", f"run_dir={run}", "train.steps=1", "optimizer.lr=1e-30")
    assert_same_weights(checkpoint_path(run, 1), middle)


def test_a_resume_is_exact_and_keeps_the_rank(tuned, tuning, run):
    train(*tuning, f"run_dir={run}", "train.stop_at=2")
    with pytest.raises(UserError, match=r"train.lora_rank \(2, now 4\)"):
        freetf.train([*tuning, "train.lora_rank=4"], run)
    train(*tuning, f"run_dir={run}")
    assert_identical(run, tuned)


def test_ranks_agree_with_one_process_across_layouts(tuned, tuning, run):
    fsdp = ["trainer=fsdp", "trainer.activation_checkpointing=true"]
    for stop, layout in [(1, fsdp), (3, ["trainer=ddp"]), (4, fsdp)]:
        launch([*tuning, *layout, f"run_dir={run}", f"train.stop_at={stop}"], ranks=2).succeeded()
    assert_agrees(run, tuned)
    torch.testing.assert_close(*(freetf.load(x)[0].state_dict() for x in (run, tuned)), rtol=0, atol=1e-4)


def test_a_base_may_move_with_the_run_but_not_change_or_vanish(tuning, unbroken, tmp_path):
    base = shutil.copytree(unbroken().run / "model", tmp_path / "old/base")
    settings = [*tuning, f"init_from={base}", "train.stop_at=1"]
    freetf.train(settings, tmp_path / "old/run")
    new = (tmp_path / "old").rename(tmp_path / "new")
    freetf.load(new / "run")

    model, tokenizer = freetf.load(new / "base")
    model.norm.weight.data[0] += 1e-6
    freetf.save(model, tokenizer, new / "base")
    for fault in (rf"{new}/base has changed \(norm.weight", f"{base} is missing"):
        with pytest.raises(UserError, match=f"base model {fault}"):
            freetf.load(new / "run")
        with pytest.raises(UserError, match=f"base model {fault}"):
            freetf.train([*settings, "train.stop_at=2"], new / "run")
        shutil.rmtree(new / "base", ignore_errors=True)
    assert [path.name for path in (new / "run/checkpoints").iterdir()] == ["step_000001"]

    shutil.copytree(checkpoint_path(new / "run", 1), new / "base")
    with pytest.raises(UserError, match="base model"):
        freetf.load(new / "run")


def test_the_preset_tunes_an_import_and_keeps_to_its_commit(run, tmp_path, monkeypatch):
    from tests.weights.test_pretrained import write

    newest = ["old"]
    for commit in ("old", "new"):
        write(tmp_path / commit, "Qwen3", head_dim=8, tie_word_embeddings=True, max_position_embeddings=512)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, revision, **__: tmp_path / (revision or newest[0])
    )
    settings = "experiment=chat_lora data=files data.seq_len=384 model.embedding_rank=8 logger=none"
    short = ["train.steps=2", "train.val_tokens=384", "train.particles=0", "trainer.accelerator=cpu"]
    train(*settings.split(), *short, f"data.path={ROOT / 'examples/conversations.jsonl'}", f"run_dir={run}")
    newest[0] = "new"
    assert_same_weights(checkpoint_path(run, 2), run / "model")
    assert "blocks.0.attention.key_norm.weight" not in stored_tensors(checkpoint_path(run, 2) / "weights")


class Gated(freetf.Block):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.gain = torch.nn.Parameter(torch.ones(1))

    def forward(self, x, context, source=None):
        return super().forward(x, context, source) * self.gain


class WithGains(freetf.FreeTransformer):
    block_class = Gated


class Thaw(L.Callback):
    def on_train_start(self, trainer, module):
        trainer.optimizers[0].param_groups[0]["params"].append(module.model.norm.weight.requires_grad_())


def test_what_a_subclass_adds_or_a_callback_thaws_is_trained_and_stored(tuning, unbroken, run):
    settings = [*tuning, f"init_from={unbroken().run}/best", "train.stop_at=1"]
    freetf.train(settings, run, model=WithGains, callbacks=[Thaw()])
    model = freetf.load(run, model_class=WithGains)[0]
    assert model.blocks[0].gain != 1
    assert not torch.equal(model.norm.weight, freetf.load(unbroken().run / "best")[0].norm.weight)


def test_the_estimate_counts_only_what_trains():
    config = freetf.FreeTransformerConfig(latent_bits=4, qk_norm=True, nope_layers=[5])
    module = FreeTransformerModule(freetf.FreeTransformer(config), lora_rank=2)
    trained = sum(p.numel() for p in module.parameters() if p.requires_grad)
    settings = RunConfig(train=TrainConfig(lora_rank=2))
    assert estimate_memory(config, settings, 1, 1, gpu=True)["optimizer"] == 8 * trained
    assert estimate_host_memory(config, settings, 8, 2, gpu=True)["saving"] == 12 * trained / 2


def test_a_model_that_the_caller_built_is_stored_whole(tiny, tuned, unbroken, run):
    for _ in range(2):  # the second time, the run has finished
        model = freetf.load(unbroken().run)[0]
        assert freetf.train([*tiny, *LORA], run, model=model).metrics["pf_nll"] > 0
        freetf.save(model, byte_tokenizer(), run / "saved")
        assert_same_weights(run / "saved", tuned)
    assert "norm.weight" in stored_tensors(checkpoint_path(run, 4) / "weights")
    assert_same_weights(checkpoint_path(run, 4), tuned)


@pytest.mark.parametrize(("optimizer", "half"), [("adamw", False), ("muon", True)])
def test_lora_on_a_stock_trainer(tmp_path, optimizer, half):
    model, ids = tiny_model().float(), torch.randint(40, (4, 9))
    codes = torch.zeros_like(ids)
    before = model(ids, codes=codes).logits
    config = freetf.OptimizerConfig(name=optimizer, lr=1e-2)
    module = FreeTransformerModule(model, config, lora_rank=2, lora_alpha=4, freeze_first_half=half)
    assert torch.equal(model(ids, codes=codes).logits, before)
    assert (model.blocks[0].attention.out.lora is None) == half
    trainer = L.Trainer(accelerator="cpu", max_steps=3, barebones=True)
    trainer.fit(module, torch.utils.data.DataLoader(ids, 2))
    after = model(ids, codes=codes).logits
    assert model.blocks[2].attention.out.lora.up.any() and not torch.allclose(after, before)

    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert torch.equal(
        FreeTransformerModule.load_from_checkpoint(tmp_path / "a.ckpt")(ids, codes=codes).logits, after
    )
    freetf.save(model, byte_tokenizer(), tmp_path / "merged")
    torch.testing.assert_close(
        freetf.load(tmp_path / "merged")[0](ids, codes=codes).logits, after, atol=1e-4, rtol=0
    )
    with pytest.raises(UserError, match="adapters of rank 2"):
        FreeTransformerModule(model)


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("init_from=null", "untrained decoder"),
        ("train.lora_rank=null", "needs"),
        ("train.lora_rank=17", "up to"),
    ],
)
def test_settings_that_make_no_sense_are_refused(tuning, run, mistake, named):
    with pytest.raises(UserError, match=named):
        freetf.train([*tuning, mistake], run)


def test_a_stored_lora_run_and_its_base_open_and_resume_as_they_did(tmp_path):
    """The base has `qk_norm` and `nope_layers`. Never regenerate either fixture."""
    logits = {
        "attention_model_v3": [0.004781, 0.984727, 1.073379, -2.202614],
        "lora_run_v2": [0.086608, 0.989095, 0.897125, -2.065669],
    }
    tokens = torch.tensor([[1, 2, 3, 4]])
    for name, expected in logits.items():
        model, _ = freetf.load(shutil.copytree(ROOT / "tests/fixtures" / name, tmp_path / name))
        assert model(tokens, codes=tokens % 4).logits[0, -1, :4].tolist() == pytest.approx(expected, abs=1e-5)
    settings = """
    init_from=attention_model_v3 data=synthetic train.lora_rank=2 train.lora_alpha=4 optimizer.lr=0.05
    train.steps=4 train.batch_size=2 train.val_tokens=128 train.sample_tokens=0 train.particles=0 logger=none
    trainer.accelerator=cpu
    """
    assert freetf.train(settings, tmp_path / "lora_run_v2").metrics["nll"] == pytest.approx(2.75856, abs=1e-4)
