"""Every fault in a set of records: framing, checksums, images, and files or records that should be there."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torchcorn.errors import InputError
from torchcorn.records.format.examples import kind_of, parse_example
from torchcorn.records.format.framing import CHECKSUM_MISMATCH, HEADER_BYTES, Damage, Frames, RecordFile, walk
from torchcorn.records.format.scanning import TAGS, find_features
from torchcorn.records.layouts.columns import byte_spans, read_size_fields
from torchcorn.records.layouts.encoded import UNDECODABLE, header_shapes, shape_problem, usual_format
from torchcorn.records.layouts.keys import Key, SizeKeys, image_keys, size_keys
from torchcorn.records.layouts.metadata import metadata_of
from torchcorn.records.layouts.raw import usual_length
from torchcorn.records.parallel import map_in_order
from torchcorn.records.photos import load_photo
from torchcorn.records.sources.cache import make_cache_folder, origin_of
from torchcorn.records.sources.compression import compression_of, open_record_file
from torchcorn.records.sources.locate import Group, Source, find_groups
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
            results = [_verify_path(path, advance) for path in group.present()]
            count = sum(result.records for result in results)
            damage += [fault for result in results for fault in result.damage]
            damage += _absent(group, count if all(result.ok for result in results) else None)
            records, images = records + count, images + sum(result.images for result in results)
    return Verification(not damage, files, records, images, tuple(damage))


def _verify_path(path: Path, advance: Callable[..., None]) -> Verification:
    if compression_of(path) is None:
        return _verify_file(open_record_file(path), advance)
    # An inflated copy in the cache would say nothing of what the file holds now.
    with tempfile.TemporaryDirectory(dir=make_cache_folder()) as scratch:
        return _verify_file(open_record_file(path, Path(scratch, "inflated")), advance)


def _verify_file(file: RecordFile, advance: Callable[..., None]) -> Verification:
    images, records, damage = _ImageCheck(), 0, []
    for found in walk(file):
        if isinstance(found, Damage):
            damage.append(found)
            continue
        mismatches = found.mismatches()
        damage += [found.damage(row, CHECKSUM_MISMATCH) for row in mismatches]
        damage += images.add(found, np.delete(np.arange(len(found)), mismatches))
        records += len(found)
        advance(0, f"record {records:,}")
    damage = sorted(damage + images.odd_lengths(file.address), key=lambda fault: fault.offset or 0)
    advance()
    return Verification(not damage, 1, records, images.count, tuple(damage))


def _absent(group: Group, count: int | None) -> list[Damage]:
    if group.missing:
        return [Damage(path.name, None, None, f"missing from {group.title}") for path in group.missing]
    if count is not None and (problem := metadata_of(group.files).wrong_count(group.files, count)):
        return [Damage(origin_of(group.files[-1]), None, None, problem)]
    return []


class _ImageCheck:
    """Checks each run of a file's records against what its first intact ones hold."""

    def __init__(self) -> None:
        self.count = 0
        self._images: dict[Key, bool] | None = None  # whether each image feature is encoded
        self._sizes: SizeKeys = {}
        self._raw: dict[Key, list[np.ndarray]] = {}  # rows of: record, offset, length, whether size fields fit

    def add(self, frames: Frames, intact: np.ndarray) -> list[Damage]:
        if self._images is None and len(intact):
            self._learn(frames, intact)
        if not self._images:
            return []
        self.count += len(intact)
        names = [*(key.name for key in self._images), *self._sizes]
        found = find_features(frames.data, frames.starts, frames.ends, names)
        problems: dict[int, str] = {}

        def note(_: Frames, row: int, problem: str) -> None:
            problems[row] = problem

        for key, encoded in self._images.items():
            spans = byte_spans(frames, found[key.name], key, key.kind, note)
            rows = np.setdiff1d(intact, list(problems))
            if encoded:
                problems |= _undecodable(frames, spans, rows)
                continue
            lengths = np.diff(spans)[:, 0] // (8 if key.kind == "int64" else 1)  # listed integers count as bytes
            fits = np.zeros(len(frames), bool)
            if self._sizes:
                areas = read_size_fields(frames, found, self._sizes)[:, :2].astype(np.int64).prod(axis=1)
                fits = (areas > 0) & (lengths >= areas) & (lengths % areas.clip(1) == 0)
            notes = [frames.first + rows, frames.offset + frames.starts[rows] - HEADER_BYTES, lengths[rows], fits[rows]]
            self._raw.setdefault(key, []).append(np.column_stack(notes))
        return [frames.damage(row, problems[row]) for row in intact.tolist() if row in problems]

    def odd_lengths(self, file: str) -> list[Damage]:
        """Raw images that differ from most in length, where no size fields account for it."""
        damage = []
        for notes in map(np.concatenate, self._raw.values()):
            usual = usual_length(notes[:, 2])
            damage += [
                Damage(file, record, offset, f"its image has {length:,} bytes where most have {usual:,}")
                for record, offset, length, _ in notes[(notes[:, 2] != usual) & (notes[:, 3] == 0)].tolist()
            ]
        return damage

    def _learn(self, frames: Frames, intact: np.ndarray) -> None:
        examples = [parse_example(frames.payload(row)) or {} for row in intact[:_SAMPLE_RECORDS]]
        first = examples[0]
        self._sizes = size_keys(first)
        self._images = {
            Key(name, kind_of(first[name]), None): usual_format(examples, name) is not None
            for name in image_keys(first)
            if kind_of(first[name]) in TAGS
        }


def _undecodable(frames: Frames, spans: np.ndarray, rows: np.ndarray) -> dict[int, str]:
    shapes, images = header_shapes(frames, spans), frames.parts(spans)

    def problem(row: int) -> str | None:
        try:
            if not (found := shape_problem(shapes[row])):
                load_photo(bytes(images[row]), None, upright=False, name=UNDECODABLE)
        except InputError as error:
            return str(error)
        return found

    problems = map_in_order(problem, rows.tolist(), chunk=32)
    return {row: found for row, found in zip(rows.tolist(), problems, strict=True) if found}
