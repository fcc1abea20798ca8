"""The per-user folder that holds downloaded and inflated copies. Any number of processes may share it."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from torchcorn.atomic import PARTIAL_SUFFIX, atomic_path

KEEP_DAYS = 30
_STAMP_SUFFIX = ".stamp"


class _Stamp(msgspec.Struct, frozen=True):
    """Written beside a copy once it is whole. Its modification time is the copy's last use."""

    origin: str
    version: str | None
    size: int


def cache_folder() -> Path:
    """The part of the cache that this format of copies uses. It is not created here."""
    if folder := os.environ.get("TORCHCORN_CACHE"):
        return Path(folder).expanduser().absolute() / "copies-v1"
    from platformdirs import user_cache_path

    return user_cache_path("torchcorn", appauthor=False) / "copies-v1"


def make_cache_folder() -> Path:
    folder = cache_folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # the originals may be private
    return folder


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]


def refresh(copy: Path, origin: str, version: str | None, write: Callable[[Path], None]) -> None:
    """Make `copy` hold this version of `origin`, calling `write` unless it does. No version is never current."""
    origin = origin.encode(errors="backslashreplace").decode()
    if _is_current(copy, origin, version):
        return
    from filelock import FileLock

    _remove_unused(make_cache_folder())
    copy.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(copy.with_name(f".{copy.name}.lock")):
        if _is_current(copy, origin, version):  # another process made it while we waited
            return
        # A folder of its own: what a killed writer left is then found without listing thousands of other copies.
        workshop = copy.with_name(f".{copy.name}{PARTIAL_SUFFIX}")
        shutil.rmtree(workshop, ignore_errors=True)
        with atomic_path(workshop / "copy", sweep=False) as partial:
            write(partial)
        _stamp_path(copy).unlink(missing_ok=True)
        (workshop / "copy").replace(copy)
        workshop.rmdir()
        _stamp_path(copy).write_bytes(msgspec.json.encode(_Stamp(origin, version, copy.stat().st_size)))


def origin_of(path: Path) -> str:
    """The address that a cached copy came from; for any other file, its own path."""
    stamp = _read_stamp(path)
    return stamp.origin if stamp else str(path)


def _stamp_path(copy: Path) -> Path:
    return copy.with_name(f".{copy.name}{_STAMP_SUFFIX}")


def _read_stamp(copy: Path) -> _Stamp | None:
    try:
        return msgspec.json.decode(_stamp_path(copy).read_bytes(), type=_Stamp)
    except (OSError, ValueError):
        return None


def _is_current(copy: Path, origin: str, version: str | None) -> bool:
    if version is None or not copy.is_file() or _read_stamp(copy) != _Stamp(origin, version, copy.stat().st_size):
        return False
    with suppress(OSError):  # a read-only cache still serves
        os.utime(_stamp_path(copy))
    return True


@cache
def _remove_unused(folder: Path) -> None:
    for stamp in folder.rglob(f".*{_STAMP_SUFFIX}"):
        with suppress(OSError):  # another process may be removing it, or have it open
            if time.time() - stamp.stat().st_mtime > KEEP_DAYS * 86_400:
                stamp.with_name(stamp.name[1:].removesuffix(_STAMP_SUFFIX)).unlink(missing_ok=True)
                stamp.unlink()
