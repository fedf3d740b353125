"""From a token stream to batches: windows that score each target exactly once."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NotRequired, Protocol, TypedDict

import numpy as np

from freetf.data.cache import (
    FORMAT_VERSION,
    CheckedFile,
    DamageError,
    build_once,
    in_version,
    read_note,
    write_note,
    writing_checked,
)
from freetf.data.shards import TokenStream

log = logging.getLogger(__name__)

if TYPE_CHECKING:  # preparing data needs no torch
    import torch

IGNORE = -100  # torch's convention, which the model follows too


class Batch(TypedDict):
    """B rows of T = seq_len positions, on the CPU."""

    tokens: "torch.Tensor"  # (B, T) int64
    targets: "torch.Tensor"  # (B, T) int64, already shifted; IGNORE where unscored
    n_bytes: "torch.Tensor"  # (B,) int64, UTF-8 bytes of the text that the scored targets stand for
    mask: NotRequired["torch.Tensor"]  # (B, T) bool, False on padding; present only if a row is padded
    documents: NotRequired["torch.Tensor"]  # (B, T) int64, non-decreasing; present only if a row is masked
    budgeted: NotRequired[
        "torch.Tensor"
    ]  # (B, T) bool, True where the KL gets free bits; only for an earlier run


class Windows(Protocol):
    """A fixed list of rows."""

    def __len__(self) -> int: ...

    def batch(self, indices: Sequence[int]) -> Batch: ...


class Row(NamedTuple):
    """n <= T positions: `ids` is (n + 1,), and `scored` (n,) says which of ids[1:] are targets."""

    ids: np.ndarray
    scored: np.ndarray
    opens: np.ndarray | None = None  # (n,) True where a document begins; only in a marked stream
    examples: bool = False  # whether its documents are pairs or conversations, and not plain text


class Collator(NamedTuple):
    """Stacks rows into a batch."""

    seq_len: int
    token_bytes: np.ndarray  # (vocab,) UTF-8 bytes of each token
    eos_id: int
    mask_documents: bool
    start_id: int | None = None
    earlier: bool = False  # for a run of version 2 or earlier: no mask of its own, and free bits on prompts

    def __call__(self, rows: Sequence[Row]) -> Batch:
        import torch

        ids = np.full((len(rows), self.seq_len + 1), self.eos_id, dtype=np.int64)
        scored = np.zeros((len(rows), self.seq_len), dtype=bool)
        real = np.zeros_like(scored)
        for i, row in enumerate(rows):
            n = len(row.scored)
            ids[i, : n + 1] = row.ids
            scored[i, :n] = row.scored
            real[i, :n] = True
        tokens = np.where(real, ids[:, :-1], self.eos_id)
        batch = Batch(
            tokens=torch.from_numpy(tokens),
            targets=torch.from_numpy(np.where(scored, ids[:, 1:], IGNORE)),
            n_bytes=torch.from_numpy((self.token_bytes[ids[:, 1:]] * scored).sum(1, dtype=np.int64)),
        )
        if not real.all():
            batch["mask"] = torch.from_numpy(real)
        if self.earlier:
            batch["budgeted"] = torch.from_numpy(scored | np.array([[row.opens is None] for row in rows]))
        masked = [self.mask_documents or (row.examples and not self.earlier) for row in rows]
        if any(masked):
            # Padding stays in the last document, so that it has something to attend to.
            opens = (tokens == (self.eos_id if self.start_id is None else self.start_id)) & real
            for i, row in enumerate(rows):
                if row.opens is not None:
                    opens[i, : len(row.opens)] = row.opens
            opens[:, 0] = False
            batch["documents"] = torch.from_numpy(
                (opens & np.array(masked)[:, None]).cumsum(1, dtype=np.int64)
            )
        return batch


_SCAN_TOKENS = 1 << 20
_WINDOW_BYTES = 24


class Window(NamedTuple):
    """The inputs are stream[start:end]. Those before `first` are context, and predict nothing scored."""

    start: int
    first: int
    end: int


class WindowIndex(Protocol):
    stream: TokenStream

    def __len__(self) -> int: ...

    def window(self, index: int) -> Window: ...


def read_row(windows: WindowIndex, index: int) -> Row:
    if not 0 <= index < len(windows):
        raise IndexError(f"window {index} of {len(windows)}")
    start, first, end = windows.window(index)
    scored = ~windows.stream.is_prompt(start + 1, end + 1)
    scored[: first - start] = False
    ids = windows.stream.ids(start, end + 1)
    if windows.stream.start_id is not None:
        scored &= ids[1:] != windows.stream.start_id
    opens = windows.stream.opens(start, end) if windows.stream.marked else None
    return Row(ids, scored, opens, windows.stream.pairs)


@dataclass
class PackedWindows:
    """Windows every `stride` tokens, across documents."""

    stream: TokenStream
    seq_len: int
    stride: int
    pad: bool  # If not, the last window reaches back, so that training never meets padding.

    def __len__(self) -> int:
        return 1 + max(0, -((self.seq_len + 1 - len(self.stream)) // self.stride))

    def window(self, index: int) -> Window:
        start = index * self.stride
        end = min(start + self.seq_len, len(self.stream) - 1)
        first = start + self.seq_len - self.stride if index else 0
        return Window(start if self.pad else max(0, end - self.seq_len), first, end)


class PairWindows:
    """As many whole pairs to a window as fit, so that a completion is scored after its prompt.

    A conversation is a pair with several completions. A pair longer than a window gets windows of its own,
    which advance by `stride` through its completions. The table of windows is kept beside the shards.
    """

    def __init__(self, stream: TokenStream, seq_len: int, stride: int) -> None:
        self.stream, self._shape = stream, (seq_len, stride)
        name = f"windows-{seq_len}-{stride}.bin"
        self._path = in_version(stream.folder, FORMAT_VERSION) / name
        # Version 1 has no checksums, but it may be read-only.
        if not (self._path.parent != stream.folder and self._open(stream.folder / name)):
            build_once(self._path, lambda: self._open(self._path), self._build)

    def __len__(self) -> int:
        return self._table.size // _WINDOW_BYTES

    def window(self, index: int) -> Window:
        span = index * _WINDOW_BYTES, (index + 1) * _WINDOW_BYTES
        try:
            stored = self._table.read(*span)
        except DamageError as error:
            log.warning(f"{error} Rebuilding it.")
            build_once(self._path, lambda: self._open(self._path) and self._table.is_sound(), self._build)
            stored = self._table.read(*span)
        return Window(*np.frombuffer(stored, "<i8").tolist())

    def _open(self, path: Path) -> bool:
        if (facts := read_note(path.with_suffix(".json"))) is None:
            return False
        self._table = CheckedFile(path, facts["windows"] * _WINDOW_BYTES, checked=path == self._path)
        self.long_pairs: int = facts["long_pairs"]
        return self._table.exists()

    def _build(self) -> None:
        facts = {"windows": 0, "long_pairs": 0}
        with writing_checked(self._path) as partial, partial.open("wb") as file:
            for group, long in _pack_pairs(self.stream, *self._shape):
                file.write(np.array(group, dtype="<i8").tobytes())
                facts["windows"] += len(group)
                facts["long_pairs"] += long
        write_note(self._path.with_suffix(".json"), facts)
        self._open(self._path)


def longest_example(stream: TokenStream) -> int:
    """The positions that a window needs for the stream's longest pair. It is noted beside the shards."""

    def longest() -> int:
        gap = _gap(stream)
        ends = itertools.chain([-gap], _markers(stream))
        return max(end - before - gap for before, end in itertools.pairwise(ends))

    path = in_version(stream.folder, FORMAT_VERSION) / "longest.json"
    build_once(path, lambda: read_note(path) is not None, lambda: write_note(path, longest()))
    return read_note(path)


