"""Finds the label files that lie with the photos, and tells whether they or the folders give the labels."""

import re
from pathlib import Path

from torchcorn.errors import InputError
from torchcorn.packing.entries import Entry
from torchcorn.packing.label_files.label_columns import (
    LABEL_HEADING,
    LabelOptions,
    headed,
    possible_label_columns,
    sample_column,
)
from torchcorn.packing.label_files.label_table import Table, read_tables
from torchcorn.packing.label_files.photo_index import folded
from torchcorn.packing.label_files.sheets import WORKBOOK_SUFFIXES
from torchcorn.packing.split_folders import split_called
from torchcorn.records.layouts.class_names import class_value
from torchcorn.records.photos import visible_entries
from torchcorn.spelling import option

_LABEL_SUFFIXES = (".csv", ".tsv", ".txt", ".xls", ".ods", *WORKBOOK_SUFFIXES)
_LABEL_NAME = re.compile(r"label|annotation|target|moisture", re.I)
# The first row that `predict` writes, joined by commas.
ANSWER_HEADINGS = re.compile(r"(file|sample,shots)(,(class|confidence|value\d*|low|high|unfamiliar))+")


def label_candidates(root: Path) -> list[Path]:
    """Possible label files at the top of the source, or at the top of one of its splits."""
    splits = [Path(entry) for entry in visible_entries(root) if split_called(entry.name) and entry.is_dir()]
    entries = (entry for folder in (root, *splits) for entry in visible_entries(folder))
    files = (entry for entry in entries if entry.name.lower().endswith(_LABEL_SUFFIXES) and entry.is_file())
    return [Path(file) for file in files if not file.name.startswith("~$")]  # Excel's lock files


def find_tables(
    root: Path, photos: list[Entry], splits: dict[str, str], given: str | Path | None
) -> tuple[list[Table], list[InputError]]:
    """The tables of the given file, or else those that lie with the photos; and why other files could not be read."""
    tables, unreadable = [], []
    for file in [Path(given)] if given else label_candidates(root):
        # A file in a split's folder, or named after that split, is about the photos of that split alone.
        split = splits.get(file.parent.name) if file.parent.parent == root else split_called(file.stem)
        own = [photo for photo in photos if splits and photo.split == split] or photos
        try:
            tables += read_tables(file, [photo.name for photo in own])
        except InputError as error:
            unreadable.append(error)
    if given:
        if not tables:
            raise unreadable[0] if unreadable else names_no_photo(Path(given), photos)
        return tables, []
    tables = [table for table in tables if not _is_aside(table)]
    # A table of folders yields to one of photos, unless it is a sheet of samples with their labels.
    if kept := {table.path for table in tables if table.index.names_photos}:
        kept |= {table.path for table in tables if sample_column(table) is not None and headed(table, LABEL_HEADING)}
    return [table for table in tables if table.path in kept or not kept], unreadable


def names_no_photo(file: Path, photos: list[Entry]) -> InputError:
    return InputError(
        f"{file}: no line holds both a label and the name of a photo, such as {photos[0].name}. "
        "A line may also name a sample, as a10 does for a10_1.jpg and a10_2.jpg, or a folder of shots."
    )


def folders_are_samples(table: Table, photos: list[Entry]) -> bool:
    column = sample_column(table)
    return column is not None and _agree(_beside_folders(table, column, photos))


def sample_tables(tables: list[Table], photos: list[Entry], options: LabelOptions) -> list[Table]:
    """Of tables beside class folders, those that give samples. Folders such as day1 beside labels are no classes."""
    of_samples = [table for table in tables if sample_column(table) is not None or options.group_column]
    for table in tables:
        others = [i for i in range(len(table.rows[0].cells)) if i not in table.name_columns]
        pairs = {pair for i in possible_label_columns(table, options) for pair in _beside_folders(table, i, photos)}
        if not any(cell for cell, _ in pairs) or any(_agree(_beside_folders(table, i, photos)) for i in others):
            continue
        # Tables of image sizes, and lists of the classes with their counts or numbers, hold no other labels.
        measures = any((class_value(cell) or 0) % 1 for cell, _ in pairs)
        differs = headed(table, LABEL_HEADING) and (measures or len(pairs) > len({folder for _, folder in pairs}))
        may_label = (differs or _LABEL_NAME.search(table.path.stem)) if table.index.names_photos else measures
        if may_label or table in of_samples:
            raise InputError(
                f"Both the folders and {table.path} could give the labels. "
                f"Pass {option('labels', table.path)}, or move the file away."
            )
    return of_samples


def _is_aside(table: Table) -> bool:
    """Whether it is a note that mentions a few photos, or a model's answers. `file,value` may well be the lab's."""
    is_list = len(table.rows) > len(table.strays) and 4 * len(table.rows) >= len(table.index.photos)
    is_note = table.path.suffix.lower() == ".txt" and not (is_list or split_called(table.path.stem))
    return is_note or (len(table.header.cells) > 2 and bool(ANSWER_HEADINGS.fullmatch(",".join(table.header.cells))))


def _beside_folders(table: Table, column: int, photos: list[Entry]) -> list[tuple[str, str]]:
    """A column's cells, each with the class folder of its row's photos."""
    folders = {photo.name: photo.class_name for photo in photos}
    pairs = []
    for row in table.rows:
        keys = table.index.find(table.names[row.line][0])  # 1.jpg may be in every class
        fits = [(row.cell(column), folders[table.index.photos[key][0]]) for key in keys]
        pairs.append(max(fits, key=lambda pair: _agree([pair])))
    return pairs


def _agree(pairs: list[tuple[str, str]]) -> bool:
    def meaning(name: str) -> str | float:
        return folded(name) if (value := class_value(name)) is None else value

    return 2 * sum(meaning(cell) == meaning(folder) for cell, folder in pairs) > len(pairs)
