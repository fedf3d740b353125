"""The tensors that a model is trained and scored on."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, NotRequired, Protocol, TypedDict

import numpy as np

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
