"""Writing a run's checkpoints in the background.

Lightning's AsyncCheckpointIO copies every tensor on its own device, and lets saves pile up.
"""

import shutil
import traceback
import uuid
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from freetf.errors import UserError
from freetf.progress import note_progress
from freetf.ranks import TIMEOUT
from freetf.runs.launch import on_every_rank, on_first_rank
from freetf.storage import sync, writing
from freetf.weights import checkpoint
from freetf.weights.snapshot import Parts, Snapshot


class CheckpointWriter:
    """Every rank makes one and calls its methods, in the same order. One save runs at a time."""

    def __init__(self) -> None:
        # The thread's messages must not mix with those of training, nor wait for a GPU.
        self._group = dist.new_group(backend="gloo", timeout=TIMEOUT) if dist.is_initialized() else None
        self._snapshot = Snapshot()
        self._running: Future | None = None

    def reserve(self, parts: Parts) -> None:
        """Has the system supply the copy's pages in the background, which would make the first pause long."""
        self.wait()
        copies = [copy for copy, _ in self._snapshot.allocate(parts)]
        self._running = _in_background(_fill_with_zeros, copies)

    def start(
        self,
        target: Path,
        parts: Parts,
        describe: Callable[[Path], None],
        state: dict[str, Any],
        then: Callable[[], None],
    ) -> None:
        """Returns once `parts` are copied. The rest must not change afterwards.

        On rank 0, `describe` adds the small files to a folder, and `then` runs once `target` is safe.
        """
        self.wait()
        self._snapshot.take(parts)
        self._running = _in_background(self._write, target, list(parts), describe, state, then)

    def has_failed(self) -> bool:
        return self._running is not None and self._running.done() and self._running.exception() is not None

    def wait(self) -> None:
        """Until the save is over. If it has failed on any rank, all raise."""
        running, self._running = self._running, None
        if running is not None:
            running.result()

    def close(self) -> None:
        """Waits, and gives the copy's memory back."""
        try:
            self.wait()
        finally:
            self._snapshot = Snapshot()

    def _write(
        self, target: Path, parts: list[str], describe: Callable, state: dict[str, Any], then: Callable
    ) -> None:
        """The checkpoint gets its name only once all of it is on the disk."""

        @writing(target)
        def begin() -> Path:
            partial = _scratch_name(target)
            for part in parts:
                (partial / part).mkdir(parents=True)
            return partial

        @writing(target)
        def publish() -> None:
            describe(partial)
            # Each rank has fingerprinted its own shards: another node's may not be visible here yet.
            files = {name: found for share in shares for name, found in share.items()}
            files |= {path.name: checkpoint.fingerprint_file(path) for path in partial.glob("*.*")}
            checkpoint.write_manifest(partial, {"state": state}, files)
            for part in parts:
                sync(partial / part)
            partial.rename(target)
            sync(target.parent)
            note_progress()
            then()

        with self._hanging_up():
            partial = on_first_rank(begin, self._group)
            try:
                shares = on_every_rank(writing(target)(lambda: self._snapshot.write(partial)), self._group)
                on_first_rank(publish, self._group)
            except UserError:
                shutil.rmtree(partial, ignore_errors=True)
                raise

    @contextmanager
    def _hanging_up(self) -> Iterator[None]:
        """Only its neighbours notice a dead rank. They close their connections, so that the rest do too."""
        try:
            yield
        except RuntimeError as error:
            if self._group is not None:
                dist.destroy_process_group(self._group)
                self._group = None
                traceback.clear_frames(error.__traceback__)  # which hold the last references to the group
            raise


def prune(run_dir: Path, keep: int, spared: Collection[int | None]) -> None:
    """Keeps the newest, the `spared` steps, and those being read. None is half deleted under its name."""
    for step, path in list(checkpoint.list_checkpoints(run_dir).items())[:-keep]:
        if step in spared:
            continue
        with checkpoint.held(path, exclusive=True) as unread, writing(path):
            if not unread:
                continue
            doomed = path.rename(_scratch_name(path))
        shutil.rmtree(doomed, ignore_errors=True)


def _in_background(function: Callable, *arguments: Any) -> Future:
    """In a thread that ends with the call, and takes its OpenMP team with it.

    While more OpenMP threads exist than cores, all of them sleep between operations, and a CPU step is slow.
    """
    thread = ThreadPoolExecutor(1, "checkpoints")
    running = thread.submit(function, *arguments)
    thread.shutdown(wait=False)
    return running


def _fill_with_zeros(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.zero_()


def _scratch_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
