"""Class names: their order, and their values where they are numbers."""

import re
import unicodedata
from collections.abc import Iterable

_NUMBER = re.compile(r"\s*([+-]?(?:\d+(?:[.,]\d+)?|[.,]\d+))\s*%?\s*")


def class_value(name: str) -> float | None:
    """The number that a class name spells, as in `11.8`, `11,8` or `13%` (which is 13), or None."""
    match = _NUMBER.fullmatch(unicodedata.normalize("NFKC", name).replace("\N{MINUS SIGN}", "-"))
    return float(match[1].replace(",", ".")) if match else None


def all_numbers(names: Iterable[str]) -> bool:
    return all(class_value(name) is not None for name in names)


def looks_measured(names: Iterable[str]) -> bool:
    """Whether the names are numbers, and not just a numbering of classes from 0 or 1."""
    values = {class_value(name) for name in names}
    return None not in values and values not in (set(range(len(values))), set(range(1, len(values) + 1)))


def order_classes(names: Iterable[str]) -> list[str]:
    """The distinct names: by value where all are numbers, else by code point, which no locale changes."""
    ordered = sorted(set(names))
    return sorted(ordered, key=lambda name: class_value(name) or 0.0) if all_numbers(ordered) else ordered


def portable_name(name: str) -> str:
    """A file name as valid text that is the same on every system: macOS stores accents apart from their letters."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))
