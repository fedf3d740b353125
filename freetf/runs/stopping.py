"""Reasons to stop at the next step boundary."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from freetf.ranks import STOP_SIGNALS


class StopRequests:
    """What this rank has been told. The ranks pool their `ballot`s, so that all stop at one step."""

    def __init__(self, max_minutes: float | None) -> None:
        self.deadline = None if max_minutes is None else time.monotonic() + 60 * max_minutes
        self.received: int | None = None
        self.wanted = False  # by this rank, for a reason of its own
        self.agreed = False
        self.signal: signal.Signals | None = None  # as agreed by all ranks

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A signal only sets a flag, however often it comes: torchrun and SLURM repeat theirs.

        Until `admit_signals` they are blocked. Ranks and loader workers that start meanwhile inherit
        that, and so survive a signal that comes before they have set their own handlers.
        """
        previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            self.admit_signals()
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_IGN if self.received or self.signal else handler)

    def admit_signals(self) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _note(self, number: int, frame: object) -> None:
        self.received = self.received or number

    def ballot(self) -> list[float]:
        late = self.deadline is not None and time.monotonic() > self.deadline
        return [float(late or self.wanted), *(float(self.received == number) for number in STOP_SIGNALS)]

    def count(self, votes: list[float]) -> None:
        """Takes the sum of every rank's ballot."""
        self.agreed = any(votes)
        self.signal = next((n for n, vote in zip(STOP_SIGNALS, votes[1:], strict=True) if vote), None)
