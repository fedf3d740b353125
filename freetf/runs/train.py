"""A training run from start to end: check, prepare, resume, fit, export."""

import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger

from freetf.lightning.stopping import GracefulStop
from freetf.model.transformer import FreeTransformer
from freetf.runs.assembly import Parts
from freetf.runs.folder import RunFolder
from freetf.runs.forking import find_parent
from freetf.runs.job import Job
from freetf.runs.launch import failing_together, find_cluster, on_first_rank, process_group
from freetf.runs.overrides import as_settings
from freetf.settings import RunConfig


@dataclass
class Outcome:
    """How a job ended."""

    step: int
    metrics: dict[str, Any]  # of the last validation
    signal: signal.Signals | None  # that stopped it
    best_step: int | None
    sample: str
    sample_prompt: str
    dashboard_url: str | None
    steps: int = 0  # of the whole run
    chat: bool = False  # whether it trained on conversations


def train(
    settings: Sequence[str] | Mapping[str, Any] | RunConfig,
    run_dir: str | PathLike,
    *,
    model: torch.nn.Module | Callable[..., FreeTransformer] | None = None,
    module: Callable | None = None,
    data: Any = None,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
) -> Outcome:
    """Trains in `run_dir`, or resumes the run there; docs/api.md has the arguments.

    Every rank calls this. Only rank 0 writes to the run folder, but for the other ranks' shards.
    """
    settings = as_settings(settings, run_dir, own_data=data is not None)
    folder = RunFolder(Path(run_dir).expanduser())
    stop = GracefulStop(settings.train.stop_at, settings.train.max_minutes)
    cluster = find_cluster(settings.trainer)
    with ExitStack() as signals, process_group(cluster), ExitStack() as held:
        parent = on_first_rank(partial(find_parent, settings, folder))
        with failing_together():
            origin = parent.checkpoint if parent else folder.newest_described()
            job = Job(Parts(settings, model, module, data, origin), folder, parent, cluster, held)
            job.check(callbacks, loggers)
        with failing_together():
            job.prepare()
        with failing_together():
            job.begin()
        job.join_ranks()

        signals.enter_context(stop.listening())  # until here a signal ends the job at once
        if job.finished:
            job.give_final_weights()
        else:
            job.fit(stop)
        if job.finished:
            job.export()
        estimating = job.finished and not stop.signal
        # A sweep reads the estimate on the dashboard.
        still_open = job.dashboards.pop_all() if estimating else ExitStack()
    # Only now, with the folder unlocked and signals as they were, so that one can end this at no cost.
    with still_open:
        if estimating and not stop.signal:
            job.estimate_likelihood()
    return Outcome(
        step=job.state.step,
        metrics=job.state.summary,
        signal=stop.signal,
        best_step=job.state.best_step,
        sample=job.state.sample,
        sample_prompt=job.source.sample_prompt,
        dashboard_url=job.dashboard_url,
        steps=job.settings.train.steps,
        chat=job.source.chat is not None,
    )
