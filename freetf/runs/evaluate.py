"""An evaluation job: stored models, scored on any number of devices."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from lightning.fabric import Fabric

from freetf.config.schema import EvalConfig, LoggerConfig
from freetf.config.targets import find_class
from freetf.console import counting
from freetf.data.config import VALIDATION_KEYS, DataConfig, SourceConfig
from freetf.data.corpus import Corpus, has_documents, prepare
from freetf.devices import explaining_memory
from freetf.distributed import failing_together, on_first_rank, rank_and_size
from freetf.errors import UserError
from freetf.inference.answers import AnswerSuite
from freetf.inference.likelihood import Metrics, WindowScorer
from freetf.inference.tasks import TaskSuite
from freetf.lightning.loggers import open_dashboard, scalars
from freetf.model.precision import autocast
from freetf.model.transformer import FreeTransformer
from freetf.runs.cluster import Cluster, find_cluster, process_group
from freetf.runs.folder import RunFolder
from freetf.runs.held_out import avoiding_trained, same_places, stored_data
from freetf.weights.checkpoint import list_checkpoints
from freetf.weights.description import is_ours, read_description
from freetf.weights.loading import load_for_scoring
from freetf.weights.locating import find_run, resolve, stored_step
from freetf.weights.pretrained import describe_pretrained

log = logging.getLogger(__name__)

_LONGEST_WINDOW = 2048  # unless the user or the run names a longer one
_MODEL_CURE = "the model itself does not fit, so choose another trainer.accelerator or machine"
_TEXT_CURE = "lower batch_size or particles, or else samples or data.seq_len"
_TASK_CURE = "lower batch_size or particles, or else draws or max_length"
_ANSWER_CURE = "lower batch_size, or else max_new_tokens or think_tokens"


class _Text(NamedTuple):
    """The text to score."""

    corpus: Corpus
    max_tokens: int | None  # of each source
    split: str  # val or all
    held_out: bool  # whether the model is known not to have been trained on it


class Evaluation:
    """The model that `name` stands for, or each checkpoint of its run, with that run's data."""

    def __init__(self, name: str, all_checkpoints: bool = False) -> None:
        source = resolve(name)
        self.config, self.tokenizer = (read_description if is_ours(source) else describe_pretrained)(source)
        self.run = RunFolder(folder) if (folder := find_run(source)) else None
        self.model_folders = [source]
        self.has_data = self.run is not None and not self.run.has_own_loader()
        self.longest_window = min(self.config.max_seq_len, _LONGEST_WINDOW)
        if all_checkpoints:
            if self.run is None or not (found := list_checkpoints(self.run.path)):
                raise UserError(f"{name} is not part of a run with checkpoints: leave out all_checkpoints.")
            self.model_folders = list(found.values())

    def default_data(self, other: bool = False) -> DataConfig:
        """The run's data; or, for `other` data, no more than its windows and cache."""
        if self.run is None or not self.has_data:
            return DataConfig(seq_len=self.longest_window)
        own = stored_data(self.run)
        shared = DataConfig(seq_len=own.seq_len, mask_documents=own.mask_documents, cache_dir=own.cache_dir)
        # Its validation source comes back in `_as_runs_own`, unless the overrides lead to other data.
        return shared if other else replace(own, val_path=None, val_split=None)

    def results(self, settings: EvalConfig, score_text: bool = True) -> Iterator[dict[str, Any]]:
        """Each model's metrics. Every rank must go through all of them."""
        cluster = find_cluster(settings.trainer)
        with process_group(cluster), ExitStack() as stack:
            with failing_together():
                if self.config.has_modes and (settings.particles or settings.samples > 1):
                    raise UserError("with modes the likelihood is exact: leave out particles and samples.")
                suite = TaskSuite(settings.tasks, **settings.arguments()) if settings.tasks else None
                if suite:
                    suite.load()
                text = self._choose_text(settings) if score_text else None
                questions = None
                if text and settings.answers:
                    questions = AnswerSuite(text.corpus, self.config, settings)
                    log.info(text.corpus.describe())  # the fields that were read, and the rows skipped
                model_class = find_class(name, FreeTransformer) if (name := settings.model_class) else None
            device = _launch(cluster)
            dashboard = None
            if settings.all_checkpoints and cluster.rank == 0 and (run := self.run):
                stored = run.settings()
                opened = open_dashboard(
                    LoggerConfig(**stored["logger"]), run.path, run.record()["id"], stored
                )
                dashboard = stack.enter_context(opened)
            # Ranks start seconds apart, and a live run may have saved in between.
            for source in on_first_rank(lambda: self.model_folders):
                try:
                    with failing_together(), explaining_memory(_MODEL_CURE):
                        model, tokenizer = load_for_scoring(source, model_class, device, cluster.precision)
                except UserError as error:
                    if len(self.model_folders) == 1:
                        raise
                    log.warning(f"left out: {error}")
                    continue
                result: dict[str, Any] = {"checkpoint": str(source), "step": stored_step(source)}
                cure = _TASK_CURE if suite else _ANSWER_CURE if questions else _TEXT_CURE
                with autocast(device, cluster.precision, cache=False), explaining_memory(cure):
                    if questions:
                        metrics = {"answers": questions.run(model)}
                    else:
                        metrics = _score(model, text, settings) if text else {}
                    tasks = {"tasks": suite.run(model, tokenizer)} if suite else {}
                del model  # before the next one is loaded
                if dashboard:
                    logged = scalars("eval", metrics | tasks)
                    numbers = {k: v for k, v in logged.items() if isinstance(v, int | float)}
                    dashboard.log_metrics(numbers, result["step"])
                scored = {"split": text.split, "held_out": text.held_out} if text else {}
                yield result | metrics | tasks | scored

    def _choose_text(self, settings: EvalConfig) -> _Text:
        """Prepares the run's own data as training split it, or other data without what the run trained on."""
        data, split, max_tokens = settings.data, settings.split, settings.max_tokens
        if data.seq_len > self.config.max_seq_len:
            raise UserError(
                f"data.seq_len ({data.seq_len}) exceeds the model's {self.config.max_seq_len}: lower it."
            )
        run, fingerprint = self.run if self.has_data else None, {}
        if run and (own := _as_runs_own(data, run)):
            data, fingerprint = own, run.record()["fingerprint"]
            if split == "auto":
                split, max_tokens = "val", max_tokens or run.settings()["train"]["val_tokens"]
        else:
            if split == "auto":
                meant_for_testing = data.source == "files" or data.hub_split not in (None, "train")
                split = "all" if meant_for_testing and not (data.val_path or data.val_split) else "val"
            if run and split == "val":
                data = _as_runs_source(data, run) or data
            if data.max_seq_len is None and data.seq_len == self.default_data().seq_len:
                data = replace(data, max_seq_len=self.longest_window)
        held_out = False
        if run and split == "val":
            fingerprint, held_out = avoiding_trained(run, data, fingerprint)
        corpus = prepare(
            data,
            tokenizer=self.tokenizer,
            eos_id=self.config.eos_id,
            split=split,
            training=False,
            model=self.config,
            stored_fingerprint=fingerprint,
        )
        return _Text(corpus, max_tokens, split, held_out)


