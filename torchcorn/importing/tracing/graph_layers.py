"""A graph's network as layers: what it does in prediction, with the dropouts and decays that it has in training."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from torchcorn.errors import InputError, some_of
from torchcorn.importing.lowering.arranging import arranged, make, viewed
from torchcorn.importing.lowering.formula_ops import settle
from torchcorn.importing.lowering.fusing import FILTERS, fused
from torchcorn.importing.lowering.inlets import RESIZED, Inlet, OpenShape, OtherShape, ShapeFound
from torchcorn.importing.lowering.numpy_ops import operation
from torchcorn.importing.lowering.pipelines import is_delivery
from torchcorn.importing.lowering.values import CannotCarry, Flow, Held, Made, StoredWeight, common_images, in_order
from torchcorn.importing.lowering.walk import Walk, is_known_operation
from torchcorn.importing.tracing.graph_choice import Choice, End, Use, choose_network, shapeless_image
from torchcorn.importing.tracing.probing import Probe, cone, forward, trusting_the_graph
from torchcorn.importing.tracing.statistics import moving_average
from torchcorn.recipe.layer_rules import Shape, spell
from torchcorn.tf_files.nodes import Graph, Node, Wire, reach, upstream
from torchcorn.tf_files.stored_model import StoredModel

_MOST_HEADS = 32  # Rows of one output. More are a detector's boxes, or a map.
_USUAL_DECAY = 0.99
_MOST_HELD_BACK = 20
_PRODUCTS = ("Conv2D", "DepthwiseConv2dNative", "MatMul")
_CONTROL = ("Identity", "Switch", "Merge", "RandomUniform", "PlaceholderWithDefault")


@dataclass(frozen=True)
class FoundNetwork:
    end: Made
    choice: Choice
    use: Use
    is_several: bool  # It has several heads, side by side.
    had_softmax: bool  # Its output tensor comes after a softmax that the layers leave out.
    inlet: Inlet
    delivery: tuple[Wire, Held] | None  # Where a pipeline hands the image over.
    switches: dict[Wire, bool]  # As they stand in prediction.
    probe: Probe
    notes: tuple[str, ...]

    @property
    def resizes(self) -> bool:
        """Whether the images' size is only the one that the graph resizes any image to."""
        return any(RESIZED in note for note in self.notes)

    @property
    def layers(self) -> list[Made]:
        return in_order(self.end)


@dataclass(frozen=True)
class _Followed:
    walk: Walk
    end: Made
    is_several: bool
    had_softmax: bool

    @property
    def training_signs(self) -> int:
        layers = in_order(self.end)
        dropouts = sum(made.kind == "dropout" and made.settings["keep"] < 1 for made in layers)
        return (
            dropouts
            + sum(bool(made.statistics or (made.note and made.kind == "crop")) for made in layers)
            + sum("augmentation" in note for note in self.walk.notes)
        )


@trusting_the_graph()
def find_network(
    model: StoredModel, graph: Graph, start: str | None, output: str | None, shape: Shape | None
) -> FoundNetwork:
    choice = choose_network(model, graph, output)
    if start is not None and (graph.find(start) is None):
        raise InputError(f"--input names {start}, which is not in this graph.")
    wire = None if start is None else graph.find(start)
    options = [choice.heads, *((copy,) for copy in choice.copies[:3])]
    if wire is not None:
        options = [heads for heads in options if wire.node in upstream(end.wire.node for end in heads)]
        if not options:
            raise InputError(f"--input names {start}, which does not lead to {choice.heads[0].wire.node.name}.")
    errors = []
    for heads in options:
        try:
            others = tuple(end for end in (*choice.heads, *choice.copies) if end not in heads)
            heads = tuple(replace(end, use=first.use) for end, first in zip(heads, choice.heads, strict=True))
            return _sized(
                model, graph, replace(choice, heads=heads, copies=others), wire or shapeless_image(heads), shape
            )
        except CannotCarry as error:
            errors.append(_with_advice(error, heads))
    raise errors[0]


def _sized(model: StoredModel, graph: Graph, choice: Choice, start: Wire | None, shape: Shape | None) -> FoundNetwork:
    """Images that already have the size of a pipeline's random crop need no crop."""
    try:
        return _network(model, graph, choice, start, shape)
    except OtherShape:
        network = _network(model, graph, choice, start, None)
        crop = network.layers[1]
        if not (network.delivery and crop.kind == "crop" and crop.note and crop.shape == shape):
            raise
        crop.kind, crop.inputs, crop.note, image = "input", (), "", (crop.shape[0], crop.shape[1], crop.shape[2])
        return replace(network, inlet=replace(network.inlet, image=image))


