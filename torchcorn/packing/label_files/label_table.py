"""A label file as tables. Of all ways to read it, the one in which a column names the most photos is taken."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from torchcorn.errors import InputError, some_of
from torchcorn.packing.label_files.photo_index import PHOTO_SUFFIX, PhotoIndex, photo_indexes
from torchcorn.packing.label_files.sheets import WORKBOOK_SUFFIXES, Row, delimited_rows, read_text, read_workbook

_MAX_WORDS_IN_NAME = 30
_NAME_HEADING = re.compile(r"file|image|img|photo|foto|picture|path|bild|datei|sample", re.I)
_NUMERIC = re.compile(r"[-+]?[\d.,]*\d\s*%?")


@dataclass(frozen=True)
class Table:
    path: Path
    sheet: str  # the title, in a workbook
    delimiter: str  # in a text file
    header: Row  # line 0 and no cells, if there is none
    units: Row  # likewise
    name_columns: list[int]  # several where a row lists the shots of a sample
    rows: list[Row]  # those that name photos
    names: dict[int, list[str]]  # in each of those, by line
    strays: list[Row]  # those that name something else
    index: PhotoIndex
    fit: tuple[int, int]  # the distinct names, where words count twice; and the photos that they stand for
    rival: int | None  # a column that fits as well, and names other photos

    def place(self, line: int | None = None) -> str:
        file = f"{self.path}, sheet {self.sheet}" if self.sheet else str(self.path)
        return f"{file}, {'row' if self.sheet else 'line'} {line}" if line else file

    def keys(self, row: Row) -> list[str]:
        """The photos, series or folders that a row names."""
        keys = []
        for name in self.names[row.line]:
            if len(found := self.index.find(name)) > 1:
                raise InputError(f"{self.place(row.line)}: {name} could be {some_of(found)}. Write one of these.")
            keys += found
        return keys


def read_tables(path: Path, photos: Sequence[str]) -> list[Table]:
    """The file's table of these photos, or one for each sheet that has one. There may be none."""
    if not path.is_file():
        raise InputError(f"The label file {path} does not exist.")
    if path.suffix.lower() in (".xls", ".ods"):
        raise InputError(f"{path} is in a format that cannot be read. Save it as .xlsx, or as CSV UTF-8.")
    sheets, text = (read_workbook(path), "") if path.suffix.lower() in WORKBOOK_SUFFIXES else ({}, read_text(path))
    best: dict[str, Table] = {}
    for index in photo_indexes(photos):
        for title, delimiter, rows in _readings(sheets, text, index):
            table = _table(path, title, delimiter, rows, index)
            if table and (title not in best or table.fit > best[title].fit):
                best[title] = table
            if table and len(sheets) < 2 and table.fit[0] > 1.5 * len(rows) and table.fit[1] == len(photos):
                return [best[title]]  # Its rows have names of their own, and cover every photo.
    if not best and ("\0" in text or ("\ufffd" in text and path.suffix.lower() != ".txt")):
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as .xlsx.")
    return list(best.values())


def _readings(sheets: dict[str, list[Row]], text: str, index: PhotoIndex) -> Iterator[tuple[str, str, list[Row]]]:
    """Each sheet; or the text as cut by each delimiter that is common in it."""
    yield from ((title, "", rows) for title, rows in sheets.items())
    lines = [(number, line) for number, line in enumerate(map(str.strip, text.split("\n")), 1) if line]
    for delimiter in (mark for mark in "\t;,| " if 4 * text.count(mark) > len(lines)):
        if delimiter == " ":
            yield "", " ", [Row(number, _name_and_label(line, index)) for number, line in lines]
            continue
        with suppress(csv.Error):  # a cell of over 128 kB, which another delimiter may cut up
            yield "", delimiter, list(delimited_rows(text, delimiter))


def _name_and_label(line: str, index: PhotoIndex) -> list[str]:
    """Both the name and the label may hold spaces, so the longest start of the line that is a photo is the name."""
    for gap in reversed(list(islice(re.finditer(r"\s+|$", line), _MAX_WORDS_IN_NAME))):
        name, rest = line[: gap.start()].strip('"'), line[gap.end() :]
        if PHOTO_SUFFIX.search(name) or index.find(name):
            words = rest.split()
            return [name, *words] if all(map(_NUMERIC.fullmatch, words)) else [name, rest.strip('"')]
    return line.split()


def _table(path: Path, sheet: str, delimiter: str, rows: list[Row], index: PhotoIndex) -> Table | None:
    """Finds the column that names the most photos. Row numbers and labels can pass for names such as 1.jpg."""
    named: dict[int, dict[int, list[str]]] = defaultdict(dict)  # by column and line
    words: dict[int, str] = {}  # the first word of what stands above each column's names
    for row in rows:
        for column, cell in enumerate(row.cells):
            if names := index.names_in(cell, words.get(column, "")):
                named[column][row.line] = names
            elif column not in named and (word := re.match(r"[^\W\d_]+", cell)):
                words[column] = word[0]
    if not named:
        return None
    first = min(min(lines) for lines in named.values())
    above = [row for row in rows if row.line < first][-2:]  # headings, and perhaps units
    keys = {i: {line: index.find(names[0])[0] for line, names in named[i].items()} for i in sorted(named)}
    distinct = {i: set(keys[i].values()) for i in keys}
    worded = [i for i in keys if not all(_NUMERIC.fullmatch(names[0]) for names in named[i].values())]

    def rank(column: int) -> tuple[bool, bool, int]:
        is_full = 2 * len(named[column]) >= max(map(len, named.values()))
        is_headed = any(_NAME_HEADING.search(row.cell(column)) for row in above)
        return column in worded and is_full, is_headed, len(distinct[column])

    main = max(keys, key=rank)
    columns = [main, *(i for i in worded if index.names_photos and distinct[i].isdisjoint(distinct[main]))]
    rival = next((i for i in keys if i not in columns and rank(i) == rank(main) and keys[i] != keys[main]), None)
    listed = {row.line: [name for i in columns for name in named[i].get(row.line, ())] for row in rows}
    start = next(at for at, row in enumerate(rows) if listed[row.line] or PHOTO_SUFFIX.search(row.cell(main)))
    header = _header(rows[:start], main)
    units = rows[start - 1] if header.line and rows[start - 1].line > header.line else Row(0, [])
    body = [row for row in rows if listed[row.line]]
    if all(len(row.cells) < 2 for row in (header, *body)):  # a list of names, or text cut by the wrong delimiter
        return None
    others = (row for row in rows[start:] if row.line not in named[main] and row.cells != header.cells)
    strays = [row for row in others if row.cell(main)]
    fit = len(distinct[main]) * (1 + (main in worded)), sum(len(index.photos[key]) for key in distinct[main])
    return Table(path, sheet, delimiter, header, units, columns, body, listed, strays, index, fit, rival)


def _header(rows: list[Row], name_column: int) -> Row:
    """Of the rows above the data, the one most like headings; the others are titles, notes or units."""

    def words(row: Row) -> int:
        return sum(bool(cell) and not _NUMERIC.fullmatch(cell) for cell in row.cells)

    def rank(row: Row) -> tuple[bool, int, int]:
        return bool(_NAME_HEADING.search(row.cell(name_column))), words(row), row.line

    header = max((row for row in rows if words(row) > bool(row.cell(name_column))), key=rank, default=Row(0, []))
    return Row(header.line, [" ".join(unicodedata.normalize("NFKC", cell).split()) for cell in header.cells])
