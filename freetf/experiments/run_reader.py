"""From run folders to the plain metrics and texts that a report takes."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from freetf.data.config import DataConfig
from freetf.data.corpus import Corpus, prepare
from freetf.data.order import spread
from freetf.errors import UserError
from freetf.experiments.report import Texts
from freetf.experiments.report.comparison import Run
from freetf.inference.diagnostics import token_gains
from freetf.inference.generation import generate
from freetf.inference.steering import Steering, encode_prompt
from freetf.model.transformer import FreeTransformer
from freetf.runs.folder import RECORD, RunFolder
from freetf.weights.loading import RUN_CONFIG, find_run, load_for_sampling, resolve, stored_step

SAMPLES, SAMPLE_TOKENS = 4, 96
SHADED_TOKENS = 512  # roughly, over all passages


def find_runs(names: Sequence[str]) -> list[Path]:
    """The run folders at, below or around the named paths, each once."""
    found: dict[Path, Path] = {}
    for name in names:
        path = Path(name).expanduser()
        if not os.path.isdir(path):  # noqa: PTH112, as Path.is_dir raises on a folder that is not ours to read
            raise UserError(f"{path} is not a folder: give a run folder, or a folder that holds some.")
        runs = list(_runs_below(path))
        if not runs and (around := find_run(path)):
            runs = [around]
        if not runs:
            raise UserError(f"{path} holds no run: give a folder that `freetf train` wrote, or one above it.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def _runs_below(root: Path) -> Iterator[Path]:
    for folder, inner, files in os.walk(root):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        # os.walk follows no link, so that it cannot loop; a link to a run counts all the same.
        links = [path for name in inner if (path := Path(folder, name)).is_symlink()]
        if RECORD in files and RUN_CONFIG in files:
            inner.clear()
            yield Path(folder)
        else:
            yield from (path for path in links if (path / RECORD).is_file() and (path / RUN_CONFIG).is_file())


def read_run(path: Path, variant: str | None = None) -> Run:
    folder = RunFolder(path)
    record = folder.record()
    settings: dict[str, Any] = {}
    for name, part in folder.settings().items():
        settings |= {f"{name}.{k}": v for k, v in part.items()} if isinstance(part, dict) else {name: part}
    needed = {"seed", "model.latent_bits", "model.free_bits", "train.steps", "fingerprint", "parameters"}
    if missing := sorted(needed - settings.keys() - record.keys()):
        raise UserError(f"{RUN_CONFIG} or {RECORD} in {path} lacks {missing[0]}: restore it from a copy.")
    return Run(path, settings, record["fingerprint"], record["parameters"], folder.metrics(), variant)


def read_texts(path: Path) -> Texts:
    """As much as the run's weights and data still allow, with a note on the rest."""
    try:
        source = resolve(path)
        model, tokenizer = load_for_sampling(source)
    except UserError as error:
        return Texts(notes=[f"No samples and no shaded text for {path}: {error}"])
    texts, config = Texts(stored_step(source)), model.config
    try:
        corpus = _corpus(RunFolder(path), model, tokenizer, texts.notes)
        texts.prompt = corpus.sample_prompt
        if config.latent_bits:
            sources = corpus.validation().values()
            count = max(1, max(2, SHADED_TOKENS // config.max_seq_len) // len(sources))
            batches = [windows.batch(spread(len(windows), count).tolist()) for windows in sources]
            texts.passages = [
                [(p.text, p.kl_bits) for p in row] for row in token_gains(model, tokenizer, batches)
            ]
    except UserError as error:
        texts.notes.append(f"No held-out text for {path}, as its data cannot be read: {error}")
    try:
        texts.prompt = texts.prompt[: max(1, config.max_seq_len // 2)]
        prompts = [encode_prompt(model, tokenizer, texts.prompt)] * SAMPLES

        def sample(steering: Steering) -> list[str]:
            found = generate(
                model, tokenizer, prompts, max_new_tokens=SAMPLE_TOKENS, seed=0, steering=steering
            )
            return [completion.text for completion in found]

        texts.samples = sample(Steering())
        texts.shared_samples = sample(Steering(shared=True)) if config.latent_bits else []
    except UserError as error:
        texts.notes.append(f"No samples for {path}: {error}")
    return texts


def _corpus(folder: RunFolder, model: FreeTransformer, tokenizer: Tokenizer, notes: list[str]) -> Corpus:
    data = DataConfig(**folder.settings()["data"])
    corpus = prepare(data, tokenizer=tokenizer, eos_id=model.config.eos_id, training=False)
    if corpus.fingerprint.get("documents") != folder.record()["fingerprint"].get("documents"):
        notes.append(f"The data of {folder.path} has changed: the text shown may have been trained on.")
    return corpus
