"""What a set of records holds, for people who have not seen the script that wrote it."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from torchcorn.records.format.examples import kind_of, parse_example
from torchcorn.records.format.shards import Shards
from torchcorn.records.layouts.images import ImageRecords
from torchcorn.records.layouts.options import LayoutError, Options
from torchcorn.records.sources.compression import open_record_file
from torchcorn.records.sources.locate import Group

FEATURE_SAMPLE = 200
_HISTOGRAM_BINS = 10


@dataclass(frozen=True)
class FeatureSummary:
    """A feature in the sampled records. Each range is (least, most)."""

    name: str
    kind: str
    present: int
    values: tuple[int, int]
    bytes: tuple[int, int] | None  # the length of its byte strings


@dataclass(frozen=True)
class ShapeCount:
    shape: tuple[int, ...]
    count: int


@dataclass(frozen=True)
class LabelCount:
    """One label, or one bin (low, high) of labels that are not whole numbers."""

    label: int | tuple[float, float]
    name: str | None
    count: int


@dataclass(frozen=True)
class Summary:
    source: str
    split: str | None
    files: int
    missing: tuple[str, ...]
    compression: str | None
    count: int
    bytes: int  # once inflated
    sampled: int
    features: tuple[FeatureSummary, ...]
    image_key: str | None = None
    encoding: str | None = None
    dtype: str | None = None
    shapes: tuple[ShapeCount, ...] = ()
    shape_is_assumed: bool = False
    label_key: str | None = None
    labels: tuple[LabelCount, ...] = ()
    problem: str | None = None  # why a dataset could not be made of them as they are


def summarise(group: Group, options: Options) -> tuple[Summary, ImageRecords | None]:
    """The summary of a group's files and, where they hold images, the means to read those."""
    paths = group.present()
    records = problem = None
    try:
        records = ImageRecords(paths, options) if paths else None
    except LayoutError as error:
        problem = str(error)
    shards = records.shards if records else Shards(list(map(open_record_file, paths)), verify=True)
    sample = shards.spread(FEATURE_SAMPLE)
    summary = Summary(
        source=group.title,
        split=group.split,
        files=len(paths),
        missing=tuple(path.name for path in group.missing),
        compression=" and ".join(sorted({file.compression for file in shards.files if file.compression})) or None,
        count=len(shards),
        bytes=sum(file.size for file in shards.files),
        sampled=len(sample),
        features=_features(shards, sample),
        problem=problem,
    )
    return (_with_images(summary, records) if records else summary), records


def _features(shards: Shards, sample: np.ndarray) -> tuple[FeatureSummary, ...]:
    seen: dict[str, list[tuple[str, int, list[int]]]] = {}
    for index in sample:
        for name, values in (parse_example(shards.read(index[None])[0]) or {}).items():
            lengths = list(map(len, values)) if isinstance(values, list) else []
            seen.setdefault(name, []).append((kind_of(values), len(values), lengths))
    features = []
    for name, rows in sorted(seen.items()):
        kinds = sorted({kind for kind, _, _ in rows} - {"empty"}) or ["empty"]
        counts = [count for _, count, _ in rows]
        lengths = [length for _, _, some in rows for length in some]
        extent = (min(lengths), max(lengths)) if lengths else None
        features.append(FeatureSummary(name, " or ".join(kinds), len(rows), (min(counts), max(counts)), extent))
    return tuple(features)


def _with_images(summary: Summary, records: ImageRecords) -> Summary:
    shapes, counts = np.unique(records.stored_shapes, axis=0, return_counts=True)
    counts *= len(records) // len(records.stored_shapes)
    keys = records.keys
    return replace(
        summary,
        image_key=keys.image.name,
        encoding=records.format or ("raw" if keys.image.kind == "bytes" else f"{keys.image.kind} list"),
        dtype=records.dtype,
        shapes=tuple(ShapeCount(tuple(shapes[i].tolist()), int(counts[i])) for i in np.argsort(-counts, stable=True)),
        shape_is_assumed=any("no shape" in text for text in records.assumptions),
        label_key=keys.label.name if keys.label else None,
        labels=() if records.labels is None else _histogram(records.labels, records.classes or ()),
        problem=None if keys.label else keys.no_label,
    )


def _histogram(labels: np.ndarray, classes: tuple[str, ...]) -> tuple[LabelCount, ...]:
    if labels.dtype.kind == "f":
        low, high = float(labels.min()), float(labels.max())
        counts, edges = np.histogram(labels, np.linspace(low, high, _HISTOGRAM_BINS + 1 if low < high else 2))
        bins = zip(pairwise(edges.tolist()), counts.tolist(), strict=True)
        return tuple(LabelCount(edges, None, count) for edges, count in bins)
    values, counts = np.unique(labels, return_counts=True)
    tally = dict.fromkeys(range(len(classes)), 0) | dict(zip(values.tolist(), counts.tolist(), strict=True))
    names = dict(enumerate(classes))
    return tuple(LabelCount(label, names.get(label), count) for label, count in sorted(tally.items()))
