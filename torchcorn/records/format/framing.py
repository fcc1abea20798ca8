"""Where each record of a file lies, and what is wrong where none does.

A record is: length (8 bytes), checksum of the length (4), payload, checksum of the payload (4), all little-endian.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType

import numpy as np
from crc32c import crc32c
from numpy.lib.stride_tricks import sliding_window_view

from torchcorn.errors import InputError
from torchcorn.records.format.checksum import MASK_DELTA, masked_crc32c

HEADER_BYTES = 12
FOOTER_BYTES = 4
MAX_RECORD_BYTES = 2**30
CHECKSUM_MISMATCH = "checksum mismatch"

_HEADER = struct.Struct("<QI")
_CHUNK_RECORDS = 2**14
_CHUNK_BYTES = 2**24
_SEARCH_BYTES = 2**16


@dataclass(frozen=True)
class Damage:
    """A fault in a file. `offset` is where its record starts, counted in inflated bytes if the file is compressed."""

    file: str
    record: int | None
    offset: int | None
    problem: str

    def __str__(self) -> str:
        where = self.file if self.record is None else place(self.file, self.record, self.offset or 0)
        return f"{where}: {self.problem}"

    def error(self) -> InputError:
        return InputError(f"{self}. Run `torchcorn verify` to list all damage.")


@dataclass(frozen=True)
class RecordFile:
    """A file of records. It is read and never mapped: a mapped file that is cut short kills the process."""

    address: str  # what the user calls it
    path: Path  # its uncompressed bytes on this machine
    size: int
    compression: str | None = None
    cut_short: str | None = None  # why inflating stopped early

    def read(self, start: int, length: int) -> bytes:
        """These bytes, or as many as lie before the end."""
        length = min(length, self.size - start)
        try:
            with self.path.open("rb") as stream:
                stream.seek(start)
                data = stream.read(length)
        except FileNotFoundError as error:
            raise self.changed() from error
        if len(data) < length:
            raise self.changed()
        return data

    def changed(self) -> InputError:
        return InputError(
            f"{self.address} was changed or removed after it was opened. Open it again to read it as it is."
        )


@dataclass(frozen=True)
class Frames:
    """Consecutive records of one file. `starts` and `ends` bound their payloads in `data`, from byte `offset` on."""

    file: RecordFile
    offset: int
    data: np.ndarray
    first: int
    starts: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def payload(self, row: int) -> bytes:
        return self.data[self.starts[row] : self.ends[row]].tobytes()

    def parts(self, spans: np.ndarray, rows: np.ndarray | EllipsisType = ...) -> list[memoryview]:
        """The bytes within each payload's span."""
        view = self.data.data
        return [view[start:end] for start, end in (self.starts[:, None] + spans)[rows].tolist()]

    def damage(self, row: int, problem: str) -> Damage:
        return Damage(
            self.file.address, self.first + int(row), self.offset + int(self.starts[row]) - HEADER_BYTES, problem
        )

    def stored_crcs(self) -> np.ndarray:
        """The plain CRC32C that each payload should have."""
        rotated = sliding_window_view(self.data, FOOTER_BYTES)[self.ends].view("<u4")[:, 0] - np.uint32(MASK_DELTA)
        return rotated >> 17 | rotated << 15

    def mismatches(self) -> np.ndarray:
        """The rows whose payload fails its checksum."""
        view = self.data.data
        crcs = [crc32c(view[start:end]) for start, end in zip(self.starts.tolist(), self.ends.tolist(), strict=True)]
        return np.flatnonzero(np.array(crcs, np.uint32) != self.stored_crcs())

    def check(self) -> None:
        for row in self.mismatches():
            raise self.damage(row, CHECKSUM_MISMATCH).error()


def place(file: str, record: int, offset: int) -> str:
    return f"{file}, record {record:,} (byte {offset:,})"


def is_header(data: bytes) -> bool:
    """Whether `data` starts with a length and that length's checksum."""
    return len(data) >= HEADER_BYTES and masked_crc32c(data[:8]) == _HEADER.unpack_from(data)[1]


