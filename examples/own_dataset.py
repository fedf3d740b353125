"""A stock Trainer with early stopping, on a Dataset of your own: python examples/own_dataset.py"""

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader, Dataset

from freetf import FreeTransformer, FreeTransformerConfig, FreeTransformerModule, OptimizerConfig

DIGITS, LENGTH = 10, 16


class Counting(Dataset):
    """Each sequence counts from a random digit in steps of a random size."""

    def __init__(self, size: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.starts, self.strides = torch.randint(DIGITS, (2, size), generator=generator)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> torch.Tensor:
        """T + 1 ids: the module takes the first T as tokens, and the last T as targets."""
        return (self.starts[index] + self.strides[index] * torch.arange(LENGTH + 1)) % DIGITS


if __name__ == "__main__":
    L.seed_everything(0)
    config = FreeTransformerConfig(vocab_size=DIGITS, d_model=32, n_layers=2, d_ff=64, latent_bits=4)
    module = FreeTransformerModule(FreeTransformer(config), optimizer=OptimizerConfig(name="muon", lr=2e-2))
    stopping = EarlyStopping("val/nll", min_delta=0.1, patience=1)
    trainer = L.Trainer(max_epochs=20, callbacks=[stopping], logger=False, enable_checkpointing=False)
    trainer.fit(
        module,
        DataLoader(Counting(512, seed=0), batch_size=32, shuffle=True),
        DataLoader(Counting(64, seed=1), batch_size=32),
    )
    print(f"Stopped after {trainer.current_epoch} epochs, with val/nll {module.val_metrics['nll']:.3f}")
