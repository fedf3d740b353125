"""The particle filter's estimate for a finished run, on the windows of its last validation."""

import hashlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from freetf.config.schema import TrainConfig
from freetf.console import counting
from freetf.data.corpus import Corpus
from freetf.data.order import spread
from freetf.data.windows import IGNORE, Windows
from freetf.errors import UserError
from freetf.inference.likelihood import Metrics, WindowScorer, summarise
from freetf.io import write_json
from freetf.model.precision import autocast
from freetf.model.transformer import FreeTransformer
from freetf.runs.folder import MODEL, RunFolder, finite
from freetf.runs.ranking import FORMAT_VERSION, LIKELIHOOD, SUMS, Likelihood, read_likelihood
from freetf.weights.card import CARD, write_card
from freetf.weights.description import read_description, stored_class

log = logging.getLogger(__name__)

TRAINED_PER_FILTERED = 8  # tokens trained on for each token of each particle, which keeps the cost low
FEWEST_TARGETS, FEWEST_WINDOWS = 2048, 4  # that the filter scores of each source, if it has so many


def add_likelihood(
    folder: RunFolder,
    summary: Metrics,
    load_model: Callable[[], FreeTransformer],
    corpus: Corpus,
    config: TrainConfig,
    *,
    batch_size: int,
    precision: str,
) -> Metrics:
    """Scores an exported run, unless that is done, and returns its summary with `pf_nll` and its error.

    It makes no collective call, so one rank runs it alone. A failure is only a warning: the run is whole.
    """
    if summary["stderr"]["nll"] is None:
        log.info("No pf_nll: its error needs two held-out windows of each source.")
        return summary
    try:
        with folder.locked():
            sources = corpus.validation(config.val_tokens)
            text, targets = _digest(sources)
            affordable = summary["tokens"] // (TRAINED_PER_FILTERED * config.particles * len(sources))
            counts = {
                name: _windows_to_filter(windows, targets[name], config.particle_tokens or affordable)
                for name, windows in sources.items()
            }
            header = {
                "step": summary["step"],
                "particles": config.particles,
                "text": text,
                "filtered": counts,
            }
            found = read_likelihood(folder.path, summary["step"]) or {}
            if sum(targets.values()) != summary["scored_tokens"]:
                raise UserError("train.val_tokens must be that of the last validation")
            if outdated := not header.items() <= found.items():
                model = load_model()
                scorer = WindowScorer(model, batch_size, particles=config.particles)
                with autocast(model.device, precision):
                    sums = {name: _window_sums(scorer, sources[name], counts[name]) for name in sources}
                found = header | {"sources": {k: {"weight": corpus.weights[k]} | sums[k] for k in sources}}
            result = _with_estimate(summary, _metrics(found)) | {"particles": config.particles}
            card = folder.path / MODEL / CARD
            if outdated or (card.exists() and b"pf_nll" not in card.read_bytes()):
                described, parameters = read_description(card.parent)[0], folder.record()["parameters"]
                write_card(card.parent, described, parameters, result, stored_class(card.parent))
            if outdated:  # after the card, since this marks the work as done
                write_json(folder.path / LIKELIHOOD, {"format_version": FORMAT_VERSION} | finite(found))
            folder.write_summary(result)
    except Exception as error:  # such as no memory for the particles, or a user's block that takes no cache
        log.warning(
            f"the model is saved, but has no pf_nll ({str(error).strip() or type(error).__name__}). "
            "The same command tries again, and train.particles=0 leaves it out."
        )
        return summary
    return result


def extend_to_all_windows(nll: Tensor, targets: Tensor, chosen: list[int], filtered: Tensor) -> Tensor:
    """Sums (windows,) whose mean and standard error are those of `pf_nll` on all the windows.

    This is the ratio estimator of two-phase sampling. Windows differ much in their `nll`, which is known for
    all, and little in how far the filter lowers it, which is `filtered` for the `chosen` ones. Every window
    is lowered by their mean gap per token. A chosen one also carries its own departure from that mean,
    scaled up to stand for the others', so that the error covers the choice.
    """
    gaps, (n, total) = nll[chosen] - filtered, (len(chosen), len(nll))
    per_token = gaps.sum() / targets[chosen].sum()
    scale = total / n * math.sqrt(n / (n - 1) * (total - 1) / total)  # 1 if all are chosen
    sums = nll - per_token * targets
    sums[chosen] -= scale * (gaps - per_token * targets[chosen])
    return sums


def _windows_to_filter(windows: Windows, targets: int, tokens: int) -> int:
    """As many as hold `tokens` positions, but never too few for an estimate."""
    length = windows.batch([0])["tokens"].shape[1]
    fewest = max(FEWEST_WINDOWS, math.ceil(FEWEST_TARGETS * len(windows) / targets))
    return min(len(windows), max(fewest, tokens // length))


def _window_sums(scorer: WindowScorer, windows: Windows, count: int) -> dict[str, list]:
    """A source's lists in likelihood.json, with `count` evenly spread windows filtered."""

    def score(title: str, indices: Sequence[int], particles: int) -> dict[str, Tensor]:
        with counting(title, len(indices), logged=True) as advance:
            found = [*replace(scorer, particles=particles, on_batch=advance).score_windows(windows, indices)]
        return {name: torch.cat([batch[name] for batch in found]) for name in found[0]}

    if not scorer.model.config.has_encoder or count == len(windows):
        sums = score("Estimating the likelihood", range(len(windows)), scorer.particles)
    else:
        sums = score("Scoring the held-out text", range(len(windows)), 0)
        chosen = spread(len(windows), count).tolist()
        filtered = score("Estimating the likelihood", chosen, scorer.particles)["pf_nll"]
        sums["pf_nll"] = extend_to_all_windows(sums["nll"], sums["targets"].double(), chosen, filtered)
    if not sums["pf_nll"].isfinite().all():
        raise UserError("it is not finite")
    return {name: sums[name].tolist() for name in SUMS}


def _metrics(likelihood: Likelihood) -> Metrics:
    sources = likelihood["sources"]
    sums = {
        k: {name: torch.tensor(own[name], dtype=torch.float64) for name in SUMS} for k, own in sources.items()
    }
    return finite(summarise(sums, {source: own["weight"] for source, own in sources.items()}))


def _with_estimate(summary: Metrics, metrics: Metrics) -> Metrics:
    """The summary with the filter's metrics and their errors, for each source too."""
    names = ("pf_nll", "pf_bits_per_byte")
    result: dict[str, Any] = summary | {name: metrics[name] for name in names}
    result["stderr"] = summary["stderr"] | {name: metrics["stderr"][name] for name in names}
    if sources := summary.get("sources"):
        result["sources"] = {
            name: _with_estimate(own, metrics["sources"][name]) for name, own in sources.items()
        }
    return result


def _digest(sources: Mapping[str, Windows]) -> tuple[str, dict[str, int]]:
    """A digest that is equal for two runs only if they score the same windows, and each source's targets."""
    digest, targets = hashlib.sha256(), dict.fromkeys(sources, 0)
    for name, windows in sources.items():
        for index in range(len(windows)):
            batch = windows.batch([index])
            digest.update(repr((batch["tokens"].tolist(), batch["targets"].tolist())).encode())
            targets[name] += int((batch["targets"] != IGNORE).sum())
    return digest.hexdigest()[:16], targets
