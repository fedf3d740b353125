"""`python -m benchmarks.coverage`: whether the codes' answers cover a prompt's references best.

One small plain decoder is trained from scratch. For each seed it is tuned with modes, with two controls, and
for the same CPU time without a latent. The codes' greedy answers meet that baseline's samples and beams.
"""

import argparse
import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean, variance
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

import freetf
from benchmarks.beams import beam_search
from benchmarks.mode_controls import PrefixToken, RandomCodes
from benchmarks.reference_sets import END, REPLY, ROW, Task, hold_out, read_comve, read_e2e
from freetf import FreeTransformer, FreeTransformerConfig
from freetf.cli.output import print_table, quiet_lightning
from freetf.inference.references import score_answers

SHAPE: dict[str, Any] = {"d_model": 64, "n_layers": 3, "n_heads": 4, "d_ff": 176, "tie_embeddings": True}
SETTINGS = {
    "optimizer.name": "muon",
    "optimizer.schedule": "constant",
    "optimizer.decay": 0.5,
    "optimizer.final_lr": 0.02,
    "train.checkpoint_every": 10**6,
    "train.sample_tokens": 0,
    "logger.name": "none",
    "trainer.accelerator": "cpu",
}
PRETRAINING = {"optimizer.lr": 1e-2}
TUNING = {"optimizer.lr": 5e-3}
MODES = TUNING | {"optimizer.table_lr": 0.1, "train.codes_first": 0.2}
STRENGTH = 1.5
TEMPERATURES, PENALTIES = (0.3, 0.5, 0.7), (0.5, 1.0)
PROMPTS_AT_ONCE = 50
CODES, SAMPLING, BEAMS = "codes", "temperature", "beams"

Scores = dict[str, Any]  # of `score_answers`, with the training's `seconds`
Answerer = Callable[[list[list[int]]], list[list[list[int]]]]  # from prompts' ids to each one's answers


@dataclass(frozen=True)
class Sizes:
    """How much a data set is trained on and answered."""

    pretraining: int  # steps of the shared decoder
    tuning: int  # steps of each model with codes
    batch: int  # pairs in a step
    limit: int  # tokens in an answer
    prompts: int  # to answer


COMVE = Sizes(pretraining=1500, tuning=150, batch=48, limit=28, prompts=500)
E2E = Sizes(pretraining=400, tuning=150, batch=32, limit=56, prompts=200)


class Stopwatch(Callback):
    """The process's CPU time in training steps, which other processes do not lengthen."""

    seconds = 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        self._start = time.process_time()

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds += time.process_time() - self._start


class Comparison:
    """A data set's shared decoder, and the models that are tuned from it."""

    def __init__(self, task: Task, sizes: Sizes, bits: int) -> None:
        self.task, self.sizes, self.bits = task, sizes, bits
        vocab_size = task.tokenizer.get_vocab_size()
        self.config = FreeTransformerConfig(
            vocab_size=vocab_size, eos_id=END, max_seq_len=2 * ROW, latent_bits=0, **SHAPE
        )
        torch.manual_seed(0)
        self.start = FreeTransformer(self.config)
        seconds = self._train(self.start, PRETRAINING, sizes.pretraining, "pretraining")
        self.step_seconds = seconds / sizes.pretraining

    def scores(self, seed: int) -> Iterator[tuple[str, Scores]]:
        """Each way to answer, with its scores on this seed."""
        k = 2**self.bits
        modes = replace(self.config, latent_posterior="exact", latent_bits=self.bits, latent_layer=1)
        arms: dict[str, Callable[[], FreeTransformer]] = {
            CODES: lambda: FreeTransformer(modes),
            "random codes": lambda: RandomCodes(modes),
            "prefix token": lambda: PrefixToken(replace(modes, latent_layer=0), REPLY),
        }
        seconds = {}
        for name, build in arms.items():
            model, seconds[name] = self._tune(build, MODES, self.sizes.tuning, seed)
            greedy = partial(self._generate, model, temperature=0, strength=STRENGTH)
            yield name, self._score(greedy, seconds[name])

        steps = round(seconds[CODES] / self.step_seconds)
        model, spent = self._tune(lambda: FreeTransformer(self.config), TUNING, steps, seed)
        for temperature in TEMPERATURES:
            sample = partial(self._generate, model, temperature=temperature, seed=seed)
            yield f"{SAMPLING} {temperature}", self._score(sample, spent)
        search = partial(beam_search, model, limit=self.sizes.limit)
        yield BEAMS, self._score(partial(search, width=k), spent)
        for penalty in PENALTIES:
            diverse = partial(search, width=1, groups=k, penalty=penalty)
            yield f"diverse {BEAMS}, penalty {penalty}", self._score(diverse, spent)

    def _tune(
        self, build: Callable[[], FreeTransformer], settings: dict[str, Any], steps: int, seed: int
    ) -> tuple[FreeTransformer, float]:
        """A model that has trained on from the shared decoder's weights, and the seconds that it took."""
        torch.manual_seed(seed)
        model = build()
        model.load_state_dict(self.start.state_dict(), strict=False)  # the codes are new
        return model, self._train(model, settings | {"seed": seed}, steps, f"tuning {seed}")

    def _train(self, model: FreeTransformer, settings: dict[str, Any], steps: int, order: str) -> float:
        """Trains the model in place, on batches that `order` seeds. Returns the seconds that it took."""
        batches: Any = list(islice(self.task.batches(order, self.sizes.batch), steps))
        stopwatch = Stopwatch()
        with tempfile.TemporaryDirectory() as folder:
            freetf.train(
                SETTINGS | settings | {"train.steps": steps},
                folder,
                model=model,
                data=DataLoader(batches, batch_size=None),
                callbacks=[stopwatch],
            )
        model.eval()
        return stopwatch.seconds

    def _generate(
        self, model: FreeTransformer, prompts: list[list[int]], **options: Any
    ) -> list[list[list[int]]]:
        """Each prompt's answers: one for each code, or as many samples of a baseline."""
        k = 2**self.bits
        if model.config.has_modes:
            options["code"] = [*range(k)] * len(prompts)
        repeated = [prompt for prompt in prompts for _ in range(k)]
        done = freetf.generate(
            model, self.task.tokenizer, repeated, max_new_tokens=self.sizes.limit, **options
        )
        return [[answer.tokens for answer in done[start : start + k]] for start in range(0, len(done), k)]

    def _score(self, answerer: Answerer, seconds: float) -> Scores:
        task, answers = self.task, []
        prompts = sorted(task.test, key=lambda prompt: len(task.prompt_ids(prompt)))
        for start in range(0, len(prompts), PROMPTS_AT_ONCE):
            for own in answerer([task.prompt_ids(p) for p in prompts[start : start + PROMPTS_AT_ONCE]]):
                answers.append([task.tokenizer.decode(ids).strip() for ids in own])
        return score_answers(answers, [task.test[prompt] for prompt in prompts]) | {"seconds": seconds}


