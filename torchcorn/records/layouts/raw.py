"""The shape, type and range of raw pixels.

The user's word comes first, then what the records state, then the layout that the model was trained on. Only then is
anything assumed, and aloud. Where the bytes leave a doubt, it asks.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from torchcorn.records.layouts.layout import Layout, Shape
from torchcorn.records.layouts.options import CHANNELS, Assume, LayoutError, Options, how_to_pass, shape_text

_FLOAT_RANGES = ((0.0, 1.0), (-0.5, 0.5), (-1.0, 1.0), (0.0, 255.0))
_INTEGER_RANGES = ((0.0, 255.0), (0.0, 65535.0))
_MIN_EVIDENCE = 16  # values that are not zero
_TYPES_BY_WIDTH = ("uint8", "uint16 or int16 or float16", "float32 or int32", "float64 or int64")
_ANY_SHAPE = ("H", "W", "C")
_WRAPPERS = {
    "a tensor serialized by tf.io.serialize_tensor": rb"\x08[\x01-\x17]\x12[\x04-\x20]\x12[\x02-\x05]\x08",
    "an array serialized by numpy.save": rb"\x93NUMPY",
    "an object serialized by pickle": rb"\x80[\x02-\x05].{0,16}numpy",
    # No picture skips the byte values between digits, capitals and small letters.
    "base64 text": rb"(?=[\w+/=\r\n-]{64,}\Z)(?=.*[0-9])(?=.*[A-Z])(?=.*[a-z])",
}


@dataclass(frozen=True)
class RawLayout:
    shapes: np.ndarray  # one row for all records, or one for each
    dtype: str = "uint8"
    planar: bool = False
    ignores_size_fields: bool = False


def raw_layout(
    lengths: np.ndarray,
    fields: np.ndarray,
    samples: Sequence[bytes],
    options: Options,
    trained: Layout,
    where: Callable[[int], str],
    assume: Assume,
) -> RawLayout:
    """Decide from each record's length in bytes, its size fields (zero where it has none), and a few images."""
    sample = np.frombuffer(b"".join(image[: 3 * 2**15] for image in samples), np.uint8)
    known = options.dtype or (trained.dtype if trained.dtype != "uint8" else None)
    likely = known or (None if (lengths % 4).any() else _plainly_wider_type(sample)) or "uint8"
    is_guess = likely not in (known, "uint8")
    dtypes = [likely] if options.dtype else [likely, "uint8"]
    if options.shape:
        stated, planar, overrules = np.array([options.shape]), options.planar, not _agrees(options.shape, fields[0])
    else:
        stated, planar, overrules = _stated_shapes(lengths, fields, trained, [likely] if is_guess else dtypes)

    def question(doubt: str, row: int = 0, **answer: object) -> LayoutError:
        return _question(where(row), int(lengths[row]), stated[row].tolist(), doubt, answer)

    dtype = _type_that_fits(lengths, stated, dtypes)
    if not (dtype and options.shape):
        _refuse_wrapped(sample, where)
    if dtype:
        if is_guess and dtype == likely:
            if _type_that_fits(lengths, stated, ["uint8"]):  # one channel of four bytes, or four of one
                raise question(f"which look like {likely} values", dtype=likely)
            assume(f"assuming {likely} pixels", dtype="TYPE")
        shapes = np.broadcast_arrays(stated[:, 0], stated[:, 1], _channels_that_fit(lengths, stated, dtype))
        return RawLayout(one_row_if_equal(np.column_stack(shapes)), dtype, planar, overrules)
    if stated[0, :2].all() and not options.shape:
        row = int(_channels_that_fit(lengths, stated, dtypes[-1]).argmin())
        raise question(f"but its size fields say {shape_text(stated[row][stated[row] > 0])}", row)
    length = usual_length(lengths)
    for odd in np.flatnonzero(lengths != length)[:1]:
        raise LayoutError(
            f"{where(odd)}: its image has {lengths[odd]:,} bytes where most have {length:,}, and no size fields "
            "account for that. Grey or RGBA photos among RGB ones cause this; `torchcorn pack` converts them."
        )
    if options.shape:
        raise question(f"but {shape_text(options.shape)} {dtypes[-1]} takes {_length_of(options.shape, dtypes[-1]):,}")

    squares = _shapes_of(length, stated[0].tolist(), likely)
    if is_guess:
        raise question(f"which look like {likely} values", shape=squares[0] if squares else _ANY_SHAPE, dtype=likely)
    if not squares:
        raise question(f"and no whole shape is stored. No square {likely} picture accounts for them")
    if len(squares) > 1 and not known and _looks_opaque(sample):
        raise question("of which every fourth looks like alpha", shape=squares[1])
    if likely == "uint8" and not planar and _looks_planar(sample, squares[0]):
        raise question("which look stored one channel after another", shape=(3, *squares[0][:2]))
    assume(f"no shape is stored, so assuming {shape_text(squares[0])} {likely} images", shape=_ANY_SHAPE)
    return RawLayout(np.array(squares[:1]), likely, planar)


