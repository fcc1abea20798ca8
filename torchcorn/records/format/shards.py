"""Random access to the records of any number of files, with few of them open."""

import hashlib
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from crc32c import crc32c

from torchcorn.records.format.framing import (
    CHECKSUM_MISMATCH,
    HEADER_BYTES,
    Damage,
    Frames,
    RecordFile,
    intact_frames,
    place,
)

# Each record is checked whenever it is read. A set up to this size is also checked whole as it is opened.
CHECK_AT_OPEN_BYTES = 2**28
_MAX_OPEN_FILES = 1024
_ROW = np.dtype([("shard", "u4"), ("start", "i8"), ("size", "u4"), ("crc", "<u4")])


class Shards:
    """The records of `files` as one sequence. `visit` sees each run of them during the one pass that opening makes."""

    def __init__(self, files: Sequence[RecordFile], verify: bool, visit: Callable[[Frames], None] | None = None):
        self.files = tuple(files)
        self.verify = verify
        check_now = verify and sum(file.size for file in files) <= CHECK_AT_OPEN_BYTES
        parts = [np.empty(0, _ROW)]
        for shard, file in enumerate(files):
            for frames in intact_frames(file):
                if check_now:
                    frames.check()
                if visit:
                    visit(frames)
                rows = np.empty(len(frames), _ROW)
                rows["shard"], rows["start"] = shard, frames.offset + frames.starts
                rows["size"] = frames.ends - frames.starts
                rows["crc"] = frames.stored_crcs()
                parts.append(rows)
        self._rows = np.concatenate(parts)
        self._firsts = np.searchsorted(self._rows["shard"], np.arange(len(files), dtype=np.uint32))
        self._descriptors: dict[int, int] = {}
        # A program has several data sets, and other files too.
        self._open_limit = min(os.sysconf("SC_OPEN_MAX") // 8 if hasattr(os, "sysconf") else 64, _MAX_OPEN_FILES)

    def __len__(self) -> int:
        return len(self._rows)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_descriptors": {}}

    @property
    def checksums(self) -> np.ndarray:
        return self._rows["crc"]

    def fingerprint(self) -> str:
        return hashlib.sha256(self.checksums.tobytes()).hexdigest()[:16]

    def spread(self, count: int) -> np.ndarray:
        """Up to `count` record numbers, evenly spaced from the first to the last."""
        return np.linspace(0, len(self) - 1, min(count, len(self))).astype(np.int64)

    def read(self, indices: np.ndarray) -> list[bytes]:
        """The payloads of these records."""
        rows = self._rows.take(indices)
        shards, starts, sizes = rows["shard"].tolist(), rows["start"].tolist(), rows["size"].tolist()
        descriptors = {shard: self._descriptor(shard) for shard in set(shards)}
        if None in descriptors.values():
            payloads = list(map(RecordFile.read, map(self.files.__getitem__, shards), starts, sizes))
        else:
            payloads = list(map(_read_at, map(descriptors.__getitem__, shards), sizes, starts))  # type: ignore[arg-type]
        if (lengths := list(map(len, payloads))) != sizes:
            raise self.files[shards[np.flatnonzero(rows["size"] != lengths)[0]]].changed()
        if self.verify and (crcs := list(map(crc32c, payloads))) != rows["crc"].tolist():
            index = indices[np.flatnonzero(rows["crc"] != crcs)[0]]
            raise self.damage(index, CHECKSUM_MISMATCH).error()
        return payloads

    def damage(self, index: int, problem: str) -> Damage:
        file, record, offset = self._locate(index)
        return Damage(file.address, record, offset, problem)

    def place(self, index: int) -> str:
        """Where a record lies, with the file's bare name unless another file of the set has it too."""
        file, record, offset = self._locate(index)
        name = Path(file.address).name
        return place(file.address if self._namesakes[name] > 1 else name, record, offset)

    @cached_property
    def _namesakes(self) -> Counter[str]:
        return Counter(Path(address).name for address in {file.address for file in self.files})

    def _locate(self, index: int) -> tuple[RecordFile, int, int]:
        shard, start, _, _ = self._rows[index].tolist()
        first = int(self._firsts[shard])
        return self.files[shard], int(index) % len(self) - first, start - HEADER_BYTES

    def _descriptor(self, shard: int) -> int | None:
        """None once enough files are open."""
        file = self.files[shard]
        if shard not in self._descriptors:
            if len(self._descriptors) >= self._open_limit:
                return None
            try:
                self._descriptors[shard] = descriptor = os.open(file.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            except FileNotFoundError as error:
                raise file.changed() from error
            weakref.finalize(self, os.close, descriptor)
        if not self.verify and os.fstat(self._descriptors[shard]).st_size != file.size:
            raise file.changed()
        return self._descriptors[shard]


if sys.platform == "win32":
    _seeking = threading.Lock()

    def _read_at(descriptor: int, size: int, start: int) -> bytes:
        with _seeking:
            os.lseek(descriptor, start, os.SEEK_SET)
            return os.read(descriptor, size)
else:
    _read_at = os.pread
