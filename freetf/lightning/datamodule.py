"""Each optimizer step's samples, shared out among the ranks."""

import signal
from dataclasses import dataclass
from typing import Any, TypedDict

from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from freetf.data.corpus import Corpus
from freetf.inference.batches import sample_noise
from freetf.model.losses import IGNORE
from freetf.runs.stopping import STOP_SIGNALS


class Step(TypedDict):
    """One rank's work in one optimizer step."""

    micro_batches: list[dict[str, Tensor]]
    targets: list[int]  # scored, in each micro-batch
    tokens: int  # real, in all of them


@dataclass
class Steps(Dataset):
    """Item n is the step that follows n finished ones: a pure function of n, so resuming needs only n."""

    corpus: Corpus
    seed: int
    batch_size: int
    micro_batch_size: int | None
    latent_bits: int
    rank: int = 0
    ranks: int = 1

    def __getitem__(self, finished: int) -> Step:
        first, share = finished * self.batch_size, -(-self.batch_size // self.ranks)
        mine = list(range(first + self.rank, first + self.batch_size, self.ranks))
        # Ranks must make equally many passes, so one that falls short gets a row that counts for nothing.
        indices = mine + [first] * (share - len(mine))
        batch: dict[str, Any] = dict(self.corpus.train_batch(indices, self.seed))
        batch["targets"][len(mine) :] = IGNORE
        length = batch["tokens"].shape[1]
        batch["noise"] = sample_noise(self.seed, "train", indices, length, self.latent_bits)
        size = self.micro_batch_size or share
        parts = [
            {name: x[start : start + size] for name, x in batch.items()} for start in range(0, share, size)
        ]
        tokens = int(batch["mask"][: len(mine)].sum()) if "mask" in batch else len(mine) * length
        return Step(
            micro_batches=parts,
            targets=[int((part["targets"] != IGNORE).sum()) for part in parts],
            tokens=tokens,
        )


class StepDataModule(LightningDataModule):
    """A Lightning batch is a whole optimizer step, so that every hook runs at a step boundary."""

    def __init__(self, steps: Steps, workers: int, pin_memory: bool) -> None:
        super().__init__()
        self.steps, self.workers, self.pin_memory = steps, workers, pin_memory

    def train_dataloader(self) -> DataLoader:
        assert self.trainer is not None
        module: Any = self.trainer.lightning_module
        return DataLoader(
            self.steps,
            batch_size=None,
            sampler=range(module.state.step, module.settings.train.steps),
            num_workers=self.workers,
            pin_memory=self.pin_memory,
            worker_init_fn=_ignore_stop_signals,
        )


def _ignore_stop_signals(worker: int) -> None:
    """Ctrl-C and SLURM signal the workers too, and a worker's death would end the step before its save."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
