"""The `.index` files of the `tfrecord` package and DALI: a line of "offset length" for each record."""

import json
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from torchcorn.atomic import atomic_path
from torchcorn.errors import InputError
from torchcorn.records.format.framing import intact_frames
from torchcorn.records.sources.compression import compression_of, open_record_file
from torchcorn.records.sources.locate import Source, find_groups

_PLAIN_SUFFIXES = (".tfrecord", ".tfrecords", ".record", ".records", ".tfrec")
_CHILD = """
import json, sys
sys.modules["torch"] = None  # the package does without it, and starts seconds sooner
from tfrecord.tools.tfrecord2idx import create_index
for records, index in json.load(sys.stdin):
    create_index(records, index)
"""


@dataclass(frozen=True)
class Index:
    records: Path
    index: Path
    count: int


def checked_indexes(source: Source, folder: Path | None) -> list[Index]:
    """Check every file, and say where its index belongs: in `folder`, or else beside it."""
    indexes: dict[Path, Index] = {}
    for group in find_groups(source):
        if group.remote and folder is None:
            raise InputError(f"{group.source} is not on this machine. Pass --out with a folder for its index.")
        for path in group.present():
            if compression := compression_of(path):
                raise InputError(
                    f"{path} is {compression}-compressed, and an index cannot point into that. Inflate it."
                )
            count = 0
            for frames in intact_frames(open_record_file(path)):
                frames.check()
                count += len(frames)
            name = path.stem if path.suffix.lower() in _PLAIN_SUFFIXES else path.name
            target = (folder or path.parent) / f"{name}.index"
            if (other := indexes.setdefault(target, Index(path, target, count))).records != path:
                raise InputError(f"{other.records} and {path} would share {target}. Index them into separate folders.")
    for index in indexes.values():
        _refuse_other_content(index.index)
    return list(indexes.values())


def write_indexes(indexes: Sequence[Index]) -> None:
    """Have the `tfrecord` package write them, in a child process: beside TensorFlow it would crash."""
    try:
        with ExitStack() as publishing:
            partials = [publishing.enter_context(atomic_path(index.index, sweep=False)) for index in indexes]
            jobs = json.dumps([(str(index.records), str(path)) for index, path in zip(indexes, partials, strict=True)])
            child = subprocess.run([sys.executable, "-P", "-c", _CHILD], input=jobs.encode(), capture_output=True)
            if child.returncode:
                raise OSError(child.stderr.decode(errors="replace").strip().rpartition("\n")[2])
            for index, partial in zip(indexes, partials, strict=True):
                if partial.read_bytes().count(b"\n") != index.count:  # the package swallows errors as it writes
                    raise OSError(f"{index.index} came out incomplete")
    except OSError as error:
        raise InputError(f"No index was written ({error}). If the folder is read-only, pass --out.") from error


def _refuse_other_content(target: Path) -> None:
    """A TensorFlow checkpoint has an `.index` file too."""
    if target.is_file():
        with target.open("rb") as file:
            if file.read(4096).translate(None, b"0123456789 \r\n"):
                raise InputError(f"{target} exists and is no record index. Pass --out with another folder.")
