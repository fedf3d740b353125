"""From a token stream to batches: windows that score each target exactly once."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NotRequired, Protocol, TypedDict

import numpy as np

from freetf.data.cache import (
    CacheFile,
    CheckedFile,
    build_once,
    note_once,
    read_note,
    write_note,
    writing_checked,
)
from freetf.data.shards import TokenStream
from freetf.legacy.cache import find_v1_table

if TYPE_CHECKING:  # preparing data needs no torch
    import torch

IGNORE = -100  # torch's convention, which the model follows too
_SCAN_TOKENS = 1 << 20
_WINDOW_BYTES = 24  # of a row in a table of windows


class Batch(TypedDict):
    """B rows of T = seq_len positions, on the CPU."""

    tokens: "torch.Tensor"  # (B, T) int64
    targets: "torch.Tensor"  # (B, T) int64, already shifted; IGNORE where unscored
    n_bytes: "torch.Tensor"  # (B,) int64, UTF-8 bytes of the text that the scored targets stand for
    mask: NotRequired["torch.Tensor"]  # (B, T) bool, False on padding; present only if a row is padded
    documents: NotRequired["torch.Tensor"]  # (B, T) int64, non-decreasing; present only if a row is masked
    budgeted: NotRequired["torch.Tensor"]  # (B, T) bool, where the KL gets free bits; only from legacy/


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


class Window(NamedTuple):
    """The inputs are stream[start:end]. Those before `first` are context, and predict nothing scored."""

    start: int
    first: int
    end: int


@dataclass
class TextWindows:
    """Windows of plain text, every `stride` tokens, across documents."""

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


class ExampleWindows:
    """As many whole examples to a window as fit, so that a completion is scored after its prompt.

    An example is a pair, a conversation or a row of labelled ids. A longer one gets windows of its own,
    which advance by `stride` through its completions. The table of windows is kept beside the shards.
    """

    def __init__(self, stream: TokenStream, seq_len: int, stride: int) -> None:
        self.stream = stream
        path = stream.derived / f"windows-{seq_len}-{stride}.bin"
        found = _find_table(path)
        if not found and stream.derived != stream.folder:
            found = find_v1_table(stream.folder / path.name, _WINDOW_BYTES)
        while not found:
            build_once(
                path, lambda: bool(_find_table(path)), lambda: _write_table(path, stream, seq_len, stride)
            )
            found = _find_table(path)
        self._table, self.long_examples = found

    def __len__(self) -> int:
        return self._table.size // _WINDOW_BYTES

    def window(self, index: int) -> Window:
        stored = self._table.read(index * _WINDOW_BYTES, (index + 1) * _WINDOW_BYTES)
        return Window(*np.frombuffer(stored, "<i8").tolist())


WindowIndex = TextWindows | ExampleWindows


def cut_windows(
    stream: TokenStream, seq_len: int, stride: int | None = None, pad: bool = True
) -> WindowIndex:
    """The stream's windows: whole examples if it has a loss mask, and otherwise packed text."""
    if stream.has_loss_mask:
        return ExampleWindows(stream, seq_len, stride or max(1, seq_len // 2))
    return TextWindows(stream, seq_len, stride or seq_len, pad)


def read_row(windows: WindowIndex, index: int) -> Row:
    """The tokens and the loss mask of window `index`."""
    if not 0 <= index < len(windows):
        raise IndexError(f"window {index} of {len(windows)}")
    start, first, end = windows.window(index)
    scored = ~windows.stream.unscored(start + 1, end + 1)
    scored[: first - start] = False
    ids = windows.stream.ids(start, end + 1)
    if windows.stream.start_id is not None:
        scored &= ids[1:] != windows.stream.start_id
    opens = windows.stream.opens(start, end) if windows.stream.marked else None
    return Row(ids, scored, opens, windows.stream.has_loss_mask)


def _find_table(path: Path) -> tuple[CacheFile, int] | None:
    """A table of windows, and the count of examples that are longer than a window."""
    if (facts := read_note(path.with_suffix(".json"))) is None:
        return None
    table = CheckedFile(path, facts["windows"] * _WINDOW_BYTES)
    return (table, facts["long_pairs"]) if table.exists() else None


def _write_table(path: Path, stream: TokenStream, seq_len: int, stride: int) -> None:
    facts = {"windows": 0, "long_pairs": 0}
    with writing_checked(path) as file:
        for group, long in _pack_examples(stream, seq_len, stride):
            file.write(np.array(group, dtype="<i8").tobytes())
            facts["windows"] += len(group)
            facts["long_pairs"] += long
    write_note(path.with_suffix(".json"), facts)


def longest_example(stream: TokenStream) -> int:
    """The positions that a window needs for the stream's longest example. It is noted beside the shards."""

    def longest() -> int:
        gap = _gap(stream)
        ends = itertools.chain([-gap], _document_ends(stream))
        return max(end - before - gap for before, end in itertools.pairwise(ends))

    return note_once(stream.derived / "longest.json", longest)


def _gap(stream: TokenStream) -> int:
    """1 if an example begins at a marker of its own, and 0 if at the last one's end."""
    return int(stream.marked or stream.start_id is not None)


def _document_ends(stream: TokenStream) -> Iterator[int]:
    """The position of each document's last token."""
    for at in range(1, len(stream), _SCAN_TOKENS):
        stop = min(len(stream), at + _SCAN_TOKENS)
        if stream.marked:
            yield from (at - 1 + np.flatnonzero(stream.opens(at, stop))).tolist()
        else:
            closes = (stream.ids(at, stop) == stream.eos_id) & ~stream.unscored(at, stop)
            yield from (at + np.flatnonzero(closes)).tolist()
    if stream.marked:
        yield len(stream) - 1


def _pack_examples(stream: TokenStream, seq_len: int, stride: int) -> Iterator[tuple[list[Window], bool]]:
    """One window of whole examples (False), or all windows of one long example (True), at a time."""
    gap = _gap(stream)
    opened = start = 0
    for end in _document_ends(stream):
        if end - opened > seq_len and start > opened:
            yield [Window(opened, opened, start - gap)], False
            opened = start
        if end - start > seq_len:
            scoring = start + np.flatnonzero(~stream.unscored(start + 1, end + 1))
            yield example_windows(start, scoring, seq_len, stride), True
            opened = end + gap
        start = end + gap
    if start > opened:
        yield [Window(opened, opened, start - gap)], False


def example_windows(start: int, scoring: np.ndarray, seq_len: int, stride: int) -> list[Window]:
    """The windows of an example that begins at `start`, and has targets at the positions in `scoring`."""
    windows = []
    while len(scoring):
        first = int(scoring[0])
        count = int(np.searchsorted(scoring, max(start + seq_len, first + stride)))
        stop = int(scoring[count - 1]) + 1
        windows.append(Window(max(start, stop - seq_len), first, stop))
        scoring = scoring[count:]
    return windows


@dataclass
class Collator:
    """Stacks rows into a batch."""

    seq_len: int
    token_bytes: np.ndarray  # (vocab,) UTF-8 bytes of each token
    eos_id: int
    mask_documents: bool
    start_id: int | None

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
        masked = [self.mask_documents or row.examples for row in rows]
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
