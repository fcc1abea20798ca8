"""`predict`'s rows for a spreadsheet, in which names stay text."""

import csv
import io
import math
import os
import re
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from torchcorn.atomic import atomic_path
from torchcorn.errors import InputError
from torchcorn.packing.label_files.label_search import ANSWER_HEADINGS
from torchcorn.packing.label_files.sheets import Row, read_text, read_workbook
from torchcorn.terminal import printable

_FORMULA = re.compile(r"(?![-+]?\d+([.,]\d+)?%?\Z)\s*[-+=@]|[\t\r]")
_MOST_SHEET_ROWS = 2**20 - 1


def check_answers_name(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".xlsx", ".csv"):
        raise InputError(f"The answers go to a .xlsx or a .csv file, and {path} is neither.")
    if Path(path).is_file() and not all(map(_may_be_answers, _sheets(Path(path)))):
        raise InputError(f"{path} holds something other than earlier answers. Choose another name, or remove it first.")


def _sheets(path: Path) -> Iterable[list[Row]]:
    if path.suffix.lower() == ".xlsx":
        return read_workbook(path).values() if zipfile.is_zipfile(path) else ()
    return [[Row(1, re.split("[,;\t]", read_text(path).partition("\n")[0]))]]


def _may_be_answers(rows: list[Row]) -> bool:
    return sum(len(row.cells) for row in rows) < 2 or bool(ANSWER_HEADINGS.fullmatch(",".join(rows[0].cells)))


def write_answers(rows: Sequence[dict[str, Any]], path: str | os.PathLike[str]) -> None:
    with atomic_path(Path(path)) as partial:
        partial.write_bytes(_workbook_bytes(rows) if Path(path).suffix.lower() == ".xlsx" else csv_bytes(rows))


def csv_bytes(rows: Sequence[dict[str, Any]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(map(_csv_cell, cells) for cells in as_table(rows))
    # Excel reads anything but ASCII in the local code page, unless a byte-order mark says UTF-8.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig", "backslashreplace")


def as_table(rows: Sequence[dict[str, Any]]) -> list[list[Any]]:
    """The headings, then the cells. Several values get a column each."""

    def cells(row: dict[str, Any]) -> dict[str, Any]:
        values = {f"value{number}": value for number, value in enumerate(row.get("values", ()), start=1)}
        return {key: cell for key, cell in row.items() if key != "values"} | values

    return [list(cells(rows[0])), *(list(cells(row).values()) for row in rows)]


def _csv_cell(value: str | float) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    if not isinstance(value, str):
        return f"{value:.6g}"
    return f"'{value}" if _FORMULA.match(value) else value


def _workbook_bytes(rows: Sequence[dict[str, Any]]) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils import get_column_letter

    if len(rows) > _MOST_SHEET_ROWS:
        raise InputError(f"A sheet holds {_MOST_SHEET_ROWS:,} rows, and there are {len(rows):,}. Write a .csv file.")
    table, workbook = as_table(rows), Workbook(write_only=True)
    sheet = workbook.create_sheet("Answers")
    sheet.freeze_panes = "A2"
    for number, column in enumerate(zip(*table[:1000], strict=True), start=1):
        longest = max(len(cell) for cell in column if isinstance(cell, str))
        sheet.column_dimensions[get_column_letter(number)].width = min(max(longest + 2, 12), 70)

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value if math.isfinite(value) else str(value)
        text = WriteOnlyCell(sheet, printable(value, keep="\n\t"))  # XML has no room for other control characters.
        text.data_type, text.number_format = "s", "@"  # Else =1+1 is a formula, and 007 turns 7 once it is edited.
        return text if value else None

    with closing(sheet):  # It is spooled to disk, and left open after a failure it would print a traceback later.
        for cells in table:
            sheet.append(list(map(cell, cells)))
    workbook.save(file := io.BytesIO())
    return file.getvalue()
