"""`python -m benchmarks.start CHECKOUT [KEY=VALUE ...]`: the seconds from the command to the end of its first
step, beside those of another commit, and beside a process that only imports Lightning.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.script import CHECKOUT, Script

# No job on Lightning can start sooner: the garbage collector is off, and the exit is not waited for.
FLOOR = "import gc, os; gc.disable(); import lightning; os._exit(0)"


def first_step(checkout: Path, overrides: list[str]) -> float:
    with Script(overrides, checkout) as script:
        return script.steps(1)[0]


def imports_alone() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", FLOOR], check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.start", description=__doc__)
    parser.add_argument("checkout", type=Path, help="a clone at the commit to compare with")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    if not (options.checkout / "scripts" / "train.py").is_file() or options.turns < 1:
        parser.error("give a clone of freetf, and at least 1 turn")
    cases: dict[str, Callable[[], float]] = {
        "this checkout": partial(first_step, CHECKOUT, options.overrides),
        "the other": partial(first_step, options.checkout.absolute(), options.overrides),
        "import lightning": imports_alone,
    }
    # The first turn fills the caches, and does not count.
    turns = [[case() for case in cases.values()] for _ in range(1 + options.turns)][1:]
    for name, seconds in zip(cases, zip(*turns, strict=True), strict=True):
        share = statistics.median(own / turn[1] for own, turn in zip(seconds, turns, strict=True))
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        print(f"{name}: {statistics.median(seconds):.1f} s ({spread}), {share:.2f} of the other's")


if __name__ == "__main__":
    main()