def _network(model: StoredModel, graph: Graph, choice: Choice, start: Wire | None, shape: Shape | None) -> FoundNetwork:
    used, trained = _both_ways(Walk(graph, model.tensors, start=start, given_shape=shape), choice.heads)
    walk, notes = used.walk, list(used.walk.notes)
    probe = Probe(graph, model.tensors, (trained or used).walk.switches)
    if trained:
        notes += [note for note in trained.walk.notes if note not in notes]
        is_whole = _graft(used.end, trained.end)
    if walk.switches and not (trained and is_whole and not trained.walk.held_back):
        setting = some_of([f"{wire.node.name} = {value}" for wire, value in walk.switches.items()])
        notes.append(f"what else the graph does in training: this is what it does with {setting}")
    within = upstream(end.wire.node for end in choice.heads)
    for made in in_order(used.end):
        if made.kind == "batch_norm":
            _settle_statistics(made, probe, within, walk.inlets[-1].images.count == 1 and not walk.deliveries)
    notes += _statistics_notes([made for made in in_order(used.end) if made.kind == "batch_norm"])
    delivery = walk.deliveries[-1] if walk.deliveries else None
    end, became = fused(used.end, {delivery[1].made} if delivery else set())
    layers = in_order(end)
    if len(inputs := [made for made in layers if made.kind == "input"]) > 1:
        raise CannotCarry(
            end.node, f"it takes {some_of([made.node.name for made in inputs])}, but a model takes one image"
        )
    if not any(made.kind in FILTERS for made in layers):
        raise InputError(f"No convolution or dense layer lies between {inputs[0].node.name} and {end.node.name}.")
    if delivery:
        delivery = delivery[0], replace(delivery[1], made=became.get(delivery[1].made, delivery[1].made))
    use = "classes" if used.had_softmax else choice.heads[0].use
    inlet = inputs[0].settings["inlet"]
    return FoundNetwork(
        end, choice, use, used.is_several, used.had_softmax, inlet, delivery, walk.switches, probe, tuple(notes)
    )


def _both_ways(walk: Walk, heads: Sequence[End]) -> tuple[_Followed, _Followed | None]:
    """In prediction and in training. Prediction is the setting of the switches with less chance in it."""
    flipped, walks = None, [walk]
    try:
        usual = _follow(walks, heads)
    except CannotCarry:
        # A switch that is on by default may lead to noise that only training uses.
        if not any(walks[-1].switches.values()):
            raise
        with suppress(CannotCarry):
            flipped = _follow([replace(_afresh(walk), is_flipped=True)], heads)
        if (
            flipped is None
            or flipped.training_signs
            or not all("train" in wire.node.name.lower() for wire in flipped.walk.switches)
        ):
            raise
        return flipped, None
    if usual.walk.switches and (flipped := _flipped(usual.walk, heads)) and not flipped.walk.held_back:
        return (flipped, usual) if flipped.training_signs < usual.training_signs else (usual, flipped)
    return usual, flipped


def _flipped(walk: Walk, heads: Sequence[End]) -> _Followed | None:
    """With the switches set the other way. A cond whose other branch cannot be followed stays as it was."""
    held_back: frozenset[Node] = frozenset()
    for _ in range(_MOST_HELD_BACK):
        try:
            return _follow([replace(_afresh(walk), is_flipped=True, held_back=held_back)], heads)
        except CannotCarry as error:
            after = reach([error.node], lambda node: [] if node.op == "Merge" else node.users)
            merges = [node for node in after if node.op == "Merge"]
            cond = reach(
                merges, lambda node: [] if node.op == "Switch" else [w.node for w in node.inputs + node.controls]
            )
            if not (switches := {node for node in cond if node.op == "Switch"} - held_back):
                return None
            held_back |= switches
        except InputError:
            return None
    return None


def _afresh(walk: Walk) -> Walk:
    return replace(walk, values={}, switches={}, inlets=[], deliveries=[], notes=[])


