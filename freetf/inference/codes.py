"""What a model's modes mean: the code of each row, and a description of each code."""

import heapq
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence

from freetf.console import counting
from freetf.data.examples import Example, Rows, RowSource
from freetf.data.windows import IGNORE
from freetf.errors import UserError
from freetf.inference.generation import generate
from freetf.inference.marks import Mark, marking_words
from freetf.model.config import FreeTransformerConfig
from freetf.model.transformer import FreeTransformer

MARKS, CLEAREST, PROMPTS = 8, 3, 3
MOST_EXAMPLES, LEAST_PER_CODE = 1000, 4  # in a description, unless the user says how many
# A description's multiplications by a weight: about a minute of two CPU cores, and far less of a GPU.
WORK = {"cpu": 2.5e12, "cuda": 3e14}
PASS_TOKENS = {"cpu": 4096, "cuda": 32_768}  # positions in one pass, times the codes
DOCUMENT_TOKENS = 512  # A description counts a longer document by its parts, or a book would be one example.
OPENING_TOKENS = 4  # of a document, as a prompt
ROWS_AT_ONCE = 128  # among which rows of like length share a pass


@dataclass
class Reply:
    """An example's scored text, and the probability of its code."""

    text: str
    probability: float


@dataclass
class CodeDescription:
    """The examples whose likeliest code is this one."""

    code: int
    examples: int
    share: float  # of all the examples
    prior: float  # its share in training, which the model stores
    length: float | None  # the median of their replies' tokens, without end markers
    marks: list[Mark]
    clearest: list[Reply]  # those with the highest odds for the code


def label_rows(
    model: FreeTransformer, tokenizer: Tokenizer, rows: RowSource, *, field: str = "code", **keys: Any
) -> list[dict[str, Any]]:
    """Each row again, with its likeliest `code` and all `code_probs`, or `field` and its `_probs`.

    `rows` are dictionaries in a layout that training reads, or the path of their file. `keys` are the
    `data.*` keys that say how to read them, such as `completion_field`.
    """
    opened = _open(model, tokenizer, rows, keys)
    check_rows(opened, field)
    return list(labelled(model, opened, field))


def describe_codes(
    model: FreeTransformer, tokenizer: Tokenizer, rows: RowSource, *, examples: int | None = None, **keys: Any
) -> list[CodeDescription]:
    """Each code's share, length, marks and clearest replies, in a sample of so many of the rows' examples."""
    opened = _open(model, tokenizer, rows, keys)
    return describe_examples(model, tokenizer, sample_rows(model, opened, examples))


def _open(model: FreeTransformer, tokenizer: Tokenizer, rows: RowSource, keys: dict[str, Any]) -> Rows:
    if not model.config.has_modes:
        raise UserError("this model has no modes, and so no codes: train one with experiment=modes.")
    return Rows(rows, model.config, tokenizer, keys)


def check_rows(rows: Rows, field: str) -> int:
    """Counts the rows' tokens. It refuses a row that cannot be labelled, or that would lose a field by it."""
    tokens = 0
    for row in rows:
        # With its probabilities beside it, the field is an earlier label.
        if row.values.get(field) is not None and row.values.get(f"{field}_probs") is None:
            raise UserError(
                f"{row.place}: the label would replace the row's own {field!r}. "
                'Name the label otherwise: --field mode, or field="mode" in Python.'
            )
        tokens += sum(len(example.tokens) for example in row.examples if example)
    return tokens


def labelled(
    model: FreeTransformer, rows: Rows, field: str, advance: Callable[[int], object] = lambda _: None
) -> Iterator[dict[str, Any]]:
    """The rows with their labels, as they come. A list of replies gets a list of codes."""
    remaining = iter(rows)
    while chunk := list(itertools.islice(remaining, ROWS_AT_ONCE)):
        examples = [example for row in chunk for example in row.examples if example]
        found = iter(np.exp(code_log_probs(model, examples, advance)).tolist())
        for row in chunk:
            probs = [next(found) if example else None for example in row.examples]
            codes = [one and one.index(max(one)) for one in probs]
            label = {field: codes, f"{field}_probs": probs}
            yield {**row.values, **{name: value if row.listed else value[0] for name, value in label.items()}}


