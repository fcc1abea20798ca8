"""Puts a set of files into the output folder together, replacing an earlier pack's and nothing else."""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from torchcorn.atomic import PARTIAL_SUFFIX, naming_failed_writes
from torchcorn.errors import InputError, some_of
from torchcorn.records.layouts.manifest import MANIFEST_NAME, names_file, origins_file, read_manifest

log = logging.getLogger(__name__)

_LOCK_NAME = "lock"


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. Its files reach `out` if the block succeeds. Its parent is scratch space."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder for the records.")
    real = out.resolve()
    work = real / f".pack{PARTIAL_SUFFIX}" if real.exists() else real.with_name(f".{real.name}{PARTIAL_SUFFIX}")
    with naming_failed_writes(out, work), _staged_in(work, real) as folder:
        yield folder


@contextmanager
def _staged_in(work: Path, out: Path) -> Iterator[Path]:
    work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work / _LOCK_NAME)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is packing into {out}. Wait for it, or choose another folder.") from None
    new, old = work / "new", work / "old"
    try:
        _clear(work)  # of what a killed pack left
        new.mkdir()
        old.mkdir()
        yield new
        for path in new.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if out.exists():
            _swap(new, out, old)
        else:
            new.rename(out)
    finally:
        _clear(work)
        lock.release()
        with suppress(OSError):  # the next pack may have moved in already
            (work / _LOCK_NAME).unlink(missing_ok=True)
            work.rmdir()


def check_free(out: Path, names: Iterable[str]) -> list[str]:
    """Refuse to write `names` over files that no pack wrote. Returns the files of the earlier pack."""
    manifest = read_manifest(out)
    splits = manifest.splits.items() if manifest else ()
    earlier = [name for split, content in splits for name in (*content.files, names_file(split), origins_file(split))]
    ours = {*earlier, MANIFEST_NAME} if manifest else set()
    if taken := [name for name in names if name not in ours and os.path.lexists(out / name)]:
        raise InputError(f"{out} already holds {some_of(taken)}, which pack did not write. Choose another folder.")
    return [name for name in earlier if (out / name).is_file()]


def _clear(work: Path) -> None:
    for path in work.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif path.name != _LOCK_NAME:
            with suppress(OSError):
                path.unlink()


def _swap(new: Path, out: Path, old: Path) -> None:
    """Old records leave before the manifest changes and new ones come after, so two packs are never mixed."""
    names = sorted(path.name for path in new.iterdir())
    earlier = check_free(out, names)
    with ExitStack() as undo:
        for name in earlier:
            (out / name).replace(old / name)
            undo.callback((old / name).replace, out / name)
        if (out / MANIFEST_NAME).exists():
            shutil.copyfile(out / MANIFEST_NAME, old / MANIFEST_NAME)
            undo.callback((old / MANIFEST_NAME).replace, out / MANIFEST_NAME)
        else:
            undo.callback((out / MANIFEST_NAME).unlink, missing_ok=True)
        (new / MANIFEST_NAME).replace(out / MANIFEST_NAME)
        for name in names:
            if name != MANIFEST_NAME:
                (new / name).replace(out / name)
                undo.callback((out / name).unlink)
        undo.pop_all()
    if earlier and (indexes := sorted(path.name for path in out.glob("*.index"))):
        log.warning("%s may describe the earlier records. Run `torchcorn index` again.", some_of(indexes))
