import signal

import pytest

from tests import hooks
from tests.jobs import assert_identical, column, launch, saved_steps, train

pytestmark = pytest.mark.slow


def assert_stopped(ending, run, number, step):
    assert ending.status == 128 + number and "Traceback" not in ending.output, ending.output
    assert ending.output.count(f"Stopped on {number.name} at step {step} ") == 1
    assert saved_steps(run)[-1] == column(run, "step")[-1] == step


def test_each_signal_saves_at_the_end_of_its_step(job, run, unbroken):
    for step, number in enumerate([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2], 2):
        ending = launch([*job, "trainer.workers=2"], hooks=[hooks.send_signal(number, step)])
        assert_stopped(ending, run, number, step)
    train(*job)
    assert_identical(run, unbroken().run)


@pytest.mark.parametrize("layout", ["trainer=ddp", "trainer=fsdp"])
def test_a_signal_to_any_rank_stops_all_at_one_step(job, run, unbroken, layout):
    for step, ranks in enumerate([[1], [0], [0, 1]], 2):
        ending = launch([*job, layout], 2, [hooks.send_signal(signal.SIGTERM, step, ranks)])
        assert_stopped(ending, run, signal.SIGTERM, step)
    launch([*job, layout], 2).succeeded()
    assert_identical(run, unbroken(layout, ranks=2).run)


def test_ctrl_c_reaches_ranks_that_lightning_started_and_their_workers(job, run):
    arguments = [*job, "trainer.devices=2", "trainer.workers=1"]
    # First while rank 1 is still loading its libraries, then in mid-step.
    assert_stopped(
        launch(arguments, hooks=[hooks.signal_while_ranks_start(signal.SIGINT)]), run, signal.SIGINT, 1
    )
    assert_stopped(launch(arguments, hooks=[hooks.send_signal(signal.SIGINT, 3)]), run, signal.SIGINT, 3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_time_limit_saves_and_exits_with_zero(job, run, ranks):
    assert "Stopped at step 1 " in launch([*job, "train.max_minutes=1e-9"], ranks).succeeded()
    assert saved_steps(run) == [1]
