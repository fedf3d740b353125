import os
import signal
import socket
import subprocess
import sys

import pytest
from lightning.fabric.strategies.launchers import subprocess_script
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import Strategy

import freetf
from freetf.cli.output import quiet_lightning
from freetf.distributed import PARENT_PID
from tests import hooks
from tests.jobs import Job, assert_agrees, finish, free_port, launch, rank_environments, train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("layout", "dead"), [("trainer=ddp", 0), ("trainer=fsdp", 1)])
def test_a_dead_rank_ends_the_other_with_one_line(job, run, unbroken, layout, dead):
    faults = [hooks.send_signal(signal.SIGKILL, 11, [dead]), hooks.forbid_the_move_to_the_host()]
    ending = launch([*job, layout], 2, faults)
    assert ending.statuses.pop(dead) == -signal.SIGKILL
    assert "another rank of this job has died" in ending.error() and "same command resumes" in ending.error()
    assert "gloo" not in ending.output
    assert dead == 0 or (run / "error.txt").read_text().startswith("another rank of this job has died")
    train(*job)
    assert_agrees(run, unbroken().run)


@pytest.mark.parametrize("launcher", [True, False])
def test_ranks_that_cannot_meet_say_so_in_one_line(job, launcher):
    env = rank_environments(2)[0] if launcher else {"MASTER_PORT": str(free_port())}
    with socket.create_server(("127.0.0.1", int(env["MASTER_PORT"]))):
        ending = finish(Job(["train", *job, "trainer.devices=2"], env=env))
    assert "set MASTER_PORT to a free port" in ending.error()


def test_a_rank_whose_first_rank_ended_before_it_began_ends_too():
    program = (
        "from freetf.distributed import die_with_parent; import time; die_with_parent(); time.sleep(600)"
    )
    with subprocess.Popen(["true"]) as first:
        env = os.environ | {"LOCAL_RANK": "1", PARENT_PID: str(first.pid)}
    ending = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, check=False)
    assert (ending.returncode, ending.stderr) == (1, b"")


def test_lightnings_launcher_says_why_it_kills_the_first_rank(capsys):
    quiet_lightning()
    with subprocess.Popen(["sleep", "600"]) as first, subprocess.Popen(["false"]) as second:
        second.wait()
        subprocess_script._ChildProcessObserver(first.pid, [second], sleep_period=0).run()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: another rank") and "code 1" in line and "same command resumes" in line


def test_a_process_that_starts_in_a_step_survives_a_schedulers_warning(tiny, run):
    """As Inductor's compile workers must."""
    statuses = []

    def start_worker(*_):
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
            code = f"import os; os.kill(os.getpid(), {number.value})"
            statuses.append(subprocess.run([sys.executable, "-S", "-c", code]).returncode)
        os.kill(os.getpid(), signal.SIGUSR1)

    outcome = freetf.train(tiny, run, callbacks=[LambdaCallback(on_before_optimizer_step=start_worker)])
    assert statuses == [0, 0, -signal.SIGTERM] and (outcome.step, outcome.signal) == (1, signal.SIGUSR1)
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_fit_drops_its_training_state_and_copies_none_to_the_host(tiny, run, monkeypatch):
    monkeypatch.setattr(Strategy, "teardown", lambda _: pytest.fail("this moves everything to the host"))
    trainers = []
    spy = LambdaCallback(
        on_fit_end=lambda trainer, _: trainer.optimizers[0].state and trainers.append(trainer)
    )
    freetf.train([*tiny, "train.stop_at=1"], run, callbacks=[spy])
    (trainer,) = trainers
    assert not trainer.optimizers[0].state
    assert all(parameter.grad is None for parameter in trainer.lightning_module.parameters())
