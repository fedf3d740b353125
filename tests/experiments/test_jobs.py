import signal
import sys

import pytest
import torch

from freetf.errors import UserError
from freetf.experiments.runner import Experiment, Stopped, run_job, run_jobs

SAVES_ON_SIGNAL = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
{}
print("saved on", signal.sigtimedwait([signal.SIGTERM], 60).si_signo)
"""


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    """Jobs that run a few lines of Python each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("freetf.experiments.runner.TRAIN", (sys.executable, "-c"))
    return lambda **code: {name: [f"import os, signal, time\n{text}"] for name, text in code.items()}


def test_jobs_side_by_side_share_the_threads_and_get_a_log_each(jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    show = "print(os.environ['OMP_NUM_THREADS'])"
    run_jobs(jobs(a=show, b=show, c=show), 2, tmp_path / "logs")
    assert [(tmp_path / f"logs/{name}.log").read_text() for name in "abc"] == ["3\n"] * 3


def test_a_failure_names_the_job_and_its_log(jobs, tmp_path):
    with pytest.raises(UserError, match=r"job b ended with status 3; its log is .*b\.log"):
        run_jobs(jobs(a="print('whole')", b="exit(3)"), 2, tmp_path / "logs")
    assert (tmp_path / "logs/a.log").read_text() == "whole\n"


def test_a_log_that_cannot_be_written_is_named(jobs, tmp_path):
    (tmp_path / "logs").touch()
    with pytest.raises(UserError, match=r"could not start: .*logs"):
        run_jobs(jobs(a="pass", b="pass"), 2, tmp_path / "logs")


def test_no_job_starts_after_a_failure(jobs, tmp_path):
    with pytest.raises(UserError, match="job a ended with status 1; its output is above"):
        run_jobs(jobs(a="exit(1)", b="open('started', 'w')"), 1, tmp_path / "logs")
    assert list(tmp_path.iterdir()) == []


def test_a_stop_signal_reaches_every_running_job_and_ends_the_command(jobs, tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    ready = SAVES_ON_SIGNAL.format("open('ready', 'w').close()")
    stop = "while not os.path.exists('ready'): time.sleep(0.01)\nos.kill(os.getppid(), signal.SIGTERM)"
    with pytest.raises(Stopped) as ending:
        run_jobs(jobs(a=ready, b=SAVES_ON_SIGNAL.format(stop), c="pass"), 2, tmp_path / "logs")
    assert ending.value.code == 128 + signal.SIGTERM
    assert {log.name: log.read_text() for log in tmp_path.glob("logs/*.log")} == {
        "a.log": "saved on 15\n",
        "b.log": "saved on 15\n",
    }
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize("progress", [False, True])
def test_submitit_hears_of_its_warning_only_after_progress(jobs, tmp_path, progress):
    (tmp_path / "progress").write_text("of the attempt before")
    work = "from freetf.console import note_progress\nnote_progress()\n" * progress
    (job,) = jobs(a=f"{work}os.kill(os.getppid(), signal.SIGUSR2)\ntime.sleep(60)").values()
    requeues = []
    before = signal.signal(signal.SIGUSR2, lambda *_: requeues.append(True))
    try:
        with pytest.raises(UserError, match="was stopped" if progress else "not requeued"):
            run_job(job, tmp_path)
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert len(requeues) == progress


def test_a_run_has_the_length_that_its_overrides_name_last(tmp_path):
    experiment = Experiment(tmp_path, ["train.steps=9", "train.epochs=3"])
    assert experiment.trial("a", ["train.steps=5"]).spec.settings.train.length_key == "train.steps"
