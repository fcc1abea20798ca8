"""TensorFlow's model files, read and written as plain data."""
