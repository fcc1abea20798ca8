"""Which images of the given data count as the test set."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from torchcorn.data.dataset import TFRecordDataset
from torchcorn.data.opening import DataSource, open_records, pack_once, packed_name, with_packed_group, without_layout
from torchcorn.data.samples import Samples, image_shape, samples_for
from torchcorn.errors import InputError
from torchcorn.evaluation.outputs import batch_size_for
from torchcorn.packing.split import group_keys
from torchcorn.recipe.settings import Data
from torchcorn.records.layouts.manifest import read_manifest
from torchcorn.records.sources.locate import find_splits, holds_records
from torchcorn.runs.card import RunInfo

logger = logging.getLogger(__name__)


@contextmanager
def open_test_set(data: DataSource, info: RunInfo, settings: Data, packed_folder: Path) -> Iterator[Samples]:
    """The test split of `data`. Where it has none, all of it, less any photos that the model was trained on."""
    ours = without_layout(settings)
    if holds_records(data):
        yield _test_records(data, info, ours if Path(data).parent == packed_folder else settings)
        return
    if read_manifest(own := packed_folder / packed_name(data, settings, info.card.resize)):
        yield _test_records(own, info, ours)
        return
    with tempfile.TemporaryDirectory(prefix="torchcorn-", ignore_cleanup_errors=True) as scratch:
        records = pack_once(data, replace(settings, test=0.0, group=None), Path(scratch), info.card.resize)
        samples = _test_records(records, info, ours)
        if "test" in find_splits(records) or info.data is None:
            yield samples
        elif trained_on := _training_records(info, packed_folder):
            yield _unseen(samples, *trained_on)
        elif split := _split_as_in_training(data, info, settings, Path(scratch)):
            yield _test_records(split, info, ours)
        else:
            logger.warning("The training records are not at hand, so every photo is scored, even any used in training.")
            yield samples


def _test_records(source: DataSource, info: RunInfo, settings: Data) -> Samples:
    splits = find_splits(source)
    split = next(name for name in ("test", "validation", "train") if name in splits)
    if split == "validation":
        logger.warning("The data has no test split, so this scores its validation split.")
    dataset = open_records(source, split, settings, info.card.resize)
    if info.data and dataset.fingerprint == info.data.fingerprint:
        logger.warning("These are the records that the model was trained on, so the score flatters it.")
    shape = image_shape(dataset)
    if shape[2] != info.card.shape[2] and {shape[2], info.card.shape[2]} != {1, 3}:
        raise InputError(f"The images in {source} have shape {shape}, and the model takes {info.card.shape}.")
    if shape != info.card.shape:
        logger.warning("The images have shape %s, and are resized to the model's %s.", shape, info.card.shape)
    return samples_for(info.card, dataset)


def _training_records(info: RunInfo, packed_folder: Path) -> tuple[list[TFRecordDataset], str | None] | None:
    """The training and validation records and their group pattern, unless they have moved or this is an export."""
    assert info.data is not None
    source = packed_folder / info.data.packed if info.data.packed else info.data.source
    settings = without_layout(info.recipe.data) if info.data.packed else info.recipe.data
    try:
        splits = [split for split in find_splits(source) if split != "test"]
        datasets = [open_records(source, split, settings, info.card.resize) for split in splits]
    except InputError:
        return None
    return datasets, with_packed_group(settings, source).group


def _split_as_in_training(data: DataSource, info: RunInfo, settings: Data, scratch: Path) -> Path | None:
    """The records, if these are the training folder's photos: splitting them again gives the same fingerprint."""
    try:
        records = pack_once(data, settings, scratch, info.card.resize)
    except InputError:  # Too few photos to split, so it is another folder.
        return None
    return records if info.data and TFRecordDataset(records).fingerprint == info.data.fingerprint else None


def _unseen(samples: Samples, trained_on: list[TFRecordDataset], group: str | None) -> Samples:
    """Compare pixels, so that a copied, renamed or extended training folder cannot leak into the score."""
    seen = {digest for dataset in trained_on for digest in _digests(dataset)}
    is_new = np.array([digest not in seen for digest in _digests(samples.dataset)])
    if not is_new.any():
        logger.warning("The model was trained on all of these photos, so the score flatters it.")
        return samples
    if not is_new.all():
        logger.info("Left out %s photos that were used in training.", f"{np.count_nonzero(~is_new):,}")
    is_new = _without_other_shots(is_new, samples.dataset.names, group)
    if not is_new.any():
        raise InputError("All of these photos show samples that the model was trained on. Give photos of others.")
    return samples.subset(is_new)


def _without_other_shots(is_new: np.ndarray, names: Sequence[str] | None, group: str | None) -> np.ndarray:
    """A further shot of a sample that was trained on is not new. A namesake without such a twin may well be."""
    if group is None or names is None:
        return is_new
    try:
        keys = np.array(group_keys(names, group))
    except InputError:  # These photos are named in another way.
        return is_new
    is_twin = is_new & np.isin(keys, keys[~is_new])
    if is_twin.any():
        logger.info(
            "Left out %s further shots of samples that were used in training.", f"{np.count_nonzero(is_twin):,}"
        )
    return is_new & ~is_twin


def _digests(dataset: TFRecordDataset) -> Iterator[bytes]:
    for images, _ in dataset.batches(batch_size_for(image_shape(dataset))):
        for image in images.permute(0, 2, 3, 1).contiguous().numpy():
            yield hashlib.sha256(image).digest()
