"""A predictor as a file that runs without torchcorn."""
