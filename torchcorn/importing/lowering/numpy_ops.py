"""TensorFlow's operations on known numbers, in numpy. Each takes the node's attributes and then its inputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from torchcorn.importing.lowering.values import MAX_ELEMENTS, CannotCarry, Numbers
from torchcorn.tf_files.nodes import Node

Attributes = Mapping[str, Any]
Array = np.ndarray
_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")

# Names of one operation, from different versions of TensorFlow.
SYNONYMS = {
    "AddV2": "Add",
    "Div": "RealDiv",
    "Inv": "Reciprocal",
    "SelectV2": "Select",
    "BiasAddV1": "BiasAdd",
    **dict.fromkeys(("ResourceGather", "GatherV2"), "Gather"),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), "MatMul"),
    **dict.fromkeys(("FusedBatchNormV2", "FusedBatchNormV3"), "FusedBatchNorm"),
    **dict.fromkeys(("StatelessRandomUniform", "StatelessRandomUniformV2"), "RandomUniform"),
    **dict.fromkeys(("StatelessRandomUniformInt", "StatelessRandomUniformIntV2"), "RandomUniformInt"),
    "RefSwitch": "Switch",
    "RefMerge": "Merge",
    "PadV2": "Pad",
    "AccumulateNV2": "AddN",
    **dict.fromkeys(("Print", "PreventGradient", "DeepCopy", "Enter", "RefEnter"), "Identity"),
}


def operation(node: Node) -> str:
    return SYNONYMS.get(node.op, node.op)


def _bounded(shape: Sequence[int] | Array) -> tuple[int, ...]:
    sizes = tuple(int(size) for size in shape)
    if math.prod(sizes) > MAX_ELEMENTS:
        raise ValueError(f"a result of shape {sizes} is past the limit of {MAX_ELEMENTS:,} numbers")
    return sizes


def _each(function: Callable[..., Any]) -> Callable[..., Array]:
    def apply(_: Attributes, *operands: Array) -> Array:
        _bounded(np.broadcast_shapes(*(operand.shape for operand in operands)))
        return function(*operands)

    return apply


def _reduction(function: Callable[..., Any]) -> Callable[..., Array]:
    return lambda a, x, axes: function(x, tuple(axes.ravel().tolist()), keepdims=a.get("keep_dims", False))


def _divide(x: Array, y: Array) -> Array:
    return x / y if x.dtype.kind == "f" else np.trunc(x / y).astype(x.dtype)


def _cast(a: Attributes, x: Array) -> Array:
    if a["DstT"] in ("float32", "float64"):
        return x if x.dtype.kind == "f" else x.astype(a["DstT"])
    return x.astype("float32" if a["DstT"] in ("float16", "bfloat16") else a["DstT"])


def _select(a: Attributes, test: Array, yes: Array, no: Array) -> Array:
    rows = test.reshape(test.shape + (1,) * (yes.ndim - 1)) if test.ndim == 1 and yes.shape == no.shape else test
    return _each(np.where)(a, rows if a["op"] == "Select" else test, yes, no)


def _strided_slice(a: Attributes, x: Array, begin: Array, end: Array, strides: Array) -> Array:
    key: list[Any] = []
    for position, (start, stop, step) in enumerate(zip(begin.tolist(), end.tolist(), strides.tolist(), strict=True)):
        has = {name: a.get(f"{name}_mask", 0) >> position & 1 for name in _MASKS}
        span = slice(None if has["begin"] else start, None if has["end"] else stop, step)
        key.append(... if has["ellipsis"] else None if has["new_axis"] else start if has["shrink_axis"] else span)
    return x[tuple(key)]


def _slice(_: Attributes, x: Array, begin: Array, size: Array) -> Array:
    ends = np.where(size < 0, x.shape, begin + size)
    if (begin < 0).any() or (ends > x.shape).any():
        raise ValueError(f"it reaches outside a tensor of shape {x.shape}")
    return x[tuple(map(slice, begin.tolist(), ends.tolist()))]


def _split_by_sizes(_: Attributes, x: Array, sizes: Array, axis: Array) -> list[Array]:
    sizes = np.where(sizes < 0, x.shape[int(axis)] - sizes.sum() - 1, sizes)
    return np.split(x, np.cumsum(sizes)[:-1], int(axis))


def _gather(a: Attributes, x: Array, indices: Array, axis: Array | int = 0) -> Array:
    if a.get("batch_dims"):
        raise ValueError("it has batch dimensions")
    _bounded([x.size // max(x.shape[int(axis)], 1), indices.size])
    return np.take(x, indices, int(axis))


def _tile(_: Attributes, x: Array, times: Array) -> Array:
    _bounded([x.size, *times])
    return np.tile(x, times)


def _depth_to_space(a: Attributes, x: Array) -> Array:
    (count, height, width, _), block = _channels_last(a, x).shape, a["block_size"]
    cells = x.reshape(count, height, width, block, block, -1).swapaxes(2, 3)
    return cells.reshape(count, height * block, width * block, -1)


def _space_to_depth(a: Attributes, x: Array) -> Array:
    (count, height, width, channels), block = _channels_last(a, x).shape, a["block_size"]
    cells = x.reshape(count, height // block, block, width // block, block, channels).swapaxes(2, 3)
    return cells.reshape(count, height // block, width // block, -1)


def _channels_last(a: Attributes, x: Array) -> Array:
    if a.get("data_format", "NHWC") != "NHWC":
        raise ValueError("it takes channels first")
    return x


# These only move their first input's elements. (Split's first input is the axis.)
REARRANGING: dict[str, Callable[..., Array | list[Array]]] = {
    "Reshape": lambda a, x, shape: x.reshape(shape.ravel().tolist()),
    "Squeeze": lambda a, x: x.squeeze(tuple(a.get("squeeze_dims") or ()) or None),
    "ExpandDims": lambda a, x, axis: np.expand_dims(x, axis.item()),
    "Transpose": lambda a, x, order: x.transpose(order.tolist()),
    "ReverseV2": lambda a, x, axes: np.flip(x, tuple(axes.tolist())),
    "Reverse": lambda a, x, flipped: np.flip(x, tuple(np.flatnonzero(flipped).tolist())),
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "Split": lambda a, axis, x: np.split(x, a["num_split"], int(axis)),
    "SplitV": _split_by_sizes,
    "Unpack": lambda a, x: list(np.moveaxis(x, a.get("axis", 0), 0)),
    "Gather": _gather,
    "Tile": _tile,
    "BroadcastTo": lambda a, x, shape: np.broadcast_to(x, _bounded(shape)),
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def softmax(x: Array) -> Array:
    return np.exp(_log_softmax(x))


def _cross_entropy(_: Attributes, logits: Array, labels: Array) -> list[Array]:
    if labels.shape != logits.shape:
        raise ValueError("its labels do not fit its logits")
    return [-(labels * _log_softmax(logits)).sum(-1), softmax(logits) - labels]


def _sparse_cross_entropy(a: Attributes, logits: Array, labels: Array) -> list[Array]:
    return _cross_entropy(a, logits, (labels[:, None] == np.arange(logits.shape[1])).astype(logits.dtype))


def _one_hot(a: Attributes, labels: Array, depth: Array, on: Array, off: Array) -> Array:
    _bounded([labels.size, int(depth)])
    return np.moveaxis(np.where(labels[..., None] == np.arange(int(depth)), on, off), -1, a.get("axis", -1))


def _broadcast_axes(_: Attributes, *shapes: Array) -> list[Array]:
    rank = max(map(len, shapes))
    return [np.flatnonzero(np.array([1] * (rank - len(shape)) + shape.tolist()) == 1) for shape in shapes]


def _stitch(_: Attributes, *operands: Array) -> Array:
    places, values = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    result = np.zeros(_bounded([max(place.max(initial=-1) for place in places) + 1]), values[0].dtype)
    for place, value in zip(places, values, strict=True):
        result[place] = value
    return result


def _range(_: Attributes, start: Array, limit: Array, step: Array) -> Array:
    _bounded([(limit.item() - start.item()) / step.item()])
    return np.arange(start.item(), limit.item(), step.item(), dtype=start.dtype)


def _pad(_: Attributes, x: Array, margins: Array, value: Array | int = 0) -> Array:
    _bounded(x.shape + margins.sum(1))
    return np.pad(x, margins, constant_values=value)


def _product(a: Attributes, x: Array, y: Array) -> Array:
    x = x.swapaxes(-1, -2) if a.get("transpose_a") or a.get("adj_x") else x
    y = y.swapaxes(-1, -2) if a.get("transpose_b") or a.get("adj_y") else y
    _bounded([x.size, y.shape[-1]])
    return x @ y


def _dequantize(a: Attributes, x: Array, low: Array, high: Array) -> Array:
    """Weights that TensorFlow's graph tools stored in eight bits."""
    mode, step = a.get("mode", "MIN_COMBINED"), (float(high) - float(low)) / 255
    if x.dtype != np.uint8 or mode == "SCALED":
        raise ValueError("it is not quantised from a minimum to a maximum in eight bits")
    start = round(float(low) / step) * step if mode == "MIN_FIRST" and step else float(low)
    return (start + x * step).astype(np.float32)


