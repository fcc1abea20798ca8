"""A formula becomes layers once a layer needs it: one, if it spells an idiom, or else one for each operation."""

import math
from collections.abc import Callable
from dataclasses import replace
from operator import methodcaller
from typing import Any

import numpy as np

from torchcorn.importing.lowering.arranging import (
    arranged,
    held,
    is_permutation,
    label,
    make,
    own_axis,
    own_layout,
    viewed,
)
from torchcorn.importing.lowering.flows import FILTERS, Flow, Formula, Held, Made, Value
from torchcorn.importing.lowering.idioms import Idiom, recognise
from torchcorn.importing.lowering.values import CannotCarry, Numbers, StoredWeight, fixed, is_uniform, tidy
from torchcorn.tf_files.nodes import Node
from torchcorn.tf_files.tensors import typed

NO_DROPOUT = "it is random, and is no dropout"
NO_BATCH_NORM = "it mixes the images of a batch, and is no part of a batch norm"
_ENDINGS = ("Add", "Sub", "Mul", "RealDiv", "Select", "Maximum", "Minimum")  # What an idiom can end with.
_UNARY: dict[str, tuple[str, dict[str, Any]]] = {
    **{op: (op.lower(), {}) for op in ("Relu", "Relu6", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus", "Softsign")},
    **{op: (op.lower(), {}) for op in ("Atan", "Erf", "Sin", "Cos", "Exp", "Log", "Abs")},
    **{op: ("power", {"exponent": n}) for op, n in {"Square": 2, "Sqrt": 0.5, "Rsqrt": -0.5, "Reciprocal": -1}.items()},
    "LeakyRelu": ("leaky_relu", {}),
    "Neg": ("scale", {"factor": -1}),
}


def settle(flow: Flow) -> Held:
    if isinstance(flow, Held):
        return flow
    if not isinstance(flow, Formula):
        raise CannotCarry(flow.wire.node if flow.wire else Node("", "it"), "only a convolution can follow it")
    if flow.settled is None:
        if flow.images is None or flow.is_pooled:
            raise CannotCarry(flow.node, NO_BATCH_NORM if flow.images else NO_DROPOUT)
        idiom = recognise(flow) if flow.op in _ENDINGS else None
        try:
            result = _idiom_layer(idiom, flow) if idiom else ARITHMETIC.get(flow.op, _unknown)(flow)
        except ValueError as error:
            raise error if isinstance(error, CannotCarry) else CannotCarry(flow.node, str(error)) from None
        result = replace(result, shape=flow.shape, images=flow.images, wire=flow.wire)
        flow.settled = label(result if result.view is None else viewed(result, result.view.reshape(flow.shape)), flow)
    return flow.settled


def layer_of(value: Value, node: Node, channels_first: bool = False, rank: int | None = None) -> Made:
    return arranged(settle(_flowing(value, node)), node, channels_first, rank)


def one_layer(kind: str, flow: Flow, node: Node, channels_first: bool = False, /, **settings: Any) -> Held:
    """A layer of the recipe on this tensor, which keeps its rank and layout."""
    return held(make(kind, layer_of(flow, node, channels_first), node, **settings), flow, channels_first)


def each_element(kind: str, flow: Flow, node: Node, **settings: Any) -> Held:
    """A layer that treats all elements alike needs them in no particular order."""
    source = settle(flow)
    if is_permutation(source):
        return replace(source, made=make(kind, source.made, node, **settings), wire=None, note="")
    return one_layer(kind, source, node, source.channels_first, **settings)


def _idiom_layer(idiom: Idiom, end: Formula) -> Held:
    start, node = idiom.start, end.node
    if idiom.channels_first is None:
        result = each_element(idiom.kind, start, node, **idiom.settings)
    else:
        source = layer_of(start, node, idiom.channels_first)
        shape = source.shape if idiom.settings.get("per") == "element" else (-1,)
        arrange = methodcaller("reshape", shape)
        weights = {part: StoredWeight(fixed(known, node), arrange) for part, known in idiom.weights.items()}
        result = held(make(idiom.kind, source, node, weights, **idiom.settings), start, idiom.channels_first)
    result.made.statistics = idiom.statistics
    if idiom.kind == "dropout" and start.wire and end.wire:
        result.made.bypass = end.wire, start.wire
    if idiom.is_fed:
        result.made.note = f"the keep probability of {node.name}: it is fed, so keep = 1 (no dropout) stands in for it"
    return result if idiom.factor == 1 else each_element("scale", result, node, factor=tidy(idiom.factor))


def _unknown(end: Formula) -> Held:
    for operand in end.operands:
        if isinstance(operand, Flow):
            settle(operand)
    raise CannotCarry(end.node)


def _unary(end: Formula) -> Held:
    kind, settings = _UNARY[end.op]
    if end.op == "LeakyRelu":
        settings = {"alpha": typed(end.node.attributes.get("alpha", 0.2))}
    return each_element(kind, _flowing(end.operands[0], end.node), end.node, **settings)


def _flowing(operand: Value, node: Node) -> Flow:
    if not isinstance(operand, Flow):
        raise CannotCarry(node, "the image is not its first input")
    return operand


def _uniform(value: Value, node: Node) -> float:
    known = fixed(value, node)
    if not is_uniform(known.array) or (known.array.ndim and "variable" in known.marks):
        raise CannotCarry(node, "it needs one constant for all elements")
    return typed(known.array.flat[0])


def _power(end: Formula) -> Held:
    base = _spread(_flowing(end.operands[0], end.node), end)
    return each_element("power", base, end.node, exponent=_uniform(end.operands[1], end.node))


def _spread(flow: Flow, end: Formula) -> Held:
    source = settle(flow)
    if math.prod(source.shape) == math.prod(end.shape):
        return source if source.shape == end.shape else viewed(source, source.positions().reshape(end.shape))
    return viewed(source, np.broadcast_to(source.positions(), end.shape))


def _joined(kind: str, flows: list[Flow], end: Formula) -> Held:
    layers = [layer_of(flow, end.node, end.channels_first, len(end.shape)) for flow in flows]
    return held(make(kind, layers, end.node), end, end.channels_first)


def _negated(flow: Flow, node: Node) -> Held:
    return each_element("scale", flow, node, factor=-1)


def _extreme(end: Formula) -> Held:
    flows, node = [operand for operand in end.operands if isinstance(operand, Flow)], end.node
    if len(flows) == 2 and end.op == "Maximum":
        return _joined("maximum", flows, end)
    if len(flows) == 2:
        return _negated(_joined("maximum", [_negated(flow, node) for flow in flows], end), node)
    bound = _uniform(next(operand for operand in end.operands if isinstance(operand, Numbers)), node)
    source, side = _spread(flows[0], end), "low" if end.op == "Maximum" else "high"
    is_idle = bound <= -1e30 if side == "low" else bound >= 1e30
    return source if is_idle else each_element("clip", source, node, **{side: bound})


def _arithmetic(end: Formula) -> Held:
    (left, right), node, op = end.operands, end.node, end.op
    is_sum = op in ("Add", "Sub")
    if op in ("Sub", "RealDiv") and isinstance(right, Flow):
        right = _negated(right, node) if is_sum else each_element("power", right, node, exponent=-1)
    elif op in ("Sub", "RealDiv") and isinstance(right, Numbers):
        right = right.then(np.negative if is_sum else lambda array: 1 / array.astype(np.float64))
    if isinstance(left, Flow) and isinstance(right, Flow):
        return _joined("sum" if is_sum else "product", [left, right], end)
    flow, known = (left, right) if isinstance(left, Flow) else (right, left)
    assert isinstance(flow, Flow)
    return _with_constants(_spread(flow, end), fixed(known, node), is_sum, end)


def _with_constants(source: Held, known: Numbers, is_sum: bool, end: Formula) -> Held:
    """A variable is a weight. So is a frozen graph's vector, once the layers have begun."""
    node, first, rank, array = end.node, end.channels_first, len(end.shape), known.array
    if not np.isfinite(array).all():
        raise CannotCarry(node, "its constants hold NaN or infinity")
    is_variable = "variable" in known.marks and (source.is_learned or known.stored() is not None)
    is_bias = is_sum and array.ndim > 0 and source.made.kind in FILTERS
    is_weight = is_variable or is_bias or (source.is_learned and not is_uniform(array))
    setting = "offset" if is_sum else "factor"
    if not is_weight and is_uniform(array):
        value = typed(array.flat[0]) if array.dtype == np.float32 else float(array.flat[0])
        return source if value == (0 if is_sum else 1) else each_element("scale", source, node, **{setting: value})
    layer, own = arranged(source, node, first), own_layout(array, rank, first)
    is_by_channel = own.size == own.shape[-1] == layer.shape[-1]
    if not is_weight and is_by_channel:
        values: dict[str, Any] = {setting: tuple(map(typed, own.ravel()))}
        return held(make("scale", layer, node, **values), end, first)
    per = "channel" if is_by_channel else "layer" if own.size == 1 else "element"

    def arrange(values: np.ndarray) -> np.ndarray:
        values = own_layout(values, rank, first)
        return np.broadcast_to(values, layer.shape) if per == "element" else values.ravel()

    weights = {"bias" if is_sum else "weight": StoredWeight(known, arrange)}
    return held(make("affine", layer, node, weights, per=per, scale=not is_sum, centre=is_sum), end, first)


def _reduced(end: Formula) -> Held:
    flow, node = _flowing(end.operands[0], end.node), end.node
    rank, first, is_max = len(flow.shape), flow.channels_first, end.op == "Max"
    axes = [axis for axis in end.axes if flow.shape[axis] > 1]
    if end.op == "Min":
        return _negated(_reduced(replace(end, op="Max", operands=(_negated(flow, node),))), node)
    made, names = layer_of(flow, node, first), {own_axis(axis, rank, first) for axis in axes}
    if names & {"rows", "columns"}:
        window = made.shape[0] if "rows" in names else 1, made.shape[1] if "columns" in names else 1
        if window == made.shape[:2]:
            made = make("global_max_pool" if is_max else "global_pool", made, node)
        else:
            made = make("max_pool" if is_max else "average_pool", made, node, kernel=window, stride=1, padding="valid")
    if "channels" in names:
        made = make("channel_pool", made, node, reduce="max" if is_max else "mean")
    if end.op == "Sum" and axes:
        made = make("scale", made, node, factor=math.prod(flow.shape[axis] for axis in axes))
    return held(made, end, first, rank)


ARITHMETIC: dict[str, Callable[[Formula], Held]] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(("Add", "Sub", "Mul", "RealDiv"), _arithmetic),
    **dict.fromkeys(("Maximum", "Minimum"), _extreme),
    **dict.fromkeys(("Mean", "Sum", "Max", "Min"), _reduced),
    "Pow": _power,
    "SquaredDifference": lambda end: each_element("power", _arithmetic(replace(end, op="Sub")), end.node, exponent=2),
}
