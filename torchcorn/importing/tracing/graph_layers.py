"""A graph's network as layers: what it does in prediction, with the dropouts and decays that it has in training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchcorn.errors import InputError, some_of
from torchcorn.importing.lowering.flows import FILTERS, Held, Made, in_order
from torchcorn.importing.lowering.inlets import RESIZED, Inlet, OtherShape
from torchcorn.importing.lowering.layer_ops import CONVOLUTIONS
from torchcorn.importing.lowering.numpy_ops import operation
from torchcorn.importing.lowering.pipelines import is_delivery
from torchcorn.importing.lowering.values import CannotCarry
from torchcorn.importing.lowering.walk import Walk, is_known_operation
from torchcorn.importing.tracing.fusing import fused
from torchcorn.importing.tracing.graph_choice import Choice, End, Use, choose_network, shapeless_image
from torchcorn.importing.tracing.probing import Probe, forward, trusting_the_graph
from torchcorn.importing.tracing.statistics import settle_statistics, statistics_notes
from torchcorn.importing.tracing.switch_settings import follow_both_ways
from torchcorn.recipe.layer_rules import Shape
from torchcorn.tf_files.nodes import Graph, Wire, upstream
from torchcorn.tf_files.stored_model import StoredModel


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


@trusting_the_graph()
def find_network(
    model: StoredModel, graph: Graph, start: str | None, output: str | None, shape: Shape | None
) -> FoundNetwork:
    choice = choose_network(model, graph, output)
    wire = None if start is None else graph.find(start)
    if start is not None and wire is None:
        raise InputError(f"--input names {start}, which is not in this graph.")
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
            chosen = replace(choice, heads=heads, copies=others)
            return _sized(model, graph, chosen, wire or shapeless_image(heads), shape)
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
    used, switches = follow_both_ways(Walk(graph, model.tensors, start=start, given_shape=shape), choice.heads)
    walk, probe = used.walk, Probe(graph, model.tensors, switches)
    within, delivery = upstream(end.wire.node for end in choice.heads), walk.delivery
    norms = [made for made in in_order(used.end) if made.kind == "batch_norm"]
    for norm in norms:
        settle_statistics(norm, probe, within, bool(walk.inlet and walk.inlet.images.count == 1 and not delivery))
    notes = *walk.notes, *statistics_notes([made for made in norms if made.kind == "batch_norm"])
    end, became = fused(used.end, {delivery[1].made} if delivery else set())
    layers = in_order(end)
    if len(inputs := [made for made in layers if made.kind == "input"]) > 1:
        names = some_of([made.node.name for made in inputs])
        raise CannotCarry(end.node, f"it takes {names}, but a model takes one image")
    if not any(made.kind in FILTERS for made in layers):
        raise InputError(f"No convolution or dense layer lies between {inputs[0].node.name} and {end.node.name}.")
    if delivery:
        delivery = delivery[0], replace(delivery[1], made=became.get(delivery[1].made, delivery[1].made))
    use = "classes" if used.had_softmax else choice.heads[0].use
    inlet = inputs[0].settings["inlet"]
    return FoundNetwork(
        end, choice, use, used.is_several, used.had_softmax, inlet, delivery, walk.switches, probe, notes
    )


def _with_advice(error: CannotCarry, heads: Sequence[End]) -> InputError:
    """Name the remaining obstacles too, so that they need not be found one by one, and the ways around."""
    nodes = upstream(end.wire.node for end in heads)
    later = (forward([error.node]) & nodes) - {error.node}
    unknown = {node for node in later if not is_known_operation(node)}
    others = sorted({node.op for node in unknown} - {error.node.op})
    advice = f" It also holds {some_of(others)}." if others else ""
    products = {node for node in nodes if operation(node) in (*CONVOLUTIONS, "MatMul")}
    learned = forward(products)
    if error.node not in learned:
        # Inside a pipeline, the way around is what it delivers. Elsewhere it is the last obstacle before the layers.
        deliveries = [node for node in nodes if is_delivery(node) and error.node not in nodes]
        obstacles = (unknown | {error.node}) - learned
        last = obstacles - upstream(wire.node for node in obstacles for wire in node.inputs)
        start = min(node.name for node in deliveries or last or obstacles)
        advice += f" To start after it, give --input {start}, and prepare the images that way yourself."
    elif not any(node in products or node.op.startswith("Conv") for node in (*later, error.node)):
        advice += " If the network ends earlier, name its last operation with --output."
    return InputError(f"{error}{advice}")
