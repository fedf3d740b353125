"""The particle filter's estimate for a finished run, and likelihood.json, which keeps it by window."""

import hashlib
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from freetf.data.batch import Windows
from freetf.data.corpus import Corpus
from freetf.errors import UserError
from freetf.inference.likelihood import Metrics, Scorer, summarise
from freetf.model.precision import autocast
from freetf.model.transformer import FreeTransformer
from freetf.progress import counting
from freetf.runs.folder import MODEL, RunFolder, finite
from freetf.storage import NewerFormatError, read_json, write_json, write_text
from freetf.weights.card import model_card
from freetf.weights.description import read_description
from freetf.weights.folder import CARD, stored_class

log = logging.getLogger(__name__)

LIKELIHOOD, FORMAT_VERSION = "likelihood.json", 1
SUMS = ("targets", "bytes", "nll", "pf_nll")
TRAINED_PER_FILTERED = 8  # tokens trained on for each token of each particle, which keeps the cost low


def affordable_tokens(trained: int, particles: int, sources: int, val_tokens: int | None) -> int:
    """Tokens a source to filter after `trained` ones. A power of two, so that similar runs score alike."""
    share = max(1, trained // (TRAINED_PER_FILTERED * particles * sources))
    return min(1 << (share.bit_length() - 1), val_tokens or share)


def add_likelihood(
    folder: RunFolder,
    summary: Metrics,
    load_model: Callable[[], FreeTransformer],
    corpus: Corpus,
    *,
    particles: int,
    tokens: int,
    batch_size: int,
    precision: str,
) -> Metrics:
    """Scores an exported run, unless that is done, and returns its summary with the result.

    It makes no collective call, so one rank runs it alone. A failure is only a warning: the run is whole.
    """
    try:
        with folder.locked():
            sources = corpus.validation(tokens)
            header = {"step": summary["step"], "particles": particles, "text": _digest(sources)}
            stored = read_likelihood(folder.path, summary["step"]) or {}
            found = stored
            if not header.items() <= stored.items():
                model = load_model()
                with autocast(model.device, precision):
                    sums = _stored_sums(Scorer(model, batch_size, particles=particles), sources)
                found = header | {"sources": {k: {"weight": corpus.weights[k]} | sums[k] for k in sources}}
            filtered = filtered_metrics(found)
            result = summary | {"pf_nll": filtered["pf_nll"], "filtered": filtered}
            card = folder.path / MODEL / CARD
            if found is not stored or (card.exists() and b"pf_nll" not in card.read_bytes()):
                config, parameters = read_description(card.parent)[0], folder.record()["parameters"]
                write_text(card, model_card(config, parameters, result, stored_class(card.parent)))
            if found is not stored:  # after the card, since this marks the work as done
                write_json(folder.path / LIKELIHOOD, {"format_version": FORMAT_VERSION} | finite(found))
            folder.write_summary(result)
    except Exception as error:  # such as no memory for the particles, or a user's block that takes no cache
        log.warning(
            f"the model is saved, but has no pf_nll ({str(error).strip() or type(error).__name__}). "
            "The same command tries again, and train.particles=0 leaves it out."
        )
        return summary
    return result


def read_likelihood(run_dir: Path, step: int) -> dict[str, Any] | None:
    """What likelihood.json holds; None if it is missing, damaged, or of another step."""
    try:
        stored = read_json(run_dir / LIKELIHOOD, FORMAT_VERSION)
    except NewerFormatError:
        raise
    except UserError:
        return None
    with suppress(KeyError, TypeError, AttributeError):
        lengths = [{len(sums[name]) for name in SUMS} for sums in stored["sources"].values()]
        if stored["step"] == step and lengths and all(len(each) == 1 for each in lengths):
            return stored
    return None


def filtered_metrics(stored: Mapping[str, Any]) -> Metrics:
    """`nll`, `pf_nll`, both in bits per byte, and their errors, over the windows of a likelihood.json."""

    def tensor(values: list[float | None]) -> torch.Tensor:
        return torch.tensor([math.nan if v is None else v for v in values], dtype=torch.float64)

    sources = stored["sources"]
    sums = {source: {name: tensor(own[name]) for name in SUMS} for source, own in sources.items()}
    metrics = summarise(sums, {source: own["weight"] for source, own in sources.items()})
    return finite({"particles": stored["particles"]} | metrics)


def _stored_sums(scorer: Scorer, sources: Mapping[str, Windows]) -> dict[str, dict[str, list]]:
    with counting("Estimating the likelihood", sum(map(len, sources.values()))) as scorer.on_batch:
        found = {source: scorer.window_sums(windows, alone=True) for source, windows in sources.items()}
    return {
        source: {name: (sums[name] if "nll" in name else sums[name].long()).tolist() for name in SUMS}
        for source, sums in found.items()
    }


def _digest(sources: Mapping[str, Windows]) -> str:
    """Equal for two runs only if they score the same windows."""
    digest = hashlib.sha256()
    for windows in sources.values():
        for index in range(len(windows)):
            batch = windows.batch([index])
            digest.update(repr((batch["tokens"].tolist(), batch["targets"].tolist())).encode())
    return digest.hexdigest()[:16]