def one_row_if_equal(shapes: np.ndarray) -> np.ndarray:
    return shapes[:1].copy() if (shapes == shapes[0]).all() else shapes


def usual_length(lengths: np.ndarray) -> int:
    """The most frequent one; of several, the earliest."""
    _, firsts, counts = np.unique(lengths, return_index=True, return_counts=True)
    return int(lengths[firsts[counts == counts.max()].min()])


def square_shape(length: int, dtype: str) -> Shape | None:
    """The RGB or grey square that has this many bytes."""
    return next(iter(_shapes_of(length, (0, 0, 0), dtype)), None)


def black_and_white(
    pixels: np.ndarray, trained: tuple[float, float] | None, where: str, assume: Assume
) -> tuple[float, float]:
    """The range that the model was `trained` on, or else the first usual one that these pixels fit and make use of."""
    low, high = float(pixels.min()), float(pixels.max())
    if trained:
        black, white = trained
        margin = (white - black) / 10
        if np.mean((pixels < black - margin) | (pixels > white + margin)) <= 0.1:  # a few are clipped, as in training
            return trained
        doubt = f"but in the model's training records {black:g} is black and {white:g} white"
    else:
        for black, white in _FLOAT_RANGES if pixels.dtype.kind == "f" else _INTEGER_RANGES:
            slack = (white - black) * 1e-3  # rounding, and the overshoot of a resize filter
            if black - slack <= low and black + (white - black) / 32 <= high <= white + slack:
                assume(f"assuming {black:g} is black and {white:g} white", pixel_range=("LOW", "HIGH"))
                return black, white
        doubt = "which is no usual range"
    raise LayoutError(
        f"{where}: its {pixels.dtype} pixels run from {low:g} to {high:g}, {doubt}. "
        f"Give their values of black and white: {how_to_pass(pixel_range=('LOW', 'HIGH'))}."
    )


def _stated_shapes(
    lengths: np.ndarray, fields: np.ndarray, trained: Layout, dtypes: list[str]
) -> tuple[np.ndarray, bool, bool]:
    """The sizes to go by (zero where open), whether the pixels lie in planes, and whether that overrules the fields."""
    fields, planar = np.where(fields > 0, fields, fields[0]), trained.planar
    if (fields[:, 0] == fields[0, 0]).all() and fields[0, 0] in CHANNELS and fields[0, 2] > max(CHANNELS):
        fields, planar = fields[:, [1, 2, 0]], True  # a `shape` of channels, height and width
    if trained.as_stored and (lengths != lengths[0]).any() and (fields[:, 2] <= max(CHANNELS)).all():
        fields = fields * [1, 1, 0]  # these models were trained on the channels that the bytes gave
    shape = np.array([trained.shape or (0, 0, 0)])
    if _type_that_fits(lengths, shape, dtypes):
        are_wrong = trained.as_stored and fields[0, :2].all() and not _type_that_fits(lengths, fields, dtypes)
        if trained.ignores_size_fields or are_wrong or _agrees(shape, fields):
            return shape, planar, trained.ignores_size_fields
    return fields, planar, False


def _agrees(shape: Sequence[int] | np.ndarray, fields: np.ndarray) -> bool:
    return bool(((fields == 0) | (fields == shape)).all())


def _type_that_fits(lengths: np.ndarray, stated: np.ndarray, dtypes: Sequence[str]) -> str | None:
    return next((name for name in dtypes if _channels_that_fit(lengths, stated, name).all()), None)


