"""A run's own data, and which text of other data the run has trained on. Importing this loads no torch."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from freetf.config.schema import RunConfig
from freetf.config.stored import relocated
from freetf.data.cache import cache_root
from freetf.data.config import DataConfig
from freetf.data.corpus import Corpus, prepare, split_sources
from freetf.data.documents import cached_store
from freetf.data.split import (
    SourceSplit,
    format_keys,
    has_prompts,
    parse_keys,
    split_fingerprint,
    trained_keys,
)
from freetf.distributed import is_first_rank
from freetf.errors import UserError
from freetf.legacy.data import has_v2_rules
from freetf.model.config import FreeTransformerConfig
from freetf.runs.folder import RECORD, RunFolder, starting_run

log = logging.getLogger(__name__)


def stored_data(run: RunFolder) -> DataConfig:
    """The run's data keys, with the places that its files have now and the window that it trained with."""
    return replace(relocated(DataConfig(**run.settings()["data"]), run.path), max_seq_len=None)


def run_corpus(
    run: RunFolder, model: FreeTransformerConfig, tokenizer: Tokenizer, training: bool = False
) -> Corpus:
    """The run's own validation data, and its `training` data if that is wanted.

    If the files have changed, any split of them may hold training text, and so they are refused.
    """
    if run.has_own_loader():
        raise UserError("it came from a loader of your own.")
    fingerprint = run.record()["fingerprint"]
    corpus = prepare(
        stored_data(run),
        tokenizer=tokenizer,
        eos_id=model.eos_id,
        training=training,
        model=model,
        stored_fingerprint=fingerprint,
    )
    if not same_split(corpus.fingerprint, fingerprint):
        raise UserError("its data has changed since it was trained.")
    return corpus


def same_places(first: DataConfig, second: DataConfig) -> bool:
    """Whether both read the same files or datasets."""
    return _places(first) == _places(second)


def _places(data: DataConfig) -> list:
    return [source.place for source in data.parts().values()]


def same_split(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Whether two fingerprints are of the same documents, split in the same way."""
    return all(first.get(key) == second.get(key) for key in ("documents", "split"))


def avoiding_trained(
    run: RunFolder, data: DataConfig, fingerprint: Mapping[str, str]
) -> tuple[dict[str, str], bool]:
    """`fingerprint`, with the keys of what `data` would hold out but the run or its parents trained on.

    The flag says whether the rest is known to be held out, which needs the data of those runs.
    """
    if data.source == "synthetic":
        return dict(fingerprint), True
    sources, own = split_sources(data, fingerprint, required=False), run.record()["fingerprint"]
    if same_split(split_fingerprint(data, sources), own) and has_v2_rules(fingerprint) == has_v2_rules(own):
        if not run.is_held_out():
            return dict(fingerprint), False
        # Earlier versions split each source by itself, and kept only exact copies together.
        doubtful = len(sources) > 1 or any(has_prompts(sides.store) for sides in sources.values())
        leaked = has_v2_rules(fingerprint) and doubtful and trained_keys(sources, sources)
        return dict(fingerprint), not leaked
    keys, certain, seen = parse_keys(fingerprint.get("trained", "")), True, set()
    while run.path not in seen:
        seen.add(run.path)
        if (earlier := _sources_of(run)) is None:
            _refuse_if_edited(run, data)
            certain = False
        else:
            keys |= trained_keys(sources, earlier)
        if origin := run.origin():
            if (Path(origin["run"]) / RECORD).is_file():
                run = RunFolder(Path(origin["run"]))
            else:
                certain = False
    return dict(fingerprint) | ({"trained": format_keys(keys)} if keys else {}), certain


def after_start(settings: RunConfig) -> tuple[dict[str, str] | None, dict[str, Any]]:
    """`avoiding_trained` for a new run whose `init_from` may be a run, and the entry for its record.

    Weights may go on to any data, so where a fork is refused, the text only does not count as held out.
    """
    if (run := starting_run(settings.init_from)) is None:
        return None, {}
    data = settings.data
    try:
        fingerprint, certain = avoiding_trained(RunFolder(run), data, {})
        if fingerprint:
            split_sources(data, fingerprint)  # which raises if nothing is left to hold out
    except UserError:
        split_sources(data, {})  # a fault of the new data itself is an error
        fingerprint, certain = {}, False
    if not certain and is_first_rank():
        log.warning(f"the validation text may include text that {run} trained on.")
    return fingerprint or None, {"init_from": {"run": str(run), "held_out": certain}}


def _sources_of(run: RunFolder) -> dict[str, SourceSplit] | None:
    """The run's split; None if its data is gone, has changed, or would have to be downloaded again."""
    if run.has_own_loader():
        return None
    data, fingerprint = stored_data(run), run.record()["fingerprint"]
    if data.source == "synthetic":
        return {}
    root = cache_root(data.cache_dir)
    try:
        if any(
            source.hub_name and not cached_store(name, source, root) for name, source in data.parts().items()
        ):
            return None
        sources = split_sources(data, fingerprint, required=False)
    except UserError:
        return None
    return sources if same_split(split_fingerprint(data, sources), fingerprint) else None


def _refuse_if_edited(run: RunFolder, data: DataConfig) -> None:
    """Refuses a new split of the run's own, edited files, which would hold out much of what it trained on."""
    own = [] if run.has_own_loader() else _places(stored_data(run))
    for name, source in data.parts().items():
        if source.place in own and not (source.val_path or source.val_split):
            raise UserError(
                f"the data of {name} is no longer what {run.path} trained on, so a part that is held out of "
                "it may be training text. Restore the data, or give new text as data.val_path."
            )
