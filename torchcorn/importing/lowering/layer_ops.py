"""Operations that are a layer each: convolutions, products with a matrix, pools, norms and resizing."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchcorn.importing.lowering.arranging import held, make
from torchcorn.importing.lowering.flows import BatchMoments, Flow, Held, Made, Value
from torchcorn.importing.lowering.formula_layers import each_element, layer_of, one_layer, settle
from torchcorn.importing.lowering.formula_ops import augmentation, formula
from torchcorn.importing.lowering.values import (
    CannotCarry,
    Numbers,
    StoredWeight,
    compact,
    fixed,
    is_uniform,
    tidy,
    whole_numbers,
)
from torchcorn.recipe import layer_rules
from torchcorn.recipe.shapes import same_padding
from torchcorn.tf_files.nodes import Node, Wire
from torchcorn.tf_files.tensors import typed

Margins = list[list[int]]  # Before and after, for rows and for columns.


@dataclass(eq=False, kw_only=True)
class Interleaved(Flow):
    """Between SpaceToBatchND and BatchToSpaceND, which is how TensorFlow 1 dilates a convolution."""

    source: Flow
    blocks: tuple[list[int], np.ndarray]
    filtered: tuple[Node, Value] | None = None


def _is_first(node: Node) -> bool:
    if (layout := node.attributes.get("data_format", "NHWC")) not in ("NHWC", "NCHW"):
        raise CannotCarry(node, f"its layout is {layout}")
    return layout == "NCHW"


def _image(flow: Value, node: Node) -> Made:
    if len(flow.shape) != 4:
        raise CannotCarry(node, f"its input has the shape {flow.shape}, which is no image")
    return layer_of(flow, node, _is_first(node))


def _window(sizes: Any, node: Node) -> int | tuple[int, int]:
    batch, rows, columns, channels = (sizes[0], *sizes[2:], sizes[1]) if _is_first(node) else sizes
    if batch != 1 or channels != 1:
        raise CannotCarry(node, "its window spans images or channels")
    return compact(rows, columns)


def _convolution(node: Node, flow: Flow, kernel: Value) -> Flow:
    if isinstance(flow, Interleaved) and flow.filtered is None:
        return replace(flow, filtered=(node, kernel), wire=None)
    margins: Margins | None = None
    if node.attributes["padding"] == "EXPLICIT":
        pairs = np.reshape(node.attributes["explicit_paddings"], (4, 2)).tolist()
        margins = pairs[2:] if _is_first(node) else pairs[1:3]
    return _filtered(node, flow, kernel, _window(node.attributes.get("dilations") or (1, 1, 1, 1), node), margins)


def _filtered(node: Node, flow: Flow, kernel: Value, dilation: Any, margins: Margins | None) -> Held:
    source, weights = _image(flow, node), {"weight": StoredWeight(fixed(kernel, node))}
    rows, columns, inputs, outputs = kernel.shape
    stride, padding = _window(node.attributes["strides"], node), node.attributes["padding"].lower()
    if margins is not None:
        windows = zip(
            source.shape, layer_rules.reach((rows, columns), dilation), layer_rules.pair(stride), strict=False
        )
        same = [list(same_padding(*window)) for window in windows]
        padding = "same" if margins == same else "valid"
        if margins != same and any(map(any, margins)):
            source = make("pad", source, node, rows=tuple(margins[0]), columns=tuple(margins[1]))
    settings = {"kernel": compact(rows, columns), "stride": stride, "dilation": dilation, "padding": padding}
    if node.op == "Conv2D":
        groups = max(source.shape[2] // inputs, 1)
        made = make("conv", source, node, weights, channels=outputs, groups=groups, bias=False, **settings)
    else:
        made = make("depthwise_conv", source, node, weights, multiplier=outputs, bias=False, **settings)
    return held(made, flow, _is_first(node))


def _blocks(node: Node, operands: tuple[Value, ...]) -> tuple[list[int], np.ndarray]:
    """The size of its blocks, and its margins."""
    block = whole_numbers(operands[0], node) if len(operands) == 2 else [node.attributes["block_size"]] * 2
    return block, fixed(operands[-1], node).array


def _interleave(node: Node, flow: Flow, *operands: Value) -> Flow:
    return Interleaved(shape=flow.shape, images=flow.images, source=flow, blocks=_blocks(node, operands))


def _deinterleave(node: Node, flow: Flow, *operands: Value) -> Flow:
    block, crops = _blocks(node, operands)
    if isinstance(flow, Interleaved) and flow.filtered and block == flow.blocks[0]:
        (convolution, kernel), margins = flow.filtered, flow.blocks[1] - crops
        attributes, spare = convolution.attributes, int(_is_first(convolution))  # Channels that come first stay whole.
        is_plain = {*attributes["strides"], *attributes.get("dilations", ()), *block[:spare]} == {1}
        is_plain = is_plain and attributes["padding"] == "VALID" and not margins[:spare].any()
        if is_plain and len(block) == spare + 2 and margins.min() >= 0:
            return _filtered(convolution, flow.source, kernel, compact(*block[spare:]), margins[spare:].tolist())
    raise CannotCarry(node, "it is no part of a dilated convolution")


def _matrix_product(node: Node, flow: Value, matrix: Value) -> Flow:
    attributes = node.attributes
    if not isinstance(flow, Flow) or attributes.get("transpose_a") or attributes.get("adj_x"):
        raise CannotCarry(node, "it does not multiply each image's row by a matrix")
    known, source = fixed(matrix, node), settle(flow)
    is_turned = attributes.get("transpose_b") or attributes.get("adj_y")
    inputs, units = known.shape[::-1] if is_turned else known.shape
    if flow.shape[-1] != inputs:
        raise CannotCarry(node, f"its matrix takes {inputs:,} values, but each image gives it {flow.shape[-1]:,}")
    if (rows := math.prod(flow.shape[:-1])) > 1:  # The same matrix at every position.
        grid = source.made.shape if source.made.shape[2:] == (inputs,) and source.view is None else (1, rows, inputs)
        view = None if source.view is None else source.view.reshape(1, *grid)
        cells = replace(source, shape=(1, *grid), view=view, wire=None)
        weights = {"weight": StoredWeight(known, lambda array: (array.T if is_turned else array)[None, None])}
        made = make("conv", layer_of(cells, node), node, weights, channels=units, kernel=1, bias=False)
        return replace(held(made, flow), shape=(*flow.shape[:-1], units))
    layer = source.made if source.view is None else layer_of(source, node)
    layer = layer.inputs[0] if layer.kind == "flatten" else layer
    weights = {"weight": StoredWeight(known, np.transpose if is_turned else np.asarray)}
    return held(make("dense", layer, node, weights, units=units, bias=False), flow)


def _pool(node: Node, flow: Flow, *window: Value) -> Flow:
    attributes = node.attributes
    kernel, stride = [whole_numbers(each, node) for each in window] or (attributes["ksize"], attributes["strides"])
    if (padding := attributes["padding"].lower()) not in ("same", "valid"):
        raise CannotCarry(node, "its padding is neither SAME nor VALID")
    source, kind = _image(flow, node), "average_pool" if node.op == "AvgPool" else "max_pool"
    made = make(kind, source, node, kernel=_window(kernel, node), stride=_window(stride, node), padding=padding)
    return held(made, flow, _is_first(node))


def _response_norm(node: Node, flow: Flow) -> Flow:
    stated = {name: typed(node.attributes[name]) for name in ("bias", "alpha", "beta") if name in node.attributes}
    radius = node.attributes.get("depth_radius", 5)
    return held(make("lrn", _image(flow, node), node, None, radius=radius, **stated), flow)


def _fused_batch_norm(node: Node, flow: Flow, scale: Value, offset: Value, mean: Value, variance: Value) -> Flow:
    attributes = node.attributes
    is_training, epsilon = attributes.get("is_training", True), typed(attributes.get("epsilon", 1e-4))
    if not is_training and isinstance(mean, Flow) and not _is_first(node):
        gain = formula(node, formula(node, variance, Numbers(np.array(epsilon)), op="Add"), op="Rsqrt")
        centred = formula(node, formula(node, flow, mean, op="Sub"), gain, op="Mul")
        return formula(node, formula(node, centred, scale, op="Mul"), offset, op="Add")
    parts = {"weight": scale, "bias": offset}
    momentum = attributes.get("momentum", 1 - attributes.get("exponential_avg_factor", 1))
    if not is_training or attributes.get("exponential_avg_factor", 1) != 1:
        parts |= {"running_mean": mean, "running_var": variance}
    result = _batch_norm(node, flow, parts, epsilon, _is_first(node))
    result.made.settings["variance"] = attributes.get("variance", "unbiased")
    if "momentum" in attributes or (is_training and "running_mean" in parts):
        result.made.settings["decay"] = tidy(momentum, 6)
    if is_training:
        result.made.statistics = BatchMoments((Wire(node, 1),), (Wire(node, 2),))
    return result


def _global_batch_norm(node: Node, flow: Flow, mean: Value, variance: Value, offset: Value, scale: Value) -> Flow:
    parts = {"weight": scale} if node.attributes["scale_after_normalization"] else {}
    parts |= {"bias": offset, "running_mean": mean, "running_var": variance}
    return _batch_norm(node, flow, parts, typed(node.attributes["variance_epsilon"]), False)


def _batch_norm(node: Node, flow: Flow, parts: dict[str, Value], epsilon: float, first: bool) -> Held:
    weights = {part: StoredWeight(fixed(value, node)) for part, value in parts.items()}
    has_variables = any("variable" in weight.known.marks for weight in weights.values())
    for part, neutral in (("weight", 1), ("bias", 0)):
        known = weights[part].known if part in weights else None
        # A layer without a scale or an offset gives the operation a constant that is filled with one number.
        is_filler = known and not known.marks and (has_variables or not any(known.array.strides))
        if known and is_filler and is_uniform(known.array) and known.array.flat[0] == neutral:
            del weights[part]
    settings = {"epsilon": max(epsilon, 1e-30), "scale": "weight" in weights, "centre": "bias" in weights}
    return one_layer("batch_norm", flow, node, first, weights=weights, **settings)


def as_layer_norm(node: Node) -> Wire | None:
    """Keras 2 normalises a layer by reshaping each pixel into a channel of a batch norm, and back."""
    norm, before = node.input(0), node.input(0).input(0)
    is_norm = norm.op.startswith("FusedBatchNorm") and norm.attributes.get("is_training", True)
    if not (is_norm and node.op == before.op == "Reshape" and norm.attributes.get("data_format") == "NCHW"):
        return None
    inputs = [*before.inputs, *norm.inputs[1:3], node.inputs[1]]
    return Wire(Node(norm.name, "LayerNorm", norm.attributes, inputs=inputs))


def _layer_norm(node: Node, flow: Flow, grouped: Numbers, scale: Numbers, offset: Numbers, after: Numbers) -> Flow:
    batch, _, size, columns = grouped.array.tolist()
    is_plain = (scale.array == 1).all() and not offset.array.any() and scale.marks | offset.marks <= {"batch"}
    over = {math.prod(flow.shape): "all", flow.shape[-1]: "channels"}.get(size)
    if not (is_plain and over and batch == columns == 1 and after.array.tolist()[1:] == [*flow.shape[1:]]):
        raise CannotCarry(node, "it mixes the images of a batch")
    epsilon = typed(node.attributes.get("epsilon", 1e-4))
    return one_layer("layer_norm", flow, node, epsilon=epsilon, over=over, scale=False, centre=False)


def _softmax(node: Node, flow: Flow) -> Flow:
    kind, source = "softmax" if node.op == "Softmax" else "log_softmax", settle(flow)
    if len(flow.shape) == 2 and flow.shape[0] > 1:  # Several rows for each image.
        view = source.positions().reshape(1, 1, *flow.shape)
        source = replace(source, shape=view.shape, view=view, wire=None)
    return replace(one_layer(kind, source, node), shape=flow.shape)


def _resize(node: Node, flow: Flow, size: Value) -> Flow:
    source, (rows, columns), attributes = _image(flow, node), whole_numbers(size, node), node.attributes
    if (rows, columns) == source.shape[:2]:
        return held(source, flow)
    method = {"ResizeBilinear": "bilinear", "ResizeNearestNeighbor": "nearest", "ResizeBicubic": "bicubic"}.get(node.op)
    if method is None:
        raise CannotCarry(node, f"torchcorn cannot resize that way. Import it for images of {rows}x{columns}")
    align = "centres" if attributes.get("half_pixel_centers") else "origin"
    align = "corners" if attributes.get("align_corners") else align
    return held(make("resize", source, node, size=compact(rows, columns), method=method, align=align), flow)


def _dropout(node: Node, flow: Flow) -> Flow:
    """What a Keras file says of its Dropout layers."""
    keep, per = tidy(1 - node.attributes["rate"], 6), node.attributes["per"]
    if per == "element":
        return each_element("dropout", flow, node, keep=keep)
    return one_layer("dropout", flow, node, flow.channels_first, keep=keep, per=per)


def _training_only(node: Node, flow: Flow) -> Flow:
    note = f"the layer {node.attributes.get('layer')} ({node.name}): it acts only in training, and is left out"
    return replace(settle(flow), note=note)


def _adjust(node: Node, flow: Flow, amount: Value) -> Flow:
    if not (isinstance(amount, Numbers) and "drawn" in amount.marks):
        raise CannotCarry(node)
    return augmentation(node, flow)


CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")
RESIZES = ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea")
LAYER_OPS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(("SpaceToBatchND", "SpaceToBatch"), _interleave),
    **dict.fromkeys(("BatchToSpaceND", "BatchToSpace"), _deinterleave),
    **dict.fromkeys(("MaxPool", "MaxPoolV2", "MaxPoolWithArgmax", "AvgPool"), _pool),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(RESIZES, _resize),
    **dict.fromkeys(("AdjustContrast", "AdjustContrastv2", "AdjustSaturation", "AdjustHue"), _adjust),
    "MatMul": _matrix_product,
    "LayerNorm": _layer_norm,
    "LRN": _response_norm,
    "FusedBatchNorm": _fused_batch_norm,
    "BatchNormWithGlobalNormalization": _global_batch_norm,
    "Dropout": _dropout,
    "TrainingOnly": _training_only,
}
