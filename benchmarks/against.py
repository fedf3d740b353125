"""`python -m benchmarks.against CHECKOUT [KEY=VALUE ...]`: `scripts/train.py` beside that of another commit.

Both jobs are alive at once, and each is paused while the other takes a step.
"""

import argparse
import os
import signal
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.processes import SETTLE_SECONDS
from benchmarks.script import CHECKOUT, Script


def turn(script: Script, steps: int = 1) -> float:
    """The seconds of the last step."""
    time.sleep(SETTLE_SECONDS)
    os.kill(script.pid, signal.SIGCONT)
    seconds = script.steps(steps)[-1]
    os.kill(script.pid, signal.SIGSTOP)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.against", description=__doc__)
    parser.add_argument("checkout", type=Path, help="a clone at the commit to compare with")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--turns", type=int, default=60)
    options = parser.parse_args()
    if not (options.checkout / "scripts" / "train.py").is_file() or options.turns < 2:
        parser.error("give a clone of freetf, and at least 2 turns")
    with ExitStack() as stack:
        scripts = []
        for checkout in (CHECKOUT, options.checkout.absolute()):
            scripts.append(stack.enter_context(Script(options.overrides, checkout)))
            turn(scripts[-1], steps=3)
        turns = [[turn(script) for script in scripts] for _ in range(options.turns)]
        tokens = scripts[0].records()[0]["tokens"]
    ours, theirs = (tokens / statistics.median(seconds) for seconds in zip(*turns, strict=True))
    low, median, high = statistics.quantiles([other / own for own, other in turns])
    print(f"{ours:,.0f} tokens/s against {theirs:,.0f}: {median:.3f}x (middle half {low:.3f} to {high:.3f})")


if __name__ == "__main__":
    main()
