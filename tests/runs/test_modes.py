"""Runs with modes, on examples of two kinds: letters, and digits."""

import json
import math
import random
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch

import freetf
from freetf import CorpusDataModule, DataConfig, FreeTransformerConfig, FreeTransformerModule
from freetf.cli import evaluation
from freetf.config.schema import MODES_LR
from freetf.errors import UserError
from freetf.inference.diagnostics import latent_reach
from freetf.inference.particles import particle_filter
from freetf.runs.folder import RunFolder
from freetf.weights.checkpoint import checkpoint_path
from freetf.weights.loading import load_for_scoring
from freetf.weights.tensors import stored_tensors
from tests.hooks import with_backend
from tests.jobs import assert_agrees, assert_identical, column, launch, train
from tests.tiny import modes_model, tiny_model
from tests.weights.test_pretrained import write

pytestmark = pytest.mark.slow

SIZES = """
model=free_tiny model.d_model=16 model.n_layers=2 model.n_heads=2 model.d_ff=32 model.tie_embeddings=true
data.tokenizer=bytes optimizer.name=adamw optimizer.lr=0.02 optimizer.table_lr=0.1
""".split()  # noqa: SIM905
MODES = ["model.latent_posterior=exact", "model.latent_bits=1"]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "accelerator": "cpu"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the examples as pairs and as plain documents, each ten tokens or so."""
    folder, draw = tmp_path_factory.mktemp("modes"), random.Random(0)
    replies = ["".join(draw.choices(draw.choice(["abc", "123"]), k=draw.randint(5, 8))) for _ in range(200)]
    pairs = [{"q": f"{i:03d}", "a": reply} for i, reply in enumerate(replies)]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    (folder / "texts.jsonl").write_text("\n".join(json.dumps({"text": reply}) for reply in replies))
    return folder


@pytest.fixture(scope="module")
def common(folder):
    return [
        *("data=files", f"data.path={folder}/pairs.jsonl", "data.prompt_field=q", "data.completion_field=a"),
        *("data.seq_len=32", "data.val_fraction=0.2", "train.batch_size=5", "train.sample_tokens=2"),
        *("train.steps=4", "trainer.accelerator=cpu", "logger=none"),
    ]


@pytest.fixture(scope="module")
def trained(common, folder):
    """A run from scratch, whose two codes differ clearly."""
    train(*common, *SIZES, *MODES, "train.steps=60", "train.val_every=60", f"run_dir={folder}/trained")
    return folder / "trained"


@pytest.fixture(scope="module")
def tuning(common, trained):
    return [*common, f"init_from={trained}", "train.lora_rank=2", "train.codes_first=0.5"]


@pytest.fixture(scope="module")
def tuned(tuning, folder):
    train(*tuning, f"run_dir={folder}/tuned")
    return folder / "tuned"


def summary(run):
    return json.loads((run / "summary.json").read_text())


def test_the_codes_find_the_two_kinds_and_the_logs_say_so(trained, capsys):
    found = summary(trained)
    assert found["code_bits"] > 0.8 and min(found["code_share"]) > 0.3 and found["latent_gain"] > 0
    assert found["pf_nll"] == pytest.approx(found["nll"])
    assert "free_bits" not in (trained / "model/README.md").read_text()
    assert column(trained, "val/code_share/1") == found["code_share"][1:]
    evaluation.run([str(trained)])
    printed = capsys.readouterr().out
    assert f"{found['nll']:.4f}" in printed and f"{found['code_share'][1]:.1%}" in printed
    assert "exact" in printed and "bound" not in printed


@pytest.mark.parametrize("kind", ["pairs", "texts"])
def test_validation_is_exact_with_several_examples_in_a_window(folder, kind):
    model = tiny_model(vocab_size=257, latent_posterior="exact", latent_bits=2)
    model.modes.scale.fill_(1.0)
    model.modes.shares.copy_(prior := torch.tensor([0.1, 0.2, 0.3, 0.4]))
    keys = {"prompt_field": "q", "completion_field": "a"} if kind == "pairs" else {}
    config = DataConfig(source="files", path=f"{folder}/{kind}.jsonl", tokenizer="bytes", seq_len=32, **keys)
    data, module = CorpusDataModule(config, 2), FreeTransformerModule(model, micro_batch_size=1)
    L.Trainer(**QUIET, precision="64-true").validate(module, datamodule=data, verbose=False)

    # Each example alone, under each code in turn.
    (windows,), costs, count = data.corpus.validation().values(), [], 0
    for batch in (windows.batch([index]) for index in range(len(windows))):
        tokens, targets = (
            batch[name][batch.get("mask", batch["tokens"] >= 0)] for name in ("tokens", "targets")
        )
        starts = (tokens[1:] == 256).nonzero().flatten() + 1
        for ids, wanted in zip(tokens.tensor_split(starts), targets.tensor_split(starts), strict=True):
            logits = [model(ids[None], codes=torch.full_like(ids[None], k)).logits[0] for k in range(4)]
            costs.append(
                [torch.nn.functional.cross_entropy(x, wanted, reduction="sum").item() for x in logits]
            )
            count += int((wanted >= 0).sum())
    costs = torch.tensor(costs, dtype=torch.float64)
    joint, found = prior.log() - costs, module.val_metrics
    posterior = joint.softmax(1)
    bits = (posterior * (posterior / posterior.mean(0)).log2()).sum(1).mean()
    assert found["scored_examples"] == len(costs) > 1.5 * len(windows)
    assert found["nll"] == pytest.approx(-joint.logsumexp(1).sum().item() / count, abs=1e-6)
    assert found["prior_ce"] == pytest.approx((costs * prior).sum().item() / count, abs=1e-6)
    assert found["code_share"] == pytest.approx(posterior.mean(0).tolist(), abs=1e-5)
    assert found["code_bits"] == pytest.approx(bits.item(), abs=1e-5) and bits > 0.05


def test_a_conversation_of_several_turns_has_one_code(tmp_path):
    model = modes_model()
    chats = [
        [{"role": role, "content": f"{i}{turn}"} for turn in range(2) for role in ("user", "assistant")]
        for i in range(20)
    ]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    config = DataConfig(source="files", path=str(path), tokenizer="bytes", seq_len=256, val_fraction=0.3)
    data, module = CorpusDataModule(config, 2), FreeTransformerModule(model)
    L.Trainer(**QUIET, precision="64-true").validate(module, datamodule=data, verbose=False)

    costs = []
    for encoder, prompt, body in data.corpus.validation_documents():
        ids, scored = map(torch.tensor, encoder.encode_alone(prompt.encode(), body.encode()))
        tokens, targets = ids[None, :-1].long(), ids[None, 1:].long().masked_fill(~scored[1:], -100)
        ce = torch.stack(
            [model(tokens, targets, codes=torch.full_like(tokens, k)).ce.sum() for k in range(4)]
        )
        costs.append(-(model.modes.shares.log() - ce).logsumexp(0).item())
    (windows,), found = data.corpus.validation().values(), module.val_metrics
    assert found["scored_examples"] == len(costs) > len(windows)
    assert found["nll"] == pytest.approx(sum(costs) / found["scored_tokens"], abs=1e-6)


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [([], 1), (["trainer=ddp"], 2), (["trainer=fsdp", "trainer.activation_checkpointing=true"], 2)],
)
def test_every_layout_agrees_with_one_pass_in_one_process(tuning, tuned, run, layout, ranks):
    arguments = [*tuning, *layout, "train.micro_batch_size=2", f"run_dir={run}"]
    train(*arguments) if ranks == 1 else launch(arguments, ranks).succeeded()
    assert_agrees(run, tuned)
    found, wanted = (freetf.load(path)[0].modes.state_dict() for path in (run, tuned))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


def test_a_lora_run_stores_its_codes_and_resumes_exactly(tuning, tuned, run):
    for stop in (1, 2, 3):  # before, at and after the end of codes_first
        train(*tuning, f"run_dir={run}", f"train.stop_at={stop}")
    train(f"resume={run}")
    assert_identical(run, tuned)
    stored = stored_tensors(checkpoint_path(run, 2) / "weights")
    assert freetf.load(run)[0].modes.state_dict(prefix="modes.").keys() <= stored.keys()


def test_a_cooldown_does_not_freeze_the_decoder_again(tuned, run):
    train(f"fork={tuned}", "cooldown=6", "train.stop_at=5", f"run_dir={run}")
    before, after = (freetf.load(path)[0].blocks.state_dict() for path in (tuned, run))
    assert not all(torch.equal(before[name], after[name]) for name in before)


def test_a_cooldown_goes_on_from_the_vectors_default_rate(common, tmp_path):
    sizes, parent = [word for word in SIZES if "table_lr" not in word], tmp_path / "parent"
    train(*common, *sizes, *MODES, "optimizer.final_lr=0.01", f"run_dir={parent}")
    train(f"fork={parent}", "cooldown=1", f"run_dir={tmp_path}/fork")
    before, after = (freetf.load(tmp_path / name)[0].modes.weight for name in ("parent", "fork"))
    assert (
        0 < (after - before).abs().max() < 2 * 0.01 * MODES_LR
    )  # Adam's steps are about as long as its rate


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_codes_first_leaves_every_other_weight_as_it_was(common, trained, run, optimizer, tmp_path):
    model, tokenizer = freetf.load(trained)
    model.modes.measured.zero_()  # as if its decoder had never trained with the codes
    freetf.save(model, tokenizer, trained := tmp_path / "start")
    keys = [f"optimizer.name={optimizer}", "optimizer.weight_decay=1", "train.codes_first=0.5"]
    train(*common, f"init_from={trained}", *keys, "train.milestone_every=2", f"run_dir={run}")
    start, alone, end = (
        dict(freetf.load(path)[0].named_parameters()) for path in (trained, checkpoint_path(run, 2), run)
    )
    assert [name for name in start if not torch.equal(start[name], alone[name])] == ["modes.weight"]
    assert not any(torch.equal(alone[name], end[name]) for name in start)


def test_a_longer_run_does_not_freeze_the_decoder_again(common, trained, run):
    keys = [*common, f"init_from={trained}", "train.codes_first=0.5", "train.milestone_every=1"]
    train(*keys, f"run_dir={run}")
    train(*keys, "train.steps=12", "train.stop_at=5", f"run_dir={run}")
    before, after = (freetf.load(checkpoint_path(run, step))[0].norm.weight for step in (4, 5))
    assert not torch.equal(before, after)


def test_an_import_and_its_baseline_read_the_same_batches(common, tmp_path):
    write(tmp_path / "llama")
    arguments = [*common, f"init_from={tmp_path}/llama", "experiment=finetune", MODES[0], "train.steps=1"]
    for name, own in {"modes": [], "baseline": ["model.latent_bits=0"]}.items():
        train(*arguments, *own, f"run_dir={tmp_path / name}")
    modes, baseline = tmp_path / "modes", tmp_path / "baseline"
    assert freetf.load(modes)[0].config.n_codes == 4
    assert RunFolder(modes).record()["fingerprint"] == RunFolder(baseline).record()["fingerprint"]
    assert column(modes, "train/loss") == pytest.approx(column(baseline, "train/loss"), abs=0.01)

    # A plain decoder of freetf's own can be given modes too.
    again = tmp_path / "again"
    train(*common, f"init_from={baseline}", MODES[0], "train.lora_rank=2", f"run_dir={again}")
    model, plain = (freetf.load(path)[0] for path in (again, baseline))
    assert model.config.n_codes == 4 and torch.equal(model.embedding.weight, plain.embedding.weight)


def test_weights_that_rely_on_another_latent_are_refused(common, trained, unbroken, run):
    for origin, key, message in [
        (f"init_from={unbroken().run}", MODES[0], "relies on its encoder"),
        (f"init_from={trained}", "model.latent_posterior=encoder", "do not fit"),
        (f"init_from={trained}", "model.latent_bits=0", "do not fit"),
        (f"init_from={trained}", "model.latent_layer=0", "do not fit"),
        (f"init_from={trained}", "train.final_free_bits=1", "needs an encoder"),
        (f"fork={unbroken().run}", MODES[0], "a fork keeps"),
        (f"fork={trained}", "model.latent_bits=0", "a fork keeps"),
    ]:
        with pytest.raises(UserError, match=message):
            train(*(common if origin.startswith("init") else ()), origin, key, f"run_dir={run}")
    assert not run.exists()


def test_what_needs_an_encoder_is_refused(trained):
    model, tokenizer = freetf.load(trained)
    with pytest.raises(UserError, match="needs an encoder"):
        latent_reach(model, tokenizer, "abcabc")
    with pytest.raises(UserError, match="no particle filter"):
        particle_filter(model, ids := torch.ones(1, 4).long(), ids)
    for key in ("particles=4", "samples=4"):
        with pytest.raises(UserError, match="exact"):
            evaluation.run([str(trained), key])


def test_rendered_conversations_are_not_cut_into_turns(folder):
    config = DataConfig(source="files", path=f"{folder}/texts.jsonl", tokenizer="bytes", parse_markers=True)
    model = FreeTransformerConfig(latent_posterior="exact", chat_template="{{ messages }}{{ eos_token }}")
    with pytest.raises(UserError, match="each turn"):
        CorpusDataModule(config, model=model).setup()


def test_the_prior_is_never_rounded_to_16_bits(trained, tmp_path):
    model, tokenizer = freetf.load(trained)
    wanted = {name: buffer.clone() for name, buffer in model.modes.named_buffers()}
    freetf.save(model.bfloat16(), tokenizer, tmp_path)
    for found, _ in (freetf.load(tmp_path), load_for_scoring(trained, None, torch.device("cpu"), "bf16")):
        assert found.norm.weight.dtype == torch.bfloat16
        torch.testing.assert_close(dict(found.modes.named_buffers()), wanted, rtol=0, atol=0)


def test_a_stock_trainer_resumes_compiles_and_mixes_precision(trained, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", with_backend("eager"))
    config = DataConfig(source="files", path=f"{folder}/texts.jsonl", tokenizer="bytes", seq_len=32)

    def fit(precision="32-true", steps=2, start=None, **options):
        module = FreeTransformerModule(freetf.load(trained)[0], partial(torch.optim.SGD, lr=0.1), **options)
        trainer = L.Trainer(**QUIET, max_steps=steps, precision=precision, limit_val_batches=0)
        trainer.fit(module, datamodule=CorpusDataModule(config, 4), ckpt_path=start)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module.model.state_dict()

    wanted, start = fit(), freetf.load(trained)[0].state_dict()
    fit(steps=1)
    torch.testing.assert_close(fit(start=tmp_path / "1.ckpt"), wanted, rtol=0, atol=0)
    torch.testing.assert_close(fit(compile=True, activation_checkpointing=True), wanted)
    mixed = fit("bf16-mixed")
    for name in ("modes.weight", "blocks.1.attention.out.weight"):  # each moves as it does in float32
        assert (
            math.dist(mixed[name].flatten(), wanted[name].flatten())
            < 0.2 * (wanted[name] - start[name]).norm()
        )


def test_the_stored_model_with_modes_still_means_the_same():
    fixtures = Path(__file__).parents[1] / "fixtures"
    model, _ = freetf.load(fixtures / "modes_model_v4")
    expected = json.loads((fixtures / "modes_model_v4_expected.json").read_text())
    ids = torch.tensor([[256, *b"007abcab"], [256, *b"00712312"]])
    out = model(ids[:, :-1], ids[:, 1:].masked_fill(torch.arange(8) < 3, -100))
    assert (out.ce + out.kl).sum(1).tolist() == pytest.approx(expected["nll"], abs=1e-4)
    assert out.codes[:, 0].tolist() == expected["codes"] and model.modes.shares.tolist() == expected["shares"]
