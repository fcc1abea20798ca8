"""The zip file that holds a TorchScript or .pt2 export."""

import io
import zipfile
from collections.abc import Callable
from pathlib import Path

from torchcorn.errors import InputError
from torchcorn.exporting.blueprint import Parts

DESCRIPTION = "extra/torchcorn.json"


def described(saved: io.BytesIO, describe: Callable[[Parts], str]) -> bytes:
    """torch's archive with our description, and without the debugging records, which hold this machine's paths."""
    with zipfile.ZipFile(saved) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        parts = {name: data for name, data in _entries(archive).items() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(written := io.BytesIO(), "w") as archive:
        for name, data in (parts | {DESCRIPTION: describe(parts).encode()}).items():
            archive.writestr(zipfile.ZipInfo(f"{folder}/{name}"), data)
    return written.getvalue()


def read(path: Path) -> tuple[str, Parts]:
    with zipfile.ZipFile(path) as archive:
        description = next(name for name in archive.namelist() if name.partition("/")[2] == DESCRIPTION)
        try:
            parts = _entries(archive)
        except zipfile.BadZipFile as error:  # torch reads damaged weights without complaint.
            raise InputError(f"{path} is damaged ({error}). Export it again.") from error
    return parts.pop(description.partition("/")[2]).decode(), parts


def _entries(archive: zipfile.ZipFile) -> dict[str, bytes]:
    return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
