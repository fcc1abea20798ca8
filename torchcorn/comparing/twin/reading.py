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
    """Each image's digest and channels as stored: the other readers know nothing of what a model needs."""
    paths, label = records.paths, records.keys.label
    options = replace(
        records.options, resize=None, image_key=records.keys.image.name, label_key=label.name if label else None
    )
    stored = ImageRecords(paths, replace(options, shape=None) if records.format and records.applied_resize else options)
    images = (stored.read_one(number) for number in numbers)
    if stored.channel_order == "bgr":
        images = (image[..., [2, 1, 0, 3][: image.shape[2]]] for image in images)
    is_planar = stored.layout.planar
    return [(pixel_digest(np.moveaxis(image, 2, 0) if is_planar else image), image.shape[2]) for image in images]


def _is_same_label(dataset: TFRecordDataset, number: int, stored: list[int | float | str]) -> bool:
    ours = dataset.labels.item(number)
    if len(stored) > 1:
        return int(np.argmax(stored)) == ours
    return stored in ([ours], [dataset.classes[ours]] if dataset.classes and isinstance(stored[0], str) else [ours])
