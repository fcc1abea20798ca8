"""A run as plain PyTorch source."""
