"""Arithmetic between Keras's layers: keras.ops in Keras 3, and TensorFlow's functions and operations in Keras 2."""

import base64
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from torchcorn.tf_files.keras import activation_ops
from torchcorn.tf_files.keras.emitter import Emitter, Symbol, Unsupported, of_rank, one_of


def sliced(emit: Emitter, x: Symbol, key: Any) -> Symbol:
    """x[key], as the one StridedSlice that TensorFlow makes of it."""
    bounds, masks = [], Counter[str]()
    for axis, item in enumerate(key if isinstance(key, list) else [key]):
        if isinstance(item, slice):
            bounds.append((item.start or 0, item.stop or 0, item.step or 1))
            masks["begin_mask"] |= (item.start is None) << axis
            masks["end_mask"] |= (item.stop is None) << axis
        elif type(item) is int:
            bounds.append((item, item + 1, 1))
            masks["shrink_axis_mask"] |= 1 << axis
        elif item is None or item is ...:
            bounds.append((0, 0, 1))
            masks["new_axis_mask" if item is None else "ellipsis_mask"] |= 1 << axis
        else:
            raise Unsupported("picks elements by a list or a tensor")
    gained = masks["new_axis_mask"].bit_count() - masks["shrink_axis_mask"].bit_count()
    columns = [emit.integers(column) for column in zip(*bounds, strict=True)]
    return emit.op("StridedSlice", x, *columns, shape=of_rank(x.rank and x.rank + gained), **masks)


def concatenate(emit: Emitter, tensors: list[Symbol], axis: int = 0) -> Symbol:
    if isinstance(tensors, Symbol):
        return tensors
    return emit.op("ConcatV2", *tensors, emit.integers(axis), shape=of_rank(tensors[0].rank))


def graph_operation(emit: Emitter, tensors: Any, *, node_def: dict[str, Any], constants: Any = None) -> Symbol:
    """TensorFlow 2.0 to 2.3 stored such an operation as its node, in protobuf's JSON."""
    op = one_of("the operation", node_def["op"], *_GRAPH_OPERATIONS)
    inputs = list(tensors) if isinstance(tensors, list) else [tensors]
    for place, value in sorted((int(place), value) for place, value in (constants or {}).items()):
        inputs.insert(place, emit.integers(value) if op in _INDEXED else value)
    attributes = {}
    for key, stored in node_def.get("attr", {}).items():
        ((kind, value),) = stored.items()
        readers: dict[str, Any] = {"i": int, "f": float, "b": bool, "s": lambda text: base64.b64decode(text).decode()}
        if kind != "type":
            attributes[key] = readers[one_of(key, kind, *readers)](value)
    if op in _INDEXED:
        return emit.op(op, *inputs, **attributes)
    return emit.each(op, *inputs, **attributes)


def _binary(op: str, emit: Emitter, x: Any, y: Any) -> Symbol:
    return emit.each(op, x, y)


def _unary(op: str, emit: Emitter, x: Symbol) -> Symbol:
    return emit.each(op, x)


def _reduction(op: str, emit: Emitter, x: Symbol, axis: Any, keepdims: bool = False) -> Symbol:
    axes = axis if isinstance(axis, list) else [axis]
    rank = x.rank and x.rank - (0 if keepdims else len(axes))
    return emit.op(op, x, emit.integers(axes), shape=of_rank(rank), keep_dims=bool(keepdims))


def _cast(emit: Emitter, x: Symbol, dtype: Any) -> Symbol:
    one_of("dtype", dtype, "float32", "float16", "bfloat16")  # A mixed policy adds casts, and is noted on its layers.
    return emit.each("Cast", x, DstT="float32")


def _bias_add(emit: Emitter, x: Symbol, bias: Any, data_format: Any = None) -> Symbol:
    layout = one_of("data_format", data_format or "NHWC", "NHWC", "NCHW")
    return emit.op("BiasAdd", x, bias, shape=x.shape, data_format=layout)


def _reshape(emit: Emitter, x: Symbol, shape: Any = None, newshape: Any = None) -> Symbol:
    sizes = [-1 if size is None else size for size in shape or newshape]
    return emit.op("Reshape", x, emit.integers(sizes), shape=tuple(sizes))


