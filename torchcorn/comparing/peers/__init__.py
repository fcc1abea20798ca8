"""Programs that `compare` runs as child processes. The TensorFlow ones need only TensorFlow and NumPy."""
