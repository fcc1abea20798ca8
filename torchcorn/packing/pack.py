"""Photos, IDX files or CIFAR-10 files to TFRecords in the original's schema, with a manifest."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import get_args
from unicodedata import normalize

from torchcorn.errors import InputError, some_of
from torchcorn.packing.assign import assign_splits, original_splits
from torchcorn.packing.classes import portable_name
from torchcorn.packing.entries import Entry, Source, refuse_or_skip
from torchcorn.packing.kinds import read_source
from torchcorn.packing.label_files.label_columns import LabelOptions
from torchcorn.packing.label_files.label_values import DecimalMark
from torchcorn.packing.shots import announce, find_origins, read_origins
from torchcorn.packing.split import group_keys, random_stream
from torchcorn.packing.spool import EarlierSplit, Spooled, read_spool, write_spool
from torchcorn.packing.staging import check_free, staged
from torchcorn.records.format.examples import read_examples
from torchcorn.records.format.writing import encode_example, write_records
from torchcorn.records.layouts.manifest import (
    MANIFEST_NAME,
    Encoding,
    Manifest,
    Origins,
    Shares,
    Split,
    read_manifest,
    read_names,
    write_manifest,
    write_names,
    write_origins,
)
from torchcorn.records.parallel import map_in_order
from torchcorn.records.photos import Filter, Fit, Resize
from torchcorn.spelling import option
from torchcorn.terminal import progress

log = logging.getLogger(__name__)

PHOTO_SHAPE = (128, 128, 3)
MAX_SIDE = 4096
MAX_SHARDS = 99_999


def pack(
    source: str | Path,
    out: str | Path,
    *,
    size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    fit: Fit = "stretch",
    filter: Filter = "bicubic",
    resize: Resize | None = None,
    test: float = 0.3,
    validation: float = 0.0,
    seed: int = 0,
    group: str | None = None,
    group_column: str | int | None = None,
    labels: str | Path | None = None,
    label_column: str | int | None = None,
    decimal: DecimalMark | None = None,
    classes: Sequence[str] | None = None,
    skip_bad: bool = False,
    encoding: Encoding = "raw",
    shards: int = 1,
    gzip: bool = False,
    one_hot: bool = False,
    original: bool = False,
    earlier_split: EarlierSplit | None = None,
    test_above: int = 0,
) -> Manifest:
    """Write `source` into the folder `out` as train, test and perhaps validation records, all or nothing.

    `size` is (height, width), or one number for both. `resize` takes the place of `size`, `channels`, `fit` and
    `filter`, to pack for a model with the settings stored in it. `earlier_split(pixels, digest)` gives the split
    that an image and its sample stay in, or "". A source of `test_above` lots or fewer gets no test split.
    The other options are those of `torchcorn pack`.
    """
    out = Path(out)
    _check_choice("fit", fit, get_args(Fit))
    _check_choice("filter", filter, get_args(Filter))
    _check_choice("encoding", encoding, get_args(Encoding))
    _check_choice("channels", channels or 3, (1, 3))
    _check_choice("decimal", decimal or "point", get_args(DecimalMark))
    if not (test >= 0 and validation >= 0 and test + validation < 1):
        raise InputError(f"--test {test} and --validation {validation} must be fractions that add up to less than 1.")
    if not 1 <= shards <= MAX_SHARDS:
        raise InputError(f"--shards must be from 1 to {MAX_SHARDS}, not {shards}.")
    if group is not None and group_column is not None:
        raise InputError(f"Give {option('group', group)} or {option('group_column', group_column)}, not both.")
    if original and (validation or group is not None or group_column is not None):
        raise InputError("--original splits as the original script does, so it takes no --validation or --group.")
    check_free(out, [MANIFEST_NAME, *_file_names("train", shards, gzip)])

    lot_column = None if group_column is None else str(group_column)
    found = read_source(source, out, LabelOptions(labels or None, label_column, decimal, lot_column), skip_bad)
    if resize is None:
        shape = _shape(size, channels, found.shape or PHOTO_SHAPE)
        resize = Resize(*shape, fit, filter, upright=not original)
    _check_source(found, source, test, group)
    if classes is not None:
        found = replace(found, classes=_given_order(classes, found.classes))
    elif found.from_label_file:
        _check_spelling(found)

    shares = Shares(float(test), float(validation), int(seed))
    with staged(out) as folder:
        spool = folder.parent / "spool"
        images = write_spool(spool, found.entries, resize, encoding, skip_bad, earlier_split)
        found = _without_unreadable(found, images, keep_classes=classes is not None)
        may_ask = bool(test or validation) and not original
        origins, basis = (None, None) if found.shape else find_origins(found, group, may_ask)
        if original:
            members = original_splits(found, Path(source), test)
        else:
            if origins:
                announce(origins, basis)
            earlier = _earlier_splits(out, images, (shares, group, lot_column))
            lots = origins.lots if origins and basis else None
            members = assign_splits(found, [image.digest for image in images], lots, shares, earlier, test_above)
            if found.shape is None:  # readers that shuffle through a buffer need the classes mixed already
                members = {name: random_stream(seed + 1).permutation(rows) for name, rows in members.items()}

        contents = {name: [images[row] for row in rows.tolist()] for name, rows in members.items()}
        manifest = Manifest(
            classes=tuple(found.classes),
            shape=(resize.height, resize.width, resize.channels),
            resize=resize,
            encoding=encoding,
            one_hot=one_hot,
            gzip=gzip,
            group=group,
            group_column=lot_column,
            samples_from=basis,
            quantity=found.quantity,
            shares=shares,
            splits={name: _describe(name, content, found.classes, shards, gzip) for name, content in contents.items()},
        )
        _write_splits(folder, spool, manifest, contents)
        if origins:
            for name, content in contents.items():
                samples, lots = ([keys[row] for row in members[name]] for keys in (origins.samples, origins.lots))
                write_names(folder, name, [image.entry.name for image in content])
                write_origins(folder, name, Origins(samples, lots, [image.source_digest for image in content]))
        write_manifest(folder, manifest)
    return manifest


def same_photos(first: Path, second: Path) -> bool:
    """Whether two packs hold the same pixels under the same labels, whatever their names, splits and order."""

    def content(folder: Path) -> Counter[tuple[bytes, str]]:
        manifest = read_manifest(folder)
        assert manifest is not None
        files = [folder / file for split in manifest.splits.values() for file in split.files]
        examples = (example for file in files for example in read_examples(file))
        return Counter(
            (hashlib.sha256(example["img_raw"][0]).digest(), manifest.classes[example["label"][0]])
            for example in examples
        )

    return content(first) == content(second)


def _earlier_splits(out: Path, images: Sequence[Spooled], asked: tuple[Shares, str | None, str | None]) -> list[str]:
    """Each photo's split in the pack that this one replaces, unless another split is asked for; "" for a new photo."""
    by_name: dict[str, str] = {}
    by_content: dict[int, str] = {}
    if manifest := read_manifest(out):
        group = asked[1] if manifest.version == 1 and asked[1] is None else manifest.group  # it stored our own too
        for split in manifest.splits if (manifest.shares, group, manifest.group_column) == asked else ():
            if origins := read_origins(out, split):
                by_name |= dict.fromkeys(read_names(out, split) or (), split)
                by_content |= dict.fromkeys(origins.digests, split)
    splits = [by_content.get(image.source_digest) or by_name.get(image.entry.name, "") for image in images]
    if any(splits) and (asked[0].test or asked[0].validation):
        log.info("%s photos were packed here before, and keep their split.", f"{sum(map(bool, splits)):,}")
    return [image.earlier_split or split for image, split in zip(images, splits, strict=True)]


