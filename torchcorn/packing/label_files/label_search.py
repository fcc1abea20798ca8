"""Finds the label files that lie with the photos, and tells whether they or the folders give the labels."""

import re
from pathlib import Path

from torchcorn.errors import InputError
from torchcorn.packing.entries import Entry
from torchcorn.packing.label_files.label_columns import (
    LabelOptions,
    has_label_heading,
    possible_label_columns,
    sample_column,
)
from torchcorn.packing.label_files.label_file import tables_in
from torchcorn.packing.label_files.label_table import Table
from torchcorn.packing.label_files.photo_index import folded
from torchcorn.packing.label_files.sheets import WORKBOOK_SUFFIXES
from torchcorn.packing.split_folders import split_of_folder
from torchcorn.records.layouts.class_names import class_value
from torchcorn.records.photos import visible_entries
from torchcorn.spelling import option

_LABEL_SUFFIXES = (".csv", ".tsv", ".txt", ".xls", ".ods", *WORKBOOK_SUFFIXES)
_LABEL_NAME = re.compile(r"label|annotation|target|moisture", re.I)
# The first row that `predict` writes, joined by commas.
ANSWER_HEADINGS = re.compile(r"(file|sample,shots)(,(class|confidence|value\d*|low|high|unfamiliar))+")


def label_candidates(root: Path) -> list[Path]:
    """Possible label files at the top of the source, or at the top of one of its splits."""
    splits = [Path(entry) for entry in visible_entries(root) if split_of_folder(entry.name) and entry.is_dir()]
    entries = (entry for folder in (root, *splits) for entry in visible_entries(folder))
    files = (entry for entry in entries if entry.name.lower().endswith(_LABEL_SUFFIXES) and entry.is_file())
    return [Path(file) for file in files if not file.name.startswith("~$")]  # Excel's lock files


def find_tables(
    root: Path, photos: list[Entry], splits: dict[str, str], given: Path | None
) -> tuple[list[Table], list[InputError]]:
    """The tables of the given file, or else those that lie with the photos; and why other files could not be read."""
    if given:
        if tables := tables_in(root, given, photos, splits):
            return tables, []
        raise InputError(f"{given}: no line holds both a label and the name of a photo or sample, as in a.jpg,11.8")

    def is_a_note(table: Table) -> bool:
        is_list = len(table.rows) > len(table.strays) and 4 * len(table.rows) >= len(table.index.photos)
        return table.path.suffix.lower() == ".txt" and not (is_list or split_of_folder(table.path.stem))

    def holds_answers(table: Table) -> bool:
        """A model's own. With only two columns, such as file and value, it may as well be the lab's."""
        headings = table.header.cells if table.header else []
        return len(headings) > 2 and bool(ANSWER_HEADINGS.fullmatch(",".join(headings)))

    tables, unreadable = [], []
    for file in label_candidates(root):
        try:
            found = tables_in(root, file, photos, splits)
            tables += [table for table in found if not (is_a_note(table) or holds_answers(table))]
        except InputError as error:
            unreadable.append(error)
    # A table of folders yields to one of photos, unless it is a sheet of samples with their labels.
    kept = {table.path for table in tables if table.index.names_photos}
    kept |= {table.path for table in tables if kept and sample_column(table) is not None and has_label_heading(table)}
    return [table for table in tables if table.path in kept or not kept], unreadable


def folders_are_samples(table: Table, photos: list[Entry]) -> bool:
    column = sample_column(table)
    return column is not None and _agree(_beside_folders(table, column, photos))


def sample_tables(tables: list[Table], photos: list[Entry], options: LabelOptions) -> list[Table]:
    """Of tables beside class folders, those that give samples. Folders such as day1 beside labels are no classes."""
    of_samples = [table for table in tables if sample_column(table) is not None or options.group_column]
    for table in tables:
        others = [i for i in range(len(table.rows[0].cells)) if i not in table.name_columns]
        columns = possible_label_columns(table, options)
        if not columns or any(_agree(_beside_folders(table, i, photos)) for i in others):
            continue
        # Tables of image sizes, and lists of the classes with their counts or numbers, hold no other labels.
        pairs = {pair for i in columns for pair in _beside_folders(table, i, photos)}
        measures = any((class_value(cell) or 0) % 1 for cell, _ in pairs)
        if table.index.names_photos:
            differs = measures or len(pairs) > len({folder for _, folder in pairs})
            may_label = bool(_LABEL_NAME.search(table.path.stem)) or (has_label_heading(table) and differs)
        else:
            may_label = measures
        if may_label or table in of_samples:
            raise InputError(
                f"Both the folders and {table.path} could give the labels. "
                f"Pass {option('labels', table.path)}, or move the file away."
            )
    return of_samples


def _beside_folders(table: Table, column: int, photos: list[Entry]) -> list[tuple[str, str]]:
    """A column's cells, each with the class folder of its row's photos."""
    folders = {photo.name: photo.class_name for photo in photos}
    pairs = []
    for row in table.rows:
        fits = [
            (row.cell(column), folders[table.index.photos[key][0]]) for key in table.index.find(table.names(row)[0])
        ]
        pairs.append(max(fits, key=lambda pair: _agree([pair])))  # 1.jpg may be in every class
    return pairs


def _agree(pairs: list[tuple[str, str]]) -> bool:
    def meaning(name: str) -> str | float:
        return folded(name) if (value := class_value(name)) is None else value

    return 2 * sum(meaning(cell) == meaning(folder) for cell, folder in pairs) > len(pairs)
