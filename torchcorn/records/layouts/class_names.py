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


def order_classes(names: Iterable[str]) -> list[str]:
    """The distinct names: by value where all are numbers, else by code point, which no locale changes."""
    ordered = sorted(set(names))
    return sorted(ordered, key=lambda name: class_value(name) or 0.0) if all_numbers(ordered) else ordered
