"""Compares an imported model under freetf's adapter with the original under the harness's `hf` backend.

Both run in float32 at one batch size, ours with the latent attached and one draw. The seconds are
those spent answering requests, tokenisation included; the backends take turns, and the fastest turn counts.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from rich.console import Console
from rich.table import Table

from freetf import from_pretrained
from freetf.inference.harness import HarnessModel

TASKS: dict[str, dict[str, Any]] = {
    "lambada": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{context}}",
        "doc_to_target": " {{continuation}}",
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    },
    "arc": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{query}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
}


def score(backend: Any, name: str, rows: Path, limit: int | None) -> tuple[dict[str, float], float]:
    """The task's metrics, and the seconds that the backend took."""
    answer, seconds = backend.loglikelihood, []

    def timed(requests: list[Any]) -> list[Any]:
        start = time.perf_counter()
        answers = answer(requests)
        seconds.append(time.perf_counter() - start)
        return answers

    backend.loglikelihood = timed
    with tempfile.TemporaryDirectory() as cache:
        data = {"data_files": {"test": str(rows)}, "cache_dir": cache}
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        loaded = TaskManager(include_defaults=False).load([task | TASKS[name] | {"num_fewshot": 0}])
        results: Any = evaluate(backend, loaded, limit=limit, bootstrap_iters=0, log_samples=False)
    del backend.loglikelihood
    metrics = [entry["metric"] for entry in TASKS[name]["metric_list"]]
    return {metric: results["results"][name][f"{metric},none"] for metric in metrics}, sum(seconds)


@torch.no_grad()
def logit_difference(ours: HarnessModel, theirs: Any, texts: list[str]) -> float:
    """The largest absolute difference over all positions of the texts."""
    rows = [torch.tensor([ours.tokenizer.encode(text).ids], device=ours.model.device) for text in texts]
    return max(float((ours.model(row).logits - theirs.model(row).logits).abs().max()) for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model that from_pretrained takes: hub name or folder")
    parser.add_argument("lambada", type=Path, help="JSONL with `context` and `continuation`")
    parser.add_argument("arc", type=Path, help="JSONL with `query`, `choices` and `gold`")
    parser.add_argument("--limit", type=int, help="rows of each file (default: all)")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--turns", type=int, default=1, help="times that each backend runs each task")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    model, tokenizer = from_pretrained(args.model)
    ours = HarnessModel(model.to(args.device), tokenizer, draws=1, batch_size=args.batch_size)
    theirs = HFLM(args.model, dtype="float32", batch_size=args.batch_size, device=args.device)
    with args.lambada.open(encoding="utf-8") as lines:
        texts = [json.loads(line)["context"] for _, line in zip(range(8), lines, strict=False)]
    difference = logit_difference(ours, theirs, texts)  # also warms both up

    table = Table("task", "backend", "metrics", "seconds")
    for name in TASKS:
        turns = defaultdict(list)
        for label, backend in [("freetf", ours), ("hf", theirs)] * args.turns:
            turns[label].append(score(backend, name, getattr(args, name), args.limit))
        for label, results in turns.items():
            metrics, seconds = min(results, key=lambda result: result[1])
            table.add_row(
                name, label, ", ".join(f"{k} {v:.4f}" for k, v in metrics.items()), f"{seconds:.1f}"
            )
    Console().print(table)
    print(f"largest logit difference over {len(texts)} texts: {difference:.1e}")
    print(f"{args.device}, {torch.get_num_threads()} threads, batch size {args.batch_size}")


if __name__ == "__main__":
    main()
