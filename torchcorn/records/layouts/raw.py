"""The shape, type and range of raw pixels.

The user's word comes first, then what the records state, then the layout that the model was trained on. Only
then is anything assumed, and where the bytes leave a doubt, it asks.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from torchcorn.records.layouts.layout import Layout, Shape
from torchcorn.records.layouts.options import CHANNELS, LayoutError, Options, how_to_pass, shape_text

_FLOAT_RANGES = ((0.0, 1.0), (-0.5, 0.5), (-1.0, 1.0), (0.0, 255.0))
_INTEGER_RANGES = ((0.0, 255.0), (0.0, 65535.0))
_TYPES_BY_WIDTH = {1: ["uint8"], 2: ["uint16", "int16", "float16"], 4: ["float32", "int32"], 8: ["float64", "int64"]}
_MIN_EVIDENCE = 16  # values that are not zero
_ANY_SHAPE = ("H", "W", "C")
# No picture skips the byte values between digits, capitals and small letters, as base64 does.
_BASE64 = re.compile(rb"(?=.*[0-9])(?=.*[A-Z])(?=.*[a-z])[A-Za-z0-9+/_=\r\n-]{64,}", re.S)
_WRAPPERS = {
    "a tensor serialized by tf.io.serialize_tensor": re.compile(rb"\x08[\x01-\x17]\x12[\x04-\x20]\x12[\x02-\x05]\x08"),
    "an array serialized by numpy.save": re.compile(rb"\x93NUMPY"),
    "an object serialized by pickle": re.compile(rb"\x80[\x02-\x05].{0,16}numpy", re.S),
}


@dataclass(frozen=True)
class RawLayout:
    shapes: np.ndarray  # one row for all records, or one for each
    dtype: str
    planar: bool = False
    ignores_size_fields: bool = False
    assumption: str | None = None


def raw_layout(
    lengths: np.ndarray,
    fields: np.ndarray,
    samples: Sequence[bytes],
    options: Options,
    trained: Layout,
    where: Callable[[int], str],
) -> RawLayout:
    """Decide from each record's length in bytes, its size fields (zero where it has none), and a few images."""
    sample = np.frombuffer(b"".join(image[: 3 * 2**15] for image in samples), np.uint8)
    wide_type = None if options.dtype or (lengths % 4).any() else _plainly_wider_type(sample)
    known_type = options.dtype or (trained.dtype if trained.dtype != "uint8" else None)
    dtypes = [options.dtype] if options.dtype else [name for name in (known_type, wide_type, "uint8") if name]
    has_sizes = bool(fields[0, :2].all())
    if trained.as_stored and has_sizes and (lengths != lengths[0]).any() and (fields[:, 2] <= max(CHANNELS)).all():
        fields = fields * [1, 1, 0]  # these models were trained on the channels that the bytes gave

    def filling(shape: Shape, dtypes: Sequence[str]) -> str | None:
        return next((name for name in dtypes if (lengths == math.prod(shape) * np.dtype(name).itemsize).all()), None)

    if options.shape and (dtype := filling(options.shape, dtypes)):
        return RawLayout(
            np.array([options.shape]), dtype, options.planar, has_sizes and not _agrees(options.shape, fields[0])
        )
    _refuse_wrapped(samples, sample, where)
    if options.shape:
        _refuse_odd_length(lengths, where)
        raise _misfit(where(0), int(lengths[0]), options.shape, dtypes[0] if options.dtype else "uint8")

    as_trained = None
    if trained.shape and (
        dtype := filling(trained.shape, [known_type, "uint8"] if known_type else [wide_type or "uint8"])
    ):
        as_trained = RawLayout(np.array([trained.shape]), dtype, trained.planar, trained.ignores_size_fields)
    if has_sizes and not (as_trained and trained.ignores_size_fields):
        try:
            return _from_size_fields(lengths, fields, dtypes, known_type, trained.planar, where)
        except LayoutError:
            if not (as_trained and trained.as_stored):
                raise
    if as_trained and (has_sizes or _agrees(as_trained.shapes[0], fields[0])):
        return as_trained
    _refuse_odd_length(lengths, where)
    return _assume_square(int(lengths[0]), fields[0], sample, known_type, wide_type, trained.planar, where(0))


