"""`python -m benchmarks.likelihood RUN`: what `freetf eval` spends on `particles=K` and on `samples=K`."""

import argparse
import statistics
import time

import torch

from benchmarks.measure import CUDA, DEVICE, peak_tensor_memory
from freetf.cli.output import print_table
from freetf.data.corpus import prepare
from freetf.inference.likelihood import WindowScorer
from freetf.model.precision import autocast
from freetf.runs.evaluate import Evaluation
from freetf.weights.loading import load

# On one thread, CPU time leaves out what other processes take.
CLOCK = time.process_time if torch.get_num_threads() == 1 and not CUDA else time.perf_counter


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.likelihood", description=__doc__)
    parser.add_argument("run", help="a run folder; how often the filter resamples depends on its weights")
    parser.add_argument("--counts", nargs="+", type=int, default=[4, 16, 64], metavar="K")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    model, tokenizer = load(options.run, DEVICE)
    data = Evaluation(options.run).default_data()
    corpus = prepare(data, tokenizer=tokenizer, eos_id=model.config.eos_id, training=False)
    windows, rows = corpus.validation(options.tokens), []
    found: dict[str, float] = {}

    def seconds(scorer: WindowScorer) -> float:
        start = CLOCK()
        with autocast(DEVICE, cache=False):
            found.update(scorer.metrics(windows, corpus.weights))
        return CLOCK() - start

    seconds(WindowScorer(model))
    for count in options.counts:
        scorers = WindowScorer(model, particles=count), WindowScorer(model, samples=count)
        turns = [[seconds(scorer) for scorer in scorers] for _ in range(options.turns)]
        ratios = sorted(ours / theirs for ours, theirs in turns)
        memory = [peak_tensor_memory(lambda scorer=scorer: seconds(scorer)) for scorer in scorers]  # type: ignore[misc]
        rows.append(
            [
                str(count),
                " / ".join(f"{statistics.median(each):.1f}" for each in zip(*turns, strict=True)),
                f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
                " / ".join(f"{size / 1e6:,.0f}" for size in memory),
                f"{found['pf_nll']:.3f} / {found['iw_nll']:.3f}",
            ]
        )
    title = f"particles=K / samples=K, on {found['scored_tokens']:,} tokens whose nll is {found['nll']:.3f}"
    print_table(title, ["K", "seconds", "ratio", "MB of tensors", "pf_nll / iw_nll"], rows)


if __name__ == "__main__":
    main()