def _follow(walks: list[Walk], heads: Sequence[End]) -> _Followed:
    """Adds a walk to the list each time that the graph shows more of the image's shape."""
    notes = []
    while True:
        try:
            values = [walks[-1].value(end.wire) for end in heads]
            break
        except ShapeFound as found:
            if len(walks) > 4:
                raise OpenShape from None
            walks.append(replace(_afresh(walks[-1]), shown_shape=found.sizes))
            notes += [found.note] * bool(found.note)
    inlet = walks[-1].inlets[-1] if walks[-1].inlets else None
    if inlet and inlet.wanted and not walks[-1].given_shape:
        raise OpenShape
    walks[-1].notes += notes
    outputs = [_output(value, end.wire) for value, end in zip(values, heads, strict=True)]
    node, rows = heads[0].wire.node, [made for made, _, _ in outputs]
    common_images([value for value in values if isinstance(value, Flow)], node)
    end = rows[0] if len(rows) == 1 else make("concat", rows, node)
    return _Followed(walks[-1], end, len(rows) > 1 or outputs[0][1], outputs[0][2])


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
            if (
                source.kind == "dropout"
                and inputs[position].kind != "dropout"
                and source.shape == inputs[position].shape
            ):
                inputs[position] = copies.setdefault(
                    source, replace(source, inputs=(inputs[position],), tensor=None, bypass=None)
                )
            pending.append((inputs[position], source))
        ours.inputs = tuple(inputs)
    return is_whole


def _settle_statistics(made: Made, probe: Probe, within: set[Node], is_alone: bool) -> None:
    """Find the moving averages of a batch norm that the graph runs in training mode, and their decay."""
    statistics = made.statistics or made.trained_on
    found = [moving_average(probe, wires, made.shape[-1], within) for wires in statistics or ()]
    decay = next((each.decay for each in found if each and each.decay is not None), _USUAL_DECAY)
    made.settings.setdefault("decay", decay)
    if any(each and each.is_debiased for each in found):
        made.note = "batch norm's zero_debias: the moving averages go on here without that correction"
    if made.statistics is None:
        return
    if "running_mean" not in made.weights and found[0] and found[1]:
        made.weights |= {
            "running_mean": StoredWeight(found[0].known, np.ravel),
            "running_var": StoredWeight(found[1].known, np.ravel),
        }
    if _has_first_averages(made):
        del made.weights["running_mean"], made.weights["running_var"]
    if is_alone and "running_mean" not in made.weights and len(made.shape) == 3:  # A batch is one image.
        kept = {key: made.settings[key] for key in ("epsilon", "scale", "centre")}
        made.kind, made.settings, made.statistics = "layer_norm", kept | {"over": "pixels"}, None


def _has_first_averages(norm: Made) -> bool:
    """Whether its moving averages are as they were made, which happens where a script forgets its update operations."""
    averages = [norm.weights[part].array for part in ("running_mean", "running_var") if part in norm.weights]
    return bool(averages) and not averages[0].any() and (bool((averages[1] == 1).all()) or not averages[1].any())


def _statistics_notes(norms: list[Made]) -> Iterator[str]:
    if moved := sum(bool(norm.statistics) and "running_mean" in norm.weights for norm in norms):
        yield f"that {moved} batch norms were saved in training mode: prediction here uses their moving averages"
    if norms and all(map(_has_first_averages, norms)):
        yield "whether the batch norms' moving averages were ever updated: they are still 0 and 1, and are used so"


def _with_advice(error: CannotCarry, heads: Sequence[End]) -> InputError:
    """Name the remaining obstacles too, so that they need not be found one by one, and the ways around."""
    nodes = upstream(end.wire.node for end in heads)
    later = (forward([error.node]) & nodes) - {error.node}
    unknown = {node.op for node in later if not is_known_operation(operation(node)) and operation(node) not in _CONTROL}
    advice = f" It also holds {some_of(others)}." if (others := sorted(unknown - {error.node.op})) else ""
    if not any(operation(node) in _PRODUCTS for node in cone([error.node])):
        deliveries = sorted(node.name for node in nodes if is_delivery(node) and error.node not in nodes)
        start = next(iter(deliveries), error.node.name)
        advice += f" To start after it, give --input {start}, and prepare the images that way yourself."
    elif not any(operation(node) in _PRODUCTS or node.op.startswith("Conv") for node in (*later, error.node)):
        advice += " If the network ends earlier, name its last operation with --output."
    return InputError(f"{error}{advice}")
