"""Random access to the records of any number of files, with few of them open."""

import hashlib
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from crc32c import crc32c

from torchcorn.errors import InputError
from torchcorn.records.format.framing import (
    CHECKSUM_MISMATCH,
    HEADER_BYTES,
    Damage,
    Frames,
    RecordFile,
    intact_frames,
    map_file,
    place,
)

# Each record is checked whenever it is read. A set up to this size is also checked whole as it is opened.
CHECK_AT_OPEN_BYTES = 2**28
_MAX_MAPS = 1024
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
                rows["shard"], rows["start"], rows["size"] = shard, frames.starts, frames.ends - frames.starts
                rows["crc"] = frames.stored_crcs()
                parts.append(rows)
        self._rows = np.concatenate(parts)
        self._maps: dict[int, tuple[mmap.mmap, memoryview]] = {}
        # A map holds a file descriptor, and a program has several data sets and other files too.
        self._map_limit = min(os.sysconf("SC_OPEN_MAX") // 8, _MAX_MAPS) if hasattr(os, "sysconf") else _MAX_MAPS

    def __len__(self) -> int:
        return len(self._rows)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_maps": {}}

    @property
    def checksums(self) -> np.ndarray:
        return self._rows["crc"]

    def fingerprint(self) -> str:
        return hashlib.sha256(self.checksums.tobytes()).hexdigest()[:16]

    def spread(self, count: int) -> np.ndarray:
        """Up to `count` record numbers, evenly spaced from the first to the last."""
        return np.linspace(0, len(self) - 1, min(count, len(self))).astype(np.int64)

    def read(self, indices: np.ndarray) -> list[memoryview]:
        """The payloads of these records, not copied."""
        rows = self._rows.take(indices)
        shards, starts = rows["shard"].tolist(), rows["start"]
        views = {shard: self._view(shard) for shard in set(shards)}
        spans = zip(shards, starts.tolist(), (starts + rows["size"]).tolist(), strict=True)
        payloads = [views[shard][start:end] for shard, start, end in spans]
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
        is_shared = any(other.address.endswith(name) and other.address != file.address for other in self.files)
        return place(file.address if is_shared else name, record, offset)

    def _locate(self, index: int) -> tuple[RecordFile, int, int]:
        shard, start, _, _ = self._rows[index].tolist()
        first = int(np.searchsorted(self._rows["shard"], shard))
        return self.files[shard], int(index) % len(self) - first, start - HEADER_BYTES

    def _view(self, shard: int) -> "memoryview | _Unmapped":
        file = self.files[shard]
        if shard not in self._maps:
            if len(self._maps) >= self._map_limit:
                return _Unmapped(file)
            try:
                mapped = map_file(file.path)
            except (FileNotFoundError, ValueError) as error:  # an emptied file cannot be mapped
                raise _changed(file) from error
            self._maps[shard] = mapped, memoryview(mapped)
        mapped, view = self._maps[shard]
        if not mapped.size() == len(view) == file.size:  # reading past the end of a shrunken file would crash
            raise _changed(file)
        return view


class _Unmapped:
    """Slices a file as its map would, holding it open only meanwhile."""

    def __init__(self, file: RecordFile) -> None:
        self.file = file

    def __getitem__(self, span: slice) -> memoryview:
        try:
            with self.file.path.open("rb", buffering=0) as stream:
                if stream.seek(0, os.SEEK_END) != self.file.size:
                    raise _changed(self.file)
                stream.seek(span.start)
                return memoryview(stream.read(span.stop - span.start))
        except FileNotFoundError as error:
            raise _changed(self.file) from error


def _changed(file: RecordFile) -> InputError:
    return InputError(f"{file.address} was changed or removed after it was opened. Open it again to read it as it is.")
