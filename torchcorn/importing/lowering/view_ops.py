"""Operations that only move, join or pad a tensor's elements, and those that ask for its shape."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from torchcorn.importing.lowering.arranging import held, make, own_axis, viewed
from torchcorn.importing.lowering.flows import Flow, Formula, Held, Images, Value, common_images
from torchcorn.importing.lowering.formula_layers import NO_DROPOUT, layer_of, one_layer, settle
from torchcorn.importing.lowering.numpy_ops import REARRANGING, operation
from torchcorn.importing.lowering.values import (
    OPEN_BATCH,
    OTHER_BATCH,
    CannotCarry,
    Numbers,
    fixed,
    is_uniform,
    whole_numbers,
)
from torchcorn.tf_files.nodes import Node
from torchcorn.tf_files.tensors import typed

_MIXES = "it mixes the images of a batch"


def shape_of(node: Node, flow: Flow) -> Numbers:
    shape = flow.shape if flow.is_pooled else flow.full_shape()
    if flow.is_pooled or not (flow.images and flow.images.is_open):
        return Numbers(np.array(shape, np.int64), node)
    return Numbers(np.array(shape, np.int64), node, frozenset(["batch"]), other=np.array(flow.full_shape(OTHER_BATCH)))


def _known(value: Value, node: Node) -> Numbers:
    """An operand that may follow the size of the batch."""
    return value if isinstance(value, Numbers) and value.marks <= {"batch"} else fixed(value, node)


def _lazily(node: Node, flow: Flow, shape: tuple[int, ...]) -> Flow:
    """A statistic or a mask that only gains or loses axes of size 1."""
    if [size for size in shape if size != 1] != [size for size in flow.shape if size != 1]:
        raise CannotCarry(node, _MIXES)
    kept: dict[str, Any] = {name: getattr(flow, name) for name in ("images", "is_learned", "is_pooled")}
    return Formula(node=node, op="Identity", operands=(flow,), shape=shape, **kept)


def _reshape(node: Node, flow: Flow, target: Value) -> Flow:
    sizes = _known(target, node)
    if flow.is_pooled:
        return _lazily(node, flow, np.broadcast_to(0, flow.shape).reshape(whole_numbers(sizes, node)).shape)
    source = settle(flow)
    first, *rest = sizes.array.ravel().tolist() or [1]
    other_first, *other_rest = sizes.for_other_batch().ravel().tolist() or [1]
    if source.view is not None and len(source.shape) in (3, 4) and len(rest) < 2 and math.prod(source.shape[:-3]) == 1:
        # Once flat, a crop or another order of the axes could only be told as a long list.
        source = replace(source, made=layer_of(source, node), view=None)
    if source.count == 1 or source.images is None:
        return viewed(source, source.positions().reshape(sizes.array.ravel().tolist()))
    images = source.images
    if rest != other_rest:
        raise CannotCarry(node, _MIXES)
    if first != -1 and first == other_first and images.is_open:
        # The graph only runs on batches that fill this shape.
        count, spare = (first, 0) if -1 in rest else divmod(first * math.prod(rest), math.prod(source.shape))
        images = Images(images.source, count if count and not spare else images.count)
    if first != -1 and first % images.count:
        raise CannotCarry(node, _MIXES)
    view = source.positions().reshape(first if first == -1 else first // images.count, *rest)
    return replace(viewed(source, view), images=images)


def _rearrange(node: Node, port: int, *operands: Value) -> Flow:
    """Follow each element, and beside it the image that it belongs to."""
    op = operation(node)
    at = int(op == "Split")
    if not isinstance(flow := operands[at], Flow):
        raise CannotCarry(node, "it takes its positions from the image")

    def moved(array: np.ndarray) -> np.ndarray:
        arrays = [array if index == at else _known(each, node).array for index, each in enumerate(operands)]
        result = REARRANGING[op](node.attributes, *arrays)
        return np.asarray(result[port] if isinstance(result, list) else result)

    if flow.is_pooled and op in ("Squeeze", "ExpandDims"):
        return _lazily(node, flow, moved(np.broadcast_to(0, flow.shape)).shape)
    source = settle(flow)
    images = source.images
    squeezed = node.attributes.get("squeeze_dims", ()) if op == "Squeeze" else ()
    if images and images.is_open and {0, -len(flow.shape)} & {*squeezed}:
        images = Images(images.source)  # The graph only runs on one image at a time.
    if images is None or images.count == 1:
        return replace(viewed(source, moved(source.positions())), images=images)
    full, rank = source.full_shape(), len(source.shape)
    owners = moved(np.broadcast_to(np.arange(images.count, dtype=np.int32).reshape(-1, *[1] * (rank - 1)), full))
    if source.shape[0] != 1 or owners.ndim == 0 or owners.size == 0:
        raise CannotCarry(node, _MIXES)
    view = moved(np.broadcast_to(source.positions(), full))
    firsts = np.array([rows.flat[0] for rows in owners])
    if not ((owners[0] == firsts[0]).all() and (owners[-1] == firsts[-1]).all() and (np.diff(firsts) == 1).all()):
        raise CannotCarry(node, _MIXES)
    if len(firsts) < images.count:
        # A tower takes its share of the batch. Shares have other names, so that they cannot be joined.
        if source.is_learned:
            raise CannotCarry(node, "it keeps only some images of the batch")
        images = Images(f"{node.name}:{port}", images.count if images.is_open else len(firsts), images.is_open)
    return replace(viewed(source, np.array(view[:1])), images=images)


def _slice(node: Node, port: int, flow: Value, begin: Value, size: Value) -> Flow:
    is_random = isinstance(begin, Numbers) and "drawn" in begin.marks
    if not (is_random and isinstance(flow, Flow) and isinstance(size, Numbers)):
        return _rearrange(node, port, flow, begin, size)
    if flow.is_learned:
        raise CannotCarry(node, NO_DROPOUT)
    full = np.array(flow.full_shape())
    sizes = np.where(size.array < 0, full, size.array)
    centred = _rearrange(node, port, flow, Numbers((full - sizes) // 2), Numbers(sizes))
    assert isinstance(centred, Held)
    made = layer_of(centred, node, flow.channels_first)
    if made.kind != "crop" or made.node is not node:
        return replace(centred, note=f"the augmentation {node}: prediction takes the whole image")
    made.note = f"the augmentation {node}: the crop is random there, and always central here"
    return held(made, centred, flow.channels_first)


def _concat(node: Node, parts: tuple[Value, ...], axis_given: Value) -> Flow:
    flows = [part for part in parts if isinstance(part, Flow)]
    rank, (axis,) = len(flows[0].shape), whole_numbers(axis_given, node)
    if len(flows) < len(parts):
        return _concat(node, _constants_as_margins(node, parts, axis % rank), axis_given)
    if len(flows) == 1:
        return flows[0]
    first = rank == 4 and all(flow.channels_first for flow in flows)
    like = Flow(shape=flows[0].shape, images=common_images(flows, node), is_learned=any(f.is_learned for f in flows))
    if (name := own_axis(axis, rank, first)) == "batch" or (axis % rank == 0 and like.count > 1):
        raise CannotCarry(node, _MIXES)
    layers = [layer_of(flow, node, first, 3 if name != "channels" and rank < 3 else None) for flow in flows]
    return held(make("concat", layers, node, axis=name), like, first, rank)


def _constants_as_margins(node: Node, parts: tuple[Value, ...], axis: int) -> tuple[Value, ...]:
    """A block of one number beside a tensor is padding."""
    at = next(at for at in range(1, len(parts)) if isinstance(parts[at - 1], Flow) != isinstance(parts[at], Flow))
    is_before = isinstance(parts[at], Flow)
    flow, block = (parts[at], parts[at - 1]) if is_before else (parts[at - 1], parts[at])
    assert isinstance(flow, Flow)
    if not isinstance(block, Numbers) or block.marks - {"batch"} or not is_uniform(block.array):
        raise CannotCarry(node, "it joins other numbers to the image")
    margins = np.zeros((len(flow.shape), 2), int)
    margins[axis, int(not is_before)] = block.shape[axis]
    padded = _pad(node, flow, Numbers(margins), Numbers(np.array(block.array.flat[0])))
    return (*parts[: at - 1], padded, *parts[at + 1 :])


def _pack(node: Node, *parts: Value) -> Flow:
    axis = Numbers(np.array(node.attributes.get("axis", 0)))
    expansion = Node(node.name, "ExpandDims")
    return _concat(node, tuple(_rearrange(expansion, 0, part, axis) for part in parts), axis)


def _pad(node: Node, flow: Flow, margins: Value, value: Value | None = None) -> Flow:
    pairs, rank, first = fixed(margins, node).array.tolist(), len(flow.shape), flow.channels_first
    settings: dict[str, Any] = {own_axis(at, rank, first): tuple(pair) for at, pair in enumerate(pairs) if any(pair)}
    if not settings:
        return flow
    if "batch" in settings or (flow.count > 1 and any(pairs[0])):
        raise CannotCarry(node, "it pads the batch")
    settings |= {"mode": node.attributes["mode"].lower()} if node.op == "MirrorPad" else {}
    settings |= {"value": typed(fixed(value, node).array)} if value else {}
    return one_layer("pad", flow, node, first, **settings)


def _batched(node: Node, flow: Flow, size: Value | None = None) -> Flow:
    if flow.images is None or flow.count != 1:
        raise CannotCarry(node, "it makes a batch of batches, or of noise")
    is_stated = isinstance(size, Numbers) and size.node.op == "Const"
    images = Images(flow.images.source, whole_numbers(size, node)[0] if is_stated else OPEN_BATCH, not is_stated)
    return replace(viewed(source := settle(flow), source.positions()[None]), images=images)


def _unbatched(node: Node, flow: Flow) -> Flow:
    if flow.images is None or flow.shape[0] != 1:
        raise CannotCarry(node, "it splits an image, or noise, into rows")
    return replace(viewed(source := settle(flow), source.positions()[0]), images=Images(flow.images.source))


# These are told which of their outputs is wanted.
REARRANGING_OPS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(REARRANGING.keys() - {"Reshape"}, _rearrange),
    "Slice": _slice,
    "ShapeN": lambda node, port, *flows: shape_of(node, flows[port]),
}
VIEW_OPS: dict[str, Callable[..., Value]] = {
    "Reshape": _reshape,
    "Concat": lambda node, axis, *parts: _concat(node, parts, axis),
    "ConcatV2": lambda node, *parts: _concat(node, parts[:-1], parts[-1]),
    "Pack": _pack,
    "Pad": _pad,
    "MirrorPad": _pad,
    "Batched": _batched,
    "Unbatched": _unbatched,
    "Shape": shape_of,
    "Size": lambda node, flow: shape_of(node, flow).then(lambda shape: np.asarray(shape.prod())),
    "Rank": lambda node, flow: Numbers(np.array(len(flow.shape)), node),
}
