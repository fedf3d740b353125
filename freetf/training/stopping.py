"""Reasons to stop at the next step boundary."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


class StopRequests:
    """What this rank has been told. The ranks pool their `ballot`s, so that all stop at one step."""

    def __init__(self, max_minutes: float | None) -> None:
        self.deadline = None if max_minutes is None else time.monotonic() + 60 * max_minutes
        self.received: int | None = None
        self.signal: signal.Signals | None = None  # as agreed by all ranks
        self.out_of_time = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A signal only sets a flag, however often it comes: torchrun and SLURM repeat theirs."""
        previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_IGN if self.received or self.signal else handler)

    def _note(self, number: int, frame: object) -> None:
        self.received = self.received or number

    def ballot(self) -> list[float]:
        late = self.deadline is not None and time.monotonic() > self.deadline
        return [float(late), *(float(self.received == number) for number in STOP_SIGNALS)]

    def count(self, votes: list[float]) -> None:
        """Takes the sum of every rank's ballot."""
        self.out_of_time = votes[0] > 0
        self.signal = next((n for n, vote in zip(STOP_SIGNALS, votes[1:], strict=True) if vote), None)
