"""Following a graph with its switches set each way: one is prediction, and the other shows what training adds."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from torchcorn.errors import InputError, some_of
from torchcorn.importing.lowering.arranging import arranged, make, viewed
from torchcorn.importing.lowering.flows import Flow, Made, common_images, in_order
from torchcorn.importing.lowering.formula_layers import settle
from torchcorn.importing.lowering.values import CannotCarry
from torchcorn.importing.lowering.walk import Walk
from torchcorn.importing.tracing.graph_choice import End
from torchcorn.recipe.layer_rules import spell
from torchcorn.tf_files.nodes import Node, Wire, reach

_MOST_HEADS = 32  # Rows of one output. More are a detector's boxes, or a map.
_MOST_HELD_BACK = 20


@dataclass(frozen=True)
class Followed:
    walk: Walk
    end: Made
    is_several: bool
    had_softmax: bool

    @property
    def training_signs(self) -> int:
        layers = in_order(self.end)
        dropouts = sum(made.kind == "dropout" and made.settings["keep"] < 1 for made in layers)
        by_chance = sum(bool(made.statistics or (made.note and made.kind == "crop")) for made in layers)
        return dropouts + by_chance + sum("augmentation" in note for note in self.walk.notes)


def follow_both_ways(walk: Walk, heads: Sequence[End]) -> tuple[Followed, dict[Wire, bool]]:
    """Prediction's layers with what training adds to them, and the switches as they stand in training."""
    used, trained = _both_ways(walk, heads)
    is_whole = trained is not None and _graft(used.end, trained.end) and not trained.walk.held_back
    used.walk.notes |= trained.walk.notes if trained else {}
    if used.walk.switches and not is_whole:
        setting = some_of([f"{wire.node.name} = {value}" for wire, value in used.walk.switches.items()])
        used.walk.notes[f"what else the graph does in training: this is what it does with {setting}"] = None
    return used, (trained or used).walk.switches


def _both_ways(walk: Walk, heads: Sequence[End]) -> tuple[Followed, Followed | None]:
    """In prediction and in training. Prediction is the setting of the switches with less chance in it."""
    try:
        usual = _follow(walk, heads)
    except CannotCarry:
        if any(walk.switches.values()):  # A switch that is on by default may lead to noise that only training uses.
            with suppress(CannotCarry):
                off = _follow(walk.flipped(None), heads)
                if not off.training_signs and all("train" in wire.node.name.lower() for wire in off.walk.switches):
                    return off, None
        raise
    flipped = _flipped(walk, heads) if walk.switches else None
    if flipped and not flipped.walk.held_back and flipped.training_signs < usual.training_signs:
        return flipped, usual
    return usual, flipped


def _flipped(walk: Walk, heads: Sequence[End]) -> Followed | None:
    """With the switches set the other way. A cond whose other branch cannot be followed stays as it was."""
    held_back: frozenset[Node] = frozenset()
    for _ in range(_MOST_HELD_BACK):
        try:
            return _follow(walk.flipped(walk.shown_shape, held_back), heads)
        except CannotCarry as error:
            if not (switches := _switches_around(error.node) - held_back):
                return None
            held_back |= switches
        except InputError:
            return None
    return None


def _switches_around(inner: Node) -> set[Node]:
    after = reach([inner], lambda node: [] if node.op == "Merge" else node.users)
    merges = [node for node in after if node.op == "Merge"]
    cond = reach(merges, lambda node: [] if node.op == "Switch" else [w.node for w in node.inputs + node.controls])
    return {node for node in cond if node.op == "Switch"}


def _follow(walk: Walk, heads: Sequence[End]) -> Followed:
    values = walk.outputs([end.wire for end in heads])
    outputs = [_output(value, end.wire) for value, end in zip(values, heads, strict=True)]
    node, rows = heads[0].wire.node, [made for made, _, _ in outputs]
    common_images([value for value in values if isinstance(value, Flow)], node)
    end = rows[0] if len(rows) == 1 else make("concat", rows, node)
    return Followed(walk, end, len(rows) > 1 or outputs[0][1], outputs[0][2])


def _output(value: object, wire: Wire) -> tuple[Made, bool, bool]:
    """One row for each image, short of a last softmax; whether it was several rows; and whether it had that softmax."""
    if not isinstance(value, Flow):
        raise CannotCarry(wire.node, "no image reaches it")
    flow = settle(value)
    sizes = [size for size in flow.shape if size > 1]
    is_dense = any(made.kind == "dense" for made in in_order(flow.made)[-6:])
    if len(sizes) > 2 or (len(sizes) == 2 and (sizes[0] > _MOST_HEADS or (len(flow.shape) == 4 and not is_dense))):
        raise InputError(
            f"{wire.node} gives a map of {spell(sizes)} for each image, as a detector or a segmenter does. torchcorn "
            "imports networks that give classes or values for a whole image. If this one has such an output, name it "
            "with --output."
        )
    if had_softmax := flow.made.kind in ("softmax", "log_softmax") and flow.view is None:
        flow = replace(flow, made=flow.made.inputs[0], wire=None)
    row = viewed(flow, flow.positions().reshape(1, math.prod(flow.shape)))
    return arranged(replace(row, wire=flow.wire), wire.node), len(sizes) == 2, had_softmax


def _graft(used: Made, trained: Made) -> bool:
    """Give prediction's layers the dropouts and statistics of training. Returns whether that is all that differs."""
    is_whole, seen, copies = True, set(), dict[Made, Made]()
    pending = [(used, trained)]
    while pending:
        ours, theirs = pending.pop()
        if ours in seen:
            continue
        seen.add(ours)
        while theirs.kind != ours.kind and [source.shape for source in theirs.inputs] == [theirs.shape]:
            theirs, is_whole = theirs.inputs[0], False  # Only training has this layer.
        if (ours.kind, ours.shape, len(ours.inputs)) != (theirs.kind, theirs.shape, len(theirs.inputs)):
            is_whole = False
            continue
        if ours.kind == "dropout":
            ours.settings, ours.note = theirs.settings, theirs.note
        elif ours.kind == "batch_norm" and theirs.statistics and not ours.statistics:
            ours.settings |= {key: theirs.settings[key] for key in ("decay", "variance") if key in theirs.settings}
            ours.trained_on = theirs.statistics
        elif ours.kind != "input":
            names = [[weight.name for weight in made.weights.values()] for made in (ours, theirs)]
            is_whole &= ours.settings == theirs.settings and names[0] == names[1]
        inputs = list(ours.inputs)
        for position, source in enumerate(theirs.inputs):
            own = inputs[position]
            if source.kind == "dropout" and own.kind != "dropout" and source.shape == own.shape:
                inputs[position] = copies.setdefault(source, replace(source, inputs=(own,), tensor=None, bypass=None))
            pending.append((inputs[position], source))
        ours.inputs = tuple(inputs)
    return is_whole
