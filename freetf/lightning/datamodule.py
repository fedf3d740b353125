"""The LightningDataModule: a corpus as batches, shared out among the ranks."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from tokenizers import Tokenizer
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from freetf.data.config import DataConfig
from freetf.data.corpus import Corpus, prepare
from freetf.data.windows import IGNORE, Windows
from freetf.distributed import STOP_SIGNALS, rank_and_size
from freetf.errors import UserError
from freetf.model.config import FreeTransformerConfig


class CorpusDataModule(LightningDataModule):
    """The batches of a `DataConfig`, for any Trainer.

    Sample i of a run, and its latent noise, depend on `seed` and i alone. So the position in the data is
    one number, and no result depends on the devices or the workers.

    Args:
        batch_size: sequences in a step, over all devices.
        val_tokens: about how many tokens of each source a validation scores; None: all that are held out.
        workers: loader processes for each device.
        tokenizer, eos_id: take the place of the config's. Give those of a pretrained model.
        model: the config whose BOS and chat template the data gets. A Trainer's model takes its place.
    """

    def __init__(
        self,
        config: DataConfig,
        batch_size: int = 8,
        *,
        seed: int = 0,
        val_tokens: int | None = 32768,
        workers: int = 0,
        tokenizer: Tokenizer | None = None,
        eos_id: int | None = None,
        model: FreeTransformerConfig | None = None,
    ) -> None:
        super().__init__()
        if batch_size < 1 or workers < 0 or (val_tokens is not None and val_tokens < 1):
            raise UserError("batch_size and val_tokens must be positive, and workers must not be negative.")
        self.config, self.batch_size, self.seed = config, batch_size, seed
        tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)  # from transformers
        self.val_tokens, self.workers, self._given = val_tokens, workers, (tokenizer, eos_id)
        self._resumed = {"step": 0, "samples": 0}
        self._model = model or FreeTransformerConfig()
        self._stored_fingerprint: Mapping[str, str] | None = None

    def adapt(
        self, model: FreeTransformerConfig, stored_fingerprint: Mapping[str, str] | None = None
    ) -> None:
        """Gives the data this model's BOS and chat template from now on.

        `stored_fingerprint` is that of a run that has made steps, which keeps the text that it began with.
        """
        if (
            _data_settings(model) != _data_settings(self._model)
            or stored_fingerprint != self._stored_fingerprint
        ):
            vars(self).pop("corpus", None)
        self._model, self._stored_fingerprint = model, stored_fingerprint

    @cached_property
    def corpus(self) -> Corpus:
        tokenizer, eos_id = self._given
        return prepare(
            self.config,
            tokenizer=tokenizer,
            eos_id=eos_id,
            model=self._model,
            stored_fingerprint=self._stored_fingerprint,
        )

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpus.tokenizer

    @property
    def eos_id(self) -> int | None:
        return self.corpus.eos_id

    def prepare_data(self) -> None:
        self._adapt_to_trainer()
        _ = self.corpus  # fills the cache, in which the other ranks then find it

    def setup(self, stage: str | None = None) -> None:
        self._adapt_to_trainer()
        self._resumed = {"step": 0, "samples": 0}  # a checkpoint's state arrives after this
        if getattr(self.trainer, "overfit_batches", 0):
            raise UserError(
                "a CorpusDataModule never repeats a batch: for overfit_batches, use your own loader."
            )
        if stage in (None, "fit"):
            self.corpus.require_batch(self.batch_size)

    def _adapt_to_trainer(self) -> None:
        network = getattr(self.trainer and self.trainer.lightning_module, "model", None)
        if isinstance(config := getattr(network, "config", None), FreeTransformerConfig):
            self.adapt(config, self._stored_fingerprint)

    def state_dict(self) -> dict[str, int]:
        """The next step, and the index of its first sample."""
        done = max(0, (self.trainer.global_step if self.trainer else 0) - self._resumed["step"])
        return {
            "step": self._resumed["step"] + done,
            "samples": self._resumed["samples"] + done * self.batch_size,
        }

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._resumed = dict(state_dict)

    def train_dataloader(self) -> DataLoader:
        """With `max_steps` the whole run is one epoch. Otherwise an epoch is one pass over the corpus."""
        if self.trainer and self.trainer.max_steps >= 0:
            steps = self.trainer.max_steps
        elif self.corpus.train_windows is None:
            raise UserError("this data is endless: give the Trainer max_steps.")
        else:
            steps = self.corpus.train_windows // self.batch_size
        loader: Any = self._loader(
            _TrainingBatches(self.corpus, self.seed, self.batch_size, *rank_and_size()),
            _Indices(lambda: self.state_dict()["samples"], steps, self.batch_size),
            self.workers,
        )
        # Lightning warns of a loader that has no state of its own.
        loader.state_dict, loader.load_state_dict = self.state_dict, self.load_state_dict
        return loader

    def val_dataloader(self) -> DataLoader:
        sources = self.corpus.validation(self.val_tokens)
        batches = _ValidationBatches(sources, self.corpus.weights, self.batch_size, *rank_and_size())
        return self._loader(batches, _Indices(lambda: 0, len(batches.starts), 1), workers=0)

    def _loader(self, batches: Dataset, indices: "_Indices", workers: int) -> DataLoader:
        return DataLoader(
            batches,
            batch_size=None,
            sampler=indices,
            num_workers=workers,
            pin_memory=bool(self.trainer and self.trainer.strategy.root_device.type == "cuda"),
            worker_init_fn=_ignore_stop_signals,
            generator=torch.Generator(),  # or else each pass would draw from the global one
        )


def _data_settings(model: FreeTransformerConfig) -> tuple:
    """The model's settings that change the batches of its data."""
    return model.start_id, model.chat_template, model.chat_variables, model.stop_ids, model.latent_posterior


