"""The paper's synthetic task: a run of one letter at a random place, under noise.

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
from freetf.data.config import SYNTHETIC_SEQ_LEN as SEQ_LEN
from freetf.data.order import spread
from freetf.data.tokenizer import tokenizer_digest
from freetf.errors import UserError

LENGTH = SEQ_LEN - 1  # characters after the prompt
RUN_LENGTH = 8
NOISE_RATE = 1 / 16
VALIDATION_SEQUENCES = 2048
LETTERS = string.ascii_uppercase
BLANK, NOISE, SEPARATOR = "_", "!", ">"
ALPHABET = LETTERS + BLANK + NOISE + SEPARATOR


def synthetic_tokenizer() -> Tokenizer:
    """One token a character of ALPHABET."""
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(ALPHABET)}, []))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def _sequences(stream: str, indices: Sequence[int]) -> np.ndarray:
    """(len(indices), LENGTH + 2) positions in ALPHABET; each row depends on (stream, index) alone."""
    # A hash gives the same draws under every version of numpy, which its generators do not promise.
    raw = b"".join(hashlib.shake_128(f"{stream}/{int(i)}".encode()).digest(4 * (LENGTH + 2)) for i in indices)
    uniform = np.frombuffer(raw, dtype="<u4").reshape(-1, LENGTH + 2) / 2**32
    letter = (uniform[:, :1] * len(LETTERS)).astype(np.int64)
    offset = np.arange(LENGTH) - (uniform[:, 1:2] * (LENGTH - RUN_LENGTH + 1)).astype(np.int64)
    body = np.where((offset >= 0) & (offset < RUN_LENGTH), letter, ALPHABET.index(BLANK))
    body[uniform[:, 2:] < NOISE_RATE] = ALPHABET.index(NOISE)
    return np.concatenate([letter, np.full_like(letter, ALPHABET.index(SEPARATOR)), body], axis=1)


def _batch(ids: np.ndarray) -> Batch:
    import torch  # here, since preparing data needs none

    targets = ids[:, 1:].copy()
    targets[:, 0] = IGNORE
    return Batch(
        tokens=torch.from_numpy(ids[:, :-1].copy()),
        targets=torch.from_numpy(targets),
        n_bytes=torch.full((len(ids),), LENGTH),
    )


@dataclass
class _Sequences:
    ids: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def batch(self, indices: Sequence[int]) -> Batch:
        return _batch(self.ids[list(indices)])


class SyntheticCorpus:
    """Endless fresh training sequences and a fixed validation set; see `corpus.Corpus`."""

    def __init__(self, tokenizer: Tokenizer | None = None) -> None:
        self.tokenizer = tokenizer or synthetic_tokenizer()
        ids = [self.tokenizer.token_to_id(char) for char in ALPHABET]
        if None in ids:
            raise UserError(f"The synthetic task needs a tokenizer with a token for each of {ALPHABET}")
        self._ids = np.array(ids, dtype=np.int64)
        self.eos_id: int | None = None
        self.train_tokens: int | None = None
        self.train_windows: int | None = None
        self.source_windows: dict[str, int] = {}
        self.chat: ChatTemplate | None = None
        self.sample_ids: list[int] | None = None
        self.sample_prompt = "K" + SEPARATOR
        self.weights = {"synthetic": 1.0}
        self.fingerprint = {
            "documents": digest("synthetic", LENGTH, RUN_LENGTH, NOISE_RATE),
            "tokenizer": tokenizer_digest(self.tokenizer, None),
            "split": digest(VALIDATION_SEQUENCES),
            "windows": digest(SEQ_LEN),
        }

    def describe(self) -> str:
        return (
            f"synthetic: fresh sequences of {LENGTH} scored characters for training, "
            f"{VALIDATION_SEQUENCES:,} fixed ones for validation"
        )

    def require_batch(self, batch_size: int) -> None:
        """Any size will do: the supply is endless."""

    def carry_on(self, shifts: Mapping[str, Sequence[int]]) -> None:
        """No sample comes twice anyway."""

    def train_batch(self, indices: Sequence[int], seed: int) -> Batch:
        return _batch(self._ids[_sequences(f"train/{seed}", indices)])

    def validation(self, max_tokens: int | None = None, stride: int | None = None) -> dict[str, Windows]:
        """`stride` has no effect, since every sequence fits its window."""
        count = VALIDATION_SEQUENCES if max_tokens is None else max(1, max_tokens // LENGTH)
        indices = spread(VALIDATION_SEQUENCES, count).tolist()
        return {"synthetic": _Sequences(self._ids[_sequences("validation", indices)])}

    def validation_text(self) -> Iterator[str]:
        for row in _sequences("validation", range(VALIDATION_SEQUENCES)):
            yield "".join(ALPHABET[i] for i in row)