def coverage_lead(ours: list[Scores], theirs: list[Scores]) -> tuple[float, float]:
    """The mean difference in coverage, paired by seed and prompt, and its standard error from both."""
    first, second = ([scores["prompt_coverage"] for scores in seeds] for seeds in (ours, theirs))
    gaps = np.subtract(first, second)
    by_seed, by_prompt = gaps.mean(1), gaps.mean(0)
    return gaps.mean(), math.sqrt(sum(means.var(ddof=1) / len(means) for means in (by_seed, by_prompt)))


def report(title: str, results: dict[str, list[Scores]]) -> None:
    """Prints each way's scores over the seeds, and whether the codes reach their goal."""

    def mean(name: str, key: str = "coverage") -> float:
        return fmean(scores[key] for scores in results[name])

    def cell(name: str, key: str) -> str:
        values = [scores[key] for scores in results[name]]
        return f"{fmean(values):.1f} ± {math.sqrt(variance(values) / len(values)):.1f}"

    leads = {name: coverage_lead(results[CODES], seeds) for name, seeds in results.items()}
    rows = [
        [
            name,
            f"{mean(name, 'seconds'):.1f}",
            *(cell(name, key) for key in ("bleu", "sameness", "coverage")),
            "" if name == CODES else f"{lead:+.2f} ± {error:.2f}",
        ]
        for name, (lead, error) in leads.items()
    ]
    print_table(title, ["answers by", "tuning, s", "BLEU", "sameness", "coverage", "the codes' lead"], rows)
    rival = max((name for name in results if SAMPLING in name or BEAMS in name), key=mean)
    sampling = max((name for name in results if SAMPLING in name), key=mean)
    lead, error = leads[rival]
    reached = lead > 2 * error and mean(CODES, "bleu") >= mean(sampling, "bleu")
    print(
        f"The goal, a lead of two standard errors over {rival} at no lower BLEU than {sampling}, is "
        + ("reached." if reached else "not reached.")
    )


def compare(title: str, task: Task, sizes: Sizes, seeds: list[int], bits: int) -> dict[str, list[Scores]]:
    """Trains, answers and reports. Returns each way's scores, a seed at a time."""
    comparison, results = Comparison(task, sizes, bits), defaultdict(list)
    for seed in seeds:
        for name, scores in comparison.scores(seed):
            results[name].append(scores)
            print(f"seed {seed}, {name}: BLEU {scores['bleu']:.1f}, coverage {scores['coverage']:.2f}")
    report(f"{title}: {2**bits} answers to each of {len(task.test)} prompts, seeds {seeds}", results)
    return results


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.coverage", description=__doc__)
    parser.add_argument(
        "--comve", nargs=2, type=Path, metavar=("TRAIN", "DEV"), help="JSON Lines with prompt and references"
    )
    parser.add_argument("--e2e", nargs="+", type=Path, metavar="CSV", help="pooled, and split by record")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--bits", type=int, choices=range(1, 5), default=2, help="for 2^BITS answers")
    options = parser.parse_args()
    if not (options.comve or options.e2e):
        parser.error("there is no data: give --comve, --e2e or both")
    if len(options.seeds) < 2:
        parser.error("one seed has no standard error: give two or more")
    for path in (options.comve or []) + (options.e2e or []):
        if not path.is_file():
            parser.error(f"{path} is no file: check the path")
    torch.set_num_threads(1)  # idle threads would add to the CPU time
    quiet_lightning()
    if options.e2e:
        task = Task(*hold_out(read_e2e(options.e2e), E2E.prompts), slots=True)
        compare("E2E", task, E2E, options.seeds, options.bits)
    if options.comve:
        train, dev = map(read_comve, options.comve)
        unseen = {prompt: texts for prompt, texts in dev.items() if prompt not in train}
        task = Task(train, hold_out(unseen, COMVE.prompts)[1], slots=False)
        compare("ComVE", task, COMVE, options.seeds, options.bits)


if __name__ == "__main__":
    main()
