"""Real `freetf` processes, forked from a server that has already paid for the imports."""

import json
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from freetf.cli import train as command
from freetf.runs.folder import RunFolder
from freetf.weights.checkpoint import list_checkpoints
from freetf.weights.loading import load

PATIENCE = 600  # seconds until a job counts as hung
TIMINGS = ("train/seconds", "train/tokens_per_s", "train/data_wait")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["freetf.cli.train", "freetf.runs.train", "torch.distributed.checkpoint", "torch._dynamo"]
)


@dataclass
class Ending:
    statuses: list[int]
    output: str

    @property
    def status(self):
        return next((status for status in self.statuses if status), 0)

    def succeeded(self):
        assert self.status == 0 and "Traceback" not in self.output, self.output
        return self.output

    def error(self):
        """The one message of a job that failed cleanly."""
        errors = [line for line in self.output.splitlines() if line.startswith("error: ")]
        assert self.status == 1 and len(errors) == 1 and "Traceback" not in self.output, self.output
        return errors[0]


class Job:
    """One process in a process group of its own. It calls each of `hooks`, and then runs the command.

    A `script`, a path or a function, runs in place of the command.
    """

    def __init__(self, arguments, hooks=(), env=None, cwd=None, script=None):
        descriptor, self.log = tempfile.mkstemp(suffix=".log")
        os.close(descriptor)
        environment = {**os.environ, **LOOPBACK, **(env or {})}
        self.process = _context.Process(
            target=_main,
            args=(list(map(str, arguments)), hooks, environment, cwd or Path.cwd(), self.log, script),
        )
        self.process.start()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


def _main(arguments, hooks, environment, cwd, log, script=None):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a fresh process
    for hook in hooks:
        hook()
    sys.argv = ["freetf", *arguments]
    if script is None:
        runpy.run_module("freetf", run_name="__main__", alter_sys=True)
    elif callable(script):
        script()
    else:
        runpy.run_path(str(script), run_name="__main__")


def finish(*jobs):
    try:
        for job in jobs:
            job.process.join(PATIENCE)
        output = "".join(Path(job.log).read_text() for job in jobs)
        assert not any(job.process.is_alive() for job in jobs), f"the job hangs:\n{output}"
        return Ending([job.process.exitcode for job in jobs], output)
    finally:
        for job in jobs:
            job.kill()
            Path(job.log).unlink()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environments(ranks, nodes=1):
    """What torchrun would set."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks}
    devices = ranks // nodes
    places = [
        {"RANK": r, "LOCAL_RANK": r % devices, "GROUP_RANK": r // devices, "LOCAL_WORLD_SIZE": devices}
        for r in range(ranks)
    ]
    return [{name: str(value) for name, value in (shared | place).items()} for place in places]


def launch(arguments, ranks=1, hooks=(), name="train"):
    environments = rank_environments(ranks) if ranks > 1 else [{}]
    return finish(*(Job([name, *arguments], hooks, env) for env in environments))


def train(*arguments):
    """In this process."""
    assert command.run(list(map(str, arguments))) == 0


def history(run):
    """The metrics, without those that depend on the clock."""
    return [{k: v for k, v in line.items() if k not in TIMINGS} for line in RunFolder(run).metrics()]


def column(run, key):
    return [line[key] for line in history(run) if key in line]


def saved_steps(run):
    return list(list_checkpoints(run))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_weights(first, second):
    torch.testing.assert_close(load(first)[0].state_dict(), load(second)[0].state_dict(), rtol=0, atol=0)


def assert_identical(run, reference):
    assert history(run) == history(reference)
    assert_same_weights(run / "model", reference / "model")


def assert_agrees(run, reference):
    """Equal but for rounding, as runs on different layouts are."""
    for key in ("step", "tokens", "train/lr", "val/scored_tokens"):
        assert column(run, key) == column(reference, key)
    for key in ("train/loss", "train/kl_bits", "train/grad_norm", "val/nll"):
        torch.testing.assert_close(column(run, key), column(reference, key), rtol=0, atol=1e-4)
