"""The numba code behind the operators. Images are NHWC here, and nothing checks its arguments."""