# numpy has these under the same names, in its own spelling.
_SAME_IN_NUMPY = (
    *("add", "maximum", "minimum", "abs", "sign", "square", "sqrt", "reciprocal", "exp", "log", "log1p", "tanh"),
    *("floor", "ceil", "zeros_like", "ones_like", "equal", "not_equal", "less", "less_equal", "greater"),
    *("greater_equal", "logical_and", "logical_or", "logical_not"),
)
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"".join(map(str.capitalize, name.split("_"))): getattr(np, name) for name in _SAME_IN_NUMPY},
    "AddN": lambda *terms: reduce(np.add, terms),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": _divide,
    "DivNoNan": lambda x, y: np.where(y == 0, 0, x / y),
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Mod": np.fmod,
    "Pow": np.power,
    "SquaredDifference": lambda x, y: np.square(x - y),
    "ClipByValue": np.clip,
    "Neg": np.negative,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "StopGradient": np.asarray,
    "Softmax": softmax,
    "LogSoftmax": _log_softmax,
    "L2Loss": lambda x: np.square(x).sum() / 2,
}

FOLDS: dict[str, Callable[..., Any]] = {
    **REARRANGING,
    **{name: _each(function) for name, function in _ELEMENTWISE.items()},
    **{op: _reduction(getattr(np, op.lower())) for op in ("Sum", "Mean", "Prod", "Max", "Min", "All", "Any")},
    "Cast": _cast,
    "Select": _select,
    "Shape": lambda a, x: np.array(x.shape, np.int64),
    "ShapeN": lambda a, *xs: [np.array(x.shape, np.int64) for x in xs],
    "Size": lambda a, x: x.size,
    "Rank": lambda a, x: x.ndim,
    "Fill": lambda a, shape, value: np.broadcast_to(value, _bounded(shape)),
    "Range": _range,
    "Pack": lambda a, *parts: np.stack(parts, a.get("axis", 0)),
    "Concat": lambda a, axis, *parts: np.concatenate(parts, int(axis)),
    "ConcatV2": lambda a, *parts: np.concatenate(parts[:-1], int(parts[-1])),
    "Pad": _pad,
    "ListDiff": lambda a, x, y: [x[~np.isin(x, y)], np.flatnonzero(~np.isin(x, y))],
    "InvertPermutation": lambda a, x: np.argsort(x),
    "ArgMax": lambda a, x, axis: x.argmax(int(axis)),
    "MatMul": _product,
    "OneHot": _one_hot,
    "Dequantize": _dequantize,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    "BroadcastGradientArgs": _broadcast_axes,
    "DynamicStitch": _stitch,
}


def fold(node: Node, port: int, operands: Sequence[Numbers]) -> Numbers:
    if (function := FOLDS.get(operation(node))) is None:
        raise CannotCarry(node)
    attributes = node.attributes | {"op": node.op}

    def compute(*arrays: Array) -> Array:
        with np.errstate(all="ignore"):
            result = function(attributes, *arrays)
        return np.asarray(result[port] if isinstance(result, list) else result)

    marks = frozenset().union(*(operand.marks for operand in operands))
    if node.op in ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"):
        marks &= {"batch"}
    return Numbers(compute(*(operand.array for operand in operands)), node, marks, tuple(operands), compute)