class _Indices(DistributedSampler):
    """The same indices on every rank. Lightning would split any other kind of sampler among them."""

    def __init__(self, first: Callable[[], int], count: int, stride: int) -> None:
        self.first, self.num_samples, self.stride, self.shuffle = first, count, stride, False

    def __iter__(self) -> Iterator[int]:
        return iter(range(first := self.first(), first + self.num_samples * self.stride, self.stride))


def _share(start: int, stop: int, rank: int, ranks: int) -> list[int]:
    """A rank's indices within [start, stop).

    Ranks must make equally many passes, so one that falls short gets -1: a row that counts for nothing.
    """
    return [index if index < stop else -1 for index in range(start + rank, stop + rank, ranks)]


@dataclass
class _TrainingBatches(Dataset):
    """This rank's rows of each batch, by the index of the batch's first sample."""

    corpus: Corpus
    seed: int
    size: int
    rank: int
    ranks: int

    def __getitem__(self, first: int) -> dict[str, Any]:
        index = _share(first, first + self.size, self.rank, self.ranks)
        batch = self.corpus.train_batch([max(i, 0) for i in index], self.seed)
        batch["targets"][torch.tensor(index) < 0] = IGNORE
        return {**batch, "sample_index": index, "sample_seed": self.seed}


@dataclass
class _ValidationBatches(Dataset):
    """This rank's rows of each validation batch, source by source."""

    sources: dict[str, Windows]
    weights: dict[str, float]
    size: int
    rank: int
    ranks: int

    def __post_init__(self) -> None:
        self.starts = [(name, i) for name, w in self.sources.items() for i in range(0, len(w), self.size)]

    def __getitem__(self, number: int) -> dict[str, Any]:
        name, start = self.starts[number]
        stop = min(start + self.size, len(self.sources[name]))
        index = _share(start, stop, self.rank, self.ranks)
        batch = self.sources[name].batch([max(i, 0) for i in index])
        return {**batch, "val_index": index, "val_source": {name: self.weights[name]}}


def _ignore_stop_signals(worker: int) -> None:
    """Ctrl-C and SLURM signal the workers too, and a worker's death would end the step before its save."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):  # not on macOS
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_parent_asks, daemon=True).start()


def _exit_when_parent_asks() -> None:
    """A Python that exits sends SIGTERM to the workers that are left, and waits for their end."""
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
        pass
    os._exit(0)
