"""From whatever names a TensorFlow checkpoint to its prefix, and the `checkpoint` file that names the newest."""

import glob
import logging
import os
import re
from pathlib import Path, PureWindowsPath

from google.protobuf import text_encoding

from torchcorn.errors import InputError, some_of
from torchcorn.tf_files.bundle import part_of
from torchcorn.tf_files.single_file import SHARD_ENDING, is_table, table_files

logger = logging.getLogger(__name__)

STATE_FILE = "checkpoint"
_ENDING = re.compile(r"\.(index|meta|data(-\d+-of-\d+)?)$")
_NEWEST = re.compile(r'^\s*model_checkpoint_path\s*:\s*"(.*)"\s*$', re.MULTILINE)


def find_prefix(source: str | os.PathLike[str]) -> Path:
    """Take a folder, its `checkpoint` file, a prefix, or any file of a checkpoint."""
    path = Path(source).absolute()
    if _exists(path):
        return path
    if path.is_dir() or (path.name == STATE_FILE and path.is_file()):
        return _newest_in(path if path.is_dir() else path.parent)
    if not _exists(prefix := _prefix_of(path)):
        raise _no_index(prefix)
    return prefix


def names_checkpoint(path: Path) -> bool:
    """Whether this is a checkpoint's prefix or one of its files. A .meta file that stands alone is not."""
    if path.is_dir():
        return _exists(path)
    if path.suffix == ".meta":
        return _exists(prefix := _prefix_of(path)) or any(path.parent.glob(f"{glob.escape(prefix.name)}.data-*"))
    return path.name == STATE_FILE or _ENDING.search(path.name) is not None or _exists(_prefix_of(path))


def holds_checkpoints(folder: Path) -> bool:
    return bool(_prefixes_in(folder))


def _exists(prefix: Path) -> bool:
    return bool(prefix.name) and (part_of(prefix, ".index").is_file() or bool(table_files(prefix)))


def _prefix_of(path: Path) -> Path:
    return path.parent / (_ENDING.sub("", path.name) if _ENDING.search(path.name) else SHARD_ENDING.sub("", path.name))


def _prefixes_in(folder: Path) -> list[Path]:
    paths = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted({_prefix_of(path) for path in paths if path.suffix == ".index" or is_table(path)})


def state_text(prefix: Path) -> str:
    """The `checkpoint` file for this prefix. The name is relative, so the folder can move."""
    name = text_encoding.CEscape(prefix.name.encode(), as_utf8=False)
    return f'model_checkpoint_path: "{name}"\nall_model_checkpoint_paths: "{name}"\n'


def step_in_name(prefix: Path) -> int | None:
    match = re.search(r"-([0-9]{1,9})$", prefix.name)
    return int(match[1]) if match else None


def _newest_in(folder: Path) -> Path:
    prefixes = _prefixes_in(folder)
    named = _named_newest(folder)
    if named in prefixes:
        return folder / named.name
    if not prefixes:
        parts = [_prefix_of(path) for pattern in ("*.meta", "*.data-*") for path in sorted(folder.glob(pattern))]
        if remnant := named or next(iter(parts + sorted(folder.glob("*.ckpt*"))), None):
            raise _no_index(remnant)
        inner = sorted(path.parent for path in folder.glob("*/*.index"))
        hint = f" Did you mean {inner[0]}?" if inner else ""
        raise InputError(f"{folder} holds no TensorFlow checkpoint, SavedModel, frozen graph or Keras file.{hint}")
    stems = {prefix.name.rpartition("-")[0] if step_in_name(prefix) is not None else prefix.name for prefix in prefixes}
    if len(stems) > 1:
        names = some_of([prefix.name for prefix in prefixes])
        raise InputError(f"{folder} holds several checkpoints, and nothing says which is newest. Name one: {names}.")
    newest = max(prefixes, key=lambda prefix: step_in_name(prefix) or 0)
    if named is not None:
        logger.warning("%s names %s, which is not there. Taking %s.", folder / STATE_FILE, named.name, newest.name)
    return newest


def _named_newest(folder: Path) -> Path | None:
    """Only the file's name counts: the path before it is often from another machine."""
    state = folder / STATE_FILE
    if not state.is_file():
        return None
    with state.open(encoding="utf-8-sig", errors="replace") as file:
        match = _NEWEST.search(file.read(2**16))
    try:
        name = PureWindowsPath(text_encoding.CUnescape(match[1]).decode()).name if match else ""
    except UnicodeError:
        return None
    name = re.sub(r"-\?{5}-of-[0-9]{5}$", "", name)  # How a single-file checkpoint's shards are named together.
    return folder / name if name.isprintable() and name else None


def _no_index(prefix: Path) -> InputError:
    siblings = [path for path in prefix.parent.glob("*") if path.name.startswith(prefix.name) and path.is_file()]
    if prefix.is_file():
        hint = " It is a torchcorn model, which needs no import." if prefix.suffix in (".safetensors", ".pt") else ""
        return InputError(f"{prefix} is not part of a TensorFlow 1 checkpoint (.index, .data and .meta files).{hint}")
    if any(_ENDING.fullmatch(path.name.removeprefix(prefix.name)) for path in siblings):
        return InputError(f"{prefix}.index is missing. A checkpoint needs its .index file and every .data file.")
    indexes = [path.stem for path in sorted(siblings) if path.suffix == ".index"]
    hint = f" Beside it are: {some_of(indexes)}." if indexes else ""
    return InputError(f"{prefix} does not exist, and neither does {prefix.name}.index.{hint}")
