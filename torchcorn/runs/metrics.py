"""metrics.jsonl, the only log: one JSON object a line, each with `step` and `split`."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from torchcorn.atomic import atomic_path, naming_failed_writes
from torchcorn.errors import InputError

logger = logging.getLogger(__name__)

METRICS_VERSION = 1
Row = dict[str, Any]


class _Versioned(msgspec.Struct):
    version: int


class _Required(msgspec.Struct):
    step: int
    split: str


def read_metrics(path: Path) -> list[Row]:
    """Every whole row. A killed trainer may leave half a line at the end."""
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True) if path.exists() else [], start=1):
        try:
            if (version := msgspec.json.decode(line, type=_Versioned).version) > METRICS_VERSION:
                raise InputError(
                    f"{path} has metrics format {version}, and this torchcorn reads up to {METRICS_VERSION}. "
                    "Upgrade torchcorn."
                )
            msgspec.json.decode(line, type=_Required)
            rows.append(msgspec.json.decode(line))
        except (msgspec.DecodeError, UnicodeDecodeError):
            if line.endswith(b"\n") and line.strip():
                logger.warning("%s, line %d is damaged and was left out.", path, number)
    return rows


class MetricsFile:
    """Appends rows after `kept`, which replace what the file held."""

    def __init__(self, path: Path, kept: Iterable[Row]) -> None:
        with atomic_path(path) as partial:
            partial.write_bytes(msgspec.json.Encoder().encode_lines(list(kept)))
        self._path, self._file = path, path.open("ab")

    def add(self, row: Row) -> None:
        with naming_failed_writes(self._path):
            self._file.write(msgspec.json.encode({**row, "version": METRICS_VERSION}) + b"\n")
            self._file.flush()

    def sync(self) -> None:
        """Call before a checkpoint: a resume never logs those steps again."""
        with naming_failed_writes(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with naming_failed_writes(self._path):
            self._file.close()
