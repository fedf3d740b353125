"""Kills a training job again and again with SIGKILL, and checks that it ends as the unbroken run does.

    python scripts/soak.py
    python scripts/soak.py --ranks 2 trainer=fsdp optimizer.name=muon

Give --folder to try out another file system. Further arguments go to `freetf train`.
"""

import argparse
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from freetf.cli.main import main as freetf
from freetf.runs.folder import RunFolder

STEPS_PER_KILL = 6
SETTINGS = """
data=synthetic model=free_tiny model.d_model=32 model.n_layers=2 model.n_heads=2 model.d_ff=64
train.batch_size=6 train.micro_batch_size=2 train.val_every=8 train.val_tokens=256 train.sample_tokens=4
train.checkpoint_every=3 train.keep_checkpoints=2 trainer.accelerator=cpu logger=none
optimizer.name=adamw optimizer.lr=3e-3
"""
TIMINGS = ("train/seconds", "train/tokens_per_s", "train/data_wait")

# Jobs are forked from a server that has done the imports, which take far longer than a job lives.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["freetf.cli.train", "freetf.runs.train", "torch._dynamo"])


def run_rank(overrides: list[str], environment: dict[str, str]) -> None:
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.argv = ["freetf", "train", *overrides]
    freetf()


def run_job(overrides: list[str], ranks: int, kill_when: Callable[[], bool] = lambda: False) -> bool:
    """Whether the job was killed. If it fails by itself, so does the soak."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    places = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    processes = [CONTEXT.Process(target=run_rank, args=(overrides, place)) for place in places]
    try:
        for process in processes:
            process.start()
        while None in (statuses := [process.exitcode for process in processes]) and not any(statuses):
            if kill_when():
                return True
            time.sleep(0.001)
        if any(statuses):
            sys.exit(f"FAILED: the job's ranks ended with {statuses}.")
        return False
    finally:
        started = [process for process in processes if process.pid]
        for process in started:
            process.kill()
        for process in started:
            process.join()


def after(condition: Callable[[], bool], delay: float) -> Callable[[], bool]:
    """Holds from `delay` seconds after `condition` first did."""
    deadline = None

    def due() -> bool:
        nonlocal deadline
        if deadline is None and condition():
            deadline = time.monotonic() + delay
        return deadline is not None and time.monotonic() >= deadline

    return due


def unfinished_saves(run: Path) -> set[Path]:
    return set(run.glob("checkpoints/.*.partial"))


def choose_moment(run: Path, step: int, chance: random.Random) -> Callable[[], bool]:
    """At start-up, in the first save after `step`, or shortly after `step`."""
    stale, kind = unfinished_saves(run), chance.random()

    def reached() -> bool:
        metrics = run / "metrics.jsonl"
        return metrics.exists() and metrics.read_bytes().count(b"\n") >= step

    if kind < 0.2:
        return after(lambda: True, chance.uniform(0, 1))
    if kind < 0.6:
        return after(lambda: reached() and bool(unfinished_saves(run) - stale), chance.uniform(0, 0.05))
    return after(reached, chance.uniform(0, 0.1))


def outcome(run: Path) -> tuple[list[dict], bytes]:
    lines = [{k: v for k, v in line.items() if k not in TIMINGS} for line in RunFolder(run).metrics()]
    return lines, (run / "model" / "model.safetensors").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    parser.add_argument("--folder", help="where the temporary runs go")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    steps, chance = STEPS_PER_KILL * (options.kills + 10), random.Random(options.seed)
    overrides = [*SETTINGS.split(), *options.overrides, f"train.steps={steps}"]
    hits: Counter[str] = Counter()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        unbroken, run = Path(folder, "unbroken"), Path(folder, "killed")
        run_job([*overrides, f"run_dir={unbroken}"], options.ranks)
        overrides.append(f"run_dir={run}")
        for kill in range(1, options.kills + 1):
            stale = unfinished_saves(run)
            step = max(STEPS_PER_KILL * kill - chance.randrange(STEPS_PER_KILL), 1)
            if not run_job(overrides, options.ranks, choose_moment(run, step, chance)):
                sys.exit(f"FAILED: the run finished before kill {kill}.")
            hits[where := "while saving" if unfinished_saves(run) - stale else "elsewhere"] += 1
            print(f"kill {kill}: {where}, with {len(RunFolder(run).metrics())} steps logged", flush=True)
        run_job(overrides, options.ranks)
        if outcome(run) != outcome(unbroken):
            sys.exit("FAILED: the weights or the metrics differ from the unbroken run's.")
        if leftovers := [*run.rglob("*.partial"), *run.glob("checkpoints/damaged_*")]:
            sys.exit(f"FAILED: {leftovers[0]} was left behind.")
    print(
        f"After {hits.total()} kills, {hits['while saving']} of them while saving, the weights and "
        f"the metrics of all {steps} steps equal the unbroken run's."
    )


if __name__ == "__main__":
    main()
