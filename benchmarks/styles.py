"""`python -m benchmarks.styles PLAIN SOCRATIC FOLDER`: whether modes find GSM8K's two styles of solution.

The files hold the same questions, row for row. `experiment=modes` sees each question with one of its
solutions, and no label. FOLDER keeps the runs and their figures, so the command goes on where it stopped.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from tokenizers import Tokenizer

import freetf
from benchmarks.mode_controls import PrefixToken, RandomCodes
from freetf.cli.output import print_table, quiet_lightning

TUNING_ROWS = 500  # the recipe was tuned on the files' first rows, so they are left out
HELD_OUT, PROMPTS, ANSWER_TOKENS = 80, 20, 40
SOCRATIC_MARK = "**"  # ends the question that opens a Socratic step
ASSISTANT = 9531  # in SmolLM2's tokenizer, the end of the word that opens a reply

Row = dict[str, Any]


@dataclass
class Case:
    """What is trained, and the share of the rows that are Socratic."""

    keys: tuple[str, ...] = ("model.latent_bits=1",)
    socratic: float = 0.5
    model: Callable[..., freetf.FreeTransformer] | None = None
    time_of: str | None = None  # the case whose training time it gets


CASES = {
    "2-codes": Case(),
    "4-codes": Case(keys=()),
    "2-codes-uneven": Case(socratic=0.2),
    "baseline": Case(("model.latent_bits=0", "train.tokens=400000"), time_of="2-codes"),
    "random-codes": Case(model=RandomCodes),
    "prefix-token": Case(
        ("model.latent_bits=1", "model.latent_layer=0"), model=partial(PrefixToken, marker=ASSISTANT)
    ),
}


class Clock(Callback):
    """Counts the CPU time of the steps, and ends training at a limit."""

    def __init__(self, limit: float) -> None:
        self.limit, self.seconds = limit, 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        self.start = time.process_time()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.seconds += time.process_time() - self.start
        trainer.should_stop |= self.seconds >= self.limit


def split(pairs: list[tuple[Row, Row]], socratic: float, seed: int) -> tuple[list[Row], list[Row]]:
    """Training rows, and held-out rows in which plain and Socratic ones take turns."""
    rng = random.Random(seed)
    pairs = rng.sample(pairs, len(pairs))
    held_out = [pair[i % 2] for i, pair in enumerate(pairs[:HELD_OUT])]
    return [pair[rng.random() < socratic] for pair in pairs[HELD_OUT:]], held_out


def agreement(counts: torch.Tensor, socratic: float) -> tuple[float, list[int]]:
    """The mean over the styles of their rows that have a code of that style, and each code's style.

    `counts` (K, 2) are of held-out rows. A code's style is its commonest at the shares of the training data.
    """
    recall = counts / counts.sum(0)
    styles = (recall * torch.tensor([1 - socratic, socratic])).argmax(1)
    return recall.gather(1, styles.unsqueeze(1)).sum().item() / 2, styles.tolist()


@torch.no_grad()
def measure(model: freetf.FreeTransformer, tokenizer: Tokenizer, rows: list[Row], socratic: float) -> Row:
    """The held-out `nll`, and with modes the agreement and each code's share of answers in its style."""
    n_codes, nats, tokens = model.config.n_codes, 0.0, 0
    counts = torch.zeros(n_codes, 2)
    for i, example in enumerate(freetf.encode_rows(model, tokenizer, rows)):
        out = model(example["tokens"][None], example["targets"][None])
        nats, tokens = nats + (out.ce + out.kl).sum().item(), tokens + int((example["targets"] >= 0).sum())
        if n_codes:
            counts[out.codes[0, -1], i % 2] += 1
    if not n_codes:
        return {"nll": nats / tokens}
    agrees, styles = agreement(counts, socratic)
    prompts, greedy = [row["messages"][:1] for row in rows[:PROMPTS]], []
    for code, style in enumerate(styles):
        answers = freetf.generate(
            model, tokenizer, prompts, code=code, temperature=0, max_new_tokens=ANSWER_TOKENS
        )
        greedy.append(statistics.mean((SOCRATIC_MARK in answer.text) == style for answer in answers))
    # A style that no code has counts as 0, as it does in the agreement.
    by_style = [[share for share, its in zip(greedy, styles, strict=True) if its == s] or [0] for s in (0, 1)]
    figures = {"agreement": agrees, "greedy": statistics.mean(map(statistics.mean, by_style))}
    return figures | {"nll": nats / tokens, "greedy_by_code": greedy, "counts": counts.tolist()}


def run(name: str, seed: int, pairs: list[tuple[Row, Row]], root: Path, keys: list[str]) -> Row:
    """Trains and measures one case, unless its figures are stored."""
    case, folder = CASES[name], root / f"{name}-{seed}"
    if (stored := folder / "figures.json").exists():
        return json.loads(stored.read_text())
    clock = Clock(run(case.time_of, seed, pairs, root, keys)["seconds"] if case.time_of else float("inf"))
    training, held_out = split(pairs, case.socratic, seed)
    folder.mkdir(parents=True, exist_ok=True)
    for file, rows in (("train.jsonl", training), ("val.jsonl", held_out[:2])):
        (folder / file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = ["data=files", f"data.path={folder}/train.jsonl", f"data.val_path={folder}/val.jsonl"]
    settings = ["experiment=modes", *data, f"seed={seed}", "logger=none", *case.keys, *keys]
    freetf.train(settings, folder / "run", model=case.model, callbacks=[clock])
    model, tokenizer = freetf.load(folder / "run", model_class=case.model)
    figures = measure(model, tokenizer, held_out, case.socratic)
    stored.write_text(json.dumps(figures := figures | {"seconds": clock.seconds}))
    return figures


def conversations(path: Path) -> list[Row]:
    """A file of GSM8K as rows for training."""
    roles = {"user": "question", "assistant": "answer"}
    rows = map(json.loads, path.read_text().splitlines()[TUNING_ROWS:])
    return [{"messages": [{"role": r, "content": row[key]} for r, key in roles.items()]} for row in rows]


def summary(values: list[float]) -> str:
    """The mean and its standard error."""
    if len(values) < 2:
        return "".join(f"{value:.3f}" for value in values)
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values) / len(values) ** 0.5:.3f}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("plain", "socratic", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13])
    parser.add_argument("--keys", nargs="+", default=[], help="more settings for every run")
    args = parser.parse_args(arguments)
    quiet_lightning()
    pairs = list(zip(conversations(args.plain), conversations(args.socratic), strict=True))
    columns, table = ["agreement", "greedy", "nll"], []
    for name in args.cases:
        runs = [run(name, seed, pairs, args.folder, args.keys) for seed in args.seeds]
        table.append([name, *(summary([r[column] for r in runs if column in r]) for column in columns)])
    print_table(f"Seeds {args.seeds}", ["case", *columns], table)


if __name__ == "__main__":
    main()
