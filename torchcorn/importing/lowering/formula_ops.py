"""Elementwise arithmetic and reductions. They wait as formulas until a layer needs them, and then become layers."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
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
from torchcorn.importing.lowering.idioms import Idiom, recognise
from torchcorn.importing.lowering.numpy_ops import operation
from torchcorn.importing.lowering.values import (
    CannotCarry,
    Flow,
    Formula,
    Held,
    Made,
    Numbers,
    StoredWeight,
    Value,
    common_images,
    fixed,
    is_uniform,
    tidy,
    typed,
    whole_numbers,
)
from torchcorn.tf_files.nodes import Node

_DEEPEST = 48  # Longer than any idiom.
_ENDINGS = ("Add", "Sub", "Mul", "RealDiv", "Select", "Maximum", "Minimum")  # What an idiom can end with.
_UNARY: dict[str, tuple[str, dict[str, Any]]] = {
    **{op: (op.lower(), {}) for op in ("Relu", "Relu6", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus", "Softsign")},
    **{op: (op.lower(), {}) for op in ("Atan", "Erf", "Sin", "Cos", "Exp", "Log", "Abs")},
    **{op: ("power", {"exponent": n}) for op, n in {"Square": 2, "Sqrt": 0.5, "Rsqrt": -0.5, "Reciprocal": -1}.items()},
    "Neg": ("scale", {"factor": -1}),
}
_COMPARISONS = ("Greater", "GreaterEqual", "Less", "LessEqual")
_IN_IDIOMS_ONLY = (*_COMPARISONS, "Floor", "Select", "Erfc")


def formula(node: Node, *operands: Value, op: str | None = None) -> Flow:
    op = op or operation(node)
    flows = [operand for operand in operands if isinstance(operand, Flow)]
    if any(isinstance(operand, Numbers) and "drawn" in operand.marks for operand in operands):
        middles = (Numbers(each.array, each.node) if isinstance(each, Numbers) else each for each in operands)
        return augmentation(node, formula(node, *middles, op=op))
    for flow in flows:
        if isinstance(flow, Formula) and flow.depth > _DEEPEST and flow.images and not flow.is_pooled:
            settle(flow)
    images = common_images(flows, node)
    operands = tuple(_for_one_image(operand, flows[0], node) for operand in operands)
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    if images and images.count > 1 and any(not flow.is_pooled and len(flow.shape) != len(shape) for flow in flows):
        raise CannotCarry(node, "it broadcasts along the batch, and so mixes its images")
    return Formula(
        node=node,
        op=op,
        operands=operands,
        shape=shape,
        images=images,
        is_learned=any(flow.is_learned for flow in flows),
        channels_first=any(flow.channels_first for flow in flows),
        is_pooled=all(flow.is_pooled for flow in flows),
        depth=1 + max((flow.depth for flow in flows if isinstance(flow, Formula) and not flow.settled), default=0),
    )


def augmentation(node: Node, image: Flow) -> Flow:
    """A random change of the pixels belongs to training, so prediction takes the mildest, which is mostly none."""
    if image.is_learned or image.images is None:
        _refuse_random(node)
    return replace(settle(image), wire=None, note=f"the augmentation {node}: add its like under [augment]")


def settle(flow: Flow) -> Held:
    if isinstance(flow, Held):
        return flow
    if not isinstance(flow, Formula):
        raise CannotCarry(flow.wire.node if flow.wire else Node("", "it"), "only a convolution can follow it")
    if flow.settled is None:
        if flow.images is None:
            _refuse_random(flow.node)
        if flow.is_pooled:
            raise CannotCarry(flow.node, "it mixes the images of a batch, and is no part of a batch norm")
        idiom = recognise(flow) if flow.op in _ENDINGS else None
        try:
            result = _idiom_layer(idiom, flow) if idiom else _LAYERS.get(flow.op, _unknown)(flow)
        except ValueError as error:
            raise error if isinstance(error, CannotCarry) else CannotCarry(flow.node, str(error)) from None
        flow.settled = replace(result, shape=flow.shape, images=flow.images, wire=flow.wire)
        flow.settled = label(
            flow.settled if result.view is None else viewed(flow.settled, result.view.reshape(flow.shape)), flow
        )
    return flow.settled


def layer_of(value: Value, node: Node, rank: int | None = None, channels_first: bool = False) -> Made:
    if not isinstance(value, Flow):
        raise CannotCarry(node, "the image is not its first input")
    return arranged(settle(value), node, rank, channels_first)


def each_element(kind: str, flow: Flow, node: Node, **settings: Any) -> Held:
    """A layer that treats all elements alike needs them in no particular order."""
    source = settle(flow)
    if is_permutation(source):
        return replace(source, made=make(kind, source.made, node, **settings), wire=None, note="")
    first = source.channels_first
    return held(make(kind, arranged(source, node, None, first), node, **settings), source, None, first)


def _refuse_random(node: Node) -> Flow:
    raise CannotCarry(node, "it is random, and is no dropout")


def _for_one_image(operand: Value, flow: Flow, node: Node) -> Value:
    """Constants that were tiled over the batch."""
    if isinstance(operand, Flow) or flow.is_pooled or len(operand.shape) < len(flow.shape) or flow.count == 1:
        return operand
    if operand.shape[0] == 1:
        return operand
    if operand.shape[0] != flow.count or not (operand.array == operand.array[:1]).all():
        raise CannotCarry(node, "it treats the images of a batch differently")
    return operand.then(lambda array: array[:1])


def _idiom_layer(idiom: Idiom, end: Formula) -> Held:
    start, node = idiom.start, end.node
    if idiom.channels_first is None:
        result = each_element(idiom.kind, start, node, **idiom.settings)
    else:
        source = layer_of(start, node, None, idiom.channels_first)
        shape = source.shape if idiom.settings.get("per") == "element" else (-1,)
        weights = {
            part: StoredWeight(fixed(known, node), partial(_shaped, shape)) for part, known in idiom.weights.items()
        }
        result = held(make(idiom.kind, source, node, weights, **idiom.settings), start, None, idiom.channels_first)
    result.made.statistics = idiom.statistics
    if idiom.kind == "dropout" and start.wire and end.wire:
        result.made.bypass = end.wire, start.wire
    if idiom.is_fed:
        result.made.note = f"the keep probability of {node.name}: it is fed, so keep = 1 (no dropout) stands in for it"
    return result if idiom.factor == 1 else each_element("scale", result, node, factor=tidy(idiom.factor))


def _shaped(shape: tuple[int, ...], array: np.ndarray) -> np.ndarray:
    return array.reshape(shape)


def _unknown(end: Formula) -> Held:
    for operand in end.operands:
        if isinstance(operand, Flow):
            settle(operand)
    raise CannotCarry(end.node)


def _unary(end: Formula) -> Held:
    kind, settings = _UNARY[end.op]
    return each_element(kind, _flow(end, 0), end.node, **settings)


def _flow(end: Formula, position: int) -> Flow:
    if not isinstance(operand := end.operands[position], Flow):
        raise CannotCarry(end.node, "the image is not its first input")
    return operand


def _leaky_relu(end: Formula) -> Held:
    return each_element("leaky_relu", _flow(end, 0), end.node, alpha=typed(end.node.attributes.get("alpha", 0.2)))


def _uniform(value: Value, node: Node) -> float:
    known = fixed(value, node)
    if not is_uniform(known.array) or (known.array.ndim and "variable" in known.marks):
        raise CannotCarry(node, "it needs one constant for all elements")
    return typed(known.array.flat[0])


def _power(end: Formula) -> Held:
    base = _spread(_flow(end, 0), end)
    return each_element("power", base, end.node, exponent=_uniform(end.operands[1], end.node))


def _spread(flow: Flow, end: Formula) -> Held:
    source = settle(flow)
    if math.prod(source.shape) == math.prod(end.shape):
        return source if source.shape == end.shape else viewed(source, source.positions().reshape(end.shape))
    return viewed(source, np.broadcast_to(source.positions(), end.shape))


def _joined(kind: str, flows: list[Flow], end: Formula) -> Held:
    first = end.channels_first
    return held(
        make(kind, [layer_of(flow, end.node, len(end.shape), first) for flow in flows], end.node), end, None, first
    )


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
    is_bias = is_sum and array.ndim > 0 and source.made.kind in ("conv", "depthwise_conv", "dense")
    is_weight = is_variable or is_bias or (source.is_learned and not is_uniform(array))
    setting = "offset" if is_sum else "factor"
    if not is_weight and is_uniform(array):
        value = typed(array.flat[0]) if array.dtype == np.float32 else float(array.flat[0])
        return source if value == (0 if is_sum else 1) else each_element("scale", source, node, **{setting: value})
    layer, own = arranged(source, node, rank, first), own_layout(array, rank, first)
    is_by_channel = own.size == own.shape[-1] == layer.shape[-1]
    if not is_weight and is_by_channel:
        values: dict[str, Any] = {setting: tuple(map(typed, own.ravel()))}
        return held(make("scale", layer, node, **values), end, None, first)
    per = "channel" if is_by_channel else "layer" if own.size == 1 else "element"

    def arrange(values: np.ndarray) -> np.ndarray:
        values = own_layout(values, rank, first)
        return np.broadcast_to(values, layer.shape) if per == "element" else values.ravel()

    weights = {"bias" if is_sum else "weight": StoredWeight(known, arrange)}
    return held(make("affine", layer, node, weights, per=per, scale=not is_sum, centre=is_sum), end, None, first)


def _squared_difference(end: Formula) -> Held:
    return each_element("power", _arithmetic(replace(end, op="Sub")), end.node, exponent=2)


def _reduced(end: Formula) -> Held:
    flow, node = _flow(end, 0), end.node
    rank, first = len(flow.shape), flow.channels_first
    axes = [axis for axis in end.axes if flow.shape[axis] > 1]
    if end.op == "Min":
        return _negated(_reduced(replace(end, op="Max", operands=(_negated(flow, node),))), node)
    made, names = layer_of(flow, node, None, first), {own_axis(axis, rank, first) for axis in axes}
    if names & {"rows", "columns"}:
        window = tuple(
            size if name in names else 1 for name, size in zip(("rows", "columns"), made.shape, strict=False)
        )
        if window == made.shape[:2]:
            made = make("global_max_pool" if end.op == "Max" else "global_pool", made, node)
        else:
            made = make(
                "max_pool" if end.op == "Max" else "average_pool", made, node, kernel=window, stride=1, padding="valid"
            )
    if "channels" in names:
        made = make("channel_pool", made, node, reduce="max" if end.op == "Max" else "mean")
    if end.op == "Sum" and axes:
        made = make("scale", made, node, factor=math.prod(flow.shape[axis] for axis in axes))
    return held(made, end, rank, first)


def _reduction(node: Node, flow: Flow, axes_given: Value) -> Flow:
    axes = tuple(sorted({axis % len(flow.shape) for axis in whole_numbers(axes_given, node)}))
    if flow.is_pooled:
        raise CannotCarry(node, "it mixes the images of a batch, and is no part of a batch norm")
    kept = node.attributes.get("keep_dims", False)
    return Formula(
        node=node,
        op=node.op,
        operands=(flow,),
        axes=axes,
        shape=tuple(1 if axis in axes else size for axis, size in enumerate(flow.shape) if kept or axis not in axes),
        images=flow.images,
        is_learned=flow.is_learned,
        channels_first=flow.channels_first and kept,
        is_pooled=flow.count > 1 and 0 in axes,
    )


def _bias_add(node: Node, flow: Flow, bias: Value) -> Flow:
    if node.attributes.get("data_format") == "NCHW":
        shape = np.array([-1] + [1] * (len(flow.shape) - 2))
        known = fixed(bias, node)
        bias = replace(known.then(lambda array: array.reshape(shape)), node=Node(known.node.name, "Reshape"))
    return formula(node, flow, bias, op="Add")


def _cast(node: Node, flow: Flow) -> Flow:
    target = node.attributes["DstT"]
    is_mask = isinstance(flow, Formula) and flow.op in _COMPARISONS
    if target in ("float32", "float64") or is_mask:
        return flow
    if target in ("float16", "bfloat16"):
        if flow.images:
            note = f"its {target} arithmetic: the same weights run in float32 here, without that rounding"
            return replace(settle(flow), note=note)
        return flow
    if settle(flow).made.settings.get("is_bytes") and target in ("uint8", "uint16", "int16", "int32", "int64"):
        return flow
    raise CannotCarry(node, f"it rounds to {target}")


def _unchanged(node: Node, flow: Flow) -> Flow:
    return flow


def _clip(node: Node, flow: Flow, low: Value, high: Value) -> Flow:
    return formula(node, formula(node, flow, high, op="Minimum"), low, op="Maximum")


def _zeros_like(node: Node, flow: Flow) -> Numbers:
    return Numbers(np.broadcast_to(np.float32(node.op == "OnesLike"), flow.shape), node)


_LAYERS: dict[str, Callable[[Formula], Held]] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(("Add", "Sub", "Mul", "RealDiv"), _arithmetic),
    **dict.fromkeys(("Maximum", "Minimum"), _extreme),
    **dict.fromkeys(("Mean", "Sum", "Max", "Min"), _reduced),
    "LeakyRelu": _leaky_relu,
    "Pow": _power,
    "SquaredDifference": _squared_difference,
}

FORMULA_OPS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys((*_LAYERS, *_IN_IDIOMS_ONLY), formula),
    **dict.fromkeys(("Mean", "Sum", "Max", "Min"), _reduction),
    "AddN": lambda node, *terms: reduce(lambda total, term: formula(node, total, term, op="Add"), terms),
    "BiasAdd": _bias_add,
    "Cast": _cast,
    "ClipByValue": _clip,
    "StopGradient": _unchanged,
    "ZerosLike": _zeros_like,
    "OnesLike": _zeros_like,
}