def _transpose(emit: Emitter, x: Symbol, perm: Any = None, axes: Any = None) -> Symbol:
    return emit.op("Transpose", x, emit.integers(perm or axes), shape=of_rank(x.rank))


def _stack(emit: Emitter, tensors: list[Symbol], axis: int = 0) -> Symbol:
    return emit.op("Pack", *tensors, shape=of_rank(tensors[0].rank and tensors[0].rank + 1), axis=int(axis))


def _expand(emit: Emitter, x: Symbol, axis: int) -> Symbol:
    return emit.op("ExpandDims", x, emit.integers(axis), shape=of_rank(x.rank and x.rank + 1))


def _squeeze(emit: Emitter, x: Symbol, axis: Any) -> Symbol:
    axes = tuple(map(int, axis if isinstance(axis, list) else [axis]))
    return emit.op("Squeeze", x, shape=of_rank(x.rank and x.rank - len(axes)), squeeze_dims=axes)


def _activation(name: str, emit: Emitter, x: Symbol) -> Symbol:
    return activation_ops.activate(emit, x, name)


def _item(emit: Emitter, x: Symbol, key: Any = None, slice_spec: Any = None) -> Symbol:
    return sliced(emit, x, key if slice_spec is None else slice_spec)


# Each with its names in Keras 3 and in Keras 2.
_NAMES: dict[str, Callable[..., Symbol]] = {
    "Add __operators__.add math.add": partial(_binary, "AddV2"),
    "Subtract math.subtract": partial(_binary, "Sub"),
    "Multiply math.multiply": partial(_binary, "Mul"),
    "TrueDivide Divide math.truediv math.divide realdiv": partial(_binary, "RealDiv"),
    "Maximum math.maximum": partial(_binary, "Maximum"),
    "Minimum math.minimum": partial(_binary, "Minimum"),
    "Negative math.negative": partial(_unary, "Neg"),
    "Absolute Abs math.abs": partial(_unary, "Abs"),
    "Arctan math.atan": partial(_unary, "Atan"),
    "Mean math.reduce_mean": partial(_reduction, "Mean"),
    "Max Amax math.reduce_max": partial(_reduction, "Max"),
    "Sum math.reduce_sum": partial(_reduction, "Sum"),
    "Relu nn.relu": partial(_activation, "relu"),
    "Relu6 nn.relu6": partial(_activation, "relu6"),
    "Sigmoid math.sigmoid": partial(_activation, "sigmoid"),
    "Tanh math.tanh": partial(_activation, "tanh"),
    "Silu nn.silu nn.swish": partial(_activation, "silu"),
    "HardSilu": partial(_activation, "hard_silu"),
    "HardSigmoid": partial(_activation, "hard_sigmoid"),
    "LeakyRelu nn.leaky_relu": partial(activation_ops.leaky_relu, alpha=0.2),
    "Gelu nn.gelu": partial(activation_ops.gelu, approximate=False),
    "Softmax nn.softmax": activation_ops.softmax,
    "Clip": lambda emit, x, x_min, x_max: activation_ops.clip(emit, x, x_min, x_max),
    "Cast cast": _cast,
    "identity convert_to_tensor": lambda emit, x: x,
    "nn.bias_add": _bias_add,
    "Concatenate concat": concatenate,
    "Stack stack": _stack,
    "Reshape reshape": _reshape,
    "Transpose compat.v1.transpose transpose": _transpose,
    "ExpandDims expand_dims": _expand,
    "Squeeze compat.v1.squeeze squeeze": _squeeze,
    "GetItem __operators__.getitem": _item,
}
OPERATIONS = {name: function for names, function in _NAMES.items() for name in names.split()}
_INDEXED = ("StridedSlice", "Mean", "Max", "Reshape", "Transpose", "ConcatV2", "ExpandDims", "Pad")
_GRAPH_OPERATIONS = (
    *_INDEXED,
    *("Add", "AddV2", "Sub", "Mul", "RealDiv", "BiasAdd", "Maximum", "Minimum", "Identity"),
    *("Relu", "Relu6", "LeakyRelu", "Sigmoid", "Tanh", "Softmax"),
)
