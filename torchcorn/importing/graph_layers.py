"""A sequential network, read from a graph by walking from its output back to its input."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchcorn.errors import InputError
from torchcorn.tf_files.graph import (
    ADDS,
    DIVIDES,
    NOTHING,
    Node,
    constant,
    operands,
    scaled,
    tidy,
    upstream,
    values_of,
)

_RESHAPES = ("Reshape", "Squeeze", "ExpandDims")
_POOLS = {"MaxPool": "max_pool", "AvgPool": "average_pool"}
_CARRIED = "convolution, bias, ReLU, max and average pooling, LRN, dropout and dense layers, one after another"


class CannotCarry(InputError):
    """The graph holds something that a recipe cannot express."""

    def __init__(self, node: Node, detail: str = "") -> None:
        super().__init__(f"Cannot carry over {node}{detail}. torchcorn imports {_CARRIED}.")


@dataclass(frozen=True)
class FoundLayer:
    table: dict[str, Any]  # As in a recipe, less what the variables themselves tell.
    node: Node
    entry: Node  # What it is fed.
    weight: Node | None = None
    bias: Node | None = None


@dataclass(frozen=True)
class FoundNetwork:
    layers: tuple[FoundLayer, ...]
    output: Node

    @property
    def variables(self) -> tuple[Node, ...]:
        return tuple(variable for layer in self.layers for variable in (layer.weight, layer.bias) if variable)


def is_weighted(node: Node) -> bool:
    return node.op in ("MatMul", "Conv2D") and node.input(1).is_variable and not node.is_gradient


def trace_network(output: Node, learned: set[Node]) -> FoundNetwork:
    """`learned` holds every node that depends on a weight. Before those, the walk ends where the layers do."""
    layers: list[FoundLayer] = []
    node, seen = output, set()
    while node not in seen:
        seen.add(node)
        if layer := _layer_ending_at(node):
            layers.append(layer)
            node = layer.entry
        elif node.op in _RESHAPES:
            _check_reshape(node, bool(layers) and node in learned)
            node = node.input(0)
        elif node.op == "Cast" and node in learned and node.attribute("DstT").type in (1, 2):
            node = node.input(0)
        elif node in learned:
            advice = "" if layers else ". If the network ends earlier, name its last operation with --output"
            raise CannotCarry(node, _other_operations(node, learned) + advice)
        else:
            return FoundNetwork(tuple(reversed(layers)), output)
    raise CannotCarry(node, ", which is part of a loop")


def _layer_ending_at(node: Node) -> FoundLayer | None:
    bias, product = operands(node, (*ADDS, "BiasAdd"), lambda source: source.is_variable)
    if is_weighted(product):
        return replace(_weighted(product), bias=bias)
    if is_weighted(node):
        return _weighted(node)
    if node.op == "Relu":
        return FoundLayer({"type": "relu"}, node, node.input(0))
    if node.op in _POOLS:
        window = {"kernel": _window(node, "ksize"), "stride": _window(node, "strides"), "padding": _padding(node)}
        return FoundLayer({"type": _POOLS[node.op], **window}, node, node.input(0))
    if node.op == "Mean" and sorted(values_of(node.input(1))) == [1, 2]:
        return FoundLayer({"type": "global_pool"}, node, node.input(0))
    if node.op == "LRN":
        stated = [name for name in ("bias", "alpha", "beta") if name in node.attributes]
        table: dict[str, float] = {name: float(str(np.float32(node.attribute(name).f))) for name in stated}
        radius = node.attribute("depth_radius").i if "depth_radius" in node.attributes else 5
        return FoundLayer({"type": "lrn", "radius": radius, **table}, node, node.input(0))
    if node.op == "Merge" and len(node.inputs) == 2:
        # tf.layers.dropout with a `training` flag: one branch drops, and the other passes the same tensor on.
        for dropping, passing in (node.inputs, node.inputs[::-1]):
            if (layer := _dropout(dropping)) and layer.entry is passing:
                return layer
    return _dropout(node)


def _weighted(node: Node) -> FoundLayer:
    if node.attribute("transpose_a").b or node.attribute("transpose_b").b:
        raise CannotCarry(node, ", which transposes an operand")
    if any(rate != 1 for rate in node.attribute("dilations").list.i):
        raise CannotCarry(node, ", which is dilated")
    table: dict[str, Any] = {"type": "dense"}
    if node.op == "Conv2D":
        table = {"type": "conv", "stride": _window(node, "strides"), "padding": _padding(node)}
    return FoundLayer(table, node, node.input(0), node.input(1))


def _window(node: Node, attribute: str) -> int | list[int]:
    if node.attribute("data_format").s not in (b"", b"NHWC"):
        raise CannotCarry(node, ", which takes channels first")
    sizes = list(node.attribute(attribute).list.i)
    if len(sizes) != 4 or sizes[0] != 1 or sizes[3] != 1:
        raise CannotCarry(node, ", whose window spans images or channels")
    return sizes[1] if sizes[1] == sizes[2] else sizes[1:3]


def _padding(node: Node) -> str:
    if (padding := node.attribute("padding").s) not in (b"SAME", b"VALID"):
        raise CannotCarry(node, ", whose padding is neither SAME nor VALID")
    return padding.decode().lower()


def _dropout(node: Node) -> FoundLayer | None:
    """tf.nn.dropout is x / keep * floor(keep + uniform) up to 1.13; later it compares the draw with the rate."""
    mask, kept = operands(node, "Mul", lambda source: source.op in ("Floor", "Cast"))
    if node.op in ("Select", "SelectV2") and constant(node.input(2)) == 0:
        mask, kept = node.input(0), node.input(1)
    test = mask.input(0) if mask.op in ("Floor", "Cast") else mask
    draw, threshold = operands(test, (*ADDS, "GreaterEqual"), _is_uniform)
    if draw is NOTHING or kept.op not in ("Mul", *DIVIDES):
        return None
    keep = constant(threshold)
    if keep is not None and test.op == "GreaterEqual":
        keep = tidy(1 - keep)
    if keep is not None and abs((scaled(kept) or (kept, 1.0))[1] * keep - 1) > 1e-5:
        return None
    return FoundLayer({"type": "dropout", "keep": keep}, node, kept.input(0))


def _is_uniform(node: Node) -> bool:
    return "RandomUniform" in (node.op, node.input(0).op, node.input(0).input(0).op)


def _check_reshape(node: Node, is_between_layers: bool) -> None:
    """Between layers, only flattening each image leaves the numbers where the layer list has them."""
    before, after = node.input(0).shape(), node.shape()
    if not (is_between_layers and before and after) or before[1:] == after[1:]:
        return
    is_known = min(before[1:] + after[1:]) > 0
    if len(after) != 2 or (is_known and np.prod(before[1:]) != after[1]):
        raise CannotCarry(node, ", which does more than flatten each image")


def _other_operations(node: Node, learned: set[Node]) -> str:
    """Name the remaining obstacles too, so that they need not be found one by one."""
    known = {*_RESHAPES, *_POOLS, *ADDS, *DIVIDES, node.op}
    known |= {"MatMul", "Conv2D", "BiasAdd", "Relu", "LRN", "Mul", "Shape", "StridedSlice", "Pack", "RandomUniform"}
    known |= {"Floor", "Cast", "GreaterEqual", "SelectV2", "Sub", "Prod", "Slice", "Merge"}
    others = sorted({earlier.op for earlier in upstream([node]) & learned} - known)
    return f", nor {', '.join(others)} before it" if others else ""


def initial_values(variable: Node) -> tuple[float | None, float | None]:
    """The deviation of the truncated normal that a variable starts from, and the constant. One at most is known."""
    assigns = (user for user in variable.users if user.name == f"{variable.name}/Assign")
    start = next(assigns, NOTHING).input(1)
    _, spread = operands(start, ADDS, lambda mean: constant(mean) == 0)
    draw, deviation = scaled(spread) or (NOTHING, 0.0)
    return deviation if draw.op == "TruncatedNormal" else None, constant(start)
