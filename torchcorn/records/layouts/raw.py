"""The shape, type and range of raw pixels, which records seldom store. Where the bytes leave a doubt, it asks."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from torchcorn.records.layouts.options import CHANNELS, LayoutError, Options, how_to_pass, shape_text

logger = logging.getLogger(__name__)

Shape = tuple[int, int, int]
_FLOAT_RANGES = ((0.0, 1.0), (-0.5, 0.5), (-1.0, 1.0), (0.0, 255.0))
_INTEGER_RANGES = ((0.0, 255.0), (0.0, 65535.0))
_MIN_EVIDENCE = 16  # values that are not zero


@dataclass(frozen=True)
class RawLayout:
    shapes: np.ndarray  # one row for all records, or one for each
    dtype: str
    assumed: bool = False


def raw_layout(
    lengths: np.ndarray,
    size_fields: np.ndarray | None,
    samples: Sequence[memoryview],
    options: Options,
    where: Callable[[int], str],
) -> RawLayout:
    """Decide from each record's length in bytes, its size fields if any, and the pixels of a few records."""
    sample = np.frombuffer(b"".join(image[: 2**16] for image in samples), np.uint8)
    wide_type = None if options.dtype or (lengths % 4).any() else _plainly_wider_type(sample)
    if options.shape is None and size_fields is not None:
        layout = _from_size_fields(lengths, size_fields, options.dtype, wide_type)
        if layout is not None:
            return layout

    length = usual_length(lengths)
    for odd in np.flatnonzero(lengths != length)[:1]:
        raise LayoutError(
            f"{where(odd)}: its image has {lengths[odd]:,} bytes where most have {length:,}, and no size fields "
            "account for that. Grey or RGBA photos among RGB ones cause this; `torchcorn pack` converts them."
        )
    if options.shape is not None:
        return RawLayout(np.array([options.shape]), _type_for(options.shape, length, options, wide_type, where(0)))

    dtype = options.dtype or "uint8"
    shape = square_shape(length, dtype)
    other = (square_shape(length, wide_type), wide_type) if wide_type else _with_alpha(length, sample, options)
    if other is not None:
        _refuse_two_readings(where(0), length, shape, *other)
    if shape is None:
        raise LayoutError(f"{where(0)}: {_no_shape(length, options.dtype)}")
    planar = _looks_planar(sample, shape, dtype)
    logger.log(
        logging.WARNING if planar else logging.INFO,
        "%s: %s, so assuming %s %s images. %s, pass %s.",
        where(0).rpartition(", record")[0],
        "no shape is stored" if size_fields is None else "the size fields do not fit the pixels",
        shape_text(shape),
        dtype,
        "But they look stored one channel after another; if so" if planar else "If that is wrong",
        how_to_pass(shape=(3, *shape[:2]) if planar else ("H", "W", "C")),
    )
    return RawLayout(np.array([shape]), dtype, assumed=True)


def usual_length(lengths: np.ndarray) -> int:
    """The most frequent one; of several, the earliest."""
    _, firsts, counts = np.unique(lengths, return_index=True, return_counts=True)
    return int(lengths[firsts[counts == counts.max()].min()])


def conventional_range(pixels: np.ndarray, where: str) -> tuple[float, float]:
    """The first usual range of black to white that these pixels fit and make use of."""
    low, high = float(pixels.min()), float(pixels.max())
    advice = how_to_pass(pixel_range=("LOW", "HIGH"))
    for black, white in _FLOAT_RANGES if pixels.dtype.kind == "f" else _INTEGER_RANGES:
        slack = (white - black) * 1e-3  # rounding, and the overshoot of a resize filter
        if black - slack <= low and black + (white - black) / 32 <= high <= white + slack:
            logger.info(
                "%s: assuming %g is black and %g white. If that is wrong, pass %s.", where, black, white, advice
            )
            return black, white
    raise LayoutError(
        f"{where}: its {pixels.dtype} pixels run from {low:g} to {high:g}, which is no usual range. "
        f"Give the values of black and white: {advice}."
    )


