"""Ending a fit at a step boundary, on all ranks at once."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from freetf.lightning.parallel import sum_over_ranks
from freetf.ranks import STOP_SIGNALS

# A scheduler sends its warning to all of a job's processes, such as Inductor's compile workers, which would
# die of it. So those stay blocked between votes, and whatever starts in a fit inherits that.
_WARNINGS = {signal.SIGUSR1, signal.SIGUSR2}


@contextmanager
def blocked_signals() -> Iterator[None]:
    """Holds the stop signals back. Processes that start meanwhile inherit that, and so survive them."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class GracefulStop(Callback):
    """Stops after a signal, at the step `stop_at`, or after `max_minutes`. Fit within `listening`.

    Lightning's own SIGTERM handler saves nothing, and makes a collective call that can hang the job.
    """

    def __init__(self, stop_at: int | None = None, max_minutes: float | None = None) -> None:
        self.stop_at = stop_at
        self.deadline = None if max_minutes is None else time.monotonic() + 60 * max_minutes
        self.wanted = False  # by this rank, for a reason of its own
        self.signal: signal.Signals | None = None  # the first that this rank got, or heard of

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A signal only sets a flag, however often it comes: torchrun and SLURM repeat theirs.

        They are blocked until training starts, for the sake of ranks and workers that have no handler yet.
        """
        previous = self._listen()
        try:
            with blocked_signals():
                yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _listen(self) -> dict[signal.Signals, Any]:
        def note(number: int, frame: object) -> None:
            self.signal = self.signal or signal.Signals(number)

        allowed = threading.current_thread() is threading.main_thread()
        return {number: signal.signal(number, note) for number in STOP_SIGNALS if allowed}

    def on_train_start(self, *_: Any) -> None:
        self._listen()  # again, since Lightning has just set its own handler
        signal.pthread_sigmask(signal.SIG_UNBLOCK, set(STOP_SIGNALS) - _WARNINGS)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        held = signal.pthread_sigmask(signal.SIG_UNBLOCK, _WARNINGS)  # one that has come arrives now
        signal.pthread_sigmask(signal.SIG_SETMASK, held)
        step, late = trainer.global_step, self.deadline is not None and time.monotonic() > self.deadline
        ballot = [late or self.wanted, *(self.signal == number for number in STOP_SIGNALS)]
        votes = sum_over_ranks(torch.tensor(ballot, dtype=torch.int32, device=module.device)).tolist()
        self.signal = (
            next((n for n, vote in zip(STOP_SIGNALS, votes[1:], strict=True) if vote), None) or self.signal
        )
        if any(votes) or step in (self.stop_at, trainer.max_steps):
            # Lightning validates whenever it is told to stop, which is wanted only at the last step.
            trainer.should_stop = True
            if step != trainer.max_steps and step % trainer.val_check_batch:  # type: ignore[operator]
                trainer.limit_val_batches = 0
