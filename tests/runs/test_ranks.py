import json
import math
import random
import shutil
import string

import pytest
import torch

from freetf import load
from freetf.cli import evaluation, generate
from freetf.weights.checkpoint import checkpoint_path
from tests import hooks
from tests.jobs import (
    Job,
    assert_agrees,
    assert_identical,
    assert_same_weights,
    column,
    contents,
    finish,
    history,
    launch,
    rank_environments,
    saved_steps,
    train,
)

pytestmark = pytest.mark.slow

DDP, FSDP, MUON = ("trainer=ddp",), ("trainer=fsdp",), ("optimizer.name=muon",)
RECOMPUTE = ("trainer.activation_checkpointing=true",)
SHARDED_GRADIENTS = (*FSDP, "trainer.reduce_each_micro_batch=true")
PLANNING = (
    "model.latent_span=4",
    "model.latent_prior=learned",
    "model.encoder_layers=2",
    "model.kl_floor=0.5",
)


@pytest.mark.parametrize(
    ("layout", "optimizer"),
    [(DDP, ()), (FSDP, ()), (DDP + RECOMPUTE, MUON), (FSDP + RECOMPUTE, MUON), (FSDP, PLANNING)],
    ids=str,
)
def test_two_ranks_agree_with_one_and_resume_exactly(job, run, unbroken, layout, optimizer):
    reference = unbroken(*layout, *optimizer, ranks=2).run
    assert_agrees(reference, unbroken(*optimizer).run)
    assert (reference / "likelihood.json").exists() == ("trainer=fsdp" not in layout)
    for _ in range(2):
        launch([*job, *layout, *optimizer, "train.stop_at=5"], ranks=2).succeeded()
    assert_identical(run, reference)


@pytest.mark.parametrize("size", [1, 4, "null"])
def test_the_micro_batch_size_changes_nothing(job, run, unbroken, size):
    train(*job, f"train.micro_batch_size={size}")
    assert_agrees(run, unbroken().run)


@pytest.mark.parametrize("optimizer", [(), MUON], ids=str)
def test_the_layout_may_change_at_every_resume(job, run, unbroken, tmp_path, optimizer):
    batches, reference = tmp_path / "batches", unbroken(*optimizer)
    # On 3 ranks most shards are uneven, and some are empty.
    for stop, ranks, layout in [(4, 2, FSDP), (8, 1, ()), (12, 2, DDP), (16, 3, FSDP), (20, 2, FSDP)]:
        arguments = [*job, *optimizer, *layout, f"train.stop_at={stop}", f"train.micro_batch_size={ranks}"]
        spies = [hooks.record_batches(batches)]
        if layout == DDP:  # one rank steps down by itself
            arguments, spies = [*arguments, "train.micro_batch_size=auto"], [*spies, hooks.cramp(0)]
        output = launch([*arguments, "train.norms_every=1"], ranks, spies).succeeded()
        assert ("going on with 1." in output) == (layout == DDP)
    assert_agrees(run, reference.run)
    for line in history(run):
        parts = [value for key, value in line.items() if key.startswith("grad_norm/")]
        assert math.hypot(*parts) == pytest.approx(line["train/grad_norm"], rel=1e-4)
    for step in range(1, 21):
        for name in ("tokens", "noise"):
            dealt = torch.stack(hooks.recorded_rows(batches, step, name), 1).flatten(0, 1)
            assert torch.equal(dealt, hooks.recorded_rows(reference.batches, step, name)[0])


def test_late_ranks_with_workers_share_a_folder_and_no_window(tiny, unbroken, tmp_path):
    """With one validation window, too, which leaves a rank nothing to score."""
    arguments, batches = [*tiny, "train.steps=6", "train.val_tokens=16"], tmp_path / "batches"
    spies = [hooks.start_late(1, seconds=2), hooks.record_batches(batches)]
    command = ["train", *arguments, *FSDP, "trainer.workers=2"]
    finish(*(Job(command, spies, env, tmp_path) for env in rank_environments(2))).succeeded()
    (run,) = (tmp_path / "runs").iterdir()
    for name in ("tokens", "noise"):
        rows = torch.cat([rows for step in range(1, 7) for rows in hooks.recorded_rows(batches, step, name)])
        assert len(rows.unique(dim=0)) == len(rows) == 36

    train(*arguments, f"run_dir={tmp_path / 'alone'}")
    assert column(run, "val/scored_tokens") == [16]
    assert_agrees(run, tmp_path / "alone")


