"""An export's graph as plain data, so that torchcorn runs it on the fast kernels without loading the program.

The steps may name only the operators listed here, and no source is generated from them. The weights are not stored
again: each names the part of the file that already holds its bytes.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from torchcorn.exporting.capture import ON_NUMBERS, aten, constant, device_of
from torchcorn.kernels.lrn import stock_lrn

Parts = Mapping[str, bytes]  # What a file holds beside its description, by name.


class StoredTensor(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]  # Their order in the bytes.
    part: str | None = None
    data: bytes = b""  # Where the runtime's own exporter has changed or dropped the tensor.


class Step(msgspec.Struct, frozen=True):
    """An argument is a JSON value, {"value": number} or {"torch": "float32"}. The images are value 0, then come the
    tensors, then the steps' results."""

    operator: str
    args: list[Any]
    kwargs: dict[str, Any]


class Blueprint(msgspec.Struct, frozen=True):
    tensors: list[StoredTensor]
    steps: list[Step]  # The last gives the output.


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *settings: Any) -> Tensor:
    return functional.batch_norm(x, mean, variance, weight, bias, *settings[:3])


# By name, in the spellings that `accelerate` knows.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"{name}.default": getattr(functional, name) for name in ("conv2d", "linear", "pad", "relu", "relu6", "silu")},
    **{f"{name}.default": getattr(functional, name) for name in ("hardtanh", "hardswish", "max_pool2d", "avg_pool2d")},
    **{function.__name__: function for function in (*ON_NUMBERS, stock_lrn, device_of)},
    "adaptive_avg_pool2d.default": functional.adaptive_avg_pool2d,
    "add.Tensor": torch.add,
    "batch_norm.default": _batch_norm,
    "conv2d.padding": functional.conv2d,
    "mean.dim": Tensor.mean,
    "mul.Tensor": operator.mul,
}
# Allowed beside the operators that torch tags as core or pointwise.
_OTHER_OPERATORS = {
    *("reshape", "transpose", "t", "flatten", "unflatten", "unbind", "split", "chunk", "stack", "roll", "narrow"),
    *("matmul", "einsum", "scaled_dot_product_attention", "softmax", "log_softmax", "conv1d", "conv_transpose2d"),
    *("layer_norm", "group_norm", "instance_norm", "rms_norm", "linalg_vector_norm", "std", "var", "max", "min"),
    *("ones_like", "zeros_like", "new_zeros", "new_ones", "zeros", "ones", "expand_as", "flip", "pixel_unshuffle"),
    *("prelu", "mish", "softplus", "selu", "hardsigmoid", "square", "adaptive_max_pool2d", "upsample_nearest2d"),
    *("arange", "where", "squeeze", "type_as", "unfold", "triu", "tril", "median", "floor_divide", "gru", "lstm"),
}


def blueprint_of(module: fx.GraphModule, parts: Parts) -> Blueprint | None:
    """None if the graph has an operator that is not allowed."""
    nodes = [
        node for kind in ("placeholder", "get_attr", "call_function") for node in module.graph.nodes if node.op == kind
    ]
    numbers = {node: number for number, node in enumerate(nodes)}

    def plain(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return {"value": numbers[argument]}
        if isinstance(argument, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(argument).removeprefix("torch.")}
        return {"float": str(argument)} if isinstance(argument, float) and not math.isfinite(argument) else argument

    steps = [
        Step(
            node.target.__name__,
            list(fx.node.map_aggregate(node.args, plain)),
            dict(fx.node.map_aggregate(node.kwargs, plain)),
        )
        for node in nodes
        if node.op == "call_function"
    ]
    if not all(_function(step.operator) for step in steps):
        return None
    names = {data: name for name, data in parts.items()}
    return Blueprint([_stored(tensor, names) for tensor in map(constant, nodes) if tensor is not None], steps)


class FollowBlueprint(nn.Module):
    def __init__(self, blueprint: Blueprint, parts: Parts) -> None:
        super().__init__()
        self.tensors = nn.ParameterList(nn.Parameter(_restored(stored, parts), False) for stored in blueprint.tensors)
        self.steps: list[tuple[Callable[..., Any], list[Any], dict[str, Any], list[int]]] = []
        last_readers: dict[int, list[int]] = {}
        for step in blueprint.steps:
            if (function := _function(step.operator)) is None:
                raise ValueError(f"{step.operator} is not allowed in an export.")
            read: list[int] = []
            kwargs = {name: _argument(value, read) for name, value in step.kwargs.items()}
            self.steps.append((function, _argument(step.args, read), kwargs, []))
            last_readers |= dict.fromkeys(read, self.steps[-1][3])
        for number, frees in last_readers.items():
            frees.append(number)

    def forward(self, images: Tensor) -> Tensor:
        values: list[Any] = [images, *self.parameters()]
        for function, args, kwargs, frees in self.steps:
            values.append(
                function(*_filled(args, values), **{name: _filled(value, values) for name, value in kwargs.items()})
            )
            for number in frees:  # The kernels fuse two steps only where nothing holds what lies between them.
                values[number] = None
        return values[-1]


class _Value(int):
    """The number of a value, among arguments that are plain numbers."""


def _argument(stored: Any, read: list[int]) -> Any:
    match stored:
        case list():
            return [_argument(item, read) for item in stored]
        case {"value": number}:
            read.append(number)
            return _Value(number)
        case {"float": text}:
            return float(text)
        case {"torch": name}:
            return _named_in_torch(name)
    return stored


def _filled(argument: Any, values: list[Any]) -> Any:
    if type(argument) is list:
        return [_filled(item, values) for item in argument]
    return values[argument] if type(argument) is _Value else argument


def _named_in_torch(name: str) -> Any:
    if not isinstance(named := vars(torch)[name], torch.dtype | torch.layout | torch.memory_format):
        raise ValueError(f"torch.{name} is not allowed in an export.")
    return named


def _function(name: str) -> Callable[..., Any] | None:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    family, _, overload = name.partition(".")
    found = getattr(getattr(aten, family, None), overload, None)
    is_tagged = {torch.Tag.core, torch.Tag.pointwise} & {*getattr(found, "tags", ())}
    return found if is_tagged or (family in _OTHER_OPERATORS and hasattr(found, "tags")) else None


def _stored(tensor: Tensor, names: Mapping[bytes, str]) -> StoredTensor:
    dtype, shape, in_order = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tuple(range(tensor.ndim))
    for axes in (in_order, {2: (1, 0), 4: (0, 2, 3, 1)}.get(tensor.ndim, in_order)):
        if name := names.get(_bytes_of(tensor.permute(axes))):
            return StoredTensor(dtype, shape, axes, name)
    return StoredTensor(dtype, shape, in_order, data=_bytes_of(tensor))


def _bytes_of(tensor: Tensor) -> bytes:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def _restored(stored: StoredTensor, parts: Parts) -> Tensor:
    tensor = torch.empty(stored.shape, dtype=_named_in_torch(stored.dtype))
    if data := bytearray(parts[stored.part] if stored.part else stored.data):
        as_stored = tensor.permute(stored.axes)
        as_stored.copy_(torch.frombuffer(data, dtype=tensor.dtype).view(as_stored.shape))
    return tensor