def intact_frames(file: RecordFile) -> Iterator[Frames]:
    """Like `walk`, but raises at the first fault in the framing."""
    for found in walk(file):
        if isinstance(found, Damage):
            raise found.error()
        yield found


def walk(file: RecordFile, chunk: int = _CHUNK_RECORDS) -> Iterator[Frames | Damage]:
    """Yield the file's records in runs. After a fault in the framing it goes on at the next sound header."""
    position = record = offset = 0
    window = b""
    while position < file.size:
        bounds = _follow_headers(window, position - offset, chunk)
        if len(bounds) > 1:
            edges, data = np.array(bounds, np.int64), np.frombuffer(window, np.uint8)
            yield Frames(file, offset, data, record, edges[:-1] + HEADER_BYTES, edges[1:] - FOOTER_BYTES)
            position, record = offset + bounds[-1], record + len(bounds) - 1
            continue
        head = file.read(position, 64)
        length = _HEADER.unpack_from(head)[0] if is_header(head) else MAX_RECORD_BYTES + 1
        needed = length + HEADER_BYTES + FOOTER_BYTES
        if length <= MAX_RECORD_BYTES and position + needed <= file.size:
            offset, window = position, file.read(position, max(needed, min(_CHUNK_BYTES, chunk * _SEARCH_BYTES)))
            continue
        problem, resume = _diagnose(file, position, head)
        if file.cut_short and resume == file.size:
            break
        yield Damage(file.address, record, position, problem)
        position, record = resume, record + 1
    if file.cut_short:
        yield Damage(file.address, record, position, file.cut_short)


def _follow_headers(window: bytes, position: int, limit: int) -> list[int]:
    """`position`, then the end of each whole record that follows it."""
    bounds = [position]
    size = len(window)
    last_header = size - HEADER_BYTES
    sound: dict[int, int] = {}  # lengths repeat, so each one's checksum is computed once
    for _ in range(limit):
        if position > last_header:
            break
        length, checksum = _HEADER.unpack_from(window, position)
        if sound.get(length) != checksum:
            if length > MAX_RECORD_BYTES or masked_crc32c(window[position : position + 8]) != checksum:
                break
            sound[length] = checksum
        position += length + HEADER_BYTES + FOOTER_BYTES
        if position > size:
            break
        bounds.append(position)
    return bounds


def _diagnose(file: RecordFile, position: int, head: bytes) -> tuple[str, int]:
    """Why no record starts at `position`, and where the next one does."""
    left = file.size - position
    if is_header(head):
        length = _HEADER.unpack_from(head)[0]
        if length > MAX_RECORD_BYTES:
            problem = f"its length, {length:,} bytes, is over the limit of {MAX_RECORD_BYTES >> 30} GiB"
        else:
            problem = f"the file is cut short: the record needs {length + 16:,} bytes and {left:,} are left"
        return problem, min(position + length + HEADER_BYTES + FOOTER_BYTES, file.size)
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the data; fetch that with `git lfs pull`", file.size
    if not any(head[:HEADER_BYTES]):
        problem = "zero bytes where a record should start, as padding or an unfinished copy leaves"
    elif left < HEADER_BYTES:
        problem = "the file is cut short inside a record's header"
    elif position == 0:
        problem = "the length fails its checksum: this is no TFRecord file, or its start is damaged"
    else:
        problem = "the length fails its checksum"
    return problem, _next_header(file, position + 1)


def _next_header(file: RecordFile, position: int) -> int:
    for start in range(position, file.size - HEADER_BYTES + 1, _SEARCH_BYTES):
        window = np.frombuffer(file.read(start, _SEARCH_BYTES + HEADER_BYTES - 1), np.uint8)
        words = sliding_window_view(window, 4).view("<u4")[:, 0]
        # A length within the limit has four zero bytes on top, and its checksum is as good as never zero.
        for offset in np.flatnonzero((words[4:-4] == 0) & (words[8:] != 0)).tolist():
            if is_header(window[offset : offset + HEADER_BYTES].tobytes()):
                return start + offset
    return file.size