@pytest.mark.parametrize("layout", [DDP, FSDP, SHARDED_GRADIENTS], ids=str)
def test_gradients_are_reduced_once_a_step_unless_told_otherwise(job, tmp_path, layout):
    spy = hooks.record_reductions(tmp_path / "calls.pt", step=2)
    launch([*job, *layout, "train.micro_batch_size=1", "train.steps=2"], 2, [spy]).succeeded()
    early = layout == SHARDED_GRADIENTS
    assert [bool(calls) for calls in torch.load(tmp_path / "calls.pt")] == [early, early, True]


@pytest.fixture(scope="module")
def uneven(tiny, tmp_path_factory):
    """Overrides for one step on rows with 3 and 29 targets, and that step's gradient, computed plainly."""
    folder, letters = tmp_path_factory.mktemp("uneven"), random.Random(0)
    with (folder / "pairs.jsonl").open("w") as file:
        for length in [2, 28] * 10:
            answer = "".join(letters.choices(string.ascii_lowercase, k=length))
            print(json.dumps({"q": "say", "a": answer}), file=file)
    arguments = [
        *tiny, f"data.path={folder / 'pairs.jsonl'}", "data.prompt_field=q", "data.completion_field=a",
        "data.seq_len=33", "train.steps=1", "train.batch_size=5", "train.micro_batch_size=1",
        "model.free_bits=0", "optimizer.clip=null", "optimizer.lr=1e-30",
    ]  # fmt: skip
    launch([*arguments, f"run_dir={folder / 'run'}"], hooks=[hooks.record_batches(folder)]).succeeded()
    batch = {name: hooks.recorded_rows(folder, 1, name)[0] for name in ("tokens", "targets", "mask", "noise")}
    assert set((batch["targets"] != -100).sum(1).tolist()) == {3, 29}
    model, _ = load(folder / "run")  # at that learning rate, the weights that the step began with
    out = model(**batch)
    out.loss.backward()
    assert out.loss > out.ce.sum() / (batch["targets"] != -100).sum() + 0.01
    return arguments, out.loss.item(), {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    ("ranks", "layout", "kept"),
    [(1, (), 1), (2, DDP, 1), (2, FSDP, 1), (2, FSDP, 0.25), (2, SHARDED_GRADIENTS, 1)],
    ids=str,
)
def test_uneven_rows_give_the_whole_batchs_gradient(uneven, run, tmp_path, ranks, layout, kept):
    """`kept` is the share of the gradient's norm that clipping leaves."""
    arguments, loss, gradients = uneven
    if kept < 1:
        layout += (f"optimizer.clip={kept * torch.nn.utils.get_total_norm(gradients.values())}",)
        gradients = {name: kept * gradient for name, gradient in gradients.items()}
    spy = hooks.record_gradients(tmp_path / "gradients.pt")
    launch([*arguments, *layout, f"run_dir={run}"], ranks, [spy]).succeeded()
    assert column(run, "train/loss") == pytest.approx([loss], abs=1e-5)
    torch.testing.assert_close(torch.load(tmp_path / "gradients.pt"), gradients, rtol=1e-4, atol=1e-6)


def test_a_sharded_checkpoint_opens_on_one_cpu(unbroken, tmp_path, capsys):
    run = unbroken(*FSDP, ranks=2).run
    path, output = checkpoint_path(run, 10), tmp_path / "figures.json"
    assert len(list(path.glob("weights/*.safetensors"))) == 2
    evaluation.run([f"checkpoint={path}", f"output={output}", "trainer.accelerator=cpu"])
    assert json.loads(output.read_text())["nll"] == pytest.approx(column(run, "val/nll")[0], abs=1e-6)
    capsys.readouterr()
    generate.run([str(path), "--prompt=a", "--max-new-tokens=5", "--ignore-eos", "--json", "--device=cpu"])
    assert len(json.loads(capsys.readouterr().out)["codes"]) >= 5


