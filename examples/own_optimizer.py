"""Another optimizer and scheduler: python examples/own_optimizer.py

The command takes them too:
freetf train +module.optimizer._target_=torch.optim.RAdam +module.optimizer._partial_=true
"""

from collections.abc import Iterable

import lightning as L
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger

from freetf import CorpusDataModule, DataConfig, FreeTransformer, FreeTransformerConfig, FreeTransformerModule

STEPS = 20


def optimizer(parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, nesterov=True)


def scheduler(optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
    """It is stepped after every optimizer step."""
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.3, total_steps=STEPS)


if __name__ == "__main__":
    L.seed_everything(0)
    data = CorpusDataModule(DataConfig(source="synthetic", seq_len=65), batch_size=8, val_tokens=1024)
    config = FreeTransformerConfig(vocab_size=32, d_model=32, n_layers=2, d_ff=64, latent_bits=4)
    module = FreeTransformerModule(FreeTransformer(config), optimizer, scheduler, clip=1.0)
    logger = CSVLogger("runs", name="own_optimizer")
    trainer = L.Trainer(
        max_steps=STEPS, callbacks=[LearningRateMonitor()], logger=logger, log_every_n_steps=1
    )
    trainer.fit(module, datamodule=data)
    print(f"val/nll is {module.val_metrics['nll']:.3f}; the rates are in {logger.log_dir}/metrics.csv")
