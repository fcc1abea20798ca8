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

_LABEL_HEADING = re.compile(
    r"(label|class|category|target|value|moisture)s?([ _]?(name|content|level|pct|percent))?[ _]*(%.*|[(\[].*)?", re.I
)
_SAMPLE_HEADING = re.compile(
    r"(sample|specimen|subject|patient|proben?|muestra|amostra|[ée]chantillon|campione|样品|样本)"
    r"[ _#-]*(id|no|nr|number|nummer|name|code|编号)?\.?",
    re.I,
)
_ASIDE_HEADING = re.compile(r"(note|comment|remark)s?|date|time|timestamp|operator|lot|batch|shot|rep(licate)?", re.I)
_COUNTER_HEADING = re.compile(r"|#|id|index|row|line|no\.?|nr\.?|unnamed: 0", re.I)


@dataclass(frozen=True)
class LabelOptions:
    file: Path | None = None
    column: str | None = None  # a heading or a position counted from 1, perhaps after a sheet's title and `!`
    decimal: DecimalMark | None = None
    group_column: str | None = None


def columns_called(table: Table, wanted: str) -> list[int]:
    wanted, filled = folded(wanted).removeprefix(f"{folded(table.sheet)}!"), _filled(table)
    return [i for i in filled if folded(table.heading(i)) == wanted] or [i for i in filled if wanted == str(i + 1)]


def has_label_heading(table: Table) -> bool:
    return bool(table.header and any(map(_LABEL_HEADING.fullmatch, table.header.cells)))


def sample_column(table: Table) -> int | None:
    return next((i for i in _filled(table) if _SAMPLE_HEADING.fullmatch(table.heading(i))), None)


def lot_column(table: Table, options: LabelOptions) -> int | None:
    return None if options.group_column is None else _chosen(table, "group_column", options.group_column)


def split_column(table: Table) -> int | None:
    return next((i for i in _filled(table) if all(row.cell(i).lower() in SPLIT_SPELLINGS for row in table.rows)), None)


def possible_label_columns(table: Table, options: LabelOptions) -> list[int]:
    """Those headed as labels; else all but the names, samples, lots, splits, notes and row numbers."""

    def is_aside(column: int) -> bool:
        cells, heading = [row.cell(column) for row in table.rows], table.heading(column)
        counts_rows = _COUNTER_HEADING.fullmatch(heading) and all(map(str.isdigit, cells))
        return bool(_ASIDE_HEADING.fullmatch(heading) or (counts_rows and len(set(cells)) == len(cells)))

    taken = {*table.name_columns, sample_column(table), lot_column(table, options), split_column(table)}
    free = [i for i in _filled(table) if i not in taken]
    headed = [i for i in free if _LABEL_HEADING.fullmatch(table.heading(i))]
    return headed or [i for i in free if not (table.header and is_aside(i))]


def label_column(table: Table, options: LabelOptions) -> int:
    if options.column is not None:
        return _chosen(table, "label_column", options.column)
    others = [i for i in _filled(table) if i not in (*table.name_columns, split_column(table))]
    if not others:
        raise InputError(f"{_top(table)}: no column holds labels.")
    columns = others if len(others) == 1 else possible_label_columns(table, options)
    choice = f"({_listing(table, others)})? Choose with {option('label_column', 'N')}."
    if len(columns) != 1:
        raise InputError(f"{_top(table)}: which column holds the labels {choice}")
    if has_label_heading(table) and not _LABEL_HEADING.fullmatch(table.heading(columns[0])):
        raise InputError(f"{_top(table)}: the column headed as the labels is empty. Is it another {choice}")
    return columns[0]


def _chosen(table: Table, name: str, wanted: str) -> int:
    if len(columns := columns_called(table, wanted)) != 1:
        listing = _listing(table, _filled(table))
        raise InputError(f"{_top(table)}: {option(name, wanted)} does not pick one of the columns ({listing}).")
    return columns[0]


def _filled(table: Table) -> list[int]:
    return [i for i in range(max(len(row.cells) for row in table.rows)) if any(row.cell(i) for row in table.rows)]


def _listing(table: Table, columns: list[int]) -> str:
    return "; ".join(f"{i + 1}: {table.heading(i) or table.rows[0].cell(i)}" for i in columns)


def _top(table: Table) -> str:
    return table.place((table.header or table.rows[0]).line)
