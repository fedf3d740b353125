import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from freetf import distributed
from freetf.cli import evaluation
from freetf.config.schema import DeviceConfig
from freetf.console import PROGRESS_FILE
from freetf.errors import UserError
from freetf.runs.cluster import find_cluster
from freetf.runs.folder import RunFolder
from tests import hooks
from tests.jobs import (
    LOOPBACK,
    PATIENCE,
    Job,
    assert_agrees,
    assert_identical,
    column,
    finish,
    free_port,
    launch,
    names_in,
    rank_environments,
    saved_steps,
    train,
)

pytestmark = pytest.mark.slow

HYBRID = ["trainer=fsdp", "trainer.shard_within_node=true"]
SBATCH = Path(__file__).parents[2] / "scripts" / "train.sbatch"


def test_two_torchrun_nodes(job, run, unbroken):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    commands = [[*torchrun, f"--node-rank={node}", "-m", "freetf", "train", *job, *HYBRID] for node in (0, 1)]
    nodes = [
        subprocess.Popen(c, env=os.environ | LOOPBACK, stdout=subprocess.PIPE, text=True) for c in commands
    ]
    try:
        first, second = (node.communicate(timeout=PATIENCE)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    assert "2 CPU processes on 2 nodes" in first and "Held-out" not in second
    assert_agrees(run, unbroken().run)


def test_shards_within_nodes_are_saved_once_and_resume(job, run, unbroken, tmp_path):
    arguments = ["train", *job, *HYBRID, "train.stop_at=3"]
    spy = hooks.record_group_timeouts(tmp_path / "timeouts", minutes=17)
    finish(*(Job(arguments, [spy], env) for env in rank_environments(4, nodes=2))).succeeded()
    assert (tmp_path / "timeouts").read_text() == "0:17:00 0:17:00"
    shards = [load_file(path) for path in run.glob("checkpoints/step_000003/weights/*")]
    stored = sum(tensor.numel() for shard in shards for tensor in shard.values())
    assert len(shards) == 4 and stored == RunFolder(run).record()["parameters"]
    arguments += ["train.stop_at=6", "train.micro_batch_size=1", "trainer.reduce_each_micro_batch=true"]
    finish(*(Job(arguments, env=env) for env in rank_environments(4, 2))).succeeded()
    train(*job)
    assert_agrees(run, unbroken().run)


@pytest.mark.parametrize(("arguments", "named"), [([], "say what to score"), (["drows=2"], "drows")])
def test_a_mistake_in_evals_arguments_is_reported_once(arguments, named):
    jobs = [Job(["eval", *arguments], env=env) for env in rank_environments(2)]
    assert named in finish(*jobs).error()


def srun_environments(tasks):
    step = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_NUM_NODES": 1, "SLURM_STEP_TASKS_PER_NODE": tasks}
    job = {"SLURM_NTASKS": tasks, "SLURM_NNODES": 1, "SLURM_NODEID": 0, "SLURM_NODELIST": "localhost"}
    shared = step | job | {"MASTER_PORT": free_port()}
    places = [shared | {"SLURM_PROCID": task, "SLURM_LOCALID": task} for task in range(tasks)]
    return [{name: str(value) for name, value in place.items()} for place in places]


def test_srun_tasks_form_one_job(job, run, unbroken):
    finish(*(Job(["train", *job], env=env) for env in srun_environments(2))).succeeded()
    assert_identical(run, unbroken("trainer=ddp", ranks=2).run)


def test_the_innermost_launcher_decides(monkeypatch):
    for name, value in (srun_environments(2)[1] | rank_environments(4, nodes=2)[0]).items():
        monkeypatch.setenv(name, value)
    cluster = find_cluster(DeviceConfig(accelerator="cpu"))
    assert (cluster.rank, cluster.nodes, cluster.devices) == (0, 2, 2)
    assert distributed.is_first_rank() and distributed.exit_status(1) == 1


def test_several_nodes_need_a_launcher():
    with pytest.raises(UserError, match="needs a launcher"):
        find_cluster(DeviceConfig(accelerator="cpu", num_nodes=2))


@pytest.mark.parametrize("progress", [False, True])
@pytest.mark.parametrize("status", [128 + signal.SIGUSR1, 143, 1, 0])
def test_the_sbatch_script_requeues_only_after_the_warning_and_progress(tmp_path, status, progress):
    note = f'echo . >> "${PROGRESS_FILE}"\n' * progress
    for name, ending in (("srun", f"{note}exit {status}"), ("scontrol", "")):
        (tmp_path / name).write_text(f'#!/bin/sh\nprintf "%s|" {name} "$@"\n{ending}\n')
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "1"}
    command, warned = ["bash", SBATCH, "run_dir=a b"], status == 128 + signal.SIGUSR1
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status and names_in(tmp_path) == ["scontrol", "srun"]
    assert done.stdout.endswith("freetf|train|run_dir=a b|" + "scontrol|requeue|7|" * (warned and progress))
    assert ("not requeued" in done.stderr) == (warned and not progress)


def sweep(arguments, cwd, *faults):
    return finish(Job(["train", "--multirun", *arguments], faults, cwd=cwd))


def test_a_local_sweep_gives_each_job_a_folder_and_its_own_ranks(job, run, unbroken, tmp_path):
    output = sweep([*job, "trainer.devices=1,2"], tmp_path).succeeded()
    assert evaluation.run([re.findall(r"eval (checkpoint=\S+)", output)[-1], "trainer.accelerator=cpu"]) == 0
    assert names_in(run) == ["trainer.devices-1", "trainer.devices-2"]
    assert_identical(run / "trainer.devices-1", unbroken().run)
    assert_identical(run / "trainer.devices-2", unbroken("trainer=ddp", ranks=2).run)


def test_a_sweep_through_submitit(job, run, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    arguments = [*job, "train.steps=1", "seed=3,4", f"run_dir={run}/${{hydra:job.num}}"]
    sweep([*arguments, "hydra/launcher=submitit_local"], tmp_path).succeeded()
    assert [RunFolder(run / job).settings()["seed"] for job in "01"] == [3, 4]
    assert column(run / "0", "train/loss") != column(run / "1", "train/loss")


def test_a_signal_to_a_sweep_saves_its_job_and_starts_no_other(job, run, tmp_path):
    running = Job(["train", "-m", *job, "seed=0,1", "train.steps=1000000"], cwd=tmp_path)
    while not RunFolder(run / "seed-0").metrics() and running.process.is_alive():
        running.process.join(0.1)
    running.process.terminate()
    ending = finish(running)
    assert ending.status == -signal.SIGTERM and "Stopped on SIGTERM" in ending.output
    assert names_in(run) == ["seed-0"]
    assert saved_steps(run / "seed-0")[-1] == column(run / "seed-0", "step")[-1]


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("sede=1,2", "unknown key"),
        ("model=glob(*)", "cannot sweep"),
        ("hydra/launcher=nope", "hydra/launcher"),
    ],
)
def test_a_mistake_in_a_sweep_is_reported_once(job, run, tmp_path, mistake, named):
    assert named in sweep([*job, mistake], tmp_path).error()
    assert not run.exists()


def test_an_error_of_ranks_that_lightning_started_is_reported_once(job):
    arguments = [*job, "trainer.devices=2", "trainer=fsdp", "train.max_skipped_steps=2"]
    assert "not finite in 2 steps" in launch(arguments, hooks=[hooks.poison([1, 2])]).error()
