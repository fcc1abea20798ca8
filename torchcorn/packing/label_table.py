"""A label file as a table: its delimiter, its header, and the column that names the photos."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from torchcorn.errors import InputError
from torchcorn.packing.classes import portable_name

MAX_LABEL_FILE_BYTES = 2**28
DELIMITERS = ("\t", ";", ",", "|", " ")

_ROWS_TO_SNIFF = 200
_MAX_WORDS_IN_NAME = 30
_PHOTO_SUFFIX = re.compile(r"\.(jpe?g|png|bmp|gif|webp|tiff?|hei[cf]|avif)$", re.I)
_NAME_HEADING = re.compile(r"file|image|img|photo|foto|picture|path|bild|datei", re.I)
_NUMERIC = re.compile(r"[-+]?[\d.,]*\d\s*%?")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    header: Row | None
    name_column: int
    rows: list[tuple[Row, list[str]]]  # each row that names a photo, with the photos that fit that name
    strays: list[Row]  # rows that name something else


class PhotoIndex:
    """Finds photos by their names as people type them: in any case, with or without folders and suffix."""

    def __init__(self, names: Iterable[str]) -> None:
        self._photos: dict[str, list[str]] = defaultdict(list)
        self._folders: set[str] = set()
        for name in names:
            whole = _folded(name)
            self._folders.update(whole.split("/")[:-1])
            stem = whole.rpartition(".")[0] if "." in whole.rpartition("/")[2] else whole
            spellings = {*_tails(whole), *_tails(stem)}
            if (number := stem.rpartition("/")[2]).isdigit():  # a spreadsheet turns 007 into 7
                spellings.add(number.lstrip("0") or "0")
            for spelling in spellings:
                self._photos[spelling].append(name)

    def find(self, text: str) -> list[str]:
        """The photos that fit. Leading folders that the source lacks, such as another machine's, are dropped."""
        text = portable_name(text).replace("\\", "/")
        may_be_date = text[:1].isdigit() and not has_photo_suffix(text)  # 1/2/24 is not the photo 24.jpg
        for tail in _tails(_folded(text)):
            if found := self._photos.get(tail):
                return [text] if len(found) > 1 and text in found else found
            if may_be_date or tail.rpartition("/")[0] in self._folders:
                break
        return []


def has_photo_suffix(text: str) -> bool:
    return _PHOTO_SUFFIX.search(text) is not None


def read_text(path: Path) -> str:
    """Bytes that are not UTF-8 become U+FFFD, which does harm only in a cell that is used."""
    if not path.is_file():
        raise InputError(f"The label file {path} does not exist.")
    if path.stat().st_size > MAX_LABEL_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_LABEL_FILE_BYTES // 2**20} MiB for a label file.")
    return path.read_text("utf-8-sig", "replace")


def find_delimiter(text: str, index: PhotoIndex) -> str | None:
    """The delimiter that sets the most photo names apart from something else, or None if none does."""

    def score(delimiter: str, limit: int | None) -> tuple[int, int]:
        try:
            rows = [row for row in islice(_rows(text, delimiter, index), limit) if sum(map(bool, row.cells)) > 1]
        except csv.Error:
            return 0, 0
        names = [[cell for cell in row.cells if index.find(cell)] for row in rows]
        # Bare digits count for less: the 8 of 11,8 would pass for the photo 8.jpg.
        return sum(not all(map(str.isdigit, cells)) for cells in names), sum(map(bool, names))

    for limit in (_ROWS_TO_SNIFF, None):
        scores = [score(delimiter, limit) for delimiter in DELIMITERS]
        if any(max(scores)):
            return DELIMITERS[scores.index(max(scores))]
    return None


def read_table(path: Path, index: PhotoIndex) -> Table:
    text = read_text(path)
    delimiter = find_delimiter(text, index)
    if delimiter is None:
        if "\0" in text or "\ufffd" in text:
            raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
        raise InputError(f"{path}: no line holds both the name of one of the photos and a label, as in a.jpg,11.8")
    try:
        rows = list(_rows(text, delimiter, index))
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as CSV ({error}). Look for a quote that is never closed.") from error

    column = _name_column(path, rows, index)
    found = [index.find(row.cell(column)) for row in rows]
    start = next(place for place, row in enumerate(rows) if found[place] or has_photo_suffix(row.cell(column)))
    body = list(zip(rows[start:], found[start:], strict=True))
    header = _header(rows[:start], column)
    strays = [
        row for row, photos in body if not photos and row.cell(column) and (not header or row.cells != header.cells)
    ]
    return Table(path, delimiter, header, column, [(row, photos) for row, photos in body if photos], strays)


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _tails(path: str) -> Iterator[str]:
    """a/b/c, then b/c, then c."""
    while path:
        yield path
        path = path.partition("/")[2] if path[0] != "/" else path[1:]


def _rows(text: str, delimiter: str, index: PhotoIndex) -> Iterator[Row]:
    if delimiter == " ":
        lines = enumerate(io.StringIO(text), 1)
        yield from (Row(number, _name_and_label(line.strip(), index)) for number, line in lines if line.strip())
        return
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            yield Row(line, stripped)
        line = reader.line_num + 1


def _name_and_label(line: str, index: PhotoIndex) -> list[str]:
    """Both the name and the label may hold spaces, so the longest start of the line that is a photo is the name."""
    for gap in reversed(list(islice(re.finditer(r"\s+|$", line), _MAX_WORDS_IN_NAME))):
        name, rest = line[: gap.start()].strip('"'), line[gap.end() :]
        if has_photo_suffix(name) or index.find(name):
            words = rest.split()
            return [name, *words] if all(map(_NUMERIC.fullmatch, words)) else [name, rest.strip('"')]
    return line.split()


def _name_column(path: Path, rows: list[Row], index: PhotoIndex) -> int:
    """The column that names the most photos. Row numbers and labels can pass for names such as 1.jpg and 2.jpg."""
    named: dict[int, dict[int, str]] = defaultdict(dict)
    plainly_names = set()
    for row in rows:
        for column, cell in enumerate(row.cells):
            if photos := index.find(cell):
                named[column][row.line] = photos[0]
                if not cell.isdigit():
                    plainly_names.add(column)
    first = min(min(lines) for lines in named.values())
    titles = [row for row in rows if row.line < first]
    ranks = {
        column: (
            column in plainly_names and 2 * len(lines) >= max(map(len, named.values())),
            any(_NAME_HEADING.search(row.cell(column)) for row in titles[-1:]),
            len(set(lines.values())),
        )
        for column, lines in named.items()
    }
    best = sorted(column for column, rank in ranks.items() if rank == max(ranks.values()))
    if any(named[column] != named[best[0]] for column in best):
        raise InputError(
            f"{path}, line {first}: columns {best[0] + 1} and {best[-1] + 1} could both name the photos. "
            "Put the heading `file` above the one that does."
        )
    return best[0]


def _header(rows: list[Row], name_column: int) -> Row | None:
    """Of the rows above the data, the one most like headings; the others are titles, notes or units."""

    def words(row: Row) -> int:
        return sum(bool(cell) and not _NUMERIC.fullmatch(cell) for cell in row.cells)

    def rank(row: Row) -> tuple[bool, int, int]:
        return bool(_NAME_HEADING.search(row.cell(name_column))), words(row), row.line

    header = max((row for row in rows if words(row) > bool(row.cell(name_column))), key=rank, default=None)
    return header and Row(header.line, [" ".join(unicodedata.normalize("NFKC", cell).split()) for cell in header.cells])