def _from_size_fields(
    lengths: np.ndarray, fields: np.ndarray, dtype: str | None, wide_type: str | None
) -> RawLayout | None:
    """Height and width count only if they fit every record. The bytes decide the channels, if need be."""
    dtype = dtype or wide_type or "uint8"
    if not ((fields[:, :2] > 0) & (fields[:, :2] <= lengths[:, None])).all():
        return None
    channels, spare = np.divmod(lengths, fields[:, 0].astype(np.int64) * fields[:, 1] * np.dtype(dtype).itemsize)
    stated = fields[:, 2] if fields.shape[1] > 2 else 0
    if spare.any() or not (np.isin(channels, CHANNELS) | (channels == stated)).all():
        return None
    if wide_type and not (channels == stated).all() and (channels == 1).any():
        return None  # four bytes a pixel could as well be RGBA
    shapes = np.column_stack([fields[:, :2], channels])
    return RawLayout(shapes[:1] if (shapes == shapes[0]).all() else shapes, dtype)


def _type_for(shape: Shape, length: int, options: Options, wide_type: str | None, where: str) -> str:
    count = math.prod(shape)
    for dtype in [options.dtype] if options.dtype else ["uint8", wide_type or "uint8"]:
        if count * np.dtype(dtype).itemsize == length:
            return dtype
    dtype = options.dtype or "uint8"
    fitting = {count: "uint8", 2 * count: "uint16", 4 * count: "float32", 8 * count: "float64"}.get(length)
    advice = how_to_pass(dtype=fitting) if fitting else how_to_pass(shape=("H", "W", "C"))
    raise LayoutError(
        f"{where}: its image has {length:,} bytes, but {shape_text(shape)} {dtype} takes "
        f"{count * np.dtype(dtype).itemsize:,}. {f'If the pixels are {fitting}, pass' if fitting else 'Pass'} {advice}."
    )


def square_shape(length: int, dtype: str, channel_counts: Sequence[int] = (3, 1)) -> Shape | None:
    for channels in channel_counts:
        side = math.isqrt(length // (channels * np.dtype(dtype).itemsize))
        if side and side * side * channels * np.dtype(dtype).itemsize == length:
            return side, side, channels
    return None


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


def _with_alpha(length: int, sample: np.ndarray, options: Options) -> tuple[Shape, str] | None:
    """Square RGBA has the length of square grey twice as wide. Only its opaque fourth bytes give it away."""
    shape = square_shape(length, "uint8", [4])
    if options.dtype or shape is None or len(sample) < 4 * _MIN_EVIDENCE:
        return None
    opaque = (sample.reshape(-1, 4) == 255).mean(axis=0)
    return (shape, "uint8") if opaque[3] - opaque[:3].max() > 0.3 else None


def _looks_planar(sample: np.ndarray, shape: Shape, dtype: str) -> bool:
    """The byte below a pixel is most like it. That is one width further in planes, and three when interleaved."""
    if dtype != "uint8" or shape[2] != 3 or shape[1] < 16:
        return False
    values = sample.astype(np.int16)
    planar, interleaved = (np.abs(values[lag:] - values[:-lag]).mean() for lag in (shape[1], 3 * shape[1]))
    return bool(planar < 0.75 * interleaved)


def _refuse_two_readings(where: str, length: int, as_bytes: Shape | None, shape: Shape | None, dtype: str) -> None:
    likely = f"{shape_text(shape)} {dtype}" if shape else f"{length // np.dtype(dtype).itemsize:,} {dtype} values"
    message = f"{where}: no shape is stored, and the image's {length:,} bytes look like {likely}"
    message += f", though they also fit {shape_text(as_bytes)} uint8. " if as_bytes else ". "
    message += f"Pass {how_to_pass(shape=shape or ('H', 'W', 'C'), dtype=dtype)}"
    raise LayoutError(message + (f"; for the other reading, give shape {as_bytes} instead." if as_bytes else "."))


def _no_shape(length: int, dtype: str | None) -> str:
    fitting = [] if dtype else [(square_shape(length, name), name) for name in ("uint16", "float64", "int64")]
    readings = " or ".join(f"{shape_text(shape)} {name}" for shape, name in fitting if shape)
    return (
        f"no shape is stored, and the image's {length:,} bytes make no square RGB or grey {dtype or 'uint8'} picture"
        f"{f' (they would fit {readings})' if readings else ''}. "
        f"Pass {how_to_pass(shape=('H', 'W', 'C'), dtype=dtype or 'uint8')}."
    )
