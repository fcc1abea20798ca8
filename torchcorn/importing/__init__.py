"""A TensorFlow model becomes a run."""
