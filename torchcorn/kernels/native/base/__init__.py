"""What every kernel is built from: compiling, vectors, runs of floats and the one matrix kernel."""
