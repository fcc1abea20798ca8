"""The one pass over a set of records that notes each one's label, size and place of its image."""

from collections.abc import Callable, Iterator

import numpy as np

from torchcorn.records.format.examples import NOT_AN_EXAMPLE, Values, kind_of, parse_example
from torchcorn.records.format.framing import Frames
from torchcorn.records.format.scanning import TAGS, Spans, find_features, read_numbers
from torchcorn.records.layouts.encoded import header_shapes
from torchcorn.records.layouts.keys import Key, Keys, SizeKeys, stated_sizes
from torchcorn.records.layouts.options import LayoutError

SCATTERED = -1  # the offset of pixels that do not lie in their record as one run of bytes

Complain = Callable[[Frames, int, str], None]  # of a row, and what is wrong with it


def _refuse(frames: Frames, row: int, problem: str) -> None:
    frames.check()  # damage is the likelier cause, and the more useful message
    raise LayoutError(f"{frames.damage(row, problem)}.")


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
        image, label, sizes = self._keys.image, self._keys.label, {} if self._encoded else self._keys.sizes
        found = find_features(frames.data, frames.starts, frames.ends, {image.name, *sizes, (label or image).name})
        spans = byte_spans(frames, found[image.name], image, self._list_dtype)
        self._parts["spans"].append(spans)
        stated = header_shapes(frames, spans) if self._encoded else read_size_fields(frames, found, sizes)
        self._parts["sizes"].append(stated)
        if label and label.kind == "bytes":
            texts = read_texts(frames, found[label.name], label.name)
            numbers = [self.label_texts.setdefault(text, len(self.label_texts)) for text in texts]
            self._parts["labels"].append(np.array(numbers, np.int64))
        elif label:
            self._parts["labels"].append(_numeric_labels(frames, found[label.name], label))


def byte_spans(frames: Frames, found: Spans, key: Key, list_dtype: str, complain: Complain = _refuse) -> np.ndarray:
    """Where each payload holds this feature's bytes. A list of numbers counts as an array of `list_dtype`."""
    spans = (np.column_stack([found.starts, found.ends]) - frames.starts[:, None]).astype(np.int32)
    for row, values in _parsed(frames, (found.tags != TAGS[key.kind]) | (key.kind == "int64"), key, complain):
        if key.kind == "int64" and not np.array_equal(values, np.asarray(values).astype(list_dtype)):
            complain(frames, row, f"{key.name!r} holds numbers that do not fit {list_dtype}; pass another dtype")
        data = pixel_bytes(values, list_dtype)
        offset = frames.payload(row).find(data) if key.kind == "bytes" else SCATTERED
        spans[row] = offset, offset + len(data)
    return spans


def pixel_bytes(values: Values, list_dtype: str) -> bytes:
    return values.astype(list_dtype).tobytes() if isinstance(values, np.ndarray) else values[0]


def read_texts(frames: Frames, found: Spans, name: str) -> list[bytes]:
    return list(map(bytes, frames.parts(byte_spans(frames, found, Key(name, "bytes", 1), "uint8"))))


def read_size_fields(frames: Frames, found: dict[str, Spans], keys: SizeKeys) -> np.ndarray:
    """Height, width and channels as each record states them; zero where it does not."""
    fields = np.zeros((len(frames), 3), np.int32)
    for name, columns in keys.items():
        count = len(columns)
        numbers, sound = read_numbers(frames.data, found[name], "int64", count)
        for row in np.flatnonzero(~sound).tolist():
            stated = stated_sizes((parse_example(frames.payload(row)) or {}).get(name, []))
            numbers[row] = [*stated, 1][:count] if count - 1 <= len(stated) <= count and stated else 0
        fields[:, columns] = numbers.clip(0, 2**31 - 1)
    return fields


def _numeric_labels(frames: Frames, found: Spans, key: Key) -> np.ndarray:
    numbers, sound = read_numbers(frames.data, found, key.kind, key.length or 1)
    for row, values in _parsed(frames, ~sound, key, _refuse):
        numbers[row] = values
    if key.length == 1:
        return numbers[:, 0]
    for row in np.flatnonzero(((numbers == 1).sum(axis=1) != 1) | ((numbers != 0).sum(axis=1) != 1)).tolist():
        _refuse(frames, row, f"the label {key.name!r} holds {key.length} numbers that are not one-hot")
    return numbers.argmax(axis=1)


def _parsed(frames: Frames, unread: np.ndarray, key: Key, complain: Complain) -> Iterator[tuple[int, Values]]:
    """The feature in the rows that the quick scan left to protobuf, where it is like the first record's."""
    for row in np.flatnonzero(unread).tolist():
        if (features := parse_example(frames.payload(row))) is None:
            complain(frames, row, NOT_AN_EXAMPLE)
        elif (values := features.get(key.name)) is None:
            complain(frames, row, f"it lacks the feature {key.name!r}, which the first record has")
        elif kind_of(values) != key.kind or key.length not in (None, len(values)):
            first = f"{key.length} x {key.kind}" if key.length else key.kind
            complain(frames, row, f"{key.name!r} holds {len(values)} x {kind_of(values)}, but {first} in the first")
        else:
            yield row, values