def _check_choice(option: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise InputError(f"--{option} must be one of {some_of(choices, 10)}; not {value}.")


def _shape(
    size: int | Sequence[int] | None, channels: int | None, default: tuple[int, int, int]
) -> tuple[int, int, int]:
    sides = default[:2] if size is None else (size, size) if isinstance(size, int) else size
    if len(sides) != 2 or not all(isinstance(side, int) and 1 <= side <= MAX_SIDE for side in sides):
        raise InputError(f"--size must be a height and a width from 1 to {MAX_SIDE}, not {size or sides}.")
    return sides[0], sides[1], channels or default[2]


def _check_source(found: Source, source: str | Path, test: float, group: str | None) -> None:
    """Refuse what can be refused before any photo is decoded."""
    if test and len(found.classes) == 1:
        raise InputError(
            f"{source} has only one class, {found.classes[0]}. Give the folder that holds the class folders, "
            f"or pass {option('test', 0)} to pack it as it is."
        )
    if group is not None:
        if found.shape:
            raise InputError(
                f"{option('group', group)} goes by the names of photos, and the images in {source} have none."
            )
        group_keys((entry.name for entry in found.entries), group)


def _check_spelling(found: Source) -> None:
    """`Dent` beside `dent` is probably a slip of the typist's, but the genotypes `Su1` and `su1` are not."""
    firsts: dict[str, Entry] = {}
    for name, entry in {entry.class_name: entry for entry in found.entries}.items():
        first = firsts.setdefault(normalize("NFKC", name).casefold().rstrip("."), entry)
        if first is not entry:
            raise InputError(
                f"The label file has both {first.class_name} (for {first.name}) and {name} (for {entry.name}). "
                "Spell them alike or, if they are two classes, pack them with `torchcorn pack --classes`."
            )


def _given_order(classes: Sequence[str], present: Sequence[str]) -> list[str]:
    order = [portable_name(str(name)) for name in classes]
    if missing := sorted(set(present) - set(order)):
        raise InputError(f"--classes lacks {some_of(missing, 20)}. It must list every class of the source.")
    if len(set(order)) < len(order):
        raise InputError("--classes lists a class twice.")
    return order


def _without_unreadable(found: Source, images: Sequence[Spooled], keep_classes: bool) -> Source:
    if not images:
        raise InputError("No photos are left to pack.")
    if len(images) == len(found.entries):
        return found
    entries = [image.entry for image in images]
    lost = {entry.class_name for entry in found.entries} - {entry.class_name for entry in entries}
    refuse_or_skip("Classes with no readable photo", sorted(lost), skip_bad=True)
    return replace(found, entries=entries, classes=[name for name in found.classes if keep_classes or name not in lost])


def _file_names(split: str, shards: int, gzip: bool) -> tuple[str, ...]:
    numbers = [""] if shards == 1 else [f"-{shard:05}-of-{shards:05}" for shard in range(shards)]
    return tuple(f"{split}{number}.tfrecords{'.gz' * gzip}" for number in numbers)


def _describe(split: str, content: Sequence[Spooled], classes: Sequence[str], shards: int, gzip: bool) -> Split:
    counts = Counter(image.entry.class_name for image in content)
    return Split(
        _file_names(split, min(shards, len(content)), gzip), len(content), tuple(counts[name] for name in classes)
    )


def _write_splits(folder: Path, spool: Path, manifest: Manifest, contents: dict[str, list[Spooled]]) -> None:
    numbers = {name: number for number, name in enumerate(manifest.classes)}

    def example(image: Spooled, data: bytes) -> bytes:
        label = numbers[image.entry.class_name]
        return encode_example(data, [0] * label + [1] + [0] * (len(numbers) - label - 1) if manifest.one_hot else label)

    def write(shard: tuple[str, list[Spooled]]) -> int:
        name, entries = shard
        write_records(folder / name, map(example, entries, read_spool(spool, entries)), manifest.gzip)
        return len(entries)

    shards = []
    for split, content in contents.items():
        files = manifest.splits[split].files
        edges = [len(content) * number // len(files) for number in range(len(files) + 1)]
        shards += [(name, content[start:end]) for name, (start, end) in zip(files, pairwise(edges), strict=True)]
    with progress("Writing", sum(map(len, contents.values()))) as advance:
        # Only compression gains from threads; without it they would just contend for the interpreter.
        for count in map_in_order(write, shards, chunk=1) if manifest.gzip else map(write, shards):
            advance(count)
