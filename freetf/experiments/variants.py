"""A set of runs under one folder: checked together, then trained as far as they need."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from freetf.data.corpus import Corpus
from freetf.errors import UserError
from freetf.experiments.jobs import run_jobs
from freetf.runs.folder import MODEL, SUMMARY, RunFolder
from freetf.runs.identity import resolved_settings
from freetf.runs.overrides import read_run_config
from freetf.runs.spec import RunSpec, make_spec
from freetf.weights.folder import CONFIG
from freetf.weights.locating import stored_step

log = logging.getLogger(__name__)


@dataclass
class Variant:
    folder: Path
    overrides: list[str]
    spec: RunSpec

    @property
    def finished(self) -> bool:
        model = self.folder / MODEL
        exported = (model / CONFIG).is_file() and (self.folder / SUMMARY).is_file()
        return exported and stored_step(model) == self.spec.settings.train.steps


def _key(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def refuse_keys(overrides: Sequence[str], **cures: str) -> None:
    """For keys that a sweep sets itself, and would otherwise replace in silence."""
    cures |= {
        "run_dir": "use --out",
        "resume": "the same command resumes",
        "dry_run": "give it to `freetf train`",
    }
    cures |= {"resume": "the same command resumes"}
    for key in map(_key, overrides):
        if key in cures:
            raise UserError(f"this command takes no {key}: {cures[key]}.")


def make_variant(folder: Path, overrides: Sequence[str]) -> Variant:
    """Checks the settings, and reads no data. Of two overrides of one key, the later holds."""
    if "${" in str(folder):
        raise UserError(f"Hydra would read the ${{ in {folder} as an interpolation: choose another --out.")
    keys = [_key(override) for override in overrides]
    merged = [override for place, override in enumerate(overrides) if keys[place] not in keys[place + 1 :]]
    settings, _ = read_run_config(merged)
    with _naming_out():
        spec = make_spec(settings)
        RunFolder(folder).refuse_if_different(resolved_settings(spec))
    # With ./ before it, a relative path cannot pass for a quotation.
    return Variant(folder, [*merged, f"run_dir={'' if folder.is_absolute() else './'}{folder}"], spec)


def train_variants(variants: Sequence[Variant], at_once: int) -> int:
    """Returns 0 once every run is finished, or the exit status after a stop signal."""
    corpora: dict[str, Corpus] = {}
    for variant in variants:  # here, so that jobs do not wait for each other, nor fail one by one
        spec, begun = variant.spec, RunFolder(variant.folder).begun()
        if (
            origin := repr((spec.settings.data, spec.settings.init_from, spec.model.latent_init, begun))
        ) not in corpora:
            with _naming_out():
                corpora[origin] = spec.prepare_data(begun)
        corpus = corpora[origin]
        spec.fit_vocabulary(corpus.tokenizer.get_vocab_size(), corpus.eos_id)
        spec.fit_length(corpus.train_windows)
        corpus.require_batch(spec.settings.train.batch_size)
        with _naming_out():
            RunFolder(variant.folder).refuse_if_different(resolved_settings(spec), corpus.fingerprint)
    waiting = [variant for variant in variants if not variant.finished]
    if len(waiting) < len(variants):
        log.info(f"{len(variants) - len(waiting)} of {len(variants)} runs have already finished.")
    if status := run_jobs({variant.folder: variant.overrides for variant in waiting}, at_once):
        return status
    if stopped := [variant.folder.name for variant in waiting if not variant.finished]:
        raise UserError(f"{', '.join(stopped)} stopped before the last step. The same command resumes.")
    return 0


@contextmanager
def _naming_out() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("another run_dir", "another --out")) from error