def _gap(stream: TokenStream) -> int:
    """1 if a pair begins at a marker of its own, and 0 if at the last one's end."""
    return int(stream.marked or stream.start_id is not None)


def _markers(stream: TokenStream) -> Iterator[int]:
    """Where each document ends."""
    for at in range(1, len(stream), _SCAN_TOKENS):
        stop = min(len(stream), at + _SCAN_TOKENS)
        if stream.marked:
            yield from (at - 1 + np.flatnonzero(stream.opens(at, stop))).tolist()
        else:
            closes = (stream.ids(at, stop) == stream.eos_id) & ~stream.is_prompt(at, stop)
            yield from (at + np.flatnonzero(closes)).tolist()
    if stream.marked:
        yield len(stream) - 1


def _pack_pairs(stream: TokenStream, seq_len: int, stride: int) -> Iterator[tuple[list[Window], bool]]:
    """One window of whole pairs (False), or all windows of one long pair (True), at a time."""
    gap = _gap(stream)
    opened = start = 0
    for end in _markers(stream):
        if end - opened > seq_len and start > opened:
            yield [Window(opened, opened, start - gap)], False
            opened = start
        if end - start > seq_len:
            group = []
            scoring = start + np.flatnonzero(~stream.is_prompt(start + 1, end + 1))
            while len(scoring):
                first = int(scoring[0])
                count = int(np.searchsorted(scoring, max(start + seq_len, first + stride)))
                stop = int(scoring[count - 1]) + 1
                group.append(Window(max(start, stop - seq_len), first, stop))
                scoring = scoring[count:]
            yield group, True
            opened = end + gap
        start = end + gap
    if start > opened:
        yield [Window(opened, opened, start - gap)], False


@dataclass
class WindowBatches:
    """All windows, or the `chosen` ones, as batches."""

    windows: WindowIndex
    collate: Collator
    chosen: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.windows if self.chosen is None else self.chosen)

    def batch(self, indices: Sequence[int]) -> Batch:
        numbers = indices if self.chosen is None else self.chosen[list(indices)]
        return self.collate([read_row(self.windows, int(number)) for number in numbers])
