"""The description that each export carries."""

import zlib

import msgspec

from torchcorn.exporting.blueprint import Blueprint, Parts
from torchcorn.runs.card import RunInfo

EXPORT_VERSION = 2


class Description(msgspec.Struct, frozen=True, kw_only=True):
    """Stored in each export as torchcorn.json. Version 1 lacks the last two fields, so its own runtime runs it."""

    version: int = EXPORT_VERSION
    classes: tuple[str, ...]
    step: int
    weights: str
    info: RunInfo
    checksum: int | None = None  # Of the parts that `blueprint` describes. Other tools keep a description as they edit.
    blueprint: Blueprint | None = None


def checksum_of(parts: Parts) -> int:
    return zlib.crc32(msgspec.json.encode({name: zlib.crc32(parts[name]) for name in sorted(parts)}))
