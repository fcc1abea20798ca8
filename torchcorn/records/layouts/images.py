"""A set of records read as labelled images, in NumPy."""

import copy
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from torchcorn.errors import InputError, some_of
from torchcorn.records.format.examples import NOT_AN_EXAMPLE, parse_example
from torchcorn.records.format.framing import Damage, RecordFile, intact_frames, place, walk
from torchcorn.records.format.scanning import find_features
from torchcorn.records.format.shards import Shards
from torchcorn.records.layouts.columns import Columns, read_texts
from torchcorn.records.layouts.encoded import shape_problem, usual_format
from torchcorn.records.layouts.keys import Keys, choose_keys
from torchcorn.records.layouts.labels import numeric_labels, text_labels
from torchcorn.records.layouts.layout import Form, Layout, Shape
from torchcorn.records.layouts.manifest import MANIFEST_NAME, read_names
from torchcorn.records.layouts.metadata import Metadata, metadata_of
from torchcorn.records.layouts.options import CHANNELS, LayoutError, NoLabels, Options, how_to_pass, shape_text
from torchcorn.records.layouts.raw import RawLayout, check_trained_range, conventional_range, raw_layout
from torchcorn.records.layouts.reader import ImageBytes, PixelReader
from torchcorn.records.parallel import map_in_order
from torchcorn.records.photos import Resize
from torchcorn.records.pixels.plain import MAX_PIXELS, MAX_SIDE
from torchcorn.records.sources.compression import open_record_file

logger = logging.getLogger(__name__)

_SAMPLE_RECORDS = 16
_RANGE_SAMPLE_BYTES = 2**24


