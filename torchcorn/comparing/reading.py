"""Data: torchcorn and another reader must find the same pixels and labels in the same files."""

from dataclasses import replace

import numpy as np

from torchcorn.comparing.checks import Check
from torchcorn.comparing.child import Child
from torchcorn.comparing.peers.channel import pixel_digest
from torchcorn.data.dataset import TFRecordDataset
from torchcorn.records.layouts.images import ImageRecords

MOST_RECORDS = 1000  # Of a split, evenly spaced. All are counted.


def check_reading(datasets: list[TFRecordDataset], readers: list[Child]) -> list[Check]:
    wrong: dict[str, list[str]] = {reader.name: [] for reader in readers}
    compared = 0
    for dataset in datasets:
        records = dataset.records
        assert records.keys.label is not None
        numbers = records.shards.spread(MOST_RECORDS).tolist()
        digests, channels = zip(*_stored_pixels(records, numbers), strict=True)
        request = {
            "files": [str(file.path) for file in records.shards.files],
            "layout": {
                "image": (records.keys.image.name, records.keys.image.kind),
                "label": (records.keys.label.name, records.keys.label.kind),
                "dtype": records.dtype,
                "encoded": records.format is not None,
            },
            "wanted": dict(zip(numbers, channels, strict=True)),
        }
        compared += len(numbers)
        for reader in readers:
            reply = reader.ask("read", **request)
            if reply["count"] != len(dataset):
                wrong[reader.name].append(f"it counts {reply['count']:,} records, not {len(dataset):,}")
            for number, ours, (theirs, label) in zip(numbers, digests, reply["records"], strict=False):
                if ours != theirs or not _is_same_label(dataset, number, label):
                    wrong[reader.name].append(
                        f"other {'pixels' if ours != theirs else 'label'} at {dataset.place(number)}"
                    )
    agreed = f"{compared:,} of {sum(map(len, datasets)):,} records compared"
    return [
        Check("data", f"records that {name} reads otherwise", len(problems), 0, problems[0] if problems else agreed)
        for name, problems in wrong.items()
    ]


def _stored_pixels(records: ImageRecords, numbers: list[int]) -> list[tuple[str, int]]:
    """Each image's digest and channels, at its stored size: the other readers know nothing of our resizing."""
    options = records.options
    if records.applied_resize is not None:
        paths = [file.path for file in records.shards.files]
        label = records.keys.label.name if records.keys.label else None
        stored = replace(options, resize=None, shape=None, image_key=records.keys.image.name, label_key=label)
        records = ImageRecords(paths, stored)
    images = map(records.read_one, numbers)
    return [(pixel_digest(np.moveaxis(image, 2, 0) if options.planar else image), image.shape[2]) for image in images]


def _is_same_label(dataset: TFRecordDataset, number: int, stored: list[int | float | str]) -> bool:
    ours = dataset.labels.item(number)
    if len(stored) > 1:
        return int(np.argmax(stored)) == ours
    return stored in ([ours], [dataset.classes[ours]] if dataset.classes and isinstance(stored[0], str) else [ours])