@torch.no_grad()
def code_log_probs(
    model: FreeTransformer, examples: Sequence[Example], advance: Callable[[int], object]
) -> np.ndarray:
    """The log posterior (N, K) of each example. One that exceeds the context is the sum of its windows."""
    config, device = model.config, model.device
    parts = [(n, part) for n, one in enumerate(examples) for part in one.windows(config.max_seq_len)]
    parts.sort(key=lambda entry: -len(entry[1].tokens))
    scores = model.modes.log_prior().cpu().repeat(len(examples), 1)
    room, done = PASS_TOKENS.get(device.type, PASS_TOKENS["cpu"]) // config.n_codes, 0
    while done < len(parts):
        longest = len(parts[done][1].tokens)
        batch = parts[done : done + max(1, room // longest)]
        batch = [entry for entry in batch if len(entry[1].tokens) >= 0.8 * longest]  # so little is padding
        # Padding comes last and has no target, so it needs no mask.
        tokens = pad_sequence([torch.from_numpy(part.tokens) for _, part in batch], True)
        targets = pad_sequence([torch.from_numpy(part.targets) for _, part in batch], True, IGNORE)
        nll = model(tokens.to(device), targets.to(device)).code_ce.double().sum(1).cpu()
        scores.index_add_(0, torch.tensor([number for number, _ in batch]), -nll)
        done += len(batch)
        advance(sum(len(part.tokens) for _, part in batch))
    return scores.log_softmax(1).numpy()


def sample_rows(model: FreeTransformer, rows: Rows, count: int | None) -> list[Example]:
    """So many of the rows' examples, or as many as are affordable. A long document counts by its parts."""

    def parts(example: Example) -> Iterator[Example]:
        length = len(example.tokens)
        size = DOCUMENT_TOKENS if len(example.scoring) == length else length
        for start in range(0, length, size):
            yield Example(*(array[start : start + size] for array in example))

    every = (part for row in rows for one in row.examples if one for part in parts(one))
    return (
        sample_examples(every, count) if count else affordable(model, sample_examples(every, MOST_EXAMPLES))
    )


def sample_examples(examples: Iterable[Example], count: int) -> list[Example]:
    """So many of the examples, in a random order that is always the same."""
    generator = random.Random(0)
    return heapq.nsmallest(count, examples, key=lambda _: generator.random())


def affordable(model: FreeTransformer, examples: list[Example]) -> list[Example]:
    """As many of the first examples as WORK allows."""
    config = model.config
    repeated = 1 - (config.injection_layer or 0) / config.n_layers  # the share that runs once for each code
    work = sum(weight.numel() for weight in model.parameters()) * (1 + repeated * (config.n_codes - 1))
    tokens = np.cumsum([len(example.tokens) for example in examples])
    count = int(np.searchsorted(tokens, WORK.get(model.device.type, WORK["cpu"]) / work))
    return examples[: max(count, LEAST_PER_CODE * config.n_codes)]


def describe_examples(
    model: FreeTransformer, tokenizer: Tokenizer, examples: Sequence[Example]
) -> list[CodeDescription]:
    with counting("Scoring", sum(len(example.tokens) for example in examples)) as advance:
        log_probs = code_log_probs(model, examples, advance)
    # Many probabilities round to 1, and the lead over the next code tells those apart.
    ordered = np.sort(log_probs, 1)
    clearest_first = np.argsort(ordered[:, -2] - ordered[:, -1], kind="stable")
    codes = log_probs.argmax(1)
    members = [[n for n in clearest_first if codes[n] == code] for code in range(model.config.n_codes)]
    texts, lengths = zip(*(_reply(model.config, tokenizer, example) for example in examples), strict=True)
    marks = marking_words([[texts[n] for n in own] for own in members])
    priors, descriptions = model.modes.log_prior().exp().tolist(), []
    for code, own in enumerate(members):
        replies: dict[str, Reply] = {}
        for n in own:
            replies.setdefault(texts[n], Reply(texts[n], float(np.exp(log_probs[n, code]))))
        description = CodeDescription(
            code,
            examples=len(own),
            share=len(own) / len(examples),
            prior=priors[code],
            length=median(lengths[n] for n in own) if own else None,
            marks=marks[code][:MARKS],
            clearest=[reply for reply in replies.values() if reply.text][:CLEAREST],
        )
        descriptions.append(description)
    return descriptions


def _reply(config: FreeTransformerConfig, tokenizer: Tokenizer, example: Example) -> tuple[str, int]:
    """The text and the number of the scored tokens, without end markers. Replies become paragraphs."""
    scoring = example.scoring
    runs = np.split(example.targets[scoring], np.flatnonzero(np.diff(scoring) > 1) + 1)
    turns = [run[~np.isin(run, config.end_ids)].tolist() for run in runs]
    return "\n\n".join(tokenizer.decode(turn, False).strip() for turn in turns), sum(map(len, turns))


def answer_with_each_code(
    model: FreeTransformer, tokenizer: Tokenizer, examples: Sequence[Example], max_new_tokens: int
) -> list[tuple[str, list[str]]]:
    """A few of the examples' first prompts, each with every code's greedy answer."""
    config, prompts = model.config, {}
    for example in examples:
        ids = example.tokens[: max(example.scoring[0] + 1, OPENING_TOKENS * (example.scoring[0] == 0))]
        prompts[tokenizer.decode(ids.tolist(), False)] = ids.tolist()
    # The shorter half leaves room for an answer, and has no later window of a long example.
    typical = median(map(len, prompts.values()))
    found = []
    for text, ids in [(text, ids) for text, ids in prompts.items() if len(ids) <= typical][:PROMPTS]:
        codes = range(config.n_codes)
        answers = generate(
            model, tokenizer, [ids for _ in codes], code=codes, temperature=0, max_new_tokens=max_new_tokens
        )
        found.append((text, [answer.text for answer in answers]))
    return found
