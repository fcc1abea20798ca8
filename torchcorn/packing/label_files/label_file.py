"""Gives photos their labels and samples from a lab's spreadsheet, or from `name label` lines."""

import logging
import re
from collections.abc import Iterator, Sequence

from torchcorn.errors import InputError, some_of
from torchcorn.packing.entries import SPLIT_SPELLINGS, Entry, Source, refuse_or_skip
from torchcorn.packing.label_files import label_columns as columns
from torchcorn.packing.label_files.label_columns import LabelOptions
from torchcorn.packing.label_files.label_table import Table
from torchcorn.packing.label_files.label_values import class_names
from torchcorn.packing.label_files.photo_index import PHOTO_SUFFIX, folded
from torchcorn.packing.split_folders import split_called
from torchcorn.records.layouts.class_names import order_classes
from torchcorn.spelling import option

log = logging.getLogger(__name__)

_SAVE_AS_UTF8 = "is not UTF-8 text. Save the file as CSV UTF-8."


def label_photos(
    tables: list[Table], photos: Sequence[Entry], options: LabelOptions, skip_bad: bool, keep_classes: bool = False
) -> Source:
    """The photos as the tables describe them. With `keep_classes`, the tables give only their samples and lots."""
    if all(table.sheet for table in tables):  # There may be a sheet for each month, and others of weights.
        tables = [table for table in tables if columns.has_label_column(table, options)] or tables
    files = list(dict.fromkeys(table.path for table in tables))
    splits = [split_called(table.sheet) or split_called(table.path.stem) or "" for table in tables]
    is_one_each = len(tables) > 1 and all(splits) and len(set(splits)) == len(splits)
    if not is_one_each and len({file.parent for file in files}) < len(files):
        choice = option("labels", "FILE")
        raise InputError(f"Several files could hold the labels: {some_of(files)}. Choose with {choice}.")
    labels = [None if keep_classes else columns.label_column(table, options) for table in tables]
    headings = ["" if i is None else table.header.cell(i) for table, i in zip(tables, labels, strict=True)]
    choose_sheet = f"Choose a sheet with {option('label_column', f'{tables[0].sheet}!{headings[0] or 2}')}."
    if len(files) == 1 and len(set(map(folded, headings))) > 1:
        raise InputError(f"{files[0]}: which of {some_of(headings)} holds the labels? {choose_sheet}")

    by_name = {photo.name: photo for photo in photos}
    described: dict[str, tuple[Entry, str]] = {}
    problems: list[str] = []
    mentioned: set[str] = set()
    spellings: dict[str, str] = {}  # S1 and s1 are one sample
    for table, column, split in zip(tables, labels, splits, strict=True):
        problems += _check_rows(table)
        for line, names, facts in _read_rows(table, column, options, spellings):
            mentioned.update(names)
            if isinstance(facts, str):
                problems.append(facts)
                continue
            for name in names:
                entry = by_name[name]._replace(**({"split": split} if is_one_each else {}) | facts)  # type: ignore[arg-type]
                first, place = described.setdefault(name, (entry, table.place(line)))
                if first != entry:
                    way = choose_sheet if len(files) < len(tables) else "Keep one; of replicates, give the mean."
                    second = table.place(line).removeprefix(f"{files[0]}, ")
                    raise InputError(f"{place} and {second} disagree about {name}. {way}")
    problems += [f"{photo.image}: not in {some_of(files)}" for photo in photos if photo.name not in mentioned]
    refuse_or_skip("Photos and labels that do not pair up", problems, skip_bad)
    entries = [described[photo.name][0] for photo in photos if photo.name in described]
    classes = order_classes(entry.class_name for entry in entries)
    unit = "" if labels[0] is None else tables[0].units.cell(labels[0]).strip("()[]")
    quantity = f"{headings[0]} ({unit})" if unit not in headings[0] else headings[0]
    return Source(entries, classes, from_label_file=not keep_classes, quantity=quantity or None)


def _read_rows(
    table: Table, column: int | None, options: LabelOptions, spellings: dict[str, str]
) -> Iterator[tuple[int, list[str], dict[str, str] | str]]:
    """Each row's line, its photos, and the fields of `Entry` that it gives them or else what is wrong with it."""
    labels: dict[int, str] = {}
    if column is not None:
        log.info("Labels come from %s, column %s.", table.place(), table.header.cell(column) or column + 1)
        labels = class_names(table, column, options.decimal)
    sample, splits = columns.sample_column(table), columns.split_column(table)
    groups = {"sample": None if sample in (column, *table.name_columns) else sample}
    groups["lot"] = columns.lot_column(table, options)
    if groups["lot"] is None and (lots := columns.headed(table, columns.LOT_HEADING)):
        choice = option("group_column", table.header.cell(lots[0]))
        log.info("Samples of one lot are taken as independent. For a score on unseen lots, pass %s.", choice)
    for row in table.rows:
        if garbled := [row.cell(i) for i in (column, *groups.values()) if i is not None and "\ufffd" in row.cell(i)]:
            raise InputError(f"{table.place(row.line)}: {garbled[0]} {_SAVE_AS_UTF8}")
        keys = table.keys(row)
        is_sample = len(keys) > 1 or not table.index.names_photos or sample in table.name_columns
        facts = {"sample": keys[0]} if is_sample else {}
        for field, cell in ((field, row.cell(i)) for field, i in groups.items() if i is not None):
            facts[field] = spellings.setdefault(folded(cell), str(cell))
        if splits is not None:
            facts["split"] = SPLIT_SPELLINGS[row.cell(splits).lower()]
        fault = next((f"no {field}" for field, cell in facts.items() if not cell), None)
        if row.line in labels:
            facts["class_name"] = labels[row.line]
        elif column is not None:
            formula = " (if it is a formula, open the file in Excel and save it)" * bool(table.sheet)
            fault = f"{row.cell(column)} is not a number or label" if row.cell(column) else f"no label{formula}"
        names = [name for key in keys for name in table.index.photos[key]]
        yield row.line, names, f"{table.place(row.line)} ({keys[0]}): {fault}" if fault else facts


def _check_rows(table: Table) -> list[str]:
    """Refuse a table that may be misread, and return the rows whose photos are missing."""
    main = table.name_columns[0]
    if table.rival is not None:
        raise InputError(
            f"{table.place(table.rows[0].line)}: columns {main + 1} and {table.rival + 1} could both name the photos. "
            "Put the heading `file` above the one that does, and no other."
        )
    if table.header.cells and table.delimiter == ",":
        headings = max(i + 1 for i, cell in enumerate(table.header.cells) if cell)
        for row in table.rows:
            if any(re.fullmatch(r"\d+\s*%?", cell) for cell in row.cells[headings:]):
                raise InputError(
                    f"{table.place(row.line)} has more cells than there are headings, as when a decimal comma splits "
                    "a number. Give every column a heading, or save the file with semicolons."
                )
    problems, passed_over = [], []
    for line, name in ((row.line, row.cell(main)) for row in table.strays):
        if "\ufffd" in name:
            problems.append(f"{table.place(line)}: {name} {_SAVE_AS_UTF8}")
        elif PHOTO_SUFFIX.search(name):
            problems.append(f"{table.place(line)}: there is no photo {name}")
        else:
            passed_over.append(f"{line} ({name})")
    if passed_over:
        log.warning("%s: these rows name no photo, and were passed over: %s.", table.place(), some_of(passed_over))
    return problems
