"""Photo folders: one for each class, or flat with a label file; either kind may come already split."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from torchcorn.errors import InputError, some_of
from torchcorn.packing.classes import portable_name
from torchcorn.packing.entries import Entry, Source, refuse_or_skip
from torchcorn.packing.label_files import label_search
from torchcorn.packing.label_files.label_columns import LabelOptions, sample_column
from torchcorn.packing.label_files.label_file import label_photos
from torchcorn.packing.split_folders import find_split_folders
from torchcorn.records.layouts.class_names import all_numbers, order_classes
from torchcorn.records.layouts.manifest import read_manifest
from torchcorn.records.photos import photo_files, visible_entries
from torchcorn.spelling import option

log = logging.getLogger(__name__)

_FOLD = re.compile(r"(fold|split|partition)[ _-]?\d+", re.I)


def read_folder(root: Path, out: Path, options: LabelOptions, skip_bad: bool) -> Source:
    photos = named_photos(root)
    if not photos:
        raise InputError(f"{root} holds no photos, IDX files or files of CIFAR-10's binary version.")
    if out.resolve() == root.resolve():
        raise InputError(f"Records in {root} would hide its photos from `train`. Pack into another folder.")
    paths = [name.split("/")[:-1] for name in photos]
    depth, splits = find_split_folders(paths)
    entries = []
    for (name, photo), folders in zip(photos.items(), paths, strict=True):
        split = splits.get(folders.pop(depth)) if splits and folders else None
        entries.append(Entry(name, photo, folders[0] if folders and (split or not splits) else "", split or "train"))

    classes = {entry.class_name for entry in entries} - {""}
    mostly_loose = not splits and 2 * sum(not entry.class_name for entry in entries) > len(entries)
    has_classes = len(classes) > 1 and not mostly_loose and not options.file
    tables, unreadable = label_search.find_tables(root, entries, splits, options.file)
    may_be_samples = not all_numbers(classes) and all(re.search(r"\d", name) for name in classes)
    if unreadable and not tables and (not has_classes or may_be_samples):
        raise InputError(f"{unreadable[0]}{' If it holds no labels, move it away.' * has_classes}")

    if tables and (not has_classes or any(label_search.folders_are_samples(table, entries) for table in tables)):
        source = label_photos(tables, entries, options, skip_bad)
    else:
        tables = label_search.sample_tables(tables, entries, options)
        _refuse_label_options(options, has_samples=bool(tables))
        entries = _in_class_folders(root, entries, mostly_loose, skip_bad)
        parents = [top for top in _subfolders(root) if portable_name(top.name) in splits and not depth] or [root]
        others = (folder for top in parents for folder in _subfolders(top) if portable_name(folder.name) not in classes)
        empty = [str(folder) for folder in others if not _is_ours(folder, out)]
        refuse_or_skip("Class folders without photos", empty, skip_bad)
        source = Source(entries, order_classes(classes))
        if tables:
            source = label_photos(tables, entries, options, skip_bad, keep_classes=True)
    return replace(source, split_depth=depth if splits else None)


def _refuse_label_options(options: LabelOptions, has_samples: bool) -> None:
    group_column = None if has_samples else options.group_column
    for name, value in (("label_column", options.column), ("decimal", options.decimal), ("group_column", group_column)):
        if value is not None:
            raise InputError(f"{option(name, value)} describes a label file. Pass that as {option('labels', 'FILE')}.")


def _in_class_folders(root: Path, entries: list[Entry], mostly_loose: bool, skip_bad: bool) -> list[Entry]:
    kept, loose = [entry for entry in entries if entry.class_name], [entry for entry in entries if not entry.class_name]
    if not kept and (files := label_search.label_candidates(root)):
        problem = label_search.names_no_photo(min(files, key=lambda file: file.suffix == ".txt"), entries)
        raise InputError(f"{root} has no class folders and no label file that names its photos. {problem}")
    if not kept:
        raise InputError(
            f"{root} has photos, but no class folders and no label file. Sort them into one folder for each class, "
            f"or pass a sheet of file names and labels as {option('labels', 'FILE')}."
        )
    classes = sorted({entry.class_name for entry in kept})
    if len(classes) > 1 and all(map(_FOLD.fullmatch, classes)) and all(entry.name.count("/") > 1 for entry in kept):
        raise InputError(
            f"The folders {some_of(classes)} in {root} look like splits, not classes. "
            "Rename them train and test, or merge them, so that the class folders come first."
        )
    if mostly_loose:
        refuse_or_skip("Photos in no class folder", [str(entry.image) for entry in loose], skip_bad)
    elif loose:
        log.warning("Left out, since they are in no class folder: %s.", some_of([entry.name for entry in loose]))
    return kept


def samples_in_sheets(root: Path, given: Path | None = None) -> dict[Path, str]:
    """The samples that `given`, or else sheets in this folder, give its photos. A sheet need hold no labels."""
    photos = named_photos(root)
    samples: dict[Path, str] = {}
    entries = [Entry(name, path, "", "train") for name, path in photos.items()]
    for table in label_search.find_tables(root, entries, {}, given)[0]:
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


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in visible_entries(folder) if entry.is_dir()]


def _is_ours(folder: Path, out: Path) -> bool:
    """Whether records are written to this folder, or were, as by a run within it."""
    packs = (read_manifest(file.parent) for file in folder.rglob("manifest.json"))
    return out.resolve().is_relative_to(folder.resolve()) or any(packs)
