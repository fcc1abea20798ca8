"""Elementwise arithmetic and reductions. They wait as formulas, as they may be part of a batch norm or a dropout."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from torchcorn.importing.lowering.flows import Flow, Formula, Value, common_images
from torchcorn.importing.lowering.formula_layers import ARITHMETIC, NO_BATCH_NORM, NO_DROPOUT, settle
from torchcorn.importing.lowering.numpy_ops import operation
from torchcorn.importing.lowering.values import CannotCarry, Numbers, fixed, whole_numbers
from torchcorn.tf_files.nodes import Node

_DEEPEST = 48  # Longer than any idiom.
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
        raise CannotCarry(node, NO_DROPOUT)
    return replace(settle(image), wire=None, note=f"the augmentation {node}: add its like under [augment]")


def _for_one_image(operand: Value, flow: Flow, node: Node) -> Value:
    """Constants that were tiled over the batch."""
    if isinstance(operand, Flow) or flow.is_pooled or len(operand.shape) < len(flow.shape) or flow.count == 1:
        return operand
    if operand.shape[0] == 1:
        return operand
    if operand.shape[0] != flow.count or not (operand.array == operand.array[:1]).all():
        raise CannotCarry(node, "it treats the images of a batch differently")
    return operand.then(lambda array: array[:1])


def _reduction(node: Node, flow: Flow, axes_given: Value) -> Flow:
    axes = tuple(sorted({axis % len(flow.shape) for axis in whole_numbers(axes_given, node)}))
    if flow.is_pooled:
        raise CannotCarry(node, NO_BATCH_NORM)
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
        note = f"its {target} arithmetic: the same weights run in float32 here, without that rounding"
        return replace(settle(flow), note=note) if flow.images else flow
    if settle(flow).made.settings.get("is_bytes") and target in ("uint8", "uint16", "int16", "int32", "int64"):
        return flow
    raise CannotCarry(node, f"it rounds to {target}")


def _unchanged(node: Node, flow: Flow) -> Flow:
    return flow


def _clip(node: Node, flow: Flow, low: Value, high: Value) -> Flow:
    return formula(node, formula(node, flow, high, op="Minimum"), low, op="Maximum")


def _zeros_like(node: Node, flow: Flow) -> Numbers:
    return Numbers(np.broadcast_to(np.float32(node.op == "OnesLike"), flow.shape), node)


FORMULA_OPS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys((*ARITHMETIC, *_IN_IDIOMS_ONLY), formula),
    **dict.fromkeys(("Mean", "Sum", "Max", "Min"), _reduction),
    "AddN": lambda node, *terms: reduce(lambda total, term: formula(node, total, term, op="Add"), terms),
    "BiasAdd": _bias_add,
    "Cast": _cast,
    "ClipByValue": _clip,
    "StopGradient": _unchanged,
    "ZerosLike": _zeros_like,
    "OnesLike": _zeros_like,
}
