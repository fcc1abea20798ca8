"""The run folder: lock, checkpoints, metrics."""
