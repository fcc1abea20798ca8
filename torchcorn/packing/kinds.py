"""Tells the kinds of source apart."""

import hashlib
from pathlib import Path

from torchcorn.errors import InputError
from torchcorn.packing.arrays import DOWNLOADS, array_files, download, read_arrays
from torchcorn.packing.entries import Source
from torchcorn.packing.folders import named_photos, read_folder
from torchcorn.packing.label_files.label_columns import LabelOptions
from torchcorn.packing.label_files.label_search import label_candidates
from torchcorn.records.layouts.manifest import MANIFEST_VERSION, read_manifest
from torchcorn.spelling import option


def read_source(source: str | Path, out: Path, labels: LabelOptions, skip_bad: bool) -> Source:
    """List a source's samples. No photo is opened yet."""
    path = Path(source)
    if _is_download(path, out) or (files := array_files(path)):
        if labels != LabelOptions():
            raise InputError(f"{source} has labels of its own; a label file applies to photos only.")
        return download(path.name.lower()) if _is_download(path, out) else read_arrays(files)
    return read_folder(_existing_folder(path), out, labels, skip_bad)


def source_stamp(source: str | Path) -> str:
    """A digest of the names, sizes and times of the files that `pack` would read. It changes when they do."""
    path = Path(source)
    if _is_download(path):
        return hashlib.sha256(f"{MANIFEST_VERSION} {path.name.lower()}".encode()).hexdigest()[:32]
    files = {file.name: file for file in array_files(path)}
    if not files:
        files = named_photos(_existing_folder(path))
        files |= {file.relative_to(path).as_posix(): file for file in label_candidates(path)}
    digest = hashlib.sha256(str(MANIFEST_VERSION).encode())
    for name, file in files.items():
        try:
            status = file.stat()
        except FileNotFoundError:  # a broken link, which packing reports among the other bad files
            status = file.lstat()
        digest.update(repr((name, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:32]


def _is_download(path: Path, out: Path | None = None) -> bool:
    """A folder of the same name comes first, unless it is where the records go, as in `pack mnist mnist`."""
    if str(path).lower() not in DOWNLOADS:
        return False
    return not path.exists() or (path == out and read_manifest(path) is not None and not array_files(path))


def _existing_folder(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder, or one of the names mnist, fashion-mnist and cifar10.")
    if not path.is_dir():
        raise InputError(
            f"{path} is a file. Give the folder of photos: unpack an archive first, "
            f"and pass a label file as {option('labels', 'FILE')}."
        )
    return path
