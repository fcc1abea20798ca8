"""Photo folders: one for each class, or flat with a label file; either kind may come already split."""

import logging
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torchcorn.errors import InputError, some_of
from torchcorn.packing.classes import portable_name
from torchcorn.packing.entries import SPLIT_SPELLINGS, Entry, Source, refuse_or_skip
from torchcorn.packing.label_columns import LabelOptions, has_label_heading, possible_label_columns, sample_column
from torchcorn.packing.label_file import label_photos, tables_in
from torchcorn.packing.label_table import Table
from torchcorn.packing.photo_index import folded
from torchcorn.packing.sheets import WORKBOOK_SUFFIXES
from torchcorn.records.layouts.class_names import all_numbers, class_value, order_classes
from torchcorn.records.layouts.manifest import read_manifest
from torchcorn.records.photos import photo_files, visible_entries
from torchcorn.spelling import option

log = logging.getLogger(__name__)

_LABEL_SUFFIXES = (".csv", ".tsv", ".txt", ".xls", ".ods", *WORKBOOK_SUFFIXES)
_LABEL_NAME = re.compile(r"label|annotation|target|moisture", re.I)
_SPLIT_WORDS = {**SPLIT_SPELLINGS, "dev": "validation", **dict.fromkeys(("eval", "evaluation", "holdout"), "test")}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_WORDS)})(?:data)?(?:set|images|imgs)?s?(?![a-z])")
_FOLD = re.compile(r"(fold|split|part|partition)[ _-]?\d+", re.I)


def read_folder(root: Path, out: Path, options: LabelOptions, skip_bad: bool) -> Source:
    photos = named_photos(root)
    if not photos:
        hint = " It holds CIFAR-10's Python version; give the binary version, or the name cifar10."
        raise InputError(f"{root} holds no photos, IDX files or CIFAR-10 binary files.{hint * _holds_pickles(root)}")
    if out.resolve() == root.resolve():
        raise InputError(f"Records in {root} would hide its photos from `train`. Pack into another folder.")
    paths = [name.split("/")[:-1] for name in photos]
    depth, splits = _split_folders(paths)
    entries = []
    for (name, photo), folders in zip(photos.items(), paths, strict=True):
        split = splits.get(folders.pop(depth)) if splits and folders else None
        entries.append(Entry(name, photo, folders[0] if folders and (split or not splits) else "", split or "train"))

    in_classes = [entry for entry in entries if entry.class_name]
    loose = [entry for entry in entries if not entry.class_name]
    mostly_loose = len(loose) > len(in_classes) and not splits
    filled = {entry.class_name for entry in in_classes}
    has_classes = not (options.file or mostly_loose) and len(filled) > 1
    tables, unreadable = _tables(root, entries, splits, options.file)
    may_be_samples = not all_numbers(filled) and all(re.search(r"\d", name) for name in filled)
    if unreadable and not tables and (not has_classes or may_be_samples):
        raise InputError(f"{unreadable[0]}{' If it holds no labels, move it away.' * has_classes}")
    if tables and (not has_classes or any(_folders_are_samples(table, entries) for table in tables)):
        return replace(label_photos(tables, entries, options, skip_bad), split_depth=depth if splits else None)
    tables = _tables_of_samples(tables, entries, options)
    given = {
        "label_column": options.column,
        "decimal": options.decimal,
        "group_column": None if tables else options.group_column,
    }
    for name, value in given.items():
        if value is not None:
            raise InputError(f"{option(name, value)} describes a label file. Pass that as {option('labels', 'FILE')}.")
    if not in_classes:
        raise InputError(_why_no_labels(root))

    if mostly_loose:
        refuse_or_skip("Photos in no class folder", [str(entry.image) for entry in loose], skip_bad)
    elif loose:
        log.warning("Left out, since they are in no class folder: %s.", some_of([entry.name for entry in loose]))
    if len(filled) > 1 and all(map(_FOLD.fullmatch, filled)) and all(name.count("/") > 1 for name in photos):
        raise InputError(
            f"The folders {some_of(sorted(filled))} in {root} look like splits, not classes. "
            "Rename them train and test, or merge them, so that the class folders come first."
        )
    parents = [top for top in _subfolders(root, out) if portable_name(top.name) in splits and not depth] or [root]
    empty = [
        str(folder) for top in parents for folder in _subfolders(top, out) if portable_name(folder.name) not in filled
    ]
    refuse_or_skip("Class folders without photos", empty, skip_bad)
    if tables:
        in_classes = label_photos(tables, in_classes, options, skip_bad, keep_classes=True).entries
    return Source(
        in_classes, order_classes(entry.class_name for entry in in_classes), split_depth=depth if splits else None
    )


def samples_in_sheets(folders: Iterable[Path]) -> dict[Path, str]:
    """The samples that sheets in these folders give their photos. The sheets need hold no labels."""
    samples = {}
    for root in folders:
        photos = named_photos(root)
        tables, _ = _tables(root, [Entry(name, path, "", "train") for name, path in photos.items()], {}, None)
        for table in tables:
            if (column := sample_column(table)) is not None:
                rows = ((key, row.cell(column)) for row in table.rows for key in table.keys(row))
                samples |= {photos[name]: cell for key, cell in rows for name in table.index.photos[key] if cell}
    return samples


def named_photos(root: Path) -> dict[str, Path]:
    """The photos below `root`, by their relative paths."""
    start = len(str(root / "x")) - 1
    photos: dict[str, Path] = {}
    for path in photo_files(root):
        name = portable_name(str(path)[start:].replace(os.sep, "/"))
        if photos.setdefault(name, path) is not path:
            raise InputError(f"{path} and another file differ only in how their accents are encoded. Rename one.")
    return photos


