"""The run folder, its identity, launching, and `train`."""
