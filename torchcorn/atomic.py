"""Publish a file whole or not at all."""

import errno
import glob
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

PARTIAL_SUFFIX = ".partial"
_NAME_LENGTH = 48  # Of the target's name within the partial one, which must stay under 255 bytes.
_WRITE_ERRORS = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


@contextmanager
def atomic_path(target: Path, sweep: bool = True) -> Iterator[Path]:
    """Yield a path beside `target` to write to; on success it is synced and renamed over `target`.

    `sweep` removes what killed writers of `target` left. It lists the folder and keeps a file open, so turn it off
    to write thousands of files at once.
    """
    stem = f".{target.name[:_NAME_LENGTH]}."
    partial = target.with_name(f"{stem}{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    made = [folder for folder in target.parents if not folder.exists()]
    try:
        with naming_failed_writes(target, partial), ExitStack() as stack:
            target.parent.mkdir(parents=True, exist_ok=True)
            if sweep:
                for other in target.parent.glob(f"{glob.escape(stem)}{'?' * 8}{PARTIAL_SUFFIX}"):
                    _remove_if_abandoned(other)
                claim = stack.enter_context(partial.open("xb"))
                with suppress(OSError):  # Where there are no locks, nothing is swept either.
                    _lock(claim)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            if sys.platform == "win32":  # It renames no open file.
                stack.close()
            partial.replace(target)
    except BaseException:
        for remove in (partial.unlink, *(folder.rmdir for folder in made)):
            with suppress(OSError):
                remove()
        raise


@contextmanager
def naming_failed_writes(target: Path, stand_in: Path | None = None) -> Iterator[None]:
    """Name `target` in the error of a full disk, which names nothing, and in any that names our own `stand_in`."""
    try:
        yield
    except OSError as error:
        is_ours = isinstance(error.filename, str) and stand_in and Path(error.filename).is_relative_to(stand_in)
        if is_ours or (error.filename is None and error.errno in _WRITE_ERRORS):
            raise OSError(error.errno, error.strerror, str(target)) from error
        raise


def _remove_if_abandoned(partial: Path) -> None:
    with suppress(OSError):
        with partial.open("rb+") as file:
            _lock(file)
        partial.unlink()


def _lock(file: IO[bytes]) -> None:
    """Held until the file closes or its process dies. Windows needs none, as it removes no open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
