"""Every fault in a set of records: framing, checksums, images, and files or records that should be there."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torchcorn.errors import InputError
from torchcorn.records.cache import make_cache_folder, origin_of
from torchcorn.records.columns import read_size_fields
from torchcorn.records.compression import compression_of, open_records
from torchcorn.records.encoded import decode_into, header_shapes, problem_of, shape_problem, usual_format
from torchcorn.records.examples import NOT_AN_EXAMPLE, kind_of, parse_example
from torchcorn.records.framing import CHECKSUM_MISMATCH, HEADER_BYTES, Damage, Frames, RecordFile, walk
from torchcorn.records.keys import Key, image_keys, size_keys
from torchcorn.records.locate import Group, Source, find_groups
from torchcorn.records.metadata import metadata_of
from torchcorn.records.threads import map_in_order
from torchcorn.records.wire import TAGS, find_features
from torchcorn.terminal import progress

_SAMPLE_RECORDS = 16


@dataclass(frozen=True)
class Verification:
    ok: bool
    files: int
    records: int
    images: int
    damage: tuple[Damage, ...]


def verify(paths: Source, show_progress: bool = False) -> Verification:
    """Check every checksum and every image. Damage is returned, not raised.

    After a stretch without sound headers, record numbers count that stretch as one record.
    """
    groups = find_groups(paths)
    files = sum(len(group.files) for group in groups)
    records = images = 0
    damage: list[Damage] = []
    with progress("Verifying files", files, show=show_progress) as advance:
        for group in groups:
            check = _ImageCheck()
            count, found = 0, []
            for path in group.present():
                more, faults = _verify_file(path, check, advance)
                count += more
                found += faults
                advance()
            found += check.odd_lengths()
            order = {origin_of(path): position for position, path in enumerate(group.files)}
            damage += sorted(found, key=lambda fault: (order[fault.file], fault.offset))
            damage += _absent(group, None if found else count)
            records, images = records + count, images + check.count
    return Verification(not damage, files, records, images, tuple(damage))


def _verify_file(path: Path, images: "_ImageCheck", advance: Callable[..., None]) -> tuple[int, list[Damage]]:
    """The number of records and their faults."""

    def examine(file: RecordFile) -> tuple[int, list[Damage]]:
        count, damage = 0, []
        for found in walk(file):
            if isinstance(found, Damage):
                damage.append(found)
                continue
            mismatches = found.mismatches()
            damage += [found.damage(row, CHECKSUM_MISMATCH) for row in mismatches]
            damage += images.add(found, np.delete(np.arange(len(found)), mismatches))
            count += len(found)
            advance(0, f"record {count:,}")
        return count, damage

    if compression_of(path) is None:
        return examine(open_records(path))
    # An inflated copy in the cache would say nothing of what the file holds now.
    with tempfile.TemporaryDirectory(dir=make_cache_folder()) as scratch:
        return examine(open_records(path, Path(scratch, "inflated")))


def _absent(group: Group, count: int | None) -> list[Damage]:
    if group.missing:
        return [Damage(path.name, None, None, f"missing from {group.title}") for path in group.missing]
    if count is not None and (problem := metadata_of(group.files).wrong_count(group.files, count)):
        return [Damage(origin_of(group.files[-1]), None, None, problem)]
    return []


class _ImageCheck:
    """Checks each run of a group's records against what the first intact ones hold."""

    def __init__(self) -> None:
        self.count = 0
        self._images: dict[Key, bool] | None = None  # whether each image feature is encoded
        self._sizes: tuple[Key, ...] = ()
        self._lengths: dict[
            str, list[tuple[str, np.ndarray]]
        ] = {}  # by feature: file, rows of (record, offset, length)

    def add(self, frames: Frames, intact: np.ndarray) -> list[Damage]:
        if self._images is None and len(intact):
            self._learn(frames, intact)
        if not self._images:
            return []
        self.count += len(intact)
        found = find_features(
            frames.data, frames.starts, frames.ends, [key.name for key in (*self._images, *self._sizes)]
        )
        problems: dict[int, str] = {}
        for key, encoded in self._images.items():
            spans = found[key.name]
            starts, ends = spans.starts.copy(), spans.ends.copy()
            for row in intact[(spans.tags[intact] != TAGS[key.kind]) | (key.kind == "int64")].tolist():
                payload = frames.payload(row)
                values = None if (features := parse_example(payload)) is None else features.get(key.name, [])
                if values is None or kind_of(values) != key.kind:
                    problems[row] = NOT_AN_EXAMPLE if values is None else f"it has no image under {key.name!r}"
                elif key.kind == "bytes":
                    starts[row] = frames.starts[row] + payload.find(values[0])
                    ends[row] = starts[row] + len(values[0])
                else:
                    ends[row] = starts[row] + len(values) * (4 if key.kind == "float32" else 1)
            rows = intact[~np.isin(intact, list(problems))]
            if encoded:
                problems |= _undecodable(frames.data, rows, starts[rows], ends[rows])
                continue
            lengths = (ends - starts)[rows]
            if self._sizes:
                areas = read_size_fields(frames, found, self._sizes)[rows, :2].astype(np.int64).prod(axis=1)
                explained = (areas > 0) & (lengths >= areas) & (lengths % areas.clip(1) == 0)
                lengths = np.where(explained, -lengths, lengths)
            places = np.column_stack([frames.first + rows, frames.starts[rows] - HEADER_BYTES, lengths])
            self._lengths.setdefault(key.name, []).append((frames.file.address, places))
        return [frames.damage(row, problem) for row, problem in problems.items()]

    def odd_lengths(self) -> list[Damage]:
        """Raw images unlike most in length. A length is noted as negative where size fields account for it."""
        damage = []
        for runs in self._lengths.values():
            lengths, counts = np.unique(np.abs(np.concatenate([rows[:, 2] for _, rows in runs])), return_counts=True)
            usual = lengths[counts.argmax()] if len(counts) else 0
            damage += [
                Damage(file, record, offset, f"its image has {length:,} bytes where most have {usual:,}")
                for file, rows in runs
                for record, offset, length in rows[(rows[:, 2] >= 0) & (rows[:, 2] != usual)].tolist()
            ]
        return damage

    def _learn(self, frames: Frames, intact: np.ndarray) -> None:
        examples = [parse_example(frames.payload(row)) or {} for row in intact[:_SAMPLE_RECORDS]]
        first = examples[0]
        self._sizes = size_keys(first)
        self._images = {}
        for name in image_keys(first):
            if (kind := kind_of(first[name])) in TAGS:
                images = [example[name][0] for example in examples if kind_of(example.get(name, [])) == "bytes"]
                self._images[Key(name, kind, 1)] = usual_format(images) is not None


def _undecodable(data: np.ndarray, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> dict[int, str]:
    shapes = header_shapes(data, starts, ends)

    def problem(position: int) -> str | None:
        try:
            if not (found := shape_problem(shapes[position])):
                decode_into(np.empty(shapes[position], np.uint8), data[starts[position] : ends[position]].data)
        except InputError as error:
            return problem_of(error)
        return found

    problems = map_in_order(problem, range(len(rows)), chunk=32)
    return {row: found for row, found in zip(rows.tolist(), problems, strict=True) if found}
