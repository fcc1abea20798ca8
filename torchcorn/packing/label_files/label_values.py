"""A label column's cells as class names. Numbers get one spelling, so that 11,80 % and 11.8 are the same class."""

import re
import unicodedata
from decimal import Decimal
from typing import Literal, NamedTuple

from torchcorn.errors import InputError
from torchcorn.packing.classes import portable_name
from torchcorn.packing.label_files.label_table import Table
from torchcorn.packing.label_files.sheets import StoredNumber
from torchcorn.spelling import option

DecimalMark = Literal["point", "comma"]

_MISSING = re.compile(r"|[-–—?.]+|n/a|n\.[ad]\.?|#.*[!?]|#N/A|#NV|nan|null", re.I)
_MISSING_AMONG_NUMBERS = re.compile(r"na|nd|none|missing|tbd|-?inf", re.I)
_UNIT = r"%[a-z .()/]*|‰|°[cf]?|percent|pct|ppm|[kmμ]?g(?:/\w+)?|[cmμ]?m|m?l|lbs?|oz"
_QUANTITY = re.compile(rf"([+-]?)([.,]?\d(?:[\d.,'’ ]*\d)?)\.?(e[+-]?\d\d?)?\s*({_UNIT})?", re.I)
_PLAIN = re.compile(r"\d*[.,]?\d+")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'’ ])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")


class _Quantity(NamedTuple):
    sign: str
    digits: str
    exponent: str
    unit: str


def class_names(table: Table, column: int, decimal: DecimalMark | None) -> dict[int, str]:
    """By line number. Lines with no label, or with a slip among numbers, are left out."""
    cells = {row.line: row.cell(column) for row in table.rows}
    numbers = {line: quantity for line, cell in cells.items() if (quantity := _quantity(cell))}
    words = {line: cell for line, cell in cells.items() if line not in numbers and not _MISSING.fullmatch(cell)}
    unexplained = [cell for cell in words.values() if not _MISSING_AMONG_NUMBERS.fullmatch(cell)]
    measured = any(not number.digits.isdigit() or number.unit for number in numbers.values())
    # Grades 1, 2 and "reject" are classes. A stray "11.8?" or "wet" among measurements is a slip.
    slips = len(unexplained) < len(numbers) and (measured or all(re.search(r"\d", cell) for cell in unexplained))
    if numbers and (slips or not unexplained):
        return _number_names(table, numbers, decimal)
    return {line: " ".join(portable_name(cells[line]).split()) for line in (*numbers, *words)}


def _quantity(cell: str) -> _Quantity | None:
    match = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").lstrip("'"))
    if not match or not (_PLAIN.fullmatch(match[2]) or _GROUPED.fullmatch(match[2])):
        return None
    spare_zero = "0" * (isinstance(cell, StoredNumber) and match[2][-4:-3] == ".")  # 1.2340 has no thousands
    return _Quantity(match[1], match[2] + spare_zero, match[3] or "", (match[4] or "").lower())


def _number_names(table: Table, numbers: dict[int, _Quantity], decimal: DecimalMark | None) -> dict[int, str]:
    lines = {number.unit: line for line, number in reversed(numbers.items()) if number.unit}
    if len(lines) > 1:
        one, other = sorted(lines, key=lines.__getitem__)[:2]
        raise InputError(f"{table.place()}, lines {lines[one]} and {lines[other]}: {one} and {other} are mixed.")
    mark = {"point": ".", "comma": ","}[decimal] if decimal else _column_mark(numbers, table.delimiter)
    values = {}
    for line, number in numbers.items():
        own_mark = _own_mark(number.digits)
        if own_mark is None and mark is None:
            raise InputError(
                f"{table.place(line)}: {number.digits} may have a decimal mark or a thousands separator. "
                f"Say which mark is decimal: {option('decimal', 'point')} (or comma)."
            )
        used = mark if own_mark is None else own_mark
        digits = "".join("." if sign == used else sign for sign in number.digits if sign.isdigit() or sign == used)
        values[line] = Decimal(number.sign + digits + number.exponent)
    if "%" in lines:
        smallest = min(abs(values[line]) for line, number in numbers.items() if number.unit)
        for line, number in numbers.items():
            if not number.unit and 0 < values[line] < 1 < smallest:
                raise InputError(
                    f"{table.place(line)}: {number.digits} has no % sign, so it may be a fraction. Add one."
                )
    return {line: f"{value.normalize() + 0:f}" for line, value in values.items()}


def _own_mark(digits: str) -> str | None:
    """The decimal mark that a number shows by itself: "" if it needs none, None if it is unclear, as in 1.234."""
    marks = [sign for sign in digits if sign in ".,"]
    if not marks:
        return ""
    if _GROUPED.fullmatch(digits) and _PLAIN.fullmatch(digits):
        return None
    return marks[-1] if marks.count(marks[-1]) == 1 else {".": ",", ",": "."}[marks[-1]]


def _column_mark(numbers: dict[int, _Quantity], delimiter: str) -> str | None:
    """The decimal mark for unclear numbers, where the rest of the column settles it."""
    spellings = {number.digits for number in numbers.values()}
    shown = {mark for digits in spellings if (mark := _own_mark(digits))}
    unclear = {digits[-4] for digits in spellings if _own_mark(digits) is None}
    if len(shown) == 1:
        grouped = any(not _PLAIN.fullmatch(digits) for digits in spellings)
        return shown.pop() if unclear <= shown or grouped else None
    # Programs write 12.345 between commas or spaces. Beside 987, though, it may well be twelve thousand.
    hundreds = any(digits.isdigit() and len(digits) == 3 for digits in spellings)
    return "." if not shown and unclear == {"."} and delimiter in (",", " ") and not hundreds else None
