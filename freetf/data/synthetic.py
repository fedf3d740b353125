"""Synthetic data, and the paper's task: a run of one letter at a random place, under noise.

K>___!________KKKKKKKK_______!___________________________________!
"""

import hashlib
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer, decoders, models

from freetf.data.batch import IGNORE, Batch, Windows
from freetf.data.cache_folder import digest
from freetf.data.chat import ChatTemplate
from freetf.data.config import SYNTHETIC_SEQ_LENS
from freetf.data.order import spread
from freetf.data.planning import PLANNING_TASKS, SyntheticTask
from freetf.data.resuming import RULES
from freetf.data.tokenizer import tokenizer_digest
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig

LENGTH = 64  # characters after the prompt
RUN_LENGTH = 8
NOISE_RATE = 1 / 16
VALIDATION_SEQUENCES = 2048
LETTERS = string.ascii_uppercase
BLANK, NOISE, SEPARATOR = "_", "!", ">"
ALPHABET = LETTERS + BLANK + NOISE + SEPARATOR


def synthetic_tokenizer(alphabet: str = ALPHABET) -> Tokenizer:
    """One token a character."""
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def _runs(uniform: np.ndarray) -> np.ndarray:
    letter = (uniform[:, :1] * len(LETTERS)).astype(np.int64)
    offset = np.arange(LENGTH) - (uniform[:, 1:2] * (LENGTH - RUN_LENGTH + 1)).astype(np.int64)
    body = np.where((offset >= 0) & (offset < RUN_LENGTH), letter, ALPHABET.index(BLANK))
    body[uniform[:, 2:] < NOISE_RATE] = ALPHABET.index(NOISE)
    return np.concatenate([letter, np.full_like(letter, ALPHABET.index(SEPARATOR)), body], axis=1)


TASKS = {"paper": SyntheticTask(ALPHABET, 2, LENGTH, LENGTH + 2, _runs)} | PLANNING_TASKS


def _sequences(task: SyntheticTask, stream: str, indices: Sequence[int]) -> np.ndarray:
    """A row of positions in the task's alphabet for each index. It depends on (stream, index) alone."""
    # A hash gives the same draws under every version of numpy, which its generators do not promise.
    raw = b"".join(hashlib.shake_128(f"{stream}/{int(i)}".encode()).digest(4 * task.draws) for i in indices)
    return task.spell(np.frombuffer(raw, dtype="<u4").reshape(-1, task.draws) / 2**32)


def _batch(ids: np.ndarray, task: SyntheticTask, seq_len: int) -> Batch:
    """If the window has room for the last character, the encoder sees it too."""
    import torch  # here, since preparing data needs none

    targets = np.full((len(ids), seq_len), IGNORE)
    targets[:, task.prompt - 1 : ids.shape[1] - 1] = ids[:, task.prompt :]
    return Batch(
        tokens=torch.from_numpy(ids[:, :seq_len].copy()),
        targets=torch.from_numpy(targets),
        n_bytes=torch.full((len(ids),), task.scored),
    )


@dataclass
class _Sequences:
    ids: np.ndarray
    task: SyntheticTask
    seq_len: int

    def __len__(self) -> int:
        return len(self.ids)

    def batch(self, indices: Sequence[int]) -> Batch:
        return _batch(self.ids[list(indices)], self.task, self.seq_len)


class SyntheticCorpus:
    """Endless fresh training sequences and a fixed validation set; see `corpus.Corpus`."""

    def __init__(
        self, tokenizer: Tokenizer | None = None, task: str = "paper", earlier: bool = False
    ) -> None:
        self._task, self.seq_len, alphabet = TASKS[task], SYNTHETIC_SEQ_LENS[task], TASKS[task].alphabet
        self.tokenizer = tokenizer or synthetic_tokenizer(alphabet)
        ids = [self.tokenizer.token_to_id(char) for char in alphabet]
        if None in ids:
            raise UserError(f"The synthetic task needs a tokenizer with a token for each of {alphabet}")
        self._ids = np.array(ids, dtype=np.int64)
        self.eos_id: int | None = None
        self.train_tokens: int | None = None
        self.train_windows: int | None = None
        self.source_windows: dict[str, int] = {}
        self.chat: ChatTemplate | None = None
        self.sample_ids: list[int] | None = None
        self.sample_prompt = (
            "K" + SEPARATOR if task == "paper" else next(self.validation_text())[: self._task.prompt]
        )
        self.weights = {"synthetic": 1.0}
        self.fingerprint = {
            "documents": digest(
                "synthetic", *((LENGTH, RUN_LENGTH, NOISE_RATE) if task == "paper" else [task])
            ),
            "tokenizer": tokenizer_digest(self.tokenizer, None),
            "split": digest(VALIDATION_SEQUENCES),
            "windows": digest(self.seq_len),
        } | ({} if earlier else {"rules": RULES})

    def describe(self) -> str:
        return (
            f"synthetic: fresh sequences of {self._task.scored} scored characters for training, "
            f"{VALIDATION_SEQUENCES:,} fixed ones for validation"
        )

    def kept_in(self, config: FreeTransformerConfig) -> FreeTransformerConfig:
        return config

    def require_batch(self, batch_size: int) -> None:
        """Any size will do: the supply is endless."""

    def carry_on(self, shifts: Mapping[str, Sequence[int]]) -> None:
        """No sample comes twice anyway."""

    def train_batch(self, indices: Sequence[int], seed: int) -> Batch:
        batch = _batch(self._ids[_sequences(self._task, f"train/{seed}", indices)], self._task, self.seq_len)
        if "rules" not in self.fingerprint:  # A run of version 2 or earlier gives its prompts free bits.
            batch["budgeted"] = batch["tokens"] >= 0
        return batch

    def validation(self, max_tokens: int | None = None, stride: int | None = None) -> dict[str, Windows]:
        """`stride` has no effect, since every sequence fits its window."""
        count = VALIDATION_SEQUENCES if max_tokens is None else max(1, max_tokens // self._task.scored)
        indices = spread(VALIDATION_SEQUENCES, count).tolist()
        ids = self._ids[_sequences(self._task, "validation", indices)]
        return {"synthetic": _Sequences(ids, self._task, self.seq_len)}

    def validation_text(self) -> Iterator[str]:
        for row in _sequences(self._task, "validation", range(VALIDATION_SEQUENCES)):
            yield "".join(self._task.alphabet[i] for i in row)
