"""From the DATA that a user names to datasets: photos are packed first, records are read where they lie."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from torchcorn.data.dataset import TFRecordDataset
from torchcorn.errors import InputError
from torchcorn.packing.kinds import source_stamp
from torchcorn.packing.pack import pack
from torchcorn.recipe.layers import pair
from torchcorn.recipe.settings import Data
from torchcorn.records.layouts.layout import Layout
from torchcorn.records.layouts.manifest import read_manifest
from torchcorn.records.layouts.options import CHANNELS
from torchcorn.records.photos import Resize
from torchcorn.records.sources.locate import Source, holds_records
from torchcorn.runs.card import ModelCard
from torchcorn.spelling import recipe_keys

logger = logging.getLogger(__name__)

DataSource = str | os.PathLike[str]
PACKED_NAME_LENGTH = 16
LAYOUT_KEYS = ("image_key", "label_key", "shape", "dtype", "pixel_range", "channel_order")
_PHOTO_KEYS = ("test", "labels", "label_column", "group_column", "decimal", "skip_bad")


def recipe_resize(settings: Data) -> Resize:
    return Resize(*pair(settings.size), settings.channels, settings.fit)


def data_keys(overrides: Iterable[str]) -> set[str]:
    """The keys of [data] that these overrides set."""
    keys = (override.partition("=")[0].strip() for override in overrides)
    return {key.removeprefix("data.") for key in keys if key.startswith("data.")}


def resize_changes(settings: Data, keys: Iterable[str]) -> dict[str, Any]:
    """The fields of a Resize that these keys of [data] set."""
    fields = {"size": ("height", "width"), "channels": ("channels",), "fit": ("fit",)}
    return {field: getattr(recipe_resize(settings), field) for key in keys for field in fields.get(key, ())}


def refuse_other_size(settings: Data, typed: Iterable[str], resize: Resize) -> None:
    if keys := sorted(key for key in typed if replace(resize, **resize_changes(settings, [key])) != resize):
        raise InputError(f"data.{keys[0]} is fixed once a model exists, and images are fitted to it. Leave it out.")


def refuse_keys_of_other_data(overrides: Iterable[str], data: Source) -> None:
    """Keys that describe records do nothing for photos, and the other way round. `data.test=0` holds of any."""
    keys = data_keys(each for each in overrides if each.partition("=")[2].strip() not in ("", "0", "0.0", "false"))
    if not holds_records(data):
        if not isinstance(data, str | os.PathLike):
            raise InputError(f"A list as data may hold only records, and {data[0]} is none. Give one folder of photos.")
        if idle := sorted(keys & {*LAYOUT_KEYS, "classes"}):
            raise InputError(f"data.{idle[0]} describes records, and {data} holds none. Leave it out.")
    elif idle := sorted(keys & {*_PHOTO_KEYS}):
        raise InputError(f"data.{idle[0]} applies to photos, and {data} holds records. Leave it out.")


def packed_name(source: DataSource, settings: Data, resize: Resize, also: object = None) -> str:
    """Changes whenever packing this source with these settings might give other records."""
    if settings.labels and not Path(settings.labels).is_file():
        raise InputError(f"data.labels is {settings.labels}, and there is no such file.")
    label_file = Path(settings.labels).read_bytes() if settings.labels else b""
    parts = [source_stamp(Path(source)), replace(settings, labels=None), resize, label_file, also]
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:PACKED_NAME_LENGTH]


def check_takes_photos(resize: Resize) -> None:
    if resize.channels not in CHANNELS:
        raise InputError(
            f"The model takes {resize.channels} channels, and a photo has 1, 3 or 4. "
            "Give records like those that it was trained on."
        )


@recipe_keys()
def pack_photos(source: DataSource, folder: Path, settings: Data, resize: Resize, **options: Any) -> Path:
    """Pack into `folder`, unless that is done already. `options` are further keywords of `pack`."""
    if read_manifest(folder) is None:
        check_takes_photos(resize)
        logger.info("Packing %s.", source)
        pack(
            Path(source),
            folder,
            resize=resize,
            test=settings.test_share,
            seed=settings.split_seed,
            group=settings.group,
            group_column=settings.group_column,
            labels=settings.labels,
            label_column=settings.label_column,
            decimal=settings.decimal,
            skip_bad=settings.skip_bad,
            **options,
        )
    return folder


@contextmanager
def scratch_pack(source: DataSource, settings: Data, resize: Resize) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="torchcorn-", ignore_cleanup_errors=True) as scratch:
        yield pack_photos(source, Path(scratch) / "records", settings, resize)


@recipe_keys()
def open_records(
    source: Source,
    split: str | None,
    settings: Data,
    resize: Resize,
    layout: Layout | None = None,
    labelled: bool = True,
) -> TFRecordDataset:
    dataset = TFRecordDataset(
        source,
        split=split,
        classes=None if settings.classes is None else [str(name) for name in settings.classes],
        resize=resize,
        layout=layout,
        labelled=labelled,
        **{key: getattr(settings, key) for key in LAYOUT_KEYS},
    )
    if len(dataset) == 0:
        raise InputError(f"{source} holds no {split or 'image'} records.")
    return dataset


def open_for(
    card: ModelCard, source: Source, split: str | None, settings: Data, labelled: bool = True
) -> TFRecordDataset:
    """Records for a model that exists: what they and `settings` leave open is read as its training data was."""
    dataset = open_records(source, split, settings, card.resize, card.record_layout, labelled)
    shape = dataset.for_model(card.resize).shape
    if shape and shape[2] != card.shape[2] and {shape[2], card.shape[2]} != {1, 3}:
        raise InputError(f"The images in {source} have {shape[2]} channels, and the model takes {card.shape[2]}.")
    return dataset


def without_layout(settings: Data, keys: Iterable[str] = (*LAYOUT_KEYS, "classes")) -> Data:
    """By default, the settings for records that we packed, which describe themselves."""
    return replace(settings, **dict.fromkeys(keys))
