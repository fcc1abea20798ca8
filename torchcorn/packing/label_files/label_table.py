"""A label file as tables: their headings, and the photos that each row stands for."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from torchcorn.errors import InputError, some_of
from torchcorn.packing.label_files.photo_index import PhotoIndex, has_photo_suffix, photo_indexes
from torchcorn.packing.label_files.sheets import WORKBOOK_SUFFIXES, Row, delimited_rows, read_text, read_workbook

DELIMITERS = ("\t", ";", ",", "|", " ")

_ROWS_TO_SNIFF = (200, 20_000)
_MAX_WORDS_IN_NAME = 30
_NAME_HEADING = re.compile(r"file|image|img|photo|foto|picture|path|bild|datei|sample", re.I)
_NUMERIC = re.compile(r"[-+]?[\d.,]*\d\s*%?")


@dataclass(frozen=True)
class Table:
    path: Path
    sheet: str  # the title, in a workbook
    delimiter: str | None  # in a text file
    header: Row | None
    name_columns: list[int]  # several where a row lists the shots of a sample
    rows: list[Row]  # those that name photos
    strays: list[Row]  # those that name something else
    index: PhotoIndex
    score: int  # how well the names fit
    rival: int | None  # a column that fits as well, and names other photos

    def place(self, line: int | None = None) -> str:
        file = f"{self.path}, sheet {self.sheet}" if self.sheet else str(self.path)
        return f"{file}, {'row' if self.sheet else 'line'} {line}" if line else file

    def heading(self, column: int) -> str:
        return self.header.cell(column) if self.header else ""

    def names(self, row: Row) -> list[str]:
        return [name for column in self.name_columns for name in self.index.names_in(row.cell(column))]

    def keys(self, row: Row) -> list[str]:
        """The photos, series or folders that a row names."""
        keys = []
        for name in self.names(row):
            if len(found := self.index.find(name)) > 1:
                more = " and its suffix" * self.index.names_photos
                raise InputError(
                    f"{self.place(row.line)}: {name} could be {some_of(found)}. Write its folder{more} too."
                )
            keys += found
        return keys


def read_tables(path: Path, photos: Sequence[str]) -> list[Table]:
    """The file's table of these photos, or one for each sheet that has one. There may be none."""
    if not path.is_file():
        raise InputError(f"The label file {path} does not exist.")
    if path.suffix.lower() in (".xls", ".ods"):
        raise InputError(f"{path} is in a format that cannot be read. Save it as .xlsx, or as CSV UTF-8.")
    is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
    sheets, text = (read_workbook(path), "") if is_workbook else ({}, read_text(path))
    best: dict[str, Table] = {}
    for index in photo_indexes(photos):
        if delimiter := _find_delimiter(text, index):
            try:
                sheets = {"": list(_rows(text, delimiter, index))}
            except csv.Error as error:
                raise InputError(f"{path} is not CSV ({error}). Look for a quote that is never closed.") from error
        for title, rows in sheets.items() if delimiter or is_workbook else ():
            table = _table(path, title, delimiter, rows, index)
            if table and (title not in best or table.score > best[title].score):
                best[title] = table
        if best and all(title in best and best[title].score > 1.5 * len(rows) for title, rows in sheets.items()):
            break
    if not best and ("\0" in text or ("\ufffd" in text and path.suffix.lower() != ".txt")):
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as .xlsx.")
    return list(best.values())


def _find_delimiter(text: str, index: PhotoIndex) -> str | None:
    """The delimiter that sets the most names apart from something else, or None if none does."""

    def score(delimiter: str, limit: int) -> tuple[int, int]:
        try:
            rows = [row for row in islice(_rows(text, delimiter, index), limit) if sum(map(bool, row.cells)) > 1]
        except csv.Error:
            return 0, 0
        names = [[cell for cell in row.cells if index.names_in(cell)] for row in rows]
        # Bare digits count for less: the 8 of 11,8 would pass for the photo 8.jpg.
        return sum(not all(map(str.isdigit, cells)) for cells in names), sum(map(bool, names))

    for limit in _ROWS_TO_SNIFF:
        scores = [score(delimiter, limit) for delimiter in DELIMITERS]
        if any(max(scores)):
            return DELIMITERS[scores.index(max(scores))]
    return None


def _rows(text: str, delimiter: str, index: PhotoIndex) -> Iterator[Row]:
    if delimiter != " ":
        return delimited_rows(text, delimiter)
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return (Row(number, _name_and_label(line, index)) for number, line in lines if line)


def _name_and_label(line: str, index: PhotoIndex) -> list[str]:
    """Both the name and the label may hold spaces, so the longest start of the line that is a photo is the name."""
    for gap in reversed(list(islice(re.finditer(r"\s+|$", line), _MAX_WORDS_IN_NAME))):
        name, rest = line[: gap.start()].strip('"'), line[gap.end() :]
        if has_photo_suffix(name) or index.find(name):
            words = rest.split()
            return [name, *words] if all(map(_NUMERIC.fullmatch, words)) else [name, rest.strip('"')]
    return line.split()


def _table(path: Path, sheet: str, delimiter: str | None, rows: list[Row], index: PhotoIndex) -> Table | None:
    """Finds the column that names the most photos. Row numbers and labels can pass for names such as 1.jpg."""
    named: dict[int, dict[int, str]] = defaultdict(dict)  # by column and line
    plain = set()
    for row in rows:
        for column, cell in enumerate(row.cells):
            if names := index.names_in(cell):
                named[column][row.line] = index.find(names[0])[0]
                if not _NUMERIC.fullmatch(cell):
                    plain.add(column)
    if not named:
        return None
    first = min(min(lines) for lines in named.values())
    above = [row for row in rows if row.line < first][-2:]  # headings, and perhaps units
    keys = {column: set(lines.values()) for column, lines in named.items()}
    ranks = {
        column: (
            column in plain and 2 * len(lines) >= max(map(len, named.values())),
            any(_NAME_HEADING.search(row.cell(column)) for row in above),
            len(keys[column]),
        )
        for column, lines in sorted(named.items())
    }
    main = max(ranks, key=ranks.__getitem__)
    columns = [main, *(i for i in sorted(plain) if index.names_photos and keys[i].isdisjoint(keys[main]))]
    rivals = [i for i in ranks if i not in columns and ranks[i] == ranks[main] and named[i] != named[main]]

    lines = {line for column in columns for line in named[column]}
    start = next(place for place, row in enumerate(rows) if row.line in lines or has_photo_suffix(row.cell(main)))
    header = _header(rows[:start], main)
    others = [row for row in rows[start:] if not header or row.cells != header.cells]
    strays = [row for row in others if row.cell(main) and row.line not in named[main]]
    score = len(keys[main]) * (1 + (main in plain))
    body = [row for row in rows if row.line in lines]
    return Table(path, sheet, delimiter, header, columns, body, strays, index, score, min(rivals, default=None))


def _header(rows: list[Row], name_column: int) -> Row | None:
    """Of the rows above the data, the one most like headings; the others are titles, notes or units."""

    def words(row: Row) -> int:
        return sum(bool(cell) and not _NUMERIC.fullmatch(cell) for cell in row.cells)

    def rank(row: Row) -> tuple[bool, int, int]:
        return bool(_NAME_HEADING.search(row.cell(name_column))), words(row), row.line

    header = max((row for row in rows if words(row) > bool(row.cell(name_column))), key=rank, default=None)
    return header and Row(header.line, [" ".join(unicodedata.normalize("NFKC", cell).split()) for cell in header.cells])
