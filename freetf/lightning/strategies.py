"""Lightning's strategies for an unsharded model, without the move to the host that ends each fit."""

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy


class _StaysOnDevice(Strategy):
    """A strategy that leaves the model and its optimizer on their device when a fit ends."""

    def teardown(self) -> None:
        """Lightning's would copy 16 bytes a parameter from every device to the host, even after an error."""
        assert self.accelerator is not None
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()


# As the second base, it replaces only the last of the chain of `teardown` methods.


class OneDeviceStrategy(SingleDeviceStrategy, _StaysOnDevice):
    """The strategy for one process."""


class ReplicatedStrategy(DDPStrategy, _StaysOnDevice):
    """The strategy for DDP."""


def free_training_state(trainer: Trainer) -> None:
    """Drops the gradients and the optimizer's state of a fit that is over, and leaves the weights."""
    trainer.lightning_module.zero_grad()
    for optimizer in trainer.optimizers:
        optimizer.state.clear()
