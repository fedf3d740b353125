"""A share of the GPU tests. They spend their time compiling, on one core, so the shares run side by side."""

from collections import Counter
from typing import Any

import pytest

from benchmarks.gpu.part import FAILED, NO_MEMORY, PASSED, SKIPPED, explain

# The outcomes are printed as they come, in place of pytest's own summary, which a time limit would lose.
OPTIONS = [
    "-m",
    "gpu",
    "-qq",
    "--tb=short",
    "--no-summary",
    "-p",
    "no:cacheprovider",
    "-p",
    "no:faulthandler",
]


class Share:
    """A pytest plugin that keeps every `count`th test, and notes how each ended."""

    def __init__(self, index: int, count: int) -> None:
        self.index, self.count = index, count
        self.outcomes: dict[str, dict[str, str]] = {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = items[self.index :: self.count]

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self) -> tuple[str, str, str]:
        return "", "", ""  # no dots

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.skipped:
            self._note(report, {"status": SKIPPED, "note": report.longrepr[-1].removeprefix("Skipped: ")})
        elif report.when == "call" and report.passed:
            self._note(report, {"status": PASSED, "note": ""})

    def pytest_exception_interact(self, call: Any, report: Any) -> None:
        self._note(report, explain(call.excinfo.value))

    def _note(self, report: Any, outcome: dict[str, str]) -> None:
        self.outcomes[report.nodeid] = outcome
        self.write(f"{outcome['status']}: {report.nodeid} ({getattr(report, 'duration', 0):.0f} s)")
        if outcome["status"] not in (PASSED, SKIPPED):
            self.write("\n".join([report.longreprtext, report.capstdout, report.capstderr]))

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        terminal: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        self.write = lambda text: terminal.write(f"{text}\n", flush=True)


def run_tests(path: str, index: str, count: str, folder: str) -> dict[str, str]:
    share = Share(int(index), int(count))
    code = pytest.main([path, *OPTIONS, f"--basetemp={folder}"], plugins=[share])
    counts = Counter(outcome["status"] for outcome in share.outcomes.values())
    status = next((status for status in (FAILED, NO_MEMORY, PASSED, SKIPPED) if counts[status]), None)
    if status is None or (status == PASSED and code > pytest.ExitCode.TESTS_FAILED):
        return {"status": FAILED, "note": f"pytest ended with status {int(code)}"}
    reasons = {outcome["note"] for outcome in share.outcomes.values() if outcome["status"] == SKIPPED}
    tally = ", ".join(f"{number} {name}" for name, number in counts.items())
    return {"status": status, "note": "; ".join([tally, *sorted(reasons)])}
