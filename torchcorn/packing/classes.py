"""Names as text: whether class names are measurements, and file names that are the same on every system."""

import unicodedata
from collections.abc import Iterable

from torchcorn.records.layouts.class_names import class_value


def looks_measured(names: Iterable[str]) -> bool:
    """Whether the names are numbers, and not just a numbering of classes from 0 or 1."""
    values = {class_value(name) for name in names}
    return None not in values and values not in (set(range(len(values))), set(range(1, len(values) + 1)))


def portable_name(name: str) -> str:
    """A file name as valid text that is the same on every system: macOS stores accents apart from their letters."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))
