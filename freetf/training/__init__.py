"""Training runs, on Lightning and torch.distributed."""
