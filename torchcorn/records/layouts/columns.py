"""The one pass over a set of records that notes each one's label, size and place of its image."""

from collections.abc import Callable

import numpy as np

from torchcorn.records.format.examples import NOT_AN_EXAMPLE, Values, kind_of, parse_example
from torchcorn.records.format.framing import Frames
from torchcorn.records.format.scanning import TAGS, Spans, find_features, read_numbers
from torchcorn.records.layouts.encoded import header_shapes
from torchcorn.records.layouts.keys import Key, Keys, SizeKeys, stated_sizes
from torchcorn.records.layouts.options import LayoutError

SCATTERED = -1  # the offset of pixels that do not lie in their record as one run of bytes

Refuse = Callable[[int, str], LayoutError]


class Columns:
    """Collects arrays with one row a record, as `add` is given each run of records."""

    def __init__(self, keys: Keys, encoded: bool, list_dtype: str) -> None:
        self._keys, self._encoded, self._list_dtype = keys, encoded, list_dtype
        self._parts: dict[str, list[np.ndarray]] = {"spans": [], "labels": [], "sizes": []}
        self.label_texts: dict[bytes, int] = {}  # text labels are numbered as they appear

    def take(self, name: str) -> np.ndarray:
        """The column "spans" (the image's bounds in its payload), "labels" or "sizes"; empty if there is none."""
        return np.concatenate(self._parts.pop(name) or [np.empty(0)])

    def add(self, frames: Frames) -> None:
        def refuse(row: int, problem: str) -> LayoutError:
            frames.check()  # damage is the likelier cause, and the more useful message
            return LayoutError(f"{frames.damage(row, problem)}.")

        image, label = self._keys.image, self._keys.label
        sizes = {} if self._encoded else self._keys.sizes
        wanted = [image, *sizes, *([label] if label else [])]
        found = find_features(frames.data, frames.starts, frames.ends, {key.name for key in wanted})

        spans = self._image_spans(frames, found[image.name], refuse)
        self._parts["spans"].append(spans)
        if self._encoded:
            shapes = header_shapes(frames.data, frames.starts + spans[:, 0], frames.starts + spans[:, 1])
            self._parts["sizes"].append(shapes.clip(0, 2**31 - 1).astype(np.int32))
        else:
            self._parts["sizes"].append(read_size_fields(frames, found, sizes))
        if label and label.kind == "bytes":
            texts = read_texts(frames, found[label.name], label, refuse)
            numbers = [self.label_texts.setdefault(text, len(self.label_texts)) for text in texts]
            self._parts["labels"].append(np.array(numbers, np.int64))
        elif label:
            values = _numbers(frames, found[label.name], label, refuse)
            self._parts["labels"].append(values[:, 0] if label.count == 1 else _hot_index(values, label, refuse))

    def _image_spans(self, frames: Frames, found: Spans, refuse: Refuse) -> np.ndarray:
        key = self._keys.image
        spans = (np.column_stack([found.starts, found.ends]) - frames.starts[:, None]).astype(np.int32)
        in_place = (found.tags == TAGS[key.kind]) & (key.kind != "int64")
        for row in np.flatnonzero(~in_place).tolist():
            payload = frames.payload(row)
            values = _parsed(payload, key, row, refuse)
            if kind_of(values) != key.kind or (key.kind == "bytes" and len(values) > 1):
                raise refuse(row, _unlike_the_first(key, values))
            if key.kind == "int64" and not np.array_equal(values, np.asarray(values).astype(self._list_dtype)):
                raise refuse(row, f"{key.name!r} holds numbers that do not fit {self._list_dtype}; pass another dtype")
            pixels = pixel_bytes(values, self._list_dtype)
            offset = payload.find(pixels) if key.kind == "bytes" else SCATTERED
            spans[row] = offset, offset + len(pixels)
        return spans


def pixel_bytes(values: Values, list_dtype: str) -> bytes:
    return values.astype(list_dtype).tobytes() if isinstance(values, np.ndarray) else values[0]


def read_texts(frames: Frames, found: Spans, key: Key, refuse: Refuse) -> list[bytes]:
    view = frames.data.data
    texts = [bytes(view[start:end]) for start, end in zip(found.starts.tolist(), found.ends.tolist(), strict=True)]
    for row in np.flatnonzero(found.tags != TAGS["bytes"]).tolist():
        values = _parsed(frames.payload(row), key, row, refuse)
        if kind_of(values) != "bytes" or len(values) != 1:
            raise refuse(row, _unlike_the_first(key, values))
        texts[row] = values[0]
    return texts


def read_size_fields(frames: Frames, found: dict[str, Spans], keys: SizeKeys) -> np.ndarray:
    """Height, width and channels as each record states them; zero where it does not."""
    fields = np.zeros((len(frames), 3), np.int32)
    for key, columns in keys.items():
        count = len(range(3)[columns])
        numbers, sound = read_numbers(frames.data, found[key.name], "int64", count)
        for row in np.flatnonzero(~sound).tolist():
            stated = stated_sizes((parse_example(frames.payload(row)) or {}).get(key.name, []))
            numbers[row] = [*stated, 1][:count] if count - 1 <= len(stated) <= count and stated else 0
        fields[:, columns] = numbers.clip(0, 2**31 - 1)
    return fields


def _numbers(frames: Frames, found: Spans, key: Key, refuse: Refuse) -> np.ndarray:
    """`key.count` numbers a record."""
    numbers, sound = read_numbers(frames.data, found, key.kind, key.count)
    for row in np.flatnonzero(~sound).tolist():
        values = _parsed(frames.payload(row), key, row, refuse)
        if kind_of(values) != key.kind or len(values) != key.count:
            raise refuse(row, _unlike_the_first(key, values))
        numbers[row] = values
    return numbers


def _hot_index(values: np.ndarray, key: Key, refuse: Refuse) -> np.ndarray:
    for row in np.flatnonzero(((values == 1).sum(axis=1) != 1) | ((values != 0).sum(axis=1) != 1)).tolist():
        raise refuse(
            row, f"the label {key.name!r} holds {key.count} numbers that are not one-hot, so it names no class"
        )
    return values.argmax(axis=1)


def _parsed(payload: bytes, key: Key, row: int, refuse: Refuse) -> Values:
    if (features := parse_example(payload)) is None:
        raise refuse(row, NOT_AN_EXAMPLE)
    if key.name not in features:
        raise refuse(row, f"it lacks the feature {key.name!r}, which the first record has")
    return features[key.name]


def _unlike_the_first(key: Key, values: Values) -> str:
    return f"{key.name!r} holds {len(values)} x {kind_of(values)}, but {key.count} x {key.kind} in the first record"
