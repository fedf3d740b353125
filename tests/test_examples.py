import ast
import csv
import json
import re
from pathlib import Path

import pytest
import torch

import freetf
from examples.extra_loss import BalancedBits
from examples.own_block import RippleTransformer
from freetf.data.tokenizer import byte_tokenizer
from tests import hooks
from tests.jobs import Job, column, finish, history, rank_environments, train
from tests.surface import DOCUMENTED
from tests.tiny import tiny_model

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


def run_example(name, cwd, *arguments, ranks=1, spies=()):
    cwd.mkdir(exist_ok=True)
    places = rank_environments(ranks) if ranks > 1 else [{"CUDA_VISIBLE_DEVICES": ""}]
    return finish(*(Job(arguments, spies, env, cwd, script=EXAMPLES / name) for env in places)).succeeded()


def logged(folder, key):
    (path,) = folder.rglob("metrics.csv")
    return [float(row[key]) for row in csv.DictReader(path.read_text().splitlines()) if row[key]]


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_imports_only_public_names(path):
    public = {"freetf": freetf.__all__} | DOCUMENTED
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("freetf"):
            assert {name.name for name in node.names} <= set(public[node.module])
        elif isinstance(node, ast.Import):
            assert all(name.name in public for name in node.names if name.name.startswith("freetf"))
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "freetf":
            assert node.attr in freetf.__all__


def test_own_dataset(tmp_path):
    found = re.search(r"after (\d+) epochs, with val/nll ([\d.]+)", run_example("own_dataset.py", tmp_path))
    assert 1 < int(found[1]) < 20 and float(found[2]) < 1  # chance is 2.3


def test_extra_loss(tmp_path):
    run_example("extra_loss.py", tmp_path)
    loss, ce, extra = (logged(tmp_path, f"train/{name}") for name in ("loss", "ce", "imbalance"))
    assert len(extra) == 4 and min(extra) > 0
    # The KL is within its budget, but for the first position's: that has no target, and so no free bits.
    for total, nats, term, bits in zip(loss, ce, extra, logged(tmp_path, "train/kl_bits"), strict=True):
        assert 0 < total - nats - 0.3 * term < bits / 16
    module, ids = BalancedBits(tiny_model(), weight=0.3), torch.randint(8, (2, 9))
    batch = {"tokens": ids[:, :-1], "targets": ids[:, 1:], "noise": torch.rand(2, 8, 6)}
    out = module(batch)
    imbalance = (out.bit_logits.sigmoid().mean((0, 1)) - 0.5).square().sum()
    torch.testing.assert_close(module.loss(batch), out.loss + 0.3 * imbalance)


def test_own_optimizer(tmp_path):
    run_example("own_optimizer.py", tmp_path)
    rates, losses = logged(tmp_path, "lr-SGD")[-20:], logged(tmp_path, "train/loss")
    assert len(rates) == 20 and rates[0] < 0.02 and max(rates) == pytest.approx(0.3) and rates[-1] < 1e-4
    assert logged(tmp_path, "train/lr") == rates and losses[-1] < losses[0] / 2


def test_own_block_trains_alike_under_compile_checkpointing_and_fsdp(tmp_path):
    small = ["trainer.accelerator=cpu", "model.n_layers=2", "model.d_model=16", "train.sample_tokens=2"]
    run_example("own_block.py", tmp_path / "plain", *small)
    layout = ["trainer=fsdp", "trainer.compile=true", "trainer.activation_checkpointing=true"]
    spy = hooks.compile_without_inductor(tmp_path / "compiled")
    run_example("own_block.py", tmp_path / "all", *small, *layout, ranks=2, spies=[spy])
    assert "sin" in (tmp_path / "compiled").read_text()
    runs = [tmp_path / name / "runs/ripple" for name in ("plain", "all")]
    plain, sharded = (freetf.load(run, model_class=RippleTransformer)[0].state_dict() for run in runs)
    torch.testing.assert_close(sharded, plain, rtol=0, atol=1e-4)
    assert plain["blocks.1.gate"].abs().min() > 0 and 0.5 < plain["blocks.1.frequencies"].std() < 2
    assert column(runs[1], "step") == [1, 2, 3, 4, 5, 6]


def test_own_callback_is_given_on_the_command_line_and_keeps_its_state(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    arguments = re.findall(
        r"\S+=\S+", ast.get_docstring(ast.parse((EXAMPLES / "own_callback.py").read_text()))
    )
    arguments = [a for a in arguments if not a.startswith(("run_dir", "train.steps"))]
    arguments += ["train.steps=4", "train.val_tokens=64", "train.sample_tokens=0", "model.d_model=16"]
    arguments += ["logger=none", "trainer.accelerator=cpu"]
    train(*arguments, f"run_dir={tmp_path}/whole")
    for _ in range(2):
        train(*arguments, f"run_dir={tmp_path}/broken", "train.stop_at=2")
    first, *_, last = column(tmp_path / "whole", "train/drift")
    assert 0 < first < last and history(tmp_path / "broken") == history(tmp_path / "whole")


@pytest.mark.parametrize(
    "latent",
    [{"latent_bits": 0}, {"latent_bits": 1, "latent_posterior": "exact"}, {}],
    ids=["none", "modes", "encoder"],
)
def test_dpo_raises_the_margin_on_other_prompts(latent, tmp_path):
    assert len((EXAMPLES / "dpo.py").read_text().splitlines()) < 100
    tokenizer = byte_tokenizer()
    model = tiny_model(vocab_size=257, eos_id=tokenizer.token_to_id("<|endoftext|>"), **latent).float()
    freetf.save(model, tokenizer, tmp_path / "before")
    rows = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "never"} for n in range(10)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    printed = run_example("dpo.py", tmp_path, "before", "rows.jsonl", "after", "--lr=1e-3", "--epochs=3")
    first, _, last = map(float, re.findall(r"margin (\S+),", printed))
    assert 0 < first < last
    rows = [{"prompt": "42?", "references": ["yes", "never"]}]
    after, gains = freetf.load(tmp_path / "after")[0], []
    for row in freetf.encode_rows(model, tokenizer, rows):
        batch = {name: tensor[None] for name, tensor in row.items()}
        batch["noise"] = torch.rand(*batch["tokens"].shape, model.config.latent_bits)
        gains.append(freetf.log_likelihood(after, **batch) - freetf.log_likelihood(model, **batch))
    assert gains[0] > gains[1] + 1