def usual_length(lengths: np.ndarray) -> int:
    """The most frequent one; of several, the earliest."""
    _, firsts, counts = np.unique(lengths, return_index=True, return_counts=True)
    return int(lengths[firsts[counts == counts.max()].min()])


def square_shape(length: int, dtype: str, channel_counts: Sequence[int] = (3, 1)) -> Shape | None:
    for channels in channel_counts:
        side = math.isqrt(length // (channels * np.dtype(dtype).itemsize))
        if side and side * side * channels * np.dtype(dtype).itemsize == length:
            return side, side, channels
    return None


def conventional_range(pixels: np.ndarray, where: str) -> tuple[float, float]:
    """The first usual range of black to white that these pixels fit and make use of."""
    low, high = float(pixels.min()), float(pixels.max())
    for black, white in _FLOAT_RANGES if pixels.dtype.kind == "f" else _INTEGER_RANGES:
        slack = (white - black) * 1e-3  # rounding, and the overshoot of a resize filter
        if black - slack <= low and black + (white - black) / 32 <= high <= white + slack:
            return black, white
    raise LayoutError(
        f"{where}: its {pixels.dtype} pixels run from {low:g} to {high:g}, which is no usual range. "
        f"Give the values of black and white: {how_to_pass(pixel_range=('LOW', 'HIGH'))}."
    )


def check_trained_range(pixels: np.ndarray, black: float, white: float, where: str) -> None:
    """A few outliers are clipped, as in training. Many mean that these records are on another scale."""
    margin = (white - black) / 10
    if np.mean((pixels < black - margin) | (pixels > white + margin)) > 0.1:
        raise LayoutError(
            f"{where}: its pixels run from {pixels.min():g} to {pixels.max():g}, but in the model's training records "
            f"{black:g} is black and {white:g} white. Give this data's own: {how_to_pass(pixel_range=('LOW', 'HIGH'))}."
        )


def _from_size_fields(
    lengths: np.ndarray,
    fields: np.ndarray,
    dtypes: Sequence[str],
    known_type: str | None,
    planar: bool,
    where: Callable[[int], str],
) -> RawLayout:
    """The stated sizes must account for every byte. Where the channels are not stated, the bytes give them."""
    fields = np.where(fields > 0, fields, fields[0])
    if (fields[:, 0] == fields[0, 0]).all() and fields[0, 0] in CHANNELS and fields[0, 2] > max(CHANNELS):
        fields, planar = fields[:, [1, 2, 0]], True  # a `shape` of channels, height and width
    areas, stated = fields[:, 0].astype(np.float64) * fields[:, 1], fields[:, 2]
    for dtype in dtypes:
        channels = lengths / (areas * np.dtype(dtype).itemsize)
        fits = np.where(stated > 0, channels == stated, np.isin(channels, CHANNELS))
        if not fits.all():
            continue
        is_guess = dtype not in ("uint8", known_type)
        shapes = np.column_stack([fields[:, :2], channels]).astype(np.int64)
        if is_guess and not stated.any() and channels[0] * np.dtype(dtype).itemsize in CHANNELS:
            raise _two_readings(where(0), int(lengths[0]), (*shapes[0, :2].tolist(), 4), shapes[0].tolist(), dtype)
        assumption = (
            f"assuming {dtype} pixels. If that is wrong, pass {how_to_pass(dtype='TYPE')}" if is_guess else None
        )
        return RawLayout(shapes[:1] if (shapes == shapes[0]).all() else shapes, dtype, planar, assumption=assumption)
    row = int(fits.argmin())
    height, width, count = fields[row].tolist()
    count = count or (3 if int(lengths[row]) % (3 * height * width) == 0 else 1)
    raise _misfit(where(row), int(lengths[row]), (height, width, count), dtype, "its size fields say ")


def _assume_square(
    length: int,
    fields: np.ndarray,
    sample: np.ndarray,
    known_type: str | None,
    wide_type: str | None,
    planar: bool,
    where: str,
) -> RawLayout:
    dtype, counts = known_type or "uint8", [int(fields[2])] if fields[2] else [3, 1]
    shape = square_shape(length, dtype, counts)
    if wide_type and not known_type:
        raise _two_readings(where, length, shape, square_shape(length, wide_type, counts), wide_type)
    if not known_type and not fields[2] and (rgba := square_shape(length, dtype, [4])) and _looks_opaque(sample):
        raise _two_readings(where, length, shape, rgba, dtype)
    if shape is None or not _agrees(shape, fields):
        fitting = [] if known_type else [(square_shape(length, name, counts), name) for name in ("uint16", "float64")]
        readings = " or ".join(f"{shape_text(shape)} {name}" for shape, name in fitting if shape)
        kind = "picture that its size fields allow" if fields.any() else f"RGB or grey {dtype} picture"
        raise LayoutError(
            f"{where}: no shape is stored, and the image's {length:,} bytes make no square {kind}"
            f"{f' (they would fit {readings})' if readings else ''}. Pass {how_to_pass(shape=_ANY_SHAPE, dtype=dtype)}."
        )
    if not planar and dtype == "uint8" and _looks_planar(sample, shape):
        raise LayoutError(
            f"{where}: no shape is stored, and the pixels look stored one channel after another. If so, pass "
            f"{how_to_pass(shape=(3, *shape[:2]))}; if not, give shape {shape} instead."
        )
    assumption = (
        f"no shape is stored, so assuming {shape_text(shape)} {dtype} images. "
        f"If that is wrong, pass {how_to_pass(shape=_ANY_SHAPE)}"
    )
    return RawLayout(np.array([shape]), dtype, planar, assumption=assumption)


def _agrees(shape: Shape | np.ndarray, fields: np.ndarray) -> bool:
    return bool(((fields == 0) | (fields == shape)).all())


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


def _refuse_wrapped(samples: Sequence[bytes], sample: np.ndarray, where: Callable[[int], str]) -> None:
    forms = [form for form, start in _WRAPPERS.items() if all(map(start.match, samples))]
    for form in forms or ["base64 text"] * bool(_BASE64.fullmatch(sample.data)):
        raise LayoutError(
            f"{where(0)}: its image is {form}, not raw pixels or an image file. "
            "Decode the features that `torchcorn.read_examples` gives, and pack those pictures."
        )


def _refuse_odd_length(lengths: np.ndarray, where: Callable[[int], str]) -> None:
    length = usual_length(lengths)
    for odd in np.flatnonzero(lengths != length)[:1]:
        raise LayoutError(
            f"{where(odd)}: its image has {lengths[odd]:,} bytes where most have {length:,}, and no size fields "
            "account for that. Grey or RGBA photos among RGB ones cause this; `torchcorn pack` converts them."
        )


def _misfit(where: str, length: int, shape: Shape, dtype: str, source: str = "") -> LayoutError:
    count = math.prod(shape)
    fitting = _TYPES_BY_WIDTH.get(length // count) if length % count == 0 else None
    advice = f"Pass the true shape: {how_to_pass(shape=_ANY_SHAPE)}"
    if fitting:
        advice = f"The length fits {' or '.join(fitting)}. If the pixels are {fitting[0]}, pass "
        advice += f"{how_to_pass(dtype=fitting[0])}; if the shape is wrong, give the true one"
    return LayoutError(
        f"{where}: its image has {length:,} bytes, but {source}{shape_text(shape)}{', which as' if source else ''} "
        f"{dtype} takes {count * np.dtype(dtype).itemsize:,}. {advice}."
    )


def _two_readings(
    where: str, length: int, as_bytes: Sequence[int] | None, shape: Sequence[int] | None, dtype: str
) -> LayoutError:
    likely = f"{shape_text(shape)} {dtype}" if shape else f"{length // np.dtype(dtype).itemsize:,} {dtype} values"
    message = f"{where}: no shape is stored, and the image's {length:,} bytes look like {likely}"
    message += f", though they also fit {shape_text(as_bytes)} uint8. " if as_bytes else ". "
    message += f"Pass {how_to_pass(shape=tuple(shape or _ANY_SHAPE), dtype=dtype)}"
    return LayoutError(message + (f"; for the other reading, give shape {as_bytes} instead." if as_bytes else "."))