class ImageRecords:
    """`shape` is that of every image as read, or None if they differ. `labels` is None if there are none."""

    def __init__(self, paths: Sequence[Path], options: Options, verify: bool = True) -> None:
        files = list(map_in_order(open_record_file, paths, chunk=1))
        self.paths = [path.absolute() for path in paths]
        self.options, self._metadata = options, metadata_of(self.paths)
        self.packed_split = self._metadata.packed_split(self.paths)
        self.keys, self.format = _first_look(files, options, self._metadata, verify)
        self._form: Form = "packed" if self._metadata.source == MANIFEST_NAME else "encoded" if self.format else "raw"
        self._trained = options.trained.for_form(self._form)
        is_integer_list = self.keys.image.kind == "int64" and "int" in (self._trained.dtype or "")
        list_type = options.dtype or (self._trained.dtype if is_integer_list else None)
        self.dtype = "float32" if self.keys.image.kind == "float32" else list_type or "uint8"
        columns = Columns(self.keys, self.format is not None, self.dtype)
        self.shards = Shards(files, verify, columns.add)
        if problem := self._metadata.wrong_count(self.paths, len(self)):
            raise InputError(f"{self._where(len(self) - 1)}: {problem}.")
        self._images = ImageBytes(self.shards, columns.take("spans"), self.keys.image.name, self.dtype)

        self._stored = self._find_shapes(columns.take("sizes"))
        self.stored_shapes, self.dtype = self._stored.shapes, self._stored.dtype  # a row for all records, or for each
        self.assumptions: list[str] = []
        for assumption in filter(None, (self.keys.assumption, self._stored.assumption)):
            self._assume(assumption)
        self.channel_order = options.channel_order or self._trained.channel_order
        if options.channel_order == "bgr" and self._channels not in (3, 4):
            raise LayoutError(f"{self._where(0)}: its image has no colours to reorder, so leave out channel_order.")
        self.shape, self.applied_resize = self._output_shape()
        self.resize = self.applied_resize or (self._metadata.resize if self.shape == self._metadata.shape else None)
        is_bgr = self.channel_order == "bgr"
        self._reader = PixelReader(self._images, self._stored, self.format is not None, is_bgr, self.applied_resize)
        self.labels, self.classes = self._find_labels(columns.take("labels"), list(columns.label_texts))

    def __len__(self) -> int:
        return len(self.shards)

    @property
    def layout(self) -> Layout:
        """How these records are read, for a model to keep."""
        is_one_raw_shape = self.format is None and len(self.stored_shapes) == 1
        return Layout(
            form=self._form,
            image_key=self.keys.image.name,
            label_key=self.keys.label.name if self.keys.label else None,
            dtype=self.dtype,
            shape=tuple(self.stored_shapes[0].tolist()) if is_one_raw_shape else None,
            planar=self._stored.planar,
            ignores_size_fields=self._stored.ignores_size_fields,
            pixel_range=self.pixel_range,
            channel_order=self.channel_order,
            as_stored=self._trained.as_stored,
        )

    @property
    def is_slow(self) -> bool:
        """Whether reading is enough work to share among threads."""
        return self._reader.is_slow

    def for_model(self, resize: Resize) -> "ImageRecords":
        """These records as a model takes them: uint8 from 0 to 255, sized and turned as `resize` does to photos."""
        view, as_stored = copy.copy(self), self._trained.as_stored
        if self.dtype != "uint8" or (self.pixel_range != (0, 255) and not as_stored):
            view._reader = replace(self._reader, rescaled_from=self.pixel_range)
        if as_stored and self.shape is not None:
            return view
        view.shape, view.resize = (resize.height, resize.width, resize.channels), resize
        if self._channels != resize.channels and (self._channels not in CHANNELS or resize.channels not in (1, 3)):
            raise LayoutError(
                f"{self._where(0)}: its image has {self._channels} channels, and the model takes {resize.channels}."
            )
        is_ready = (self.stored_shapes == view.shape).all() and (self.format is None or self._form == "packed")
        view.applied_resize = None if is_ready else resize
        view._reader = replace(view._reader, resize=view.applied_resize)
        return view

    def read(self, indices: np.ndarray, threads: bool = True) -> np.ndarray:
        """These images as one NHWC array."""
        if self.shape is None:
            raise self._mixed_sizes()
        return self._reader.read(indices, self.shape, threads)

    def read_one(self, index: int) -> np.ndarray:
        """One HWC image, at its own size if the sizes differ and nothing resizes them."""
        height, width, channels = self.shape or self.stored_shapes[index].tolist()
        channels = self._channels if self.format and not self.shape else channels
        return self._reader.read(np.array([index]), (height, width, channels), threads=False)[0]

    @cached_property
    def pixel_range(self) -> tuple[float, float]:
        """The stored values of black and white."""
        trained, where = self._trained, self.shards.files[0].address
        is_like_trained = trained.dtype == self.dtype or ("float" in self.dtype and "float" in (trained.dtype or ""))
        known = trained.pixel_range if is_like_trained else None
        if self.options.pixel_range or (self.dtype == "uint8" and (self.format or known in (None, (0, 255)))):
            return self.options.pixel_range or known or (0, 255)
        count = max(_SAMPLE_RECORDS, _RANGE_SAMPLE_BYTES // int(np.ptp(self._images.spans[0])))
        sample = np.frombuffer(b"".join(self._images.read(self.shards.spread(count))), self.dtype)
        if known:
            check_trained_range(sample, *known, where)
            return known
        black, white = conventional_range(sample, where)
        advice = how_to_pass(pixel_range=("LOW", "HIGH"))
        self._assume(f"assuming {black:g} is black and {white:g} white. If that is wrong, pass {advice}")
        return black, white

    @cached_property
    def names(self) -> list[str] | None:
        """The file that each record was made from."""
        if self.packed_split and (names := read_names(*self.packed_split)) and len(names) == len(self):
            return names
        if (key := self.keys.name) is None:
            return None
        with suppress(LayoutError):  # some records have no name
            return [
                text.decode(errors="backslashreplace")
                for file in self.shards.files
                for frames in intact_frames(file)
                for found in find_features(frames.data, frames.starts, frames.ends, [key.name]).values()
                for text in read_texts(frames, found, key, lambda _, problem: LayoutError(problem))
            ]
        return None

    @cached_property
    def _channels(self) -> int:
        return int(self.stored_shapes[:, 2].max())

    def _assume(self, assumption: str) -> None:
        self.assumptions.append(f"{self.shards.files[0].address}: {assumption}.")
        logger.warning("%s", self.assumptions[-1])  # Python shows nothing milder unless logging is set up

    def _where(self, index: int) -> str:
        """A record's place for a complaint about it, unless it is damaged: then that is raised."""
        self.shards.read(np.array([index]))
        damage = self.shards.damage(index, "")
        return place(damage.file, damage.record or 0, damage.offset or 0)

    def _find_shapes(self, sizes: np.ndarray) -> RawLayout:
        if self.format is not None:
            if self.dtype != "uint8":
                raise LayoutError(f"{self._where(0)}: {self.format} images are read as uint8; pass no dtype.")
            areas = sizes[:, 0].astype(np.int64) * sizes[:, 1]
            for index in np.flatnonzero((areas == 0) | (areas > MAX_PIXELS) | (sizes.max(axis=1) > MAX_SIDE))[:1]:
                raise InputError(f"{self._where(index)}: {shape_problem(sizes[index])}.")
            self._check_one_of_each(sizes[:, 2])
            self._check_one_of_each(areas.clip(areas.min(), areas.min() + 1))
            return RawLayout(sizes[:1] if (sizes == sizes[0]).all() else sizes, "uint8")
        options, lengths = self.options, np.diff(self._images.spans)[:, 0]
        if self.keys.image.kind != "bytes":
            options = replace(options, dtype=self.dtype)
        if options.shape is None and (shape := self._metadata.shape) and np.prod(shape) == lengths[0]:
            options = replace(options, shape=shape)
        samples = self._images.read(self.shards.spread(_SAMPLE_RECORDS))
        return raw_layout(lengths, sizes, samples, options, self._trained, self._where)

    def _output_shape(self) -> tuple[Shape | None, Resize | None]:
        """The shape that images are read at, and the resize that gives it if they are not stored so."""
        stored, wanted, resize = self.stored_shapes, self.options.shape, self.options.resize
        one_size = bool((stored[:, :2] == stored[0, :2]).all())
        shape = (int(stored[0, 0]), int(stored[0, 1]), self._channels)
        if self.format is None:
            if len(stored) == 1:
                return shape, None
            if self.dtype != "uint8" or not np.isin(stored[:, 2], CHANNELS).all():
                return None, None
        elif one_size and wanted in (None, shape):
            return shape, None
        elif wanted is not None:
            if wanted[2] not in CHANNELS:
                raise LayoutError(f"{self._where(0)}: {self.format} images cannot be read with {wanted[2]} channels.")
            height, width, channels = wanted
            resize = msgspec.structs.replace(resize or Resize(1, 1), height=height, width=width, channels=channels)
        return ((resize.height, resize.width, resize.channels) if resize else None), resize

    def _find_labels(self, stored: np.ndarray, texts: list[bytes]) -> tuple[np.ndarray | None, tuple[str, ...] | None]:
        if self.keys.label is None:
            return None, None
        given = self.options.classes
        is_later_data = self.options.trained.label_key is not None
        if texts == [b""] or (is_later_data and stored.dtype.kind == "i" and (stored == -1).all()):
            value = "empty" if texts else -1
            raise NoLabels(f"{self.shards.files[0].address}: every label is {value}, which stands for unknown.")
        if texts:
            self._check_one_of_each(stored)
            return text_labels(stored, texts, given, self._where)
        # These records decide the range and type of all labels, so they must not be damaged.
        with np.errstate(invalid="ignore"):
            self.shards.read(np.array([stored.argmin(), stored.argmax(), (stored % 1).argmax()]))
        return numeric_labels(stored, given, self._where), given or self._metadata.classes_of(self.keys.label.name)

    def _check_one_of_each(self, values: np.ndarray) -> None:
        """A damaged record must not invent a class or a size, which would change how the others are read."""
        firsts = np.unique(values, return_index=True)[1]
        for start in range(0, len(firsts), _SAMPLE_RECORDS):
            self.shards.read(firsts[start : start + _SAMPLE_RECORDS])

    def _mixed_sizes(self) -> LayoutError:
        stored = self.stored_shapes
        other = int((stored[:, : 2 if self.format else 3] != stored[0, : 2 if self.format else 3]).any(axis=1).argmax())
        advice = "Pass `resize=Resize(H, W)`" if self.dtype == "uint8" else "Resize them with a `transform`"
        if self.format:
            advice += f", or {how_to_pass(shape=('H', 'W', 'C'))}"
        return LayoutError(
            f"{self._where(other)}: its image is {shape_text(stored[other])} but the first is "
            f"{shape_text(stored[0])}, so they cannot share a batch. {advice}."
        )


def _first_look(files: list[RecordFile], options: Options, metadata: Metadata, verify: bool) -> tuple[Keys, str | None]:
    """The features to read, going by the first record, and the images' format if most of the first few have one."""
    examples, where = [], ""
    for found in (found for file in files for found in islice(walk(file, _SAMPLE_RECORDS), 1)):
        if isinstance(found, Damage):
            raise found.error()
        if verify:
            found.check()
        examples += [parse_example(found.payload(row)) for row in range(len(found))]
        where = where or place(found.file.address, 0, 0)
        if len(examples) >= _SAMPLE_RECORDS:
            break
    if not examples:
        raise LayoutError(f"{some_of([file.address for file in files])}: empty, with no records to read.")
    if (first := examples[0]) is None:
        raise LayoutError(f"{where}: {NOT_AN_EXAMPLE}, so it holds no image and label.")
    keys = choose_keys(first, where, options, Layout(image_key=metadata.image_key, label_key=metadata.label_key))
    images = [(example or {}).get(keys.image.name) for example in examples]
    return keys, usual_format([image[0] for image in images if isinstance(image, list) and image])