def test_eval_gives_the_same_figures_on_two_devices(unbroken, tmp_path):
    arguments = [f"checkpoint={unbroken().run}", "trainer.accelerator=cpu", "batch_size=2", "samples=2"]
    arguments.append("particles=8")
    evaluation.run([*arguments, f"output={tmp_path / '1.json'}"])
    ending = launch([*arguments, f"output={tmp_path / '2.json'}", "trainer.devices=2"], name="eval")
    assert ending.succeeded().count("Wrote") == 1
    one, two = (json.loads((tmp_path / f"{devices}.json").read_text()) for devices in (1, 2))
    for name in ("scored_tokens", "nll", "iw_nll", "bits_per_byte", "kl_bits", "latent_gain", "stderr"):
        assert two[name] == pytest.approx(one[name], abs=1e-6)
    assert two["pf_nll"] == pytest.approx(one["pf_nll"], abs=one["stderr"]["pf_nll"])


@pytest.mark.parametrize(("layout", "part"), [(DDP, "loss"), (FSDP, "gradient")], ids=str)
def test_a_step_that_is_not_finite_on_one_rank_is_skipped_on_all(job, run, tmp_path, layout, part):
    settings = ["train.steps=5", "train.checkpoint_every=1", "train.keep_checkpoints=5"]
    output = launch([*job, *settings, *layout], 2, [hooks.poison([3], 1, part)]).succeeded()
    assert output.count("step 3 was skipped") == 1
    assert column(run, "train/skipped") == [0, 0, 1, 0, 0]
    assert column(run, "train/grad_norm")[2] is None
    assert_same_weights(checkpoint_path(run, 2), checkpoint_path(run, 3))

    alone = tmp_path / "alone"
    launch([*job, *settings, f"run_dir={alone}"], 1, [hooks.poison([3], 0, part)]).succeeded()
    assert column(run, "val/nll") == pytest.approx(column(alone, "val/nll"), abs=1e-4)


def test_steps_that_stay_not_finite_end_the_run(job, run):
    settings = ["train.max_skipped_steps=3", "train.checkpoint_every=1", "train.keep_checkpoints=1"]
    ending = launch([*job, *settings, "trainer.workers=1"], 2, [hooks.poison(range(3, 21), rank=1)])
    assert "not finite in 3 steps in a row, up to step 5" in ending.error()
    assert saved_steps(run) == [2, 3, 4]
    assert_same_weights(checkpoint_path(run, 2), checkpoint_path(run, 4))


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("train.stepz=3", "unknown key"),
        ("trainer.devices=3", "the launcher started 2"),
        ("data.path=no-such-file", "no-such-file"),
        ("seed=1", "seed (0, now 1)"),
    ],
)
def test_a_mistake_is_reported_once_and_ends_all_ranks(job, run, unbroken, mistake, named):
    shutil.copytree(unbroken().run, run)
    before = contents(run)
    assert named in launch([*job, mistake], ranks=2).error()
    assert contents(run) == before


def test_damaged_starting_weights_are_reported_once(job, unbroken, tmp_path):
    origin = shutil.copytree(unbroken().run / "model", tmp_path / "origin")
    (origin / "model.safetensors").write_text("cut")
    assert "model.safetensors" in launch([*job, f"init_from={origin}"], ranks=2).error()


@pytest.mark.parametrize(("local", "named"), [("run_dir", "all nodes share"), ("data.path", "other data")])
def test_nodes_must_see_the_same_folder_and_data(job, text_file, tmp_path, local, named):
    jobs = []
    for node, env in enumerate(rank_environments(2, nodes=2)):
        (disk := tmp_path / f"node{node}").mkdir()
        (disk / "a.txt").write_text(text_file.read_text()[node:])
        override = {"run_dir": "run_dir=run", "data.path": "data.path=a.txt"}[local]
        jobs.append(Job(["train", *job, override], [hooks.no_wait_for_nfs()], env, disk))
    assert named in finish(*jobs).error()
