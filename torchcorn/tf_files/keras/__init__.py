"""Keras 2 and 3 files, written out as the TensorFlow operations that their layers stand for."""
