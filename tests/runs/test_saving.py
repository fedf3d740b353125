import errno
import os
import pickle
import re
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

from freetf import load
from freetf.cli import evaluation
from freetf.errors import UserError
from freetf.lightning import module
from freetf.weights.checkpoint import checkpoint_path, verify
from tests import hooks
from tests.jobs import (
    assert_agrees,
    assert_identical,
    assert_same_weights,
    contents,
    edit_json,
    launch,
    names_in,
    saved_steps,
    train,
)

pytestmark = pytest.mark.slow


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_a_writer_that_dies_halfway_leaves_the_checkpoint_before(job, run, unbroken):
    assert launch(job, hooks=[hooks.die_while_saving(20)]).status == -signal.SIGKILL
    assert saved_steps(run) == [10] and list(run.glob("checkpoints/.*.partial/weights/*"))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "tok')
    output = launch([*job, "train.stop_at=11"]).succeeded()
    assert re.search("warning: .*step_000020.* cut short", output)
    assert '"step": 10' in (run / "summary.json").read_text()
    train(*job)
    assert_identical(run, unbroken().run)
    assert not list(run.rglob("*.partial"))


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("weights/*", truncate),
        ("optimizer/*", flip_a_bit),
        ("checkpoint.json", truncate),
        ("checkpoint.json", partial(edit_json, state=None)),
        ("tokenizer.json", Path.unlink),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(job, run, unbroken, pattern, damage):
    shutil.copytree(unbroken().run, run)
    (victim,) = checkpoint_path(run, 20).glob(pattern)
    damage(victim)
    output = launch(job).succeeded()
    assert re.search(f"warning: {victim} .* Going back to {checkpoint_path(run, 10)}", output)
    assert_identical(run, unbroken().run)
    assert len(list(run.glob("checkpoints/damaged_step_000020_*"))) == 1


def test_a_run_with_no_whole_checkpoint_is_not_started_over(job, run):
    train(*job, "train.stop_at=2")
    truncate(next(run.glob("checkpoints/*/weights/*")))
    before = contents(run)
    with pytest.raises(UserError, match=r"no checkpoint in .* is whole"):
        train(*job)
    assert contents(run) == before


def test_a_newer_format_is_not_mistaken_for_damage(job, run, unbroken):
    shutil.copytree(unbroken().run, run)
    edit_json(checkpoint_path(run, 20) / "checkpoint.json", format_version=99)
    before = contents(run)
    with pytest.raises(UserError, match="upgrade"):
        train(*job, "train.steps=30")
    assert contents(run) == before


@pytest.mark.parametrize(("ranks", "layout"), [(1, ()), (2, ("trainer=fsdp",))])
def test_a_full_disk_names_the_path_and_spares_older_checkpoints(job, run, unbroken, ranks, layout):
    full = hooks.limit_file_size(11, 16_000, ranks=[ranks - 1], saved=checkpoint_path(run, 10))
    assert f"cannot write {checkpoint_path(run, 20)}" in launch([*job, *layout], ranks, [full]).error()
    assert names_in(run / "checkpoints") == ["step_000010"]
    launch([*job, *layout], ranks).succeeded()
    assert_identical(run, unbroken(*layout, ranks=ranks).run)


def test_a_failure_to_log_ends_all_ranks(job, run):
    ending = launch([*job, "trainer.workers=1"], 2, [hooks.block_path(12, run / "metrics.jsonl")])
    assert f"cannot write {run / 'metrics.jsonl'}" in ending.error()
    assert saved_steps(run) == [10]


def test_a_failed_export_is_reported_once(job, run):
    assert (
        f"cannot write {run / 'model'}" in launch([*job, "train.steps=1"], 2, [hooks.fail_export()]).error()
    )
    verify(checkpoint_path(run, 1))


def test_permission_denied_names_the_path(job, run, monkeypatch):
    mkdir = os.mkdir

    def guarded(path, *args, **kwargs):
        if "step_000004" in str(path):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        mkdir(path, *args, **kwargs)

    monkeypatch.setattr(os, "mkdir", guarded)
    with pytest.raises(UserError, match=f"cannot write {checkpoint_path(run, 4)}: Permission denied"):
        train(*job, "train.checkpoint_every=2", "train.keep_checkpoints=1")
    assert saved_steps(run) == [2]
    verify(checkpoint_path(run, 2))


def test_the_newest_checkpoints_and_the_best_are_kept(job, run, monkeypatch):
    metrics, nll = module.gather_and_summarise, iter([3, 2, 4, 1, 5, 6, 7, 8, 9])
    monkeypatch.setattr(module, "gather_and_summarise", lambda *args: metrics(*args) | {"nll": next(nll)})
    settings = ["train.steps=9", "train.val_every=1", "train.checkpoint_every=3", "train.keep_checkpoints=2"]
    train(*job, *settings, "train.stop_at=5")
    assert saved_steps(run) == [4, 5]
    train(*job, *settings)
    assert names_in(run / "checkpoints") == ["step_000004", "step_000006", "step_000009"]


def test_a_compiled_run_loads_and_resumes_uncompiled(job, run, unbroken, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", hooks.with_backend(backend))
    train(*job, "trainer.compile=true", "train.stop_at=5")
    assert graphs
    assert load(run)[0].state_dict().keys() == load(unbroken().run)[0].state_dict().keys()
    train(*job)
    assert_agrees(run, unbroken().run)


def test_a_printed_path_works_unquoted(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train(*tiny, "train.stop_at=1")
    path = capsys.readouterr().out.split()[-1]
    assert re.fullmatch(r"runs/[\w.-]+/checkpoints/step_000001", path)
    assert evaluation.run([f"checkpoint={path}", "trainer.accelerator=cpu"]) == 0
    train(*tiny, f"init_from={path}", "train.steps=1")
    assert len(names_in(tmp_path / "runs")) == 2


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_opening_a_run_runs_no_code(job, run, unbroken, tmp_path):
    shutil.copytree(unbroken().run, run)
    sprung, last = tmp_path / "sprung", checkpoint_path(run, 20)
    assert {path.suffix for path in contents(last)} == {".json", ".safetensors"}
    for folder in (last, last / "weights", last / "optimizer", run / "model"):
        for name in (".metadata", "meta.pt", "pytorch_model.bin"):  # what torch and Lightning would unpickle
            (folder / name).write_bytes(pickle.dumps(Trap(sprung)))
    assert_same_weights(last, run / "model")
    train(*job, "train.steps=21")

    (run / "model/model.safetensors").write_bytes(pickle.dumps(Trap(sprung)))
    with pytest.raises(UserError, match="cannot read"):
        load(run / "model")
    (run / "config.yaml").write_text(f"!!python/object/apply:os.mkdir ['{sprung}']")
    with pytest.raises(UserError, match="damaged"):
        train(*job)
    assert not sprung.exists()
