"""Noticing the steps that metrics.jsonl lacks."""

import logging
from collections import deque
from collections.abc import Iterator
from typing import Any

from freetf.runs.folder import METRICS, RunFolder
from freetf.weights.checkpoint import list_checkpoints

log = logging.getLogger(__name__)


def checked_metrics(folder: RunFolder) -> Iterator[dict[str, Any]]:
    """The log's lines, and a warning if any is missing. A checkpoint vouches for those before it."""
    saved = max(list_checkpoints(folder.path), default=0)
    due = (folder.record().get("parent") or {}).get("step", 0) + 1  # a fork's log starts after its parent's
    gaps = []
    for line in folder.stream_metrics():
        gaps += [range(due, line["step"])] * (line["step"] > due)
        due = max(due, line["step"] + 1)
        yield line
    gaps += [range(due, saved + 1)] * (saved >= due)
    if gaps:
        count, first = sum(gap.stop - gap.start for gap in gaps), gaps[0].start
        lost = f"the lines of {count:,} steps, the first of them" if count > 1 else "the line of"
        log.warning(
            f"{folder.path / METRICS} has lost {lost} step {first}. "
            "Training does not depend on them, but the charts will have a gap."
        )


def warn_of_lost_lines(folder: RunFolder) -> None:
    deque(checked_metrics(folder), maxlen=0)
