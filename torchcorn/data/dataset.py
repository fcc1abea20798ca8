"""Image records as a map-style PyTorch dataset."""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate, get_worker_info

from torchcorn.errors import InputError
from torchcorn.packing.shots import read_origins
from torchcorn.records.layouts.images import ImageRecords
from torchcorn.records.layouts.layout import ChannelOrder, Layout
from torchcorn.records.layouts.manifest import Manifest, Origins, read_manifest
from torchcorn.records.layouts.options import NoLabels, Options
from torchcorn.records.parallel import map_in_order
from torchcorn.records.photos import Resize
from torchcorn.records.sources.locate import Source, find_files

Indices = Sequence[int] | np.ndarray | torch.Tensor


class TFRecordDataset(Dataset[tuple[Any, int | float]]):
    """Labelled images from TFRecord files: `data[i]` is a CHW tensor (uint8, or as stored) and its label.

    `source` is a file, glob, folder or fsspec address, or a list of them. Of a folder, `split` is read: by default
    "train", or the only one that it has. The layout is found from the records; `image_key`, `label_key`, `shape`
    (H, W, C), `dtype`, `pixel_range`, `channel_order` and `classes` say what they do not, and so does another
    dataset's `layout`. Images of mixed sizes become `resize`. Unless `labelled`, every label is -1 and none is read.
    Each record's checksum is checked whenever it is read, unless `verify` is false.
    """

    def __init__(
        self,
        source: Source,
        transform: Callable[[torch.Tensor], Any] | None = None,
        *,
        split: str | None = None,
        image_key: str | None = None,
        label_key: str | None = None,
        shape: Sequence[int] | None = None,
        dtype: Any = None,
        pixel_range: Sequence[float] | None = None,
        classes: Sequence[str] | None = None,
        resize: Resize | None = None,
        channel_order: ChannelOrder | None = None,
        layout: Layout | None = None,
        labelled: bool = True,
        verify: bool = True,
    ) -> None:
        options = Options(
            image_key, label_key, shape, dtype, pixel_range, classes, resize, channel_order, layout, labelled
        )
        self.records = ImageRecords(find_files(source, split), options, verify)
        if labelled and self.records.labels is None:
            raise NoLabels(self.records.keys.no_label)
        self.transform = transform
        # int64, or float32 if any is no whole number
        self.labels: np.ndarray = np.full(len(self.records), -1) if self.records.labels is None else self.records.labels
        self.classes = self.records.classes
        self.shape = self.records.shape  # (H, W, C), or None while the sizes differ
        self.resize = self.records.resize  # what made or makes these pixels from photos, where known

    def for_model(self, resize: Resize) -> "TFRecordDataset":
        """The same records as a model takes them: uint8, and sized and turned as `resize` does to photos."""
        view = copy.copy(self)
        view.records = self.records.for_model(resize)
        view.shape, view.resize = view.records.shape, view.records.resize
        return view

    @property
    def layout(self) -> Layout:
        """How these records are read. Pass it on to read other splits and later data in the same way."""
        return self.records.layout

    @property
    def assumptions(self) -> list[str]:
        """What had to be guessed so far, as it was logged."""
        return self.records.assumptions

    @property
    def pixel_range(self) -> tuple[float, float]:
        """The stored values of black and white."""
        return self.records.pixel_range

    @property
    def names(self) -> list[str] | None:
        """The file that each record was made from, where known."""
        return self.records.names

    @cached_property
    def origins(self) -> Origins | None:
        """Each record's sample and lot, for a split that `pack` made from photos."""
        return read_origins(*self.records.packed_split) if self.records.packed_split else None

    @property
    def manifest(self) -> Manifest | None:
        return read_manifest(self.records.packed_split[0]) if self.records.packed_split else None

    @cached_property
    def fingerprint(self) -> str:
        """The same for the same records in the same order, however they are sharded, compressed or named."""
        return self.records.shards.fingerprint()

    def place(self, index: int) -> str:
        """A record's file, number and offset, for messages."""
        return self.records.shards.place(index)

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"TFRecordDataset({len(self):,} records, shape={self.shape}, dtype={self.records.dtype})"

    def __getitem__(self, index: int) -> tuple[Any, int | float]:
        index = operator.index(index)
        image = torch.from_numpy(self.records.read_one(index, channels_first=True).transpose(2, 0, 1))
        return self.transform(image) if self.transform else image, self.labels.item(index)

    def __getitems__(self, indices: Indices) -> list[tuple[Any, int | float]]:
        """What a DataLoader calls for a batch."""
        indices = _as_array(indices)
        if self.shape is None or type(self).__getitem__ is not TFRecordDataset.__getitem__:
            return [self[index] for index in indices.tolist()]
        # Collating would reorder the channels otherwise, image by image and more slowly.
        pixels = self.records.read(indices, threads=get_worker_info() is None, channels_first=True)
        images = torch.from_numpy(pixels.transpose(0, 3, 1, 2)).unbind()
        samples = map(self.transform, images) if self.transform else images
        return list(zip(samples, self.labels.take(indices).tolist(), strict=True))

    def gather(self, indices: Indices) -> tuple[torch.Tensor, torch.Tensor]:
        """These images as one NCHW tensor in channels-last memory, without `transform`, and their labels."""
        return self._gather(_as_array(indices), threads=True)

    def batches(
        self, batch_size: int, shuffle: bool = False, seed: int = 0
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """One epoch: every record once, the last batch perhaps shorter. Pass another `seed` for each epoch."""
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}.")
        order = np.random.default_rng(seed).permutation(len(self)) if shuffle else np.arange(len(self))
        parts = (order[start : start + batch_size] for start in range(0, len(self), batch_size))
        if self.transform:
            return map(self._collated, parts)
        if self.records.reader.is_slow:
            return map_in_order(self._gather, parts, chunk=1)
        return map(self._gather, parts)

    def _gather(self, indices: np.ndarray, threads: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        images = self.records.read(indices, threads).transpose(0, 3, 1, 2)
        return torch.from_numpy(images), torch.from_numpy(self.labels.take(indices))

    def _collated(self, indices: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        images = default_collate([image for image, _ in self.__getitems__(indices)])
        return images, torch.from_numpy(self.labels.take(indices))


def _as_array(indices: Indices) -> np.ndarray:
    array = np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"indices must be a flat list of integers, not {array.dtype} of shape {array.shape}")
    return array.astype(np.int64, copy=False)
