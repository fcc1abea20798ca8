"""The layers that bring a rearranged tensor into a layer's own layout: rows, columns, channels."""

import math
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np

from torchcorn.importing.lowering.flows import FILTERS, Flow, Held, Made
from torchcorn.importing.lowering.values import MAX_ELEMENTS, CannotCarry, StoredWeight
from torchcorn.recipe.layer_rules import Misfit, Shape, spell
from torchcorn.recipe.layers import KINDS
from torchcorn.tf_files.nodes import Node

_MOST_PICKED = 50_000
AXES = ("rows", "columns", "channels")


def make(
    kind: str, inputs: Made | list[Made], node: Node, weights: dict[str, StoredWeight] | None = None, **settings: Any
) -> Made:
    """A layer, with the shape that the recipe's own rules give it."""
    sources = tuple(inputs) if isinstance(inputs, list) else (inputs,)
    try:
        layer = KINDS[kind](**settings)
        shape = layer.output([source.shape for source in sources], 0)
    except Misfit as misfit:
        raise CannotCarry(node, f"it {misfit}") from None
    if math.prod(shape) > MAX_ELEMENTS:
        raise CannotCarry(node, f"it gives {spell(shape)} values for each image, and the limit is {MAX_ELEMENTS:,}")
    for part, wanted in layer.variables(sources[0].shape, shape).items():
        if weights and part in weights and (found := weights[part].array.shape) != wanted:
            raise CannotCarry(node, f"its {part} has the shape {found}, but its input needs {wanted}")
    return Made(kind, sources, shape, node, settings, weights or {})


def own_layout(array: np.ndarray, rank: int, channels_first: bool) -> np.ndarray:
    """What broadcasts against one image's tensor of this rank, as (rows, columns, channels) or (units,)."""
    if rank > 4 or array.ndim > max(rank, 1):
        raise ValueError(f"it works on {max(rank, array.ndim)} axes, where an image has a batch axis and three more")
    padded = array.reshape((1,) * (4 - array.ndim) + array.shape)
    if len(padded) != 1:
        raise ValueError("it works on several images or parts of one as a batch")
    if rank <= 2 and padded.shape[2] == 1:
        return padded[0, 0, 0]
    return padded[0].transpose(1, 2, 0) if channels_first and rank == 4 else padded[0]


def own_axis(axis: int, rank: int, channels_first: bool) -> str:
    """What the recipe calls a tensor's axis."""
    names = ("batch", AXES[2], *AXES[:2]) if channels_first and rank == 4 else ("batch", *AXES)
    return names[axis % rank - rank] if rank <= 4 else "batch"


def held(made: Made, like: Flow, channels_first: bool = False, rank: int | None = None) -> Held:
    """A layer's output as the tensor of this rank that TensorFlow has."""
    rank = len(like.shape) if rank is None else rank
    shape, view = ((1, 1, 1, *made.shape)[-rank:] if rank else ()), None
    if channels_first := channels_first and rank == 4:
        view = np.arange(math.prod(shape), dtype=np.int32).reshape(shape).transpose(0, 3, 1, 2)
    return Held(
        made=made,
        view=view,
        shape=shape if view is None else view.shape,
        images=like.images,
        is_learned=like.is_learned or made.kind in FILTERS,
        channels_first=channels_first,
    )


def viewed(source: Held, view: np.ndarray) -> Held:
    """The same layer's output, rearranged."""
    is_plain = view.size == math.prod(source.made.shape) and _is_in_order(view)
    channels, first = source.made.shape[-1], False
    if view.ndim == 4 and len(source.made.shape) == 3:
        # Channels come first where that axis alone runs through them.
        varies = [len(set((line % channels).tolist())) > 1 for line in (view[0, :, 0, 0], view[0, 0, 0, :])]
        first = varies == [True, False] or (not any(varies) and view.shape[1] == 1 < view.shape[3])
    return replace(source, view=None if is_plain else view, shape=view.shape, channels_first=first, wire=None, note="")


def label(result: Held, flow: Flow) -> Held:
    """Record which tensor a new layer equals, where it is that tensor as TensorFlow lays it out."""
    made, result.wire = result.made, flow.wire
    if made.tensor is None and flow.wire and made.inputs and math.prod(made.shape) == math.prod(result.shape):
        if result.view is None:
            made.tensor = flow.wire, False
        elif result.channels_first and np.array_equal(result.view, held(made, result, True, 4).positions()):
            made.tensor = flow.wire, True
    return result


def is_permutation(source: Held) -> bool:
    size = math.prod(source.made.shape)
    return source.view is None or (source.view.size == size and bool(np.bincount(source.view.ravel()).max() == 1))


