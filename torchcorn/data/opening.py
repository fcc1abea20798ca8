"""From the DATA that a user names to datasets: photos are packed first, records are read where they lie."""

import hashlib
import logging
import os
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from torchcorn.data.dataset import TFRecordDataset
from torchcorn.data.samples import Samples
from torchcorn.errors import InputError
from torchcorn.packing.kinds import source_stamp
from torchcorn.packing.pack import pack
from torchcorn.packing.split import group_keys, hold_out, merge_groups
from torchcorn.recipe.layers import pair
from torchcorn.recipe.settings import Data
from torchcorn.records.layouts.manifest import read_manifest
from torchcorn.records.photos import Resize
from torchcorn.spelling import recipe_keys

logger = logging.getLogger(__name__)

DataSource = str | os.PathLike[str]
PACKED_NAME_LENGTH = 16


def recipe_resize(settings: Data) -> Resize:
    return Resize(*pair(settings.size), settings.channels, settings.fit)


def packed_name(source: DataSource, settings: Data, resize: Resize) -> str:
    """Changes whenever packing this source with these settings might give other records."""
    if settings.labels and not Path(settings.labels).is_file():
        raise InputError(f"data.labels is {settings.labels}, and there is no such file.")
    label_file = Path(settings.labels).read_bytes() if settings.labels else b""
    text = msgspec.json.encode([source_stamp(Path(source)), settings, resize, label_file])
    return hashlib.sha256(text).hexdigest()[:PACKED_NAME_LENGTH]


@recipe_keys()
def pack_once(source: DataSource, settings: Data, parent: Path, resize: Resize) -> Path:
    """Pack into a folder under `parent`, unless it is there already."""
    folder = parent / packed_name(source, settings, resize)
    if read_manifest(folder) is None:
        logger.info("Packing %s.", source)
        pack(
            Path(source),
            folder,
            resize=resize,
            test=settings.test,
            seed=settings.split_seed,
            group=settings.group,
            labels=settings.labels,
            label_column=settings.label_column,
            decimal=settings.decimal,
            skip_bad=settings.skip_bad,
        )
    return folder


@recipe_keys()
def open_records(source: DataSource, split: str | None, settings: Data, resize: Resize) -> TFRecordDataset:
    dataset = TFRecordDataset(
        source,
        split=split,
        image_key=settings.image_key,
        label_key=settings.label_key,
        shape=settings.shape,
        dtype=settings.dtype,
        pixel_range=settings.pixel_range,
        classes=None if settings.classes is None else [str(name) for name in settings.classes],
        resize=resize,
    )
    if len(dataset) == 0:
        raise InputError(f"{source} holds no {split or 'image'} records.")
    return dataset


def without_layout(settings: Data) -> Data:
    """The settings for records that we packed, which describe themselves."""
    return replace(settings, image_key=None, label_key=None, shape=None, dtype=None, pixel_range=None, classes=None)


def with_packed_group(settings: Data, source: DataSource) -> Data:
    """Shots that `pack --group` kept together also stay together when validation records are held out."""
    manifest = read_manifest(Path(source).parent if Path(source).is_file() else Path(source))
    return replace(settings, group=settings.group or manifest.group) if manifest else settings


def split_off_validation(samples: Samples, settings: Data) -> tuple[Samples, Samples | None]:
    """Training and validation samples, for data that has no validation split of its own."""
    if settings.validation_first:
        held = np.arange(len(samples)) < settings.validation_first
        if held.all():
            raise InputError(
                f"data.validation_first holds out {settings.validation_first:,} records, but there are only "
                f"{len(samples):,}. Lower it with --set data.validation_first=0."
            )
    elif settings.validation:
        held = hold_out(samples.targets, settings.validation, settings.split_seed, _groups(samples, settings))
        if held.mean() > 2 * settings.validation:
            logger.info("There are too few samples to spare a validation split, so all of them are trained on.")
            return samples, None
    else:
        return samples, None
    return (samples.subset(~held), samples.subset(held)) if held.any() else (samples, None)


def _groups(samples: Samples, settings: Data) -> np.ndarray:
    """Copies of a record stay together, and so do the shots of a sample."""
    copies = samples.dataset.records.shards.checksums
    if settings.group is None:
        return copies
    if samples.dataset.names is None:
        raise InputError("data.group needs each record's file name, and these records have none.")
    return merge_groups(copies, group_keys(samples.dataset.names, settings.group))
