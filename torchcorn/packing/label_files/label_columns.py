"""Which columns of a table hold the labels, the samples, the lots and the splits."""

import re
from dataclasses import dataclass
from pathlib import Path

from torchcorn.errors import InputError
from torchcorn.packing.entries import SPLIT_SPELLINGS
from torchcorn.packing.label_files.label_table import Table
from torchcorn.packing.label_files.label_values import DecimalMark
from torchcorn.packing.label_files.photo_index import folded
from torchcorn.spelling import option

LABEL_HEADING = re.compile(
    r"(label|class|category|target|value|moisture)s?([ _]?(name|content|level|pct|percent))?[ _]*(%.*|[(\[].*)?", re.I
)
_NUMBER = r"[ _#-]*(id|no|nr|number|nummer|name|code|编号)?\.?"
SAMPLE_HEADING = re.compile(
    rf"(sample|specimen|subject|patient|proben?|muestra|amostra|[ée]chantillon|campione|样品|样本){_NUMBER}", re.I
)
LOT_HEADING = re.compile(rf"(lot|batch){_NUMBER}", re.I)
_ASIDE_HEADING = re.compile(r"(note|comment|remark)s?|date|time|timestamp|operator|shot|rep(licate)?", re.I)
_COUNTER_HEADING = re.compile(r"|#|id|index|row|line|no\.?|nr\.?|unnamed: 0", re.I)


@dataclass(frozen=True)
class LabelOptions:
    file: str | Path | None = None
    column: str | int | None = None  # a heading or a position counted from 1, perhaps after a sheet's title and `!`
    decimal: DecimalMark | None = None
    group_column: str | int | None = None


def headed(table: Table, heading: re.Pattern[str]) -> list[int]:
    return [i for i, cell in enumerate(table.header.cells) if heading.fullmatch(cell)]


def columns_called(table: Table, wanted: str | int) -> list[int]:
    wanted, used = folded(str(wanted)).removeprefix(f"{folded(table.sheet)}!"), _used(table)
    return [i for i in used if folded(table.header.cell(i)) == wanted] or [i for i in used if wanted == str(i + 1)]


def has_label_column(table: Table, options: LabelOptions) -> bool:
    return bool(columns_called(table, options.column) if options.column else headed(table, LABEL_HEADING))


def sample_column(table: Table) -> int | None:
    return next((i for i in headed(table, SAMPLE_HEADING) if any(row.cell(i) for row in table.rows)), None)


def lot_column(table: Table, options: LabelOptions) -> int | None:
    return None if options.group_column is None else _chosen(table, "group_column", options.group_column)


def split_column(table: Table) -> int | None:
    return next((i for i in _used(table) if all(row.cell(i).lower() in SPLIT_SPELLINGS for row in table.rows)), None)


def possible_label_columns(table: Table, options: LabelOptions) -> list[int]:
    """Those headed as labels; else all but the names, samples, lots, splits, notes and row numbers."""
    taken = {*table.name_columns, sample_column(table), lot_column(table, options), split_column(table)}
    if labels := [i for i in headed(table, LABEL_HEADING) if i not in taken]:
        return labels
    taken |= {*headed(table, _ASIDE_HEADING), *headed(table, LOT_HEADING)}
    for i in headed(table, _COUNTER_HEADING):
        if len({row.cell(i) for row in table.rows if row.cell(i).isdigit()}) == len(table.rows):
            taken.add(i)
    return [i for i in _used(table) if i not in taken]


def label_column(table: Table, options: LabelOptions) -> int:
    if options.column is not None:
        return _chosen(table, "label_column", options.column)
    others = [i for i in _used(table) if i not in (*table.name_columns, split_column(table))]
    columns = others if len(others) == 1 else possible_label_columns(table, options)
    if len(columns) != 1:
        how = option("label_column", "HEADING" if table.header.cells else "N")  # A heading also fits later sheets.
        choice = f"({_listing(table, others)})? Choose with {how}."
        raise InputError(f"{_top(table)}: which column holds the labels {choice}")
    return columns[0]


def _chosen(table: Table, name: str, wanted: str | int) -> int:
    if len(columns := columns_called(table, wanted)) != 1:
        listing = _listing(table, _used(table))
        raise InputError(f"{_top(table)}: {option(name, wanted)} does not pick one of the columns ({listing}).")
    return columns[0]


def _used(table: Table) -> list[int]:
    """A column with only a heading counts, so that another is not taken in place of one that is yet to be filled."""
    return sorted({i for row in (table.header, *table.rows) for i, cell in enumerate(row.cells) if cell})


def _listing(table: Table, columns: list[int]) -> str:
    return "; ".join(f"{i + 1}: {table.header.cell(i) or table.rows[0].cell(i)}" for i in columns)


def _top(table: Table) -> str:
    return table.place(table.header.line or table.rows[0].line)
