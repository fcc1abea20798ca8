"""TensorFlow checkpoints, graphs and the comparison."""
