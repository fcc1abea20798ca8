"""The parts of `compare`: data, arithmetic and outcome."""
