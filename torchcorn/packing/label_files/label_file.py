"""Gives photos their labels and samples from a lab's spreadsheet, or from `name label` lines."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from torchcorn.errors import InputError, some_of
from torchcorn.packing.entries import SPLIT_SPELLINGS, Entry, Source, refuse_or_skip
from torchcorn.packing.label_files.label_columns import (
    LabelOptions,
    columns_called,
    has_label_heading,
    label_column,
    lot_column,
    sample_column,
    split_column,
)
from torchcorn.packing.label_files.label_table import Table, read_tables
from torchcorn.packing.label_files.label_values import class_names
from torchcorn.packing.label_files.photo_index import folded, has_photo_suffix
from torchcorn.packing.label_files.sheets import Row
from torchcorn.records.layouts.class_names import order_classes
from torchcorn.spelling import option

log = logging.getLogger(__name__)


def tables_in(root: Path, file: Path, photos: Sequence[Entry], split_folders: dict[str, str]) -> list[Table]:
    """A file in a split's folder, or named after that split, is about the photos of that split alone."""
    split = split_folders.get(file.parent.name) if file.parent.parent == root else _split_called(file.stem)
    own = [photo for photo in photos if split_folders and photo.split == split]
    return read_tables(file, [photo.name for photo in own or photos])


def label_photos(
    tables: list[Table], photos: Sequence[Entry], options: LabelOptions, skip_bad: bool, keep_classes: bool = False
) -> Source:
    """The photos as the tables describe them. With `keep_classes`, the tables give only their samples and lots."""
    tables = _chosen_sheets(tables, options)
    files = list(dict.fromkeys(table.path for table in tables))
    splits = [_split_called(table.sheet) or _split_called(table.path.stem) for table in tables]
    is_one_each = len(tables) > 1 and None not in splits and len(set(splits)) == len(splits)
    if len(files) > 1 and not is_one_each and len({file.parent for file in files}) < len(files):
        raise InputError(
            f"Several files could hold the labels: {some_of(files)}. Choose with {option('labels', 'FILE')}."
        )
    columns = [None if keep_classes else label_column(table, options) for table in tables]
    headings = [
        table.heading(column) if column is not None else "" for table, column in zip(tables, columns, strict=True)
    ]
    if len(files) == 1 and len(set(map(folded, headings))) > 1:
        choices = [f"{table.sheet}!{heading}" for table, heading in zip(tables, headings, strict=True)]
        raise InputError(
            f"{files[0]}: which sheet holds the labels ({some_of(choices)})? "
            f"Choose with {option('label_column', choices[0])}."
        )

    by_name = {photo.name: photo for photo in photos}
    described: dict[str, tuple[Entry, str]] = {}
    problems: list[str] = []
    mentioned: set[str] = set()
    spellings: dict[str, str] = {}  # S1 and s1 are one sample
    for table, column, split in zip(tables, columns, splits, strict=True):
        _check_rows(table, problems)
        facts = _row_facts(table, column, options, spellings)
        names_samples = not table.index.names_photos or sample_column(table) in table.name_columns
        for row in table.rows:
            keys, own = table.keys(row), facts[row.line]
            names = [name for key in keys for name in table.index.photos[key]]
            mentioned.update(names)
            if isinstance(own, str):
                problems.append(f"{table.place(row.line)} ({keys[0]}): {own}")
                continue
            given = {"split": split} if is_one_each and split else {}
            if names_samples or len(keys) > 1:
                given["sample"] = keys[0]
            for name in names:
                entry = by_name[name]._replace(**given | own)  # type: ignore[arg-type]
                first, place = described.setdefault(name, (entry, table.place(row.line)))
                if first != entry:
                    second = table.place(row.line).removeprefix(f"{table.path}, " if len(files) == 1 else "")
                    way = f"Choose a sheet with {option('label_column', f'{table.sheet}!N')}."
                    way = way if len(files) < len(tables) else "Keep one of them."
                    raise InputError(f"{place} and {second} disagree about {name}. {way}")
    problems += [f"{photo.image}: not in {some_of(files)}" for photo in photos if photo.name not in mentioned]
    refuse_or_skip("Photos and labels that do not pair up", problems, skip_bad)
    entries = [described[photo.name][0] for photo in photos if photo.name in described]
    classes = order_classes(entry.class_name for entry in entries)
    return Source(entries, classes, from_label_file=not keep_classes, quantity=headings[0] or None)


def _split_called(name: str) -> str | None:
    return next((SPLIT_SPELLINGS[word] for word in re.split(r"[^a-z]+", name.lower()) if word in SPLIT_SPELLINGS), None)


def _chosen_sheets(tables: list[Table], options: LabelOptions) -> list[Table]:
    """Of a workbook's sheets, those with the label column. They may be one for each month, say."""
    if not all(table.sheet for table in tables):
        return tables
    wanted = options.column
    return [
        table for table in tables if (columns_called(table, wanted) if wanted else has_label_heading(table))
    ] or tables


def _row_facts(
    table: Table, column: int | None, options: LabelOptions, spellings: dict[str, str]
) -> dict[int, dict[str, str] | str]:
    """By line: the fields of `Entry` that the row gives, or what is wrong with it."""
    labels: dict[int, str] = {}
    faults: dict[int, str] = {}
    if column is not None:
        log.info("Labels come from %s, column %s.", table.place(), table.heading(column) or column + 1)
        labels, faults = class_names(table, column, options.decimal)
    groups = {"sample": sample_column(table), "lot": lot_column(table, options)}
    if groups["sample"] in (column, *table.name_columns):
        groups["sample"] = None
    splits = split_column(table)

    def facts(row: Row) -> dict[str, str] | str:
        own = {"class_name": labels[row.line]} if labels else {}
        if splits is not None:
            own["split"] = SPLIT_SPELLINGS[row.cell(splits).lower()]
        for field, cell in ((field, row.cell(i)) for field, i in groups.items() if i is not None):
            if "\ufffd" in cell:
                raise InputError(f"{table.place(row.line)}: {cell} is not UTF-8 text. Save the file as CSV UTF-8.")
            if not cell:
                return f"no {field}"
            own[field] = spellings.setdefault(folded(cell), str(cell))
        return own

    return {row.line: faults.get(row.line) or facts(row) for row in table.rows}


def _check_rows(table: Table, problems: list[str]) -> None:
    main = table.name_columns[0]
    if table.rival is not None:
        raise InputError(
            f"{table.place(table.rows[0].line)}: columns {main + 1} and {table.rival + 1} could both name the photos. "
            "Put the heading `file` above the one that does, and no other."
        )
    if table.header and table.delimiter == ",":
        headings = max(i + 1 for i, cell in enumerate(table.header.cells) if cell)
        for row in table.rows:
            if any(re.fullmatch(r"\d+\s*%?", cell) for cell in row.cells[headings:]):
                raise InputError(
                    f"{table.place(row.line)} has more cells than there are headings, as when a decimal comma splits "
                    "a number. Give every column a heading, or save the file with semicolons."
                )
    passed_over = []
    for row in table.strays:
        if has_photo_suffix(name := row.cell(main)):
            hint = "; save the file as CSV UTF-8" if "\ufffd" in name else ""
            problems.append(f"{table.place(row.line)}: there is no photo {name}{hint}")
        elif "\ufffd" in name:
            problems.append(f"{table.place(row.line)}: {name} is not UTF-8 text; save the file as CSV UTF-8")
        else:
            passed_over.append(f"{row.line} ({name})")
    if passed_over:
        log.warning("%s: these rows name no photo, and were passed over: %s.", table.place(), some_of(passed_over))
