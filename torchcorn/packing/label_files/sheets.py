"""A label file's cells as text, from delimited text or from an Excel workbook."""

import csv
import io
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torchcorn.errors import InputError

MAX_TEXT_BYTES = 2**28
MAX_WORKBOOK_BYTES = 2**26  # inflated; about a million cells
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


class StoredNumber(str):
    """A cell that a workbook holds as a number, so that the point in 1.234 is surely decimal."""


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_text(path: Path) -> str:
    """Bytes that are not UTF-8 become U+FFFD, which does harm only in a cell that is used."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB for a label file.")
    return path.read_text("utf-8-sig", "replace")


def delimited_rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            yield Row(line, stripped)
        line = reader.line_num + 1


def read_workbook(path: Path) -> dict[str, list[Row]]:
    """The visible sheets by title. A formula gives the value that was saved with it, and is never evaluated."""
    from openpyxl import load_workbook

    data = io.BytesIO(path.read_bytes())
    try:
        with zipfile.ZipFile(data) as archive, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about parts that openpyxl would lose on saving
            size = sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml"))
            if size > MAX_WORKBOOK_BYTES:
                raise ValueError(f"it is over the limit of {MAX_WORKBOOK_BYTES // 2**20} MiB, inflated")
            sheets = load_workbook(data, data_only=True).worksheets
            return {sheet.title: _sheet_rows(sheet) for sheet in sheets if sheet.sheet_state == "visible"}
    except MemoryError:
        raise
    except Exception as error:  # on damaged files, openpyxl raises errors of almost every type
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Save it as .xlsx with no password, or as CSV UTF-8."
        ) from error


def _sheet_rows(sheet: Any) -> list[Row]:
    rows: dict[int, dict[int, str]] = {}
    # iter_rows would make every cell up to the farthest one that was ever formatted, which can be billions.
    for (line, column), cell in sorted(sheet._cells.items()):
        if text := _cell_text(cell):
            rows.setdefault(line, {})[column] = text
    for merged in sheet.merged_cells.ranges:  # a sample or its value, written once beside the rows of its shots
        if text := rows.get(merged.min_row, {}).get(merged.min_col, ""):
            for line in filter(rows.__contains__, range(merged.min_row, merged.max_row + 1)):
                rows[line][merged.min_col] = text
    return [Row(line, [cells.get(i + 1, "") for i in range(max(cells))]) for line, cells in rows.items()]


def _cell_text(cell: Any) -> str:
    if cell.value is None or cell.data_type != "n":
        return "" if cell.value is None else str(cell.value).strip()
    # 0.0% shows a hundred times the value. In 0.0"%" and 0.0\% the sign is only text.
    is_percent = "%" in "".join(cell.number_format.split('"')[::2]).replace("\\%", "")
    return StoredNumber(f"{cell.value * 100:.15g}%" if is_percent else f"{cell.value:.15g}")
