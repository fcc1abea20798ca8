"""Finding and reading the sheets that label photos."""
