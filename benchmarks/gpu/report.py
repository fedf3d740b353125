"""The report, as Markdown that also reads well in a terminal."""

import statistics
import textwrap
from collections import Counter
from collections.abc import Sequence

from benchmarks.gpu.jobs import Part
from benchmarks.gpu.part import PASSED
from benchmarks.gpu.privacy import scrub

LOG_CHARS, NOTE_CHARS = 100_000, 160  # a log keeps its end, and a note its start


def summary(machine: Part, checks: Sequence[Part], measurements: Sequence[Part], seconds: float) -> str:
    parts = [machine, *checks, *measurements]
    tally = ", ".join(f"{count} {status}" for status, count in Counter(p.status for p in parts).items())
    facts = machine.result.get("facts", {}).items()
    sections = {
        "Machine": "\n".join(f"- {name}: {value}".replace("\n", "\n  ") for name, value in facts),
        "Parts": _table(
            ["part", "outcome", "seconds", "note"],
            [[p.name, p.status, f"{p.seconds:.0f}", note(p)] for p in parts],
        ),
        "Speed and memory": _table(
            ["case", "tokens/s", "range", "TFLOP/s", "MFU", "peak GB", "time, as a multiple"],
            [_figures(part, measurements) for part in measurements if part.status == PASSED],
        ),
    }
    body = "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items() if text)
    return f"# freetf's GPU check\n\n{tally}, in {seconds:.0f} s.\n{body}"


def logs(parts: Sequence[Part]) -> str:
    """Indented, so that nothing in a log counts as Markdown."""
    return "".join(
        f"\n## Log of {part.name}\n\n{textwrap.indent(scrub(part.log)[-LOG_CHARS:], '    ')}\n"
        for part in parts
        if part.log
    )


def note(part: Part) -> str:
    return scrub(part.note)[:NOTE_CHARS]


def _speed(part: Part) -> float:
    return part.result["tokens"] / statistics.median(part.result["seconds"])


def _figures(part: Part, measurements: Sequence[Part]) -> list[str]:
    found = part.result
    tokens, seconds = found["tokens"], found["seconds"]
    flops = found["flops"] / statistics.median(seconds)
    others = [other for other in measurements if other.name in part.against and other.status == PASSED]
    return [
        part.name,
        f"{_speed(part):,.0f}",
        f"{tokens / max(seconds):,.0f} to {tokens / min(seconds):,.0f}",
        f"{flops / 1e12:.3g}" if flops else "",
        f"{flops / found['peak_flops']:.1%}" if found["peak_flops"] else "",
        f"{found['memory'] / 1e9:.1f}",
        "; ".join(f"{_speed(other) / _speed(part):.2f} x {other.name}" for other in others),
    ]


def _table(header: list[str], rows: list[list[str]]) -> str:
    cells = [[cell.replace("|", "\\|") for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = [" | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells]
    return "\n".join(f"| {line} |" for line in lines) if rows else ""
