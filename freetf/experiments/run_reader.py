"""From run folders to the metrics and findings that a report takes."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from freetf.data.batch import IGNORE, Batch
from freetf.data.config import DataConfig
from freetf.data.corpus import Corpus, prepare
from freetf.data.order import spread
from freetf.errors import UserError
from freetf.experiments.report.runs import Findings, History, Run
from freetf.inference.diagnostics import describe_bits, diversity_and_quality, latent_reach, token_gains
from freetf.inference.generation import generate
from freetf.inference.steering import Steering, encode_prompt
from freetf.model.transformer import FreeTransformer
from freetf.runs.folder import RECORD, SUMMARY, RunFolder
from freetf.runs.likelihood import filtered_metrics, read_likelihood
from freetf.runs.lost_lines import checked_metrics
from freetf.storage import read_json
from freetf.weights.loading import load_for_sampling
from freetf.weights.locating import RUN_CONFIG, resolve, stored_step

SAMPLES, SAMPLE_TOKENS = 4, 96
SHADED_TOKENS = 512  # roughly, over all passages
REFERENCE_TOKENS = 65_536  # among which the samples' trigrams are looked up


def read_run(path: Path, variant: str | None = None) -> Run:
    folder = RunFolder(path)
    record = folder.record()
    settings: dict[str, Any] = {}
    for name, part in folder.settings().items():
        settings |= {f"{name}.{k}": v for k, v in part.items()} if isinstance(part, dict) else {name: part}
    needed = {"seed", "model.latent_bits", "model.free_bits", "train.steps", "fingerprint", "parameters"}
    if missing := sorted(needed - settings.keys() - record.keys()):
        raise UserError(f"{RUN_CONFIG} or {RECORD} in {path} lacks {missing[0]}: restore it from a copy.")
    history = History(checked_metrics(folder))
    likelihood = read_likelihood(path, history.validation.get("step", -1))
    run = Run(path, settings, record["fingerprint"], record["parameters"], history, variant, likelihood)
    with suppress(UserError, KeyError, TypeError):  # errors are extras, and the report does without
        if (summary := read_json(path / SUMMARY))["step"] == run.validation["step"]:
            run.stderr = {"nll": summary["stderr"]["nll"]}
    if run.likelihood:
        errors = filtered_metrics(run.likelihood)["stderr"]
        run.stderr |= {"filtered_nll": errors["nll"], "pf_nll": errors["pf_nll"]}
    return run


def examine(path: Path, probe_tokens: int, weights: Path | None = None) -> Findings:
    """As much as the run's weights and data still allow, with a note on the rest."""
    try:
        source = resolve(weights or path)
        model, tokenizer = load_for_sampling(source)
    except UserError as error:
        return Findings(notes=[f"No samples and no shaded text for {path}: {error}"])
    found, config = Findings(stored_step(source)), model.config
    try:
        corpus = _corpus(RunFolder(path), model, tokenizer, found.notes)
    except UserError as error:
        found.notes.append(f"No held-out text for {path}, as its data cannot be read: {error}")
    else:
        found.prompt = corpus.sample_prompt
        try:
            _probe(found, model, tokenizer, corpus, probe_tokens)
        except UserError as error:
            found.notes.append(f"Some probes of {path} are left out: {error}")
    try:
        found.prompt = found.prompt[: max(1, config.max_seq_len // 2)]
        prompts = [encode_prompt(model, tokenizer, found.prompt)] * SAMPLES

        def sample(steering: Steering) -> list[str]:
            drawn = generate(
                model, tokenizer, prompts, max_new_tokens=SAMPLE_TOKENS, seed=0, steering=steering
            )
            return [completion.text for completion in drawn]

        found.samples = sample(Steering())
        found.shared_samples = sample(Steering(shared=True)) if config.latent_bits else []
    except UserError as error:
        found.notes.append(f"No samples for {path}: {error}")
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

    if model.config.latent_bits:
        found.passages = token_gains(model, tokenizer, held_out(SHADED_TOKENS))
    if model.config.latent_bits and tokens:
        batches = held_out(tokens)
        found.probed_tokens = sum(int((batch["targets"] != IGNORE).sum()) for batch in batches)
        found.reach = latent_reach(model, tokenizer, batches)
        found.bits = describe_bits(model, tokenizer, batches)
    if tokens:
        found.sample_scores = diversity_and_quality(model, tokenizer, held_out(REFERENCE_TOKENS))


def _corpus(folder: RunFolder, model: FreeTransformer, tokenizer: Tokenizer, notes: list[str]) -> Corpus:
    if not folder.names_its_data():
        raise UserError("it came from a loader of your own.")
    data = DataConfig(**folder.settings()["data"])
    begun = folder.record()["fingerprint"]
    corpus = prepare(
        data,
        tokenizer=tokenizer,
        eos_id=model.config.eos_id,
        training=False,
        model=model.config,
        begun=begun,
    )
    if corpus.fingerprint.get("documents") != begun.get("documents"):
        notes.append(f"The data of {folder.path} has changed: the text shown may have been trained on.")
    return corpus
