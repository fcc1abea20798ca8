from tests.records.reading import cache  # noqa: F401
