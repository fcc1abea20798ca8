"""Photo folders: one for each class, or flat with a label file; either kind may come already split."""

import logging
import os
import re
from pathlib import Path

from torchcorn.errors import InputError, some_of
from torchcorn.packing.classes import order_classes, portable_name
from torchcorn.packing.entries import SPLIT_SPELLINGS, Entry, Source, refuse_or_skip
from torchcorn.packing.label_file import (
    LabelOptions,
    label_photos,
    repeats_folders,
    tables_of_photos,
    tables_of_samples,
)
from torchcorn.records.layouts.manifest import read_manifest
from torchcorn.records.photos import photo_files, visible_entries
from torchcorn.spelling import option

log = logging.getLogger(__name__)

_LABEL_SUFFIXES = (".csv", ".tsv", ".txt")
_LABEL_NAME = re.compile(r"label|annotation|target|moisture", re.I)
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")


def read_folder(root: Path, out: Path, options: LabelOptions, skip_bad: bool) -> Source:
    photos = named_photos(root)
    if not photos:
        hint = " It holds CIFAR-10's Python version; give the binary version, or the name cifar10."
        raise InputError(f"{root} holds no photos, IDX files or CIFAR-10 binary files.{hint * _holds_pickles(root)}")
    if out.resolve() == root.resolve():
        raise InputError(f"Records in {root} would hide its photos from `train`. Pack into another folder.")
    splits = _split_folders({name.partition("/")[0] for name in photos if "/" in name})
    entries = []
    for name, path in photos.items():
        top, _, rest = name.partition("/")
        inside = rest if top in splits else "" if splits else name
        class_name = inside.partition("/")[0] if "/" in inside else ""
        entries.append(Entry(name, path, class_name, splits.get(top, "train")))

    in_classes = [entry for entry in entries if entry.class_name]
    loose = [entry for entry in entries if not entry.class_name]
    mostly_loose = len(loose) > len(in_classes) and not splits
    if options.file:
        label_files = [options.file]
    elif mostly_loose or len({entry.class_name for entry in in_classes}) < 2:
        candidates = label_candidates(root)
        label_files = tables_of_photos(candidates, entries) or tables_of_samples(candidates, entries)
    else:
        label_files = []
        _check_no_other_labels(root, in_classes)
    if label_files:
        labelled = label_photos(root, label_files, entries, options, skip_bad)
        return Source(labelled, order_classes(entry.class_name for entry in labelled), from_label_file=True)
    if options.column or options.decimal:
        given = option("label_column", options.column) if options.column else option("decimal", options.decimal)
        raise InputError(f"{given} describes a label file, and {root} has none. Pass {option('labels', 'FILE')}.")
    if not in_classes:
        raise InputError(_why_no_labels(root))

    if mostly_loose:
        refuse_or_skip("Photos in no class folder", [str(entry.image) for entry in loose], skip_bad)
    elif loose:
        log.warning("Left out, since they are in no class folder: %s.", some_of([entry.name for entry in loose]))
    filled = {entry.class_name for entry in in_classes}
    parents = [root / top for top in splits] or [root]
    empty = [
        str(folder) for top in parents for folder in _subfolders(top, out) if portable_name(folder.name) not in filled
    ]
    refuse_or_skip("Class folders without photos", empty, skip_bad)
    return Source(in_classes, order_classes(filled), in_split_folders=bool(splits))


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
    """Text files at the top of the source, or at the top of one of its splits."""
    splits = [
        Path(entry) for entry in visible_entries(root) if entry.name.lower() in SPLIT_SPELLINGS and entry.is_dir()
    ]
    return [file for folder in (root, *splits) for file in _files_ending(folder, _LABEL_SUFFIXES)]


def _check_no_other_labels(root: Path, photos: list[Entry]) -> None:
    """Folders such as day1 and day2 beside a labels.csv are no classes, and must not be packed as if they were."""
    for file in tables_of_photos([file for file in label_candidates(root) if _LABEL_NAME.search(file.stem)], photos):
        if not repeats_folders(file, photos):
            raise InputError(
                f"Both the folders and {file} could give the labels. "
                f"Pass {option('labels', file)}, or move the file away."
            )


def _files_ending(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    entries = (entry for entry in visible_entries(folder) if entry.name.lower().endswith(suffixes))
    return [Path(entry) for entry in entries if entry.is_file() and not entry.name.startswith("~$")]


def _subfolders(folder: Path, out: Path) -> list[Path]:
    """Folders that may be classes, which those that we write records to are not."""
    folders = [Path(entry) for entry in visible_entries(folder) if entry.is_dir()]
    ours = [path for path in folders if out.resolve().is_relative_to(path.resolve()) or read_manifest(path)]
    return [path for path in folders if path not in ours]


def _split_folders(names: set[str]) -> dict[str, str]:
    """The split that each folder holds. A lone `train` beside `bus` and `car` is a class."""
    splits = {name: SPLIT_SPELLINGS[name.lower()] for name in sorted(names) if name.lower() in SPLIT_SPELLINGS}
    return splits if len(splits) == len(names) or ("train" in splits.values() and len(splits) > 1) else {}


def _holds_pickles(root: Path) -> bool:
    return any((root / place / "data_batch_1").is_file() for place in (".", "cifar-10-batches-py"))


def _why_no_labels(root: Path) -> str:
    problem = f"{root} has photos, but no class folders and no label file that names them."
    if sheets := _files_ending(root, _SPREADSHEET_SUFFIXES):
        return f"{problem} Save {sheets[0].name} as CSV UTF-8."
    if tables := label_candidates(root):
        return f"{problem} If {tables[0].name} is meant as one, {option('labels', tables[0])} shows what is wrong."
    return (
        f"{problem} Sort them into one folder for each class, "
        f"or pass a CSV of file names and labels as {option('labels', 'FILE')}."
    )
