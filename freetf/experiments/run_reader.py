"""Reads run folders for a report: their settings and metrics, and what their models make of held-out text."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from freetf.config.keys import Role
from freetf.config.schema import has_role
from freetf.console import track
from freetf.data.corpus import Corpus
from freetf.data.order import spread
from freetf.data.windows import IGNORE, Batch
from freetf.errors import UserError
from freetf.experiments.report.runs import Findings, Run, RunMetrics, short_names
from freetf.inference.codes import answer_with_each_code, describe_examples
from freetf.inference.diagnostics import (
    FULL_DISTRIBUTION,
    describe_bits,
    diversity_and_quality,
    latent_reach,
    sample_prompt,
    token_gains,
)
from freetf.inference.generation import generate
from freetf.inference.steering import Steering
from freetf.model.transformer import FreeTransformer
from freetf.runs.codes import examples_in_words, run_examples
from freetf.runs.folder import RECORD, RunFolder
from freetf.runs.held_out import run_corpus
from freetf.runs.ranking import read_likelihood
from freetf.weights.loading import load_for_sampling
from freetf.weights.locating import RUN_CONFIG, holding, stored_step

log = logging.getLogger(__name__)

SAMPLES, SAMPLE_TOKENS = 4, 96
SHADED_TOKENS = 512  # roughly, over all passages
REFERENCE_TOKENS = 65_536  # among which the samples' trigrams are looked up


def read_runs(paths: Sequence[Path], weights: Mapping[Path, Path]) -> list[Run]:
    """The runs, under names that tell them apart. `weights` is what `named_weights` returns."""
    runs = [read_run(path) for path in paths]
    for run, name in zip(runs, short_names(paths), strict=True):
        run.name, run.weights = name, weights.get(run.path.resolve())
    return runs


def read_run(path: Path, variant: str | None = None) -> Run:
    folder = RunFolder(path)
    record = folder.record()
    settings: dict[str, Any] = {}
    for name, part in folder.settings().items():
        settings |= {f"{name}.{k}": v for k, v in part.items()} if isinstance(part, dict) else {name: part}
    needed = {"seed", "model.latent_bits", "model.free_bits", "train.steps", "fingerprint", "parameters"}
    if missing := sorted(needed - settings.keys() - record.keys()):
        raise UserError(f"{RUN_CONFIG} or {RECORD} in {path} lacks {missing[0]}: restore it from a copy.")
    metrics = RunMetrics(folder.stream_metrics())
    return Run(
        path=path,
        name=short_names([path])[0],
        settings=settings,
        compared=compared_settings(settings),
        fingerprint=record["fingerprint"],
        parameters=record["parameters"],
        metrics=metrics,
        variant=variant,
        held_out=folder.is_held_out(),
        likelihood=read_likelihood(path, metrics.validation.get("step", -1)),
    )


def compared_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that can tell a run's model from another: not the seed, nor a baseline's latent keys."""
    ignored = [Role.BOOKKEEPING] if settings["model.latent_bits"] else [Role.BOOKKEEPING, Role.LATENT]
    keys = [key for key in settings if key != "seed" and not any(has_role(key, role) for role in ignored)]
    return {key: settings[key] for key in keys}


def examine(path: Path, probe_tokens: int, weights: Path | None = None) -> Findings:
    """Samples and probes of a run's model, as far as its weights and data allow, with a note on the rest."""
    found, model, corpus = Findings(), None, None

    @contextmanager
    def noting(missing: str) -> Iterator[None]:
        """Turns a UserError into a note. The error names files, so only the terminal gets it."""
        try:
            yield
        except UserError as error:
            found.notes.append(f"{missing}.")
            log.warning(f"{path}: {missing}: {error}")

    log.info(f"Examining {path}")
    with (
        noting("No samples and no shaded text, as the weights cannot be read"),
        holding(weights or path) as source,
    ):
        model, tokenizer = load_for_sampling(source)
        found.step = stored_step(source)
    if model is None:
        return found
    with noting("No held-out text, as the run's data cannot be read, or has changed"):
        corpus = run_corpus(RunFolder(path), model.config, tokenizer)
    if corpus and model.config.has_modes:
        with noting("The codes are not described in full"):
            examples, held_out = run_examples(RunFolder(path), model, tokenizer)
            found.code_source = examples_in_words(len(examples), held_out)
            found.codes = describe_examples(model, tokenizer, examples)
            found.code_answers = answer_with_each_code(model, tokenizer, examples[:held_out], SAMPLE_TOKENS)
    if corpus:
        with noting("Some probes are left out"):
            _probe(found, model, tokenizer, corpus, probe_tokens)
    with noting("No samples"):
        prompt = (corpus.sample_ids or corpus.sample_prompt) if corpus else ""
        ids, found.prompt = sample_prompt(model, tokenizer, prompt)
        for shared in track([False, True] if model.config.has_encoder else [False], "Drawing samples"):
            options: dict[str, Any] = {"max_new_tokens": SAMPLE_TOKENS, "steering": Steering(shared=shared)}
            drawn = generate(model, tokenizer, [ids] * SAMPLES, seed=0, **options | FULL_DISTRIBUTION)
            (found.shared_samples if shared else found.samples).extend(row.text for row in drawn)
    return found


def _probe(
    found: Findings, model: FreeTransformer, tokenizer: Tokenizer, corpus: Corpus, tokens: int
) -> None:
    def held_out(tokens: int) -> list[Batch]:
        """Evenly spread windows of every source. An error needs at least two."""
        sources = corpus.validation().values()
        length = next(iter(sources)).batch([0])["tokens"].shape[1]
        count = max(1, max(2, tokens // length) // len(sources))
        return [windows.batch(spread(len(windows), count).tolist()) for windows in sources]

    if model.config.has_encoder:
        found.passages = token_gains(model, tokenizer, held_out(SHADED_TOKENS))
    if model.config.has_encoder and tokens:
        batches = held_out(tokens)
        found.probed_tokens = sum(int((batch["targets"] != IGNORE).sum()) for batch in batches)
        found.reach = latent_reach(model, tokenizer, batches)
        found.bits = describe_bits(model, tokenizer, batches)
    if tokens:
        found.sample_scores = diversity_and_quality(model, tokenizer, held_out(REFERENCE_TOKENS))