def _as_runs_own(data: DataConfig, run: RunFolder) -> DataConfig | None:
    """`data` with the run's split, if it is the run's own."""
    own = stored_data(run)
    if own.source != data.source and {own.source, data.source} & {"synthetic", "mixture"}:
        return None
    if (split := _with_split(data, own)) is None:
        return None
    return split if same_places(own, split) or has_documents(split, run.record()["fingerprint"]) else None


def _as_runs_source(data: DataConfig, run: RunFolder) -> DataConfig | None:
    """`data` with the run's split of it, if it is a source of the run's mixture."""
    for source in stored_data(run).sources.values():
        if source.place == data.place and (split := _with_split(data, source)):
            return split
    return None


def _with_split(data: DataConfig, own: SourceConfig) -> DataConfig | None:
    """`data` with those keys of a run's split that it leaves open; None if it is that split's other side."""
    unset = ["max_tokens"] if data.max_tokens is None else []
    if all(getattr(data, key) is None for key in VALIDATION_KEYS):
        if own.val_split and (data.source != "hf" or (data.hub_split or "train") == own.val_split):
            return None
        unset += VALIDATION_KEYS
    return replace(data, **{key: getattr(own, key) for key in unset})


def _launch(cluster: Cluster) -> torch.device:
    """Starts the other ranks, if there are any, and returns this rank's device."""
    if cluster.size == 1:
        return torch.device(cluster.accelerator)
    fabric = Fabric(
        accelerator=cluster.accelerator,
        strategy="ddp",
        devices=cluster.devices,
        num_nodes=cluster.nodes,
        plugins=[cluster.environment],
    )
    fabric.launch()
    return fabric.device


def _score(model: FreeTransformer, text: _Text, settings: EvalConfig) -> Metrics:
    windows = text.corpus.validation(text.max_tokens, settings.stride)
    samples = settings.samples if settings.samples > 1 else 0  # one draw would only repeat `nll`
    with counting("Scoring", sum(map(len, windows.values())) / rank_and_size()[1]) as advance:
        scorer = WindowScorer(
            model, settings.batch_size, settings.seed, samples, advance, particles=settings.particles
        )
        return scorer.metrics(windows, text.corpus.weights)
