"""An extra term in the loss, logged: python examples/extra_loss.py

The command takes the class too:
freetf train +module._target_=examples.extra_loss.BalancedBits +module.weight=0.3
"""

from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger

from freetf import CorpusDataModule, DataConfig, FreeTransformer, FreeTransformerConfig, FreeTransformerModule


class BalancedBits(FreeTransformerModule):
    """Asks each latent bit to be on about half of the time."""

    def __init__(self, model: FreeTransformer, weight: float = 1.0, **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        self.weight = weight
        self.save_hyperparameters("weight")  # for load_from_checkpoint

    def loss(self, batch: dict[str, Any]) -> torch.Tensor:
        out = self(batch)  # out.loss is the usual objective, as a mean over the scored targets
        assert out.loss is not None and out.bit_logits is not None
        imbalance = (out.bit_logits.sigmoid().mean((0, 1)) - 0.5).square().sum()
        self.log("train/imbalance", imbalance)
        return out.loss + self.weight * imbalance


if __name__ == "__main__":
    L.seed_everything(0)
    data = CorpusDataModule(DataConfig(source="synthetic", seq_len=65), batch_size=8, val_tokens=1024)
    config = FreeTransformerConfig(vocab_size=32, d_model=32, n_layers=2, d_ff=64, latent_bits=4)
    logger = CSVLogger("runs", name="extra_loss")
    trainer = L.Trainer(max_steps=20, logger=logger, log_every_n_steps=5, enable_checkpointing=False)
    trainer.fit(BalancedBits(FreeTransformer(config), weight=0.3), datamodule=data)
    print(f"train/imbalance is in {logger.log_dir}/metrics.csv")