def label_candidates(root: Path) -> list[Path]:
    """Possible label files at the top of the source, or at the top of one of its splits."""
    splits = [Path(entry) for entry in visible_entries(root) if _split_of(entry.name) and entry.is_dir()]
    return [file for folder in (root, *splits) for file in _files_ending(folder, _LABEL_SUFFIXES)]


def _tables(
    root: Path, photos: list[Entry], splits: dict[str, str], given: Path | None
) -> tuple[list[Table], list[InputError]]:
    """The tables of the given file, or else those that lie with the photos; and why other files could not be read."""
    if given:
        if tables := tables_in(root, given, photos, splits):
            return tables, []
        raise InputError(f"{given}: no line holds both a label and the name of a photo or sample, as in a.jpg,11.8")

    def is_a_note(table: Table) -> bool:
        is_list = len(table.rows) > len(table.strays) and 4 * len(table.rows) >= len(table.index.photos)
        return table.path.suffix.lower() == ".txt" and not (is_list or _split_of(table.path.stem))

    tables, unreadable = [], []
    for file in label_candidates(root):
        try:
            tables += [table for table in tables_in(root, file, photos, splits) if not is_a_note(table)]
        except InputError as error:
            unreadable.append(error)
    of_photos = {table.path for table in tables if table.index.names_photos}
    return [table for table in tables if table.path in of_photos or not of_photos], unreadable


def _repeats_folders(table: Table, column: int, classes: dict[str, str]) -> bool:
    """Whether most cells of a column say what their photos' top folder does."""

    def meaning(name: str) -> str | float:
        return folded(name) if (value := class_value(name)) is None else value

    keys = (table.index.find(table.names(row)[0]) for row in table.rows)
    folders = ({meaning(classes[table.index.photos[key][0]]) for key in own} for own in keys)
    return 2 * sum(meaning(row.cell(column)) in own for row, own in zip(table.rows, folders, strict=True)) > len(
        table.rows
    )


def _folders_are_samples(table: Table, photos: list[Entry]) -> bool:
    column = sample_column(table)
    return column is not None and _repeats_folders(table, column, {photo.name: photo.class_name for photo in photos})


def _tables_of_samples(tables: list[Table], photos: list[Entry], options: LabelOptions) -> list[Table]:
    """Of tables beside class folders, those that give samples. Folders such as day1 beside labels are no classes."""
    classes = {photo.name: photo.class_name for photo in photos}
    of_samples = [table for table in tables if sample_column(table) is not None or options.group_column]
    for table in tables:
        columns = possible_label_columns(table, options)
        if table.index.names_photos:
            may_label = bool(_LABEL_NAME.search(table.path.stem)) or has_label_heading(table)
        else:  # A list of the classes holds names or counts, and no measurements.
            may_label = any((class_value(row.cell(i)) or 0) % 1 for row in table.rows for i in columns)
        others = set(range(len(table.rows[0].cells))) - set(table.name_columns)
        if (
            columns
            and (may_label or table in of_samples)
            and not any(_repeats_folders(table, i, classes) for i in others)
        ):
            raise InputError(
                f"Both the folders and {table.path} could give the labels. "
                f"Pass {option('labels', table.path)}, or move the file away."
            )
    return of_samples


def _files_ending(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    entries = (entry for entry in visible_entries(folder) if entry.name.lower().endswith(suffixes))
    return [Path(entry) for entry in entries if entry.is_file() and not entry.name.startswith("~$")]


def _subfolders(folder: Path, out: Path) -> list[Path]:
    """Folders that may be classes, which those that we write records to are not."""
    folders = [Path(entry) for entry in visible_entries(folder) if entry.is_dir()]
    ours = [path for path in folders if out.resolve().is_relative_to(path.resolve()) or read_manifest(path)]
    return [path for path in folders if path not in ours]


def _split_of(folder: str) -> str | None:
    """The split that a name speaks of, as test, training_set, seg_train, TestData and val2017 do."""
    words = {_SPLIT_WORDS[word] for word in _SPLIT_WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder).lower())}
    return words.pop() if len(words) == 1 else None


def _split_folders(paths: list[list[str]]) -> tuple[int, dict[str, str]]:
    """How deep the split folders lie, above the classes or inside each, and the split that each holds."""

    def among(names: set[str]) -> tuple[dict[str, str], bool]:
        splits = {name: split for name in names if (split := _split_of(name))}
        return splits, "train" in splits.values() and len(set(splits.values())) > 1

    tops, parents = {path[0] for path in paths if path}, {path[0] for path in paths if len(path) > 1}
    plain = {name for name in tops if name.lower() in SPLIT_SPELLINGS}
    # Beside other folders, train may be a class. So may freight_train and test_tube, unless they hold folders.
    splits, has_both = among(tops)
    if splits and len(splits) == len(tops) and (has_both or plain == tops or (len(tops) == 1 and parents)):
        return 0, splits
    splits, has_both = among(plain | parents)
    if has_both:
        return 0, splits
    inner = {path[1] if len(path) > 1 else "" for path in paths}
    splits, has_both = among(inner)
    return (1, splits) if has_both and len(splits) == len(inner) else (0, {})


def _holds_pickles(root: Path) -> bool:
    return any((root / place / "data_batch_1").is_file() for place in (".", "cifar-10-batches-py"))


def _why_no_labels(root: Path) -> str:
    problem = f"{root} has photos, but no class folders and no label file that names them."
    if tables := label_candidates(root):
        return f"{problem} If {tables[0].name} is meant as one, {option('labels', tables[0])} shows what is wrong."
    return (
        f"{problem} Sort them into one folder for each class, "
        f"or pass a sheet of file names and labels as {option('labels', 'FILE')}."
    )