def arranged(source: Held, node: Node, channels_first: bool = False, rank: int | None = None) -> Made:
    """The layer whose output is this tensor, read with its channels first or last."""
    rank = len(source.shape) if rank is None else rank
    if source.view is None and not channels_first:
        shape = own_layout(np.broadcast_to(0, source.shape), rank, False).shape
        made = _reshaped(source.made, shape, node)
    else:
        made = _gathered(source.made, own_layout(source.positions(), rank, channels_first), node)
    if made is not source.made and source.wire:
        made.tensor = source.wire, channels_first and len(source.shape) == 4
    return made


def _is_in_order(positions: np.ndarray) -> bool:
    return np.array_equal(positions.ravel(), np.arange(positions.size))


def _reshaped(made: Made, shape: Shape, node: Node) -> Made:
    if shape == made.shape:
        return made
    return make("flatten", made, node) if len(shape) == 1 else make("reshape", made, node, to=shape)


def _gathered(made: Made, wanted: np.ndarray, node: Node) -> Made:
    is_whole = wanted.size == math.prod(made.shape)
    if is_whole and _is_in_order(wanted):
        return _reshaped(made, wanted.shape, node)
    if wanted.ndim == 3 and len(made.shape) == 3 and (result := _by_axes(made, wanted, node)):
        return result
    for order in permutations(range(3)) if is_whole and wanted.ndim == 3 else ():
        if _is_in_order(before := wanted.transpose(np.argsort(order))):
            return make("transpose", _reshaped(made, before.shape, node), node, order=order)
    for order in permutations(range(3)) if is_whole and len(made.shape) == 3 else ():
        if np.array_equal(np.arange(wanted.size).reshape(made.shape).transpose(order).ravel(), wanted.ravel()):
            return _reshaped(make("transpose", made, node, order=order), wanted.shape, node)
    flat = _reshaped(made, (math.prod(made.shape),), node)
    return _reshaped(_along(flat, 2, wanted.ravel(), node), wanted.shape, node)


def _by_axes(made: Made, wanted: np.ndarray, node: Node) -> Made | None:
    """Where each axis of the result draws on one axis of the layer: crops, strides, flips and channel orders."""
    coordinates = np.unravel_index(wanted, made.shape)
    for order in permutations(range(3)):
        lines = [np.moveaxis(coordinates[source], axis, 0) for axis, source in enumerate(order)]
        if all((line == line[:, :1, :1]).all() for line in lines):
            made = made if order == (0, 1, 2) else make("transpose", made, node, order=order)
            return _selected(made, [line[:, 0, 0] for line in lines], node)
    return None


def _selected(made: Made, lines: list[np.ndarray], node: Node) -> Made:
    steps = [int(line[1] - line[0]) if len(line) > 1 else 1 for line in lines[:2]]
    sizes = list(zip(lines[:2], made.shape, strict=False))
    if all(step > 0 and (np.diff(line) == step).all() for line, step in zip(lines, steps, strict=False)):
        ends = [(int(line[0]), size - 1 - int(line[-1])) for line, size in sizes]
        margins = [(before, after * (after >= step)) for (before, after), step in zip(ends, steps, strict=True)]
        if any(map(any, margins)):
            made = make("crop", made, node, rows=margins[0], columns=margins[1])
        if steps != [1, 1]:
            made = make("max_pool", made, node, kernel=1, stride=tuple(steps), padding="valid")
    elif all(np.array_equal(line, np.arange(size).repeat(len(line) // size)) for line, size in sizes):
        made = make("resize", made, node, size=(len(lines[0]), len(lines[1])), method="nearest")
    else:
        made = _along(_along(made, 0, lines[0], node), 1, lines[1], node)
    return _along(made, 2, lines[2], node)


def _along(made: Made, axis: int, line: np.ndarray, node: Node) -> Made:
    size = made.shape[axis - 3]
    if (np.diff(line) == 1).all():
        margins = int(line[0]), size - 1 - int(line[-1])
        settings: dict[str, Any] = {AXES[axis]: margins}
        return make("crop", made, node, **settings) if any(margins) else made
    if len(line) > _MOST_PICKED:
        raise CannotCarry(node, f"its input is more than {_MOST_PICKED:,} values in an order of their own")
    if axis == 2:
        return make("pick", made, node, channels=tuple(line.tolist()))
    swap = (2, 1, 0) if axis == 0 else (0, 2, 1)
    return make("transpose", _along(make("transpose", made, node, order=swap), 2, line, node), node, order=swap)
