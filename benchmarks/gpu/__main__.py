"""Checks freetf on a GPU in under 8 minutes, and writes one file to attach to a bug report.

The GPU tests and a stopped and resumed run go on beside the measurements, and pause while one is timed.
Whatever becomes of a part, the others go on. This process itself needs only Python.
"""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import report
from benchmarks.gpu.jobs import Part, Schedule
from benchmarks.gpu.part import PASSED, SKIPPED
from freetf.console import echo

SECONDS, MOST_SECONDS = 460, 86400  # the rest of 8 minutes is for killing what still runs
MACHINE_SECONDS = 120  # torch's first import from a network file system is slow
TRAINING_SHARE, DECODING_SHARE = 1 / 3, 1 / 6  # of the time, that one of many measurements may take
TEST_SHARES = 5


def plan_checks(toy: bool, folder: str) -> list[Part]:
    shares = 1 if toy else TEST_SHARES
    tests = "benchmarks.gpu.testing:run_tests", "tests/test_gpu.py"
    return [
        *(
            Part(f"tests {i + 1} of {shares}", (*tests, str(i), str(shares), f"{folder}/tests-{i}"))
            for i in range(shares)
        ),
        Part("resume", ("benchmarks.gpu.resuming:stop_and_resume", "toy" if toy else "default", folder)),
    ]


def plan_measurements(toy: bool) -> list[Part]:
    """In the order of their worth if time runs short: what needs no compiler, then freetf, then the peer."""
    sizes = ["toy"] if toy else ["124M", "1.5B"]
    decoding = [f"decode {sizes[-1]}, batch {rows}" for rows in ([16] if toy else [1, 16])]
    cases: dict[str, tuple[str, ...]] = {name: (f"Llama {name}",) for name in decoding}
    for size in sizes:
        cases |= {f"freetf {size}": (f"baseline {size}", f"Llama {size}, compiled"), f"baseline {size}": ()}
    cases[f"modes {sizes[0]}"] = (f"baseline {sizes[0]}",)
    cases |= {f"Llama {size}, compiled": () for size in reversed(sizes)}
    cases |= {f"Llama {name}": () for name in decoding}
    return [Part(name, ("benchmarks.cases:run_case", name), against) for name, against in cases.items()]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument(
        "--only", nargs="+", metavar="WORD", help="run the parts whose names hold one of these"
    )
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all parts; default: %(default)s")
    parser.add_argument("--toy", action="store_true", help="use tiny models, and the CPU if there is no GPU")
    return parser


def choose(parts: list[Part], words: list[str] | None) -> list[Part]:
    return [part for part in parts if any(word.lower() in part.name.lower() for word in words or [""])]


def main(folder: str) -> int:
    options = (parser := make_parser()).parse_args()
    checks, measurements = plan_checks(options.toy, folder), plan_measurements(options.toy)
    for word in options.only or ():
        if not choose(checks + measurements, [word]):
            parser.error(
                f"no part has {word!r} in its name: {'; '.join(p.name for p in checks + measurements)}"
            )
    if not 0 < options.seconds <= MOST_SECONDS:
        parser.error(f"--seconds must be above 0 and at most {MOST_SECONDS}, not {options.seconds:g}")
    checks, measurements = choose(checks, options.only), choose(measurements, options.only)
    machine, output = Part("machine", ("benchmarks.gpu.machine:describe",)), options.output
    parts, started = [machine, *checks, *measurements], time.monotonic()

    def write() -> str:
        summary = report.summary(machine, checks, measurements, time.monotonic() - started)
        output.write_text(summary + report.logs(parts), encoding="utf-8", errors="replace")
        return summary

    def on_end(part: Part) -> None:
        write()
        note = f" ({report.note(part)})" * bool(part.note)
        echo(f"{time.monotonic() - started:3.0f} s  {part.name}: {part.status}{note}", file=sys.stderr)

    try:
        write()
    except OSError as error:
        parser.error(f"cannot write {output} ({error.strerror}): give another --output")
    echo(f"Checking, for at most {options.seconds:.0f} s.", file=sys.stderr)
    try:
        with Schedule(options.seconds, on_end) as schedule:
            schedule.start(machine, MACHINE_SECONDS)
            schedule.finish()
            if usable := machine.status == PASSED and (machine.result["gpu"] or options.toy):
                for part in checks:
                    schedule.start(part)
                for part in measurements:
                    share = DECODING_SHARE if "decode" in part.name else TRAINING_SHARE
                    schedule.measure(part, options.seconds * max(share, 1 / len(measurements)))
                schedule.finish()
    finally:
        summary = write()
    echo(f"\n{summary}\nThe report, with the parts' logs, is in {output}.")
    if not usable:
        cure = "Compare its driver with torch's CUDA version above, or pass --toy to rehearse on the CPU."
        cause = (
            f"torch can use no GPU here. {cure}" if machine.result else "torch did not start: see the report."
        )
        echo(f"error: {cause}", file=sys.stderr)
    return int(any(part.status not in (PASSED, SKIPPED) for part in parts))


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the parts' groups get none of these
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        sys.exit(main(scratch))
