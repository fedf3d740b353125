"""`trainer.profiler`: a trace of a few steps, by Lightning's PyTorchProfiler."""

import logging
import time
from pathlib import Path

from lightning.pytorch.profilers import PyTorchProfiler
from torch.profiler import profile, schedule

from freetf.settings import RunConfig
from freetf.storage import replacing

log = logging.getLogger(__name__)

PROFILE = "profile"
UNTRACED, TRACED = 3, 3  # steps; the first ones compile and allocate


class _StepProfiler(PyTorchProfiler):
    STEP_FUNCTIONS = {"training_step"}  # noqa: RUF012, or a validation's batches would count as steps too


def step_profiler(run_dir: Path, rank: int, settings: RunConfig, step: int) -> PyTorchProfiler | None:
    """For a job that begins after `step`, if one is wanted. It writes a trace and a table for each rank."""
    if not settings.trainer.profiler:
        return None
    steps = min(end - step for end in (settings.train.steps, settings.train.stop_at) if end and end > step)
    folder, name = run_dir / PROFILE, f"{time.strftime('%Y%m%d-%H%M%S')}-rank{rank}"

    def write(trace: profile) -> None:
        with replacing(folder / f"{name}.json") as partial:
            trace.export_chrome_trace(str(partial))
        log.info(f"Wrote a trace for ui.perfetto.dev: {folder / name}.json")

    traced = min(TRACED, steps)
    untraced = min(UNTRACED, steps - traced)
    # Lightning follows a schedule only from the second step, so a very short job is traced whole. There is
    # no waiting phase, since torch fails if a job stops in one.
    plan = schedule(wait=0, warmup=untraced, active=traced, repeat=1) if untraced > 1 else None
    return _StepProfiler(folder, name, schedule=plan, on_trace_ready=write, record_module_names=False)
