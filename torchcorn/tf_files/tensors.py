"""TensorFlow's element types and tensor messages, as numpy arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchcorn.errors import InputError
from torchcorn.tf_files.messages import dimensions

Tensors = dict[str, np.ndarray]

MAX_TENSOR_BYTES = 2**31
MAX_RANK = 32
STRING, BFLOAT16, FLOAT16 = 7, 14, 19
_REFERENCE = 100  # Added to a type's number for a reference to it.

# By TensorFlow's DataType number: the name, the stored form, and the Tensor field that lists values.
_NUMERIC = {
    1: ("float32", "<f4", "float_val"),
    2: ("float64", "<f8", "double_val"),
    3: ("int32", "<i4", "int_val"),
    4: ("uint8", "u1", "int_val"),
    5: ("int16", "<i2", "int_val"),
    6: ("int8", "i1", "int_val"),
    9: ("int64", "<i8", "int64_val"),
    10: ("bool", "?", "bool_val"),
    11: ("qint8", "i1", "int_val"),
    12: ("quint8", "u1", "int_val"),
    BFLOAT16: ("bfloat16", "<u2", "half_val"),
    17: ("uint16", "<u2", "int_val"),
    FLOAT16: ("float16", "<f2", "half_val"),
    22: ("uint32", "<u4", "uint32_val"),
    23: ("uint64", "<u8", "uint64_val"),
}
_OTHER = {STRING: "string", 8: "complex64", 13: "qint32", 20: "resource", 21: "variant"}
DTYPES = {number: np.dtype(code) for number, (_, code, _) in _NUMERIC.items()}


class Damaged(InputError):
    """What is wrong with a file, for a caller that knows which file it is."""


def type_name(number: int) -> str:
    number %= _REFERENCE
    return _NUMERIC[number][0] if number in _NUMERIC else _OTHER.get(number, f"type {number}")


def typed(value: Any) -> float:
    """By way of text, float32's 0.1 becomes the 0.1 that the author typed."""
    return float(str(np.float32(value)))


def widened(stored: np.ndarray, number: int) -> np.ndarray:
    """16-bit floats as the float32 of the same value. A bfloat16 is the upper half of one."""
    if number == BFLOAT16:
        return np.asarray(stored.astype("<u4") << np.uint32(16)).view("<f4")
    return stored.astype("<f4") if number == FLOAT16 else stored


def checked_shape(shape: Sequence[int], name: str, itemsize: int = 4) -> tuple[int, ...]:
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise Damaged(f"{name} has an impossible shape")
    if math.prod(size or 1 for size in shape) * itemsize > MAX_TENSOR_BYTES:
        raise Damaged(f"{name} claims a shape of {tuple(shape)}, past the limit of 2 GiB for one tensor")
    return tuple(shape)


def listed_values(tensor: Any, number: int) -> np.ndarray:
    """The values that a Tensor message holds, in a row."""
    dtype = DTYPES[number]
    if content := tensor.tensor_content:
        if len(content) % dtype.itemsize:
            raise Damaged("a tensor's bytes do not fit its type")
        return widened(np.frombuffer(content, dtype), number)
    field = _NUMERIC[number][2]
    values = np.array(getattr(tensor, field))
    return widened(values.astype("<u2").view(dtype) if field == "half_val" else values.astype(dtype), number)


def constant_value(tensor: Any, name: str) -> np.ndarray | None:
    """A read-only array, or None for a type that holds neither numbers nor text. The last value listed fills it."""
    if tensor.dtype in DTYPES:
        values = listed_values(tensor, tensor.dtype)
    elif tensor.dtype == STRING and not tensor.tensor_content:
        values = np.array(list(tensor.string_val) or [b""], object)
    else:
        return None
    shape = checked_shape(dimensions(tensor.tensor_shape), name, values.itemsize)
    count = math.prod(shape)
    if len(values) > max(count, 1) or (tensor.tensor_content and len(values) != count):
        raise Damaged(f"the values of {name} do not fit its shape")
    if len(values) <= 1:
        return np.broadcast_to(values.reshape(()) if len(values) else np.zeros((), values.dtype), shape)
    filled = np.pad(values, (0, count - len(values)), "edge") if len(values) < count else values
    return np.broadcast_to(filled.reshape(shape), shape)


def joined(shape: tuple[int, ...], pieces: Sequence[tuple[Any, np.ndarray]], name: str) -> np.ndarray:
    """A partitioned variable from each Slice message and its values."""
    if not pieces or sum(values.size for _, values in pieces) != math.prod(shape):
        raise Damaged(f"the slices of {name} do not fill it")
    whole, filled = np.empty(shape, pieces[0][1].dtype), np.zeros(shape, bool)
    for piece, values in pieces:
        spans = (slice(span.start, span.start + span.length if span.length else None) for span in piece.extent)
        place: Any = (*spans, ...)
        if len(piece.extent) != len(shape) or whole[place].size != values.size or filled[place].any():
            raise Damaged(f"the slices of {name} do not fit it")
        whole[place], filled[place] = values.reshape(whole[place].shape), True
    return whole
