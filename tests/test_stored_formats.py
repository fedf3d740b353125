"""What a release stored must open in every later one. Never regenerate these fixtures: add new ones.

fixtures/run_v1 is a finished run of SETTINGS with train.steps=2, trainer=fsdp and trainer.devices=2.
fixtures/finished_run_v1 is a run of TWINS, and fixtures/unfinished_run_v1 the same with train.stop_at=4.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from freetf import load
from freetf.cli import evaluation, train
from freetf.inference.steering import load_latents
from tests.jobs import Job, assert_agrees, finish, history, names_in, rank_environments

FIXTURES = Path(__file__).parent / "fixtures"
RUN = FIXTURES / "run_v1"
SETTINGS = """
model=free_tiny model.d_model=8 model.n_layers=2 model.n_heads=2 model.n_kv_heads=1 model.d_ff=8
model.embedding_rank=4 model.tie_embeddings=true model.latent_bits=4 model.latent_groups=2 data=synthetic
optimizer=muon optimizer.lr=0.1 train.batch_size=2 train.val_tokens=128 train.sample_tokens=0
logger=none trainer.accelerator=cpu
"""
TWINS = """
model=free_tiny model.d_model=8 model.n_layers=2 model.n_heads=2 model.n_kv_heads=1 model.d_ff=8
model.latent_bits=4 model.latent_groups=2 model.free_bits=0.05 data=synthetic optimizer.lr=0.02
train.steps=8 train.batch_size=3 train.micro_batch_size=2 train.final_free_bits=0 train.val_every=3
train.val_tokens=128 train.keep_checkpoints=1 train.sample_tokens=4 logger=none trainer.accelerator=cpu
"""


@pytest.fixture(scope="module")
def expected():
    return json.loads((FIXTURES / "run_v1_expected.json").read_text())


@pytest.mark.parametrize("part", ["model", "checkpoints/step_000002"])
def test_stored_weights_and_latents_give_the_same_logits(part, expected):
    model, tokenizer = load(RUN / part)
    tokens = torch.tensor([tokenizer.encode("K>__KK!_").ids])
    out = model(tokens, codes=torch.tensor(load_latents(FIXTURES / "latents_v1.json")))
    assert out.logits[0, -1].tolist() == pytest.approx(expected["logits"], abs=1e-5)
    assert model(tokens).bit_logits[0, 0].tolist() == pytest.approx(expected["bit_logits"], abs=1e-5)


def test_a_stored_run_scores_and_resumes_as_it_did(expected, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    evaluation.run([f"checkpoint={run}", f"output={tmp_path}/a.json", "trainer.accelerator=cpu"])
    stored = json.loads((RUN / "summary.json").read_text())["nll"]
    assert json.loads((tmp_path / "a.json").read_text())["nll"] == pytest.approx(stored, abs=1e-4)
    assert train.run([*SETTINGS.split(), "train.steps=5", f"run_dir={run}"]) == 0
    losses = [json.loads(line)["train/loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(expected["losses"], abs=1e-4)


@pytest.mark.parametrize(("ranks", "layout"), [(1, []), (2, ["trainer=fsdp"])], ids=str)
def test_the_same_command_finds_an_unfinished_run_and_ends_as_its_twin_did(ranks, layout, tmp_path):
    run, twin = tmp_path / "runs/free_tiny-synthetic-aec2cb", FIXTURES / "finished_run_v1"
    shutil.copytree(FIXTURES / "unfinished_run_v1", run)
    command = ["train", *TWINS.split(), *layout]
    output = finish(*(Job(command, env=env, cwd=tmp_path) for env in rank_environments(ranks))).succeeded()
    assert "Resuming from" in output and names_in(tmp_path / "runs") == [run.name]
    torch.testing.assert_close(load(run)[0].state_dict(), load(twin)[0].state_dict(), rtol=0, atol=1e-4)
    assert_agrees(run, twin)
    for found, stored in zip(history(run), history(twin), strict=True):
        assert {key: type(found.get(key)) for key in stored} == {key: type(stored[key]) for key in stored}


PAIRS = """
model=free_tiny model.d_model=8 model.n_layers=2 model.n_heads=2 model.n_kv_heads=1 model.d_ff=8
model.embedding_rank=2 model.tie_embeddings=true model.latent_bits=4 model.latent_groups=2
model.free_bits=0.05 data=files data.tokenizer=bytes data.val_fraction=0.2 optimizer.lr=0.02 train.steps=8
train.batch_size=3 train.val_every=4 train.keep_checkpoints=1 train.sample_tokens=0 train.particles=0
logger=none trainer.accelerator=cpu
"""
PAIRS_RUN = "runs/free_tiny-files-524bd7"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Two runs of PAIRS, stopped at step 4: on pairs that share prompts, and on conversations with flags."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "unfinished_pairs_v2", tmp_path / "project"))


@pytest.mark.parametrize(
    ("data", "run", "command"),
    [
        ("pairs", PAIRS_RUN, f"resume={PAIRS_RUN}"),
        ("pairs", PAIRS_RUN, f"{PAIRS} data.path=pairs.jsonl data.seq_len=48 run_dir={PAIRS_RUN}"),
        ("chats", "runs/chats", "resume=runs/chats"),
    ],
    ids=["resume", "command", "conversations"],
)
def test_an_unfinished_run_keeps_the_data_split_and_markers_that_it_began_with(data, run, command, project):
    assert train.run(command.split()) == 0
    unbroken = json.loads(Path("unbroken.json").read_text())[data]
    for found, stored in zip(history(Path(run)), unbroken, strict=True):
        assert {key: found[key] for key in stored} == pytest.approx(stored, abs=1e-4)
