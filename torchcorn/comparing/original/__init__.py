"""`compare RUN`: an imported run beside the model that it came from."""
