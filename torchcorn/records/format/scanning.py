"""Finds features in thousands of Examples at once, by stepping through all of them together with NumPy.

Only the plain encoding that protobuf libraries write is followed, in any order of features:

    Example{1: Features{1: repeated Entry{1: key, 2: Feature{kind: List{1: one byte string, or packed numbers}}}}}

A record in any other form is marked, and left to protobuf itself.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# A tag is a field's number, shifted left by three, plus 2 for "a length and that many bytes follow".
_FIELD_1, _FIELD_2, _FIELD_3 = 0x0A, 0x12, 0x1A
TAGS = {"bytes": _FIELD_1, "float32": _FIELD_2, "int64": _FIELD_3}
_MAX_FEATURES = 128


@dataclass(frozen=True)
class Spans:
    """Where each record keeps the values of one feature. `tags` gives their kind, and is 0 if they were not found."""

    tags: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


def find_features(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, keys: Iterable[str]) -> dict[str, Spans]:
    """Locate `keys` in the Examples that lie between `starts` and `ends`."""
    found = {key: Spans(np.zeros(len(starts), np.uint8), starts.copy(), starts.copy()) for key in keys}
    tags, cursors, stops = _field(data, starts, ends)
    plain = (tags == _FIELD_1) & (stops == ends)
    for _ in range(_MAX_FEATURES):
        rows = np.flatnonzero(plain & (cursors < ends))
        if not len(rows):
            break
        entry_tags, entries, entry_ends = _field(data, cursors[rows], ends[rows])
        key_tags, names, name_ends = _field(data, entries, entry_ends)
        value_tags, values, value_ends = _field(data, name_ends, entry_ends)
        plain[rows] = (
            (entry_tags == _FIELD_1) & (key_tags == _FIELD_1) & (value_tags == _FIELD_2) & (value_ends == entry_ends)
        )
        cursors[rows] = entry_ends
        for key, spans in found.items():
            if len(hits := _equal(data, names, name_ends, key.encode())):
                kinds, lists, list_ends = _field(data, values[hits], value_ends[hits])
                item_tags, items, item_ends = _field(data, lists, list_ends)
                where = rows[hits]
                spans.tags[where] = kinds * ((item_tags == _FIELD_1) & (item_ends == value_ends[hits]))
                spans.starts[where], spans.ends[where] = items, item_ends
    for spans in found.values():
        spans.tags[~plain | (cursors < ends)] = 0
    return found


def read_numbers(data: np.ndarray, spans: Spans, kind: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A row of `count` numbers for each record, and which records really hold that many of this kind."""
    sound = spans.tags == TAGS[kind]
    if kind == "int64" and count == 1:
        values, ends = read_varints(data, spans.starts)
        return values[:, None], sound & (ends == spans.ends)
    stored = np.dtype("<f4" if kind == "float32" else np.uint8)  # integers under 128 take one byte each
    sound &= spans.ends - spans.starts == count * stored.itemsize
    values = np.zeros((len(sound), count), kind)
    if sound.any():
        values[sound] = sliding_window_view(data, count * stored.itemsize)[spans.starts[sound]].view(stored)
    return values, sound if kind == "float32" else sound & (values < 0x80).all(axis=1)


def _field(data: np.ndarray, starts: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tag of the field at each start, and the bounds of its content. The tag is 0 if it passes its limit."""
    lengths, contents = read_varints(data, starts + 1)
    fits = (lengths >= 0) & (lengths <= limits - contents)
    return data.take(starts, mode="clip") * fits, contents, contents + lengths * fits


def read_varints(data: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The number at each start, and where it ends; past the end of `data` if it never does."""
    byte = data.take(starts, mode="clip")
    values, ends, more = (byte & 0x7F).astype(np.int64), starts + 1, byte > 0x7F
    for shift in range(7, 64, 7):
        if not np.count_nonzero(more):
            return values, ends
        byte = data.take(ends, mode="clip") * more
        values |= (byte & 0x7F).astype(np.int64) << shift
        ends += more
        more = byte > 0x7F
    return values, np.where(more, len(data) + 1, ends)


def _equal(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, text: bytes) -> np.ndarray:
    """The positions at which the bytes from start to end are `text`."""
    hits = np.flatnonzero(ends - starts == len(text))
    if not len(hits) or not text:
        return hits
    texts = np.ndarray(len(data) - len(text) + 1, f"V{len(text)}", data, strides=(1,))
    return hits[texts[starts[hits]] == np.void(text)]
