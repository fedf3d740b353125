"""Synthetic data: the paper's task, and the planning tasks.

paper:   K>___!____KKKKKKKK___!_____   a run of one letter at a random place, under noise
checks:  >011010010110abbabaababba     twelve parities, and then the message that they check
rules:   314159>951413                 digits, and what one of eight hidden rules makes of them
"""

import hashlib
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from tokenizers import Tokenizer, decoders, models

from freetf.data.cache import digest
from freetf.data.chat import ChatTemplate
from freetf.data.config import SYNTHETIC_SEQ_LENS
from freetf.data.encoding import RULES_VERSION
from freetf.data.order import spread
from freetf.data.tokenizer import tokenizer_digest
from freetf.data.windows import IGNORE, Batch, Windows
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig

VALIDATION_SEQUENCES = 2048

# The paper's task.
LENGTH = 64  # characters after the prompt
RUN_LENGTH = 8
NOISE_RATE = 1 / 16
LETTERS = string.ascii_uppercase
BLANK, NOISE, SEPARATOR = "_", "!", ">"
ALPHABET = LETTERS + BLANK + NOISE + SEPARATOR

# The planning tasks.
MARK = ">"
# The message bits, counted from 0, whose parity each check is.
PARITIES = np.array([
    (1, 4, 6), (1, 5, 9), (2, 5, 11), (3, 5, 7), (3, 4, 10), (0, 6, 7),
    (0, 1, 4), (2, 3, 4), (2, 3, 10), (1, 5, 7), (0, 5, 7), (7, 9, 10),
])  # fmt: skip
MESSAGE_BITS, CHECK_SYMBOLS, MESSAGE_SYMBOLS = 12, "01", "ab"
DIGITS, RULES = 6, 8
FILLER, FILLER_LETTERS = 4, "abcdefgh"
PREFIX, PREFIX_LETTERS = 2, "ABCDEFGH"
_RULES_ALPHABET = string.digits + MARK + FILLER_LETTERS + PREFIX_LETTERS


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
        } | ({} if earlier else {"rules": RULES_VERSION})

    def describe(self) -> str:
        return (
            f"synthetic: fresh sequences of {self._task.scored} scored characters for training, "
            f"{VALIDATION_SEQUENCES:,} fixed ones for validation"
        )

    def apply_to_config(self, config: FreeTransformerConfig) -> FreeTransformerConfig:
        return config

    def require_batch(self, batch_size: int) -> None:
        """Any size will do: the supply is endless."""

    def set_source_offsets(self, shifts: Mapping[str, Sequence[int]]) -> None:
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


def synthetic_tokenizer(alphabet: str = ALPHABET) -> Tokenizer:
    """A tokenizer with one token for each character."""
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


@dataclass(frozen=True)
class SyntheticTask:
    """Sequences of `prompt` characters that are given, and `scored` ones that follow."""

    alphabet: str
    prompt: int
    scored: int
    draws: int  # uniform numbers that decide a sequence
    # From (n, draws) of those numbers to (n, prompt + scored) positions in `alphabet`.
    spell: Callable[[np.ndarray], np.ndarray]


def _checks(uniform: np.ndarray) -> np.ndarray:
    message = (uniform < 0.5).astype(np.int64)
    return np.hstack([np.full((len(message), 1), 4), message[:, PARITIES].sum(2) % 2, 2 + message])


def passes_checks(sample: str) -> bool:
    """Whether the task could have written these characters after its mark."""
    checks, message = sample[: len(PARITIES)], sample[len(PARITIES) :]
    if len(message) != MESSAGE_BITS or not set(message) <= set(MESSAGE_SYMBOLS):
        return False
    bits = np.array([MESSAGE_SYMBOLS.index(symbol) for symbol in message])
    return checks == "".join(CHECK_SYMBOLS[parity] for parity in bits[PARITIES].sum(1) % 2)


def apply_rules(digits: np.ndarray) -> np.ndarray:
    """Each rule's result (n, 8, 6) for digits (n, 6)."""
    rotations = [np.roll(digits, shift, 1) for shift in (-1, 1)]
    sums = [(digits + step) % 10 for step in (1, -1)]
    swapped = digits[:, np.arange(DIGITS) ^ 1]
    return np.stack([digits, digits[:, ::-1], *rotations, *sums, 9 - digits, swapped], 1)


def _rules(filler: int, prefix: int, uniform: np.ndarray) -> np.ndarray:
    def choose(first: int, count: int, symbols: str) -> np.ndarray:
        chosen = (uniform[:, first : first + count] * len(symbols)).astype(np.int64)
        return _RULES_ALPHABET.index(symbols) + chosen

    digits, rule = choose(1, DIGITS, string.digits), (uniform[:, 0] * RULES).astype(np.int64)
    return np.hstack([
        choose(1 + DIGITS + FILLER, prefix, PREFIX_LETTERS),
        digits,
        choose(0, 1, MARK),
        choose(1 + DIGITS, filler, FILLER_LETTERS),
        apply_rules(digits)[np.arange(len(digits)), rule],
    ])  # fmt: skip


def _rules_task(filler: int, prefix: int) -> SyntheticTask:
    draws, spell = 1 + DIGITS + FILLER + PREFIX, partial(_rules, filler, prefix)
    return SyntheticTask(_RULES_ALPHABET, prefix + DIGITS + 1, filler + DIGITS, draws, spell)


PLANNING_TASKS = {
    "checks": SyntheticTask(
        CHECK_SYMBOLS + MESSAGE_SYMBOLS + MARK, 1, len(PARITIES) + MESSAGE_BITS, MESSAGE_BITS, _checks
    ),
    "rules": _rules_task(0, 0),
    "rules_filler": _rules_task(FILLER, 0),
    # A control: random letters before the prompt, which a plain decoder might use as it would a latent.
    "rules_prefix": _rules_task(0, PREFIX),
    "rules_filler_prefix": _rules_task(FILLER, PREFIX),
}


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
    """The sequences as a batch. If the window has room for the last character, the encoder sees it."""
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
