"""ComVE and E2E, which have several references a prompt, as lower-case texts and as packed batches."""

import csv
import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from freetf.model.latent import IGNORE

References = dict[str, list[str]]  # by prompt
Pair = tuple[list[int], list[int]]  # the ids of a prompt and of a reply

END, REPLY = 0, 1  # the ids of the markers after an answer and before it
VOCAB_SIZE = 1024
ROW = 80  # tokens in a packed row


def read_comve(path: Path) -> References:
    """JSON Lines with `prompt` and `references`."""
    found: References = defaultdict(list)
    for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        found[_plain(row["prompt"])] += map(_plain, row["references"])
    return dict(found)


def read_e2e(paths: Sequence[Path]) -> References:
    """CSV files with `mr` and `ref`. A prompt is a record's slots, with nothing between them."""
    found = defaultdict(list)
    for path in paths:
        with path.open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                found[_plain(row["mr"]).replace("], ", "]")].append(_plain(row["ref"]))
    return dict(found)


def _plain(text: str) -> str:
    return " ".join(text.lower().split())


def hold_out(references: References, count: int) -> tuple[References, References]:
    """The rest, and a fixed random choice of `count` prompts."""
    held = {prompt: references[prompt] for prompt in random.Random(0).sample(sorted(references), count)}
    return {prompt: texts for prompt, texts in references.items() if prompt not in held}, held


@dataclass
class Task:
    """Prompts to train on, prompts to answer, and a tokenizer that has seen only the first."""

    train: References
    test: References
    slots: bool  # whether each `key[value]` of a prompt is one token

    def __post_init__(self) -> None:
        self.tokenizer = Tokenizer(models.BPE())
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        self.tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=VOCAB_SIZE,
            special_tokens=["<end>", "<reply>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        self.tokenizer.train_from_iterator(self.train.values(), trainer)
        if self.slots:
            slots = {slot + "]" for prompt in self.train for slot in prompt.split("]")[:-1]}
            self.tokenizer.add_tokens(sorted(slots))
        pairs = [
            (self.prompt_ids(prompt), [*reply.ids, END])
            for prompt, texts in self.train.items()
            for reply in self.tokenizer.encode_batch(texts)
        ]
        self._pairs = [pair for pair in pairs if _length(pair) <= ROW]

    def prompt_ids(self, prompt: str) -> list[int]:
        return [*self.tokenizer.encode(prompt).ids, REPLY]

    def batches(self, seed: str, size: int) -> Iterator[dict[str, Tensor]]:
        """Endless batches of `size` pairs, in a new order on each pass."""
        rng = random.Random(seed)
        while True:
            pairs = rng.sample(self._pairs, len(self._pairs))
            for start in range(0, len(pairs), size):
                yield _pack(pairs[start : start + size])


def _length(pair: Pair) -> int:
    """The positions that a pair takes. Its end marker is only a target."""
    return len(pair[0]) + len(pair[1]) - 1


def _pack(pairs: list[Pair]) -> dict[str, Tensor]:
    """The pairs in few rows of ROW tokens. `documents` numbers the pairs, and is -1 on padding."""
    rows: list[list[tuple[int, int, int]]] = []
    for number, (prompt, reply) in enumerate(sorted(pairs, key=_length, reverse=True)):
        tokens, targets = prompt + reply[:-1], [IGNORE] * (len(prompt) - 1) + reply
        row = next((row for row in rows if len(row) + len(tokens) <= ROW), [])
        if not row:
            rows.append(row)
        row += [(token, target, number) for token, target in zip(tokens, targets, strict=True)]
    padded = torch.tensor([row + [(END, IGNORE, -1)] * (ROW - len(row)) for row in rows])
    return dict(zip(("tokens", "targets", "documents"), padded.permute(2, 0, 1).contiguous(), strict=True))
