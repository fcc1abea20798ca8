"""Fast CPU operators. They know tensors and nothing else."""
