"""Finding, fetching and caching record files."""
