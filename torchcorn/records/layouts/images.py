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
from torchcorn.records.layouts.metadata import metadata_of
from torchcorn.records.layouts.options import CHANNELS, LayoutError, NoLabels, Options, how_to_pass, shape_text
from torchcorn.records.layouts.raw import RawLayout, black_and_white, one_row_if_equal, raw_layout
from torchcorn.records.layouts.reader import ImageBytes, PixelReader
from torchcorn.records.parallel import map_in_order
from torchcorn.records.photos import Resize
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
        self.assumptions: list[str] = []
        self._address = files[0].address
        self.keys, self.format = self._first_look(files, verify)
        self._form: Form = "packed" if self._metadata.source == MANIFEST_NAME else "encoded" if self.format else "raw"
        self._trained = (options.layout or Layout()).for_form(self._form)
        is_integer_list = self.keys.image.kind == "int64" and "int" in (self._trained.dtype or "")
        list_type = options.dtype or (self._trained.dtype if is_integer_list else None)
        self.dtype = "float32" if self.keys.image.kind == "float32" else list_type or "uint8"
        columns = Columns(self.keys, self.format is not None, self.dtype)
        self.shards = Shards(files, verify, columns.add)
        if problem := self._metadata.wrong_count(self.paths, len(self)):
            raise InputError(f"{self._where(len(self) - 1)}: {problem}.")
        self._images = ImageBytes(self.shards, columns.take("spans"), self.keys.image.name, self.dtype)

        self._stored = (self._encoded_layout if self.format else self._raw_layout)(columns.take("sizes"))
        self.stored_shapes, self.dtype = self._stored.shapes, self._stored.dtype  # a row for all records, or for each
        self._channels = int(self.stored_shapes[:, 2].max())
        self.channel_order = options.channel_order or self._trained.channel_order
        if options.channel_order == "bgr" and self._channels not in (3, 4):
            raise LayoutError(f"{self._where(0)}: its image has no colours to reorder, so leave out channel_order.")
        self.shape, self.applied_resize = self._output_shape()
        self.resize = self.applied_resize or (self._metadata.resize if self.shape == self._metadata.shape else None)
        is_bgr = self.channel_order == "bgr"
        self.reader = PixelReader(self._images, self._stored, self.format is not None, is_bgr, self.applied_resize)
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

    def for_model(self, resize: Resize) -> "ImageRecords":
        """These records as a model takes them: uint8 from 0 to 255, sized and turned as `resize` does to photos."""
        view, as_stored = copy.copy(self), self._trained.as_stored
        if self.dtype != "uint8" or (self.pixel_range != (0, 255) and not as_stored):
            view.reader = replace(self.reader, rescaled_from=self.pixel_range)
        if as_stored and self.shape is not None:
            return view
        view.shape, view.resize = (resize.height, resize.width, resize.channels), resize
        if self._channels != resize.channels and (self._channels not in CHANNELS or resize.channels not in (1, 3)):
            raise LayoutError(
                f"{self._where(0)}: its image has {self._channels} channels, and the model takes {resize.channels}."
            )
        is_ready = (self.stored_shapes == view.shape).all() and (self.format is None or self._form == "packed")
        view.applied_resize = None if is_ready else resize
        view.reader = replace(view.reader, resize=view.applied_resize)
        return view

    def read(self, indices: np.ndarray, threads: bool = True, channels_first: bool = False) -> np.ndarray:
        """These images as one NHWC array, whose memory is NCHW if `channels_first`."""
        if self.shape is None:
            other = int(self._differs_from_first().argmax())
            advice = "Pass `resize=Resize(H, W)`" if self.dtype == "uint8" else "Resize them with a `transform`"
            raise LayoutError(
                f"{self._where(other)}: its image is {shape_text(self.stored_shapes[other])} but the first is "
                f"{shape_text(self.stored_shapes[0])}, so they cannot share a batch. {advice}."
            )
        return self.reader.read(indices, self.shape, threads, channels_first)

    def read_one(self, index: int, channels_first: bool = False) -> np.ndarray:
        """One HWC image, at its own size if the sizes differ and nothing resizes them."""
        height, width, channels = self.shape or self.stored_shapes[index].tolist()
        channels = self._channels if self.format and not self.shape else channels
        return self.reader.read(np.array([index]), (height, width, channels), False, channels_first)[0]

    @cached_property
    def pixel_range(self) -> tuple[float, float]:
        """The stored values of black and white."""
        trained = self._trained
        is_like_trained = trained.dtype == self.dtype or ("float" in self.dtype and "float" in (trained.dtype or ""))
        known = trained.pixel_range if is_like_trained else None
        if self.options.pixel_range or (self.dtype == "uint8" and (self.format or known in (None, (0, 255)))):
            black, white = self.options.pixel_range or known or (0, 255)
            return black, white
        count = max(_SAMPLE_RECORDS, _RANGE_SAMPLE_BYTES // int(np.ptp(self._images.spans[0])))
        sample = np.frombuffer(b"".join(self._images.read(self.shards.spread(count))), self.dtype)
        return black_and_white(sample, known, self._address, self._assume)

    @cached_property
    def names(self) -> list[str] | None:
        """The file that each record was made from."""
        if self.packed_split and (names := read_names(*self.packed_split)) and len(names) == len(self):
            return names
        if key := self.keys.name:
            with suppress(LayoutError):  # some records have no name
                return [
                    text.decode(errors="backslashreplace")
                    for file in self.shards.files
                    for run in intact_frames(file)
                    for text in read_texts(run, find_features(run.data, run.starts, run.ends, [key])[key], key)
                ]
        return None

    def _assume(self, guess: str, **options: object) -> None:
        self.assumptions.append(f"{self._address}: {guess}. If that is wrong, pass {how_to_pass(**options)}.")
        logger.warning("%s", self.assumptions[-1])  # Python shows nothing milder unless logging is set up

    def _where(self, index: int) -> str:
        """A record's place for a complaint about it, unless it is damaged: then that is raised."""
        self.shards.read(np.array([index]))
        damage = self.shards.damage(index, "")
        return place(damage.file, damage.record or 0, damage.offset or 0)

    def _first_look(self, files: list[RecordFile], verify: bool) -> tuple[Keys, str | None]:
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
        if examples[0] is None:
            raise LayoutError(f"{where}: {NOT_AN_EXAMPLE}, so it holds no image and label.")
        keys = choose_keys(examples[0], where, self.options, self._metadata.keys, self._assume)
        return keys, usual_format(examples, keys.image.name)

    def _encoded_layout(self, sizes: np.ndarray) -> RawLayout:
        if self.dtype != "uint8":
            raise LayoutError(f"{self._where(0)}: {self.format} images are read as uint8; pass no dtype.")
        areas = sizes[:, 0].astype(np.int64) * sizes[:, 1]
        for index in map(int, [areas.argmin(), areas.argmax(), sizes.max(axis=1).argmax()]):
            if problem := shape_problem(sizes[index]):
                raise InputError(f"{self._where(index)}: {problem}.")
        self._check_extremes(areas, sizes[:, 2])
        return RawLayout(one_row_if_equal(sizes))

    def _raw_layout(self, fields: np.ndarray) -> RawLayout:
        options, lengths = self.options, np.diff(self._images.spans)[:, 0]
        if self.keys.image.kind != "bytes":
            options = replace(options, dtype=self.dtype)
        if options.shape is None and (shape := self._metadata.shape) and np.prod(shape) == lengths[0]:
            options = replace(options, shape=shape)
        samples = self._images.read(self.shards.spread(_SAMPLE_RECORDS))
        return raw_layout(lengths, fields, samples, options, self._trained, self._where, self._assume)

    def _differs_from_first(self) -> np.ndarray:
        """Which images cannot share its batch. Encoded grey ones can, as RGB."""
        shapes = self.stored_shapes[:, : 2 if self.format else 3]
        return (shapes != shapes[0]).any(axis=1)

    def _output_shape(self) -> tuple[Shape | None, Resize | None]:
        """The shape that images are read at, and the resize that gives it if they are not stored so."""
        wanted, resize = self.options.shape if self.format else None, self.options.resize
        shape = (int(self.stored_shapes[0, 0]), int(self.stored_shapes[0, 1]), self._channels)
        if not self._differs_from_first().any() and wanted in (None, shape):
            return shape, None
        if wanted:
            height, width, channels = wanted
            if channels not in CHANNELS:
                raise LayoutError(f"{self._where(0)}: {self.format} images cannot be read with {channels} channels.")
            resize = msgspec.structs.replace(resize or Resize(1, 1), height=height, width=width, channels=channels)
        if resize is None or self.dtype != "uint8" or not np.isin(self.stored_shapes[:, 2], CHANNELS).all():
            return None, None
        return (resize.height, resize.width, resize.channels), resize

    def _find_labels(self, stored: np.ndarray, texts: list[bytes]) -> tuple[np.ndarray | None, tuple[str, ...] | None]:
        if self.keys.label is None:
            return None, None
        is_later_data = self.options.layout is not None and self.options.layout.label_key is not None
        if texts == [b""] or (is_later_data and stored.dtype.kind == "i" and (stored == -1).all()):
            raise NoLabels(f"{self._address}: every label is {'empty' if texts else -1}, which stands for unknown.")
        if texts:
            for index in np.unique(stored, return_index=True)[1]:  # a damaged record must not invent a class
                self.shards.read(index[None])
            return text_labels(stored, texts, self.options.classes, self._where)
        with np.errstate(invalid="ignore"):
            self._check_extremes(stored, stored % 1)
        classes = tuple(self.options.classes or ()) or self._metadata.classes_of(self.keys.label.name)
        return numeric_labels(stored, self.options.classes, self._where), classes

    def _check_extremes(self, *columns: np.ndarray) -> None:
        """The records at either end decide how all the others are read, so they must not be damaged."""
        self.shards.read(np.array([end for column in columns for end in (column.argmin(), column.argmax())]))
