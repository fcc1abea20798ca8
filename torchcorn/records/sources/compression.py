"""GZIP and ZLIB files, known by their bytes and inflated to disk so that they too can be read in any order."""

import errno
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from torchcorn.errors import InputError
from torchcorn.records.format.framing import HEADER_BYTES, Damage, RecordFile, is_header, walk
from torchcorn.records.sources.cache import cache_folder, digest, origin_of, refresh

HEAD_BYTES = 4096  # enough to reach the first header of a compressed file
FREE_INFLATED_BYTES = 2**30  # past this size, a file may grow only by the ratio below
MAX_INFLATION_RATIO = 200

_EITHER_FORMAT = zlib.MAX_WBITS | 32
_READ_BYTES = 2**16
_WRITE_BYTES = 2**22


def starts_like_records(head: bytes) -> bool:
    """Whether a file with these first bytes holds records, compressed or not."""
    try:
        return is_header(head) or is_header(zlib.decompressobj(_EITHER_FORMAT).decompress(head, HEADER_BYTES))
    except zlib.error:
        return False


def open_record_file(path: Path, scratch: Path | None = None) -> RecordFile:
    """A compressed file is inflated into the cache, or afresh to `scratch`, where damage is kept to be listed."""
    address, compression, status = origin_of(path), compression_of(path), path.stat()
    if compression is None:
        return RecordFile(address, path.absolute(), status.st_size)

    def inflate(target: Path) -> RecordFile:
        problem = _inflate(path, target)
        cut_short = f"the {compression} data {problem}" if problem else None
        return RecordFile(address, target, target.stat().st_size, compression, cut_short)

    def inflate_whole(target: Path) -> None:
        if (file := inflate(target)).cut_short:
            raise next(found for found in walk(file) if isinstance(found, Damage)).error()

    if scratch is not None:
        return inflate(scratch)
    original = str(path.resolve())
    copy = cache_folder() / "inflated" / digest(original)
    try:
        version = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
        refresh(copy, original, version, inflate_whole)
    except OSError as error:
        advice = "with more room" if error.errno == errno.ENOSPC else "that can be written"
        raise InputError(
            f"{address} cannot be inflated ({error}). Set TORCHCORN_CACHE to a folder {advice}."
        ) from error
    return RecordFile(address, copy, copy.stat().st_size, compression)


def compression_of(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            head = file.read(HEADER_BYTES)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    if len(head) < 2 or is_header(head):  # a record's length may look like either signature
        return None
    if head.startswith(b"\x1f\x8b"):
        return "GZIP"
    return "ZLIB" if head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0 else None


def _inflate(source: Path, target: Path) -> str | None:
    """Write as much as can be inflated, and say what stopped it early."""
    head, written = b"", 0
    with source.open("rb") as compressed, target.open("wb") as inflated:
        try:
            for block in _inflated_blocks(compressed):
                head += block[: HEADER_BYTES - len(head)]
                if len(head) == HEADER_BYTES and not is_header(head):
                    return "holds no records, or its start is damaged"
                written += inflated.write(block)
                if written > max(FREE_INFLATED_BYTES, MAX_INFLATION_RATIO * compressed.tell()):
                    return (
                        f"is over the limit: past {FREE_INFLATED_BYTES >> 30} GiB it may grow at most "
                        f"{MAX_INFLATION_RATIO}-fold. If you trust the file, inflate it yourself"
                    )
        except zlib.error as error:
            return f"is damaged here or earlier ({str(error).rpartition(': ')[2]})"
        except EOFError:
            return "is cut short"
    return None


def _inflated_blocks(file: BinaryIO) -> Iterator[bytes]:
    """Inflate one stream after another, as `cat a.gz b.gz` leaves them."""
    pending = file.read(_READ_BYTES)
    while pending:
        stream = zlib.decompressobj(_EITHER_FORMAT)
        while not stream.eof:
            block = stream.decompress(pending, _WRITE_BYTES)
            if not (block or pending or stream.eof):
                raise EOFError
            yield block
            pending = (stream.unused_data if stream.eof else stream.unconsumed_tail) or file.read(_READ_BYTES)