def _channels_that_fit(lengths: np.ndarray, stated: np.ndarray, dtype: str) -> np.ndarray:
    """Each record's channels: as stated, or else as its bytes give them. Zero unless that accounts for every byte."""
    plane = stated[:, :2].prod(axis=1, dtype=float) * np.dtype(dtype).itemsize
    channels = lengths / np.where(plane > 0, plane, np.inf)
    return (channels * np.where(stated[:, 2], channels == stated[:, 2], np.isin(channels, CHANNELS))).astype(np.int32)


def _length_of(shape: Sequence[int], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def _shapes_of(length: int, stated: Sequence[int], dtype: str) -> list[Shape]:
    """The shapes that have this many bytes and the stated sizes. Where those leave it open, squares."""
    shapes = []
    for channels in [stated[2]] if stated[2] else [3, 1, 4]:
        side = math.isqrt(length // _length_of([channels], dtype))
        shapes.append((stated[0] or side, stated[1] or side, channels))
    return [shape for shape in shapes if 0 < _length_of(shape, dtype) == length]


def _question(where: str, length: int, stated: list[int], doubt: str, answer: dict[str, object]) -> LayoutError:
    """Name every reading that fits the bytes, and ask for the true one. `answer` is the likeliest, if there is one."""
    readings = [
        f"{shape_text(shape)} {kin}" for kin in _TYPES_BY_WIDTH for shape in _shapes_of(length, stated, kin.split()[0])
    ]
    fitting = f" They would fit {'; '.join(readings)}." if readings else ""
    advice = how_to_pass(**(answer or {"shape": _ANY_SHAPE, "dtype": "TYPE"}))
    return LayoutError(
        f"{where}: its image has {length:,} bytes, {doubt}.{fitting} Say what they are, as with {advice}."
    )


def _refuse_wrapped(sample: np.ndarray, where: Callable[[int], str]) -> None:
    for form, start in _WRAPPERS.items():
        if re.match(start, sample.data, re.S):
            raise LayoutError(
                f"{where(0)}: its image is {form}, not raw pixels or an image file. "
                "Decode the features that `torchcorn.read_examples` gives, and pack those pictures."
            )


def _plainly_wider_type(sample: np.ndarray) -> str | None:
    """Four-byte pixels look like sensible numbers at their own alignment only; uint8 pixels do at all or none."""

    def sensible(shift: int, dtype: str) -> float:
        values = sample[shift:][: (len(sample) - shift) // 4 * 4].view(dtype)
        values = values[values.view(np.uint32) != 0]
        if len(values) < max(_MIN_EVIDENCE, len(sample) // 400):
            return 0
        with np.errstate(invalid="ignore"):
            return float(np.mean((np.abs(values) > 1e-6) & (np.abs(values) < (2**16 if dtype == "float32" else 256))))

    for dtype in ("float32", "int32"):
        if sensible(0, dtype) > 0.99 and min(sensible(shift, dtype) for shift in (1, 2, 3)) < 0.5:
            high_words = sample[: len(sample) // 8 * 8].view(np.uint32)[1::2]
            return "int64" if dtype == "int32" and not high_words.any() else dtype
    return None


def _looks_opaque(sample: np.ndarray) -> bool:
    """Square RGBA has the length of square grey twice as wide. Only its opaque fourth bytes give it away."""
    opaque = (sample.reshape(-1, 4) == 255).mean(axis=0)
    return len(sample) >= 4 * _MIN_EVIDENCE and opaque[3] - opaque[:3].max() > 0.3


def _looks_planar(sample: np.ndarray, shape: Shape) -> bool:
    """In planes, the bytes most like a pixel lie one step and one width on, and no pattern repeats every three."""
    if shape[2] != 3 or shape[1] < 16:
        return False
    values = sample.astype(np.int16)
    beside, below, rgb_beside, rgb_below = (np.abs(values[n:] - values[:-n]) for n in (1, shape[1], 3, 3 * shape[1]))
    thirds = [beside[start::3].mean() for start in range(3)]
    is_nearer = below.mean() < 0.75 * rgb_below.mean() and beside.mean() < 0.9 * rgb_beside.mean()
    return bool(is_nearer and max(thirds) < 2 * min(thirds))
