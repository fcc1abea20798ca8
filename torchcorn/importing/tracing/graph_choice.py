"""Where a graph's network ends, and which of several to import: the one that was trained."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from torchcorn.errors import InputError, some_of
from torchcorn.importing.lowering.inlets import PLACEHOLDERS, is_source
from torchcorn.importing.lowering.numpy_ops import operation
from torchcorn.importing.lowering.pipelines import is_delivery
from torchcorn.importing.tracing.probing import Probe, differentiated_name, forward, is_gradient, passed, writers_of
from torchcorn.tf_files.nodes import Graph, Node, Wire, reach, upstream
from torchcorn.tf_files.stored_model import StoredModel

Use = Literal["classes", "values", "unknown"]

_PRODUCTS = ("Conv", "Depthwise", "MatMul", "BatchMatMul", "Einsum", "QuantizedConv", "QuantizedMatMul", "_Fused")
_ENTROPIES = ("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
_RANKINGS = ("ArgMax", "InTopK", "InTopKV2", "TopKV2", "TopK")
_TESTS = ("Greater", "GreaterEqual", "Less", "LessEqual", "Equal", "Round")
_ERRORS = ("Square", "Abs", "Pow", "L2Loss")
_ASIDES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "Switch", "Assert")
_DETECTING = ("NonMaxSuppression", "CombinedNonMaxSuppression", "TFLite_Detection", "GenerateBoundingBoxProposals")
_MOST_ENDS = 200


@dataclass(frozen=True)
class End:
    """A tensor that may be the network's output."""

    wire: Wire
    use: Use = "unknown"
    rank: int = 3  # From 0, for what a loss reads that was trained on, to 3 for a loose end.


@dataclass(frozen=True)
class Choice:
    heads: tuple[End, ...]
    copies: tuple[End, ...] = ()  # The same network again: a tower, or one for evaluation.
    left_out: tuple[End, ...] = ()


@dataclass(eq=False)
class _Network:
    kernels: frozenset[Node]
    nodes: set[Node]
    ends: list[End]  # The likeliest first.

    @property
    def end(self) -> End:
        return self.ends[0]


def choose_network(model: StoredModel, graph: Graph, output: str | None) -> Choice:
    products = _products(graph)
    if not products:
        for node in (node for node in graph.nodes if node.obstacle):
            raise InputError(f"Cannot carry over {node}: it {node.obstacle}.")
        raise InputError("The graph holds no convolution or dense layer, so it is no image model.")
    learned = reach(products, lambda node: [u for u in node.users if not is_gradient(u) and u.op not in _ASIDES[:6]])
    if output is not None:
        ends = list(_ends(graph, products, learned, set(graph.nodes), ()))
        return Choice(tuple(_named_end(graph, name.strip(), learned, ends) for name in output.split(",")))
    _refuse_detector(graph)
    stated = [wire for wire in model.outputs if wire.node in learned]
    within = upstream(wire.node for wire in stated) or set(graph.nodes)
    networks = _networks(list(_ends(graph, products & within, learned, within, stated)), products)
    if not networks:
        raise InputError("The graph does not say where its network ends. Name the last operation with --output.")
    best = networks if stated else _most_trained(networks, Probe(graph, model.tensors))
    main = [each for each in best if "aux" not in each.end.wire.node.name.lower()] or best
    are_rivals = not frozenset.intersection(*(each.kernels for each in main)) or _share_labels(main)
    if len(main) > 1 and not stated and are_rivals:
        names = ", ".join(each.end.wire.node.name for each in main)
        raise InputError(f"The graph does not say which network to take. Name its output with --output: {names}.")
    order = [upstream([wire.node]) for wire in stated] or [{node} for node in graph.nodes]
    main.sort(key=lambda each: next(at for at, nodes in enumerate(order) if each.end.wire.node in nodes))
    own = main[0].nodes & products
    copies = [end for end in main[0].ends[1:] if len(main) == 1 and upstream([end.wire.node]) & products != own]
    left_out = tuple(each.end for each in best if each not in main)
    return Choice(tuple(_with_use(each.ends) for each in main), tuple(copies), left_out)


def _networks(ends: list[End], products: set[Node]) -> list[_Network]:
    """Ends that rest on the same kernels are one network: towers, a copy for evaluation, logits and their softmax."""
    ends = sorted(dict.fromkeys(ends), key=lambda end: (end.rank, end.use == "unknown", end.wire.node.op == "Merge"))
    kernel_of = {node: _stored_in(node.input(1)) or {node} for node in products}
    found: dict[frozenset[Node], _Network] = {}
    for end in ends[:_MOST_ENDS]:
        nodes = upstream([end.wire.node])
        kernels = frozenset().union(*(kernel_of[node] for node in nodes & products))
        found.setdefault(kernels, _Network(kernels, nodes, [])).ends.append(end)
    # A network's first part is no network of its own, unless a loss was trained on it and on nothing later.
    return [
        part
        for part in found.values()
        if not any(part.kernels < other.kernels and (other.end.rank == 0 or part.end.rank) for other in found.values())
    ]


def _most_trained(networks: list[_Network], probe: Probe) -> list[_Network]:
    if len(networks) == 1:
        return networks
    variables = {each: {node for node in each.nodes if node.is_variable} for each in networks}
    shared = set.intersection(*variables.values())
    merits = {each: (*_merit(probe, own - shared or own), each.end.rank == 0) for each, own in variables.items()}
    return [each for each in networks if merits[each] == max(merits.values())]


def shapeless_image(heads: Sequence[End]) -> Wire | None:
    """A placeholder of unknown shape may be the image or a keep probability. The image reaches the most layers."""
    nodes = upstream(end.wire.node for end in heads)
    fed = [node for node in nodes if node.op in PLACEHOLDERS]
    is_piped = any(is_delivery(node) or is_source(node) for node in nodes)
    if is_piped or any(node.shape() not in (None, (), (1,)) for node in fed):
        return None
    floats = sorted((node for node in fed if node.attributes.get("dtype") != "bool"), key=lambda node: node.name)
    return Wire(max(floats, key=lambda node: len(forward([node]) & nodes))) if floats else None


def _products(graph: Graph) -> set[Node]:
    products = {node for node in graph.nodes if node.op.startswith(_PRODUCTS) and not is_gradient(node)}
    sources = (node for node in graph.nodes if node.op in PLACEHOLDERS or is_delivery(node) or is_source(node))
    products = (products & forward(sources)) or products
    results = forward(products)
    return {node for node in products if node.input(1) not in results} or products


def _stored_in(kernel: Node) -> set[Node]:
    nodes = upstream([kernel])
    variables = {node for node in nodes if node.is_variable and node.attributes.get("dtype") != "bool"}
    return variables or {node for node in nodes if node.op == "Const" and np.ndim(node.attributes.get("value", 0)) > 1}


def _refuse_detector(graph: Graph) -> None:
    signs = sorted({node.op for node in graph.nodes if node.op.startswith(_DETECTING)})
    signs += [name for name in ("detection_boxes", "detection_scores") if graph.find(name)]
    if signs:
        raise InputError(
            f"This model is a detector: it holds {some_of(signs)}. torchcorn imports networks that give classes or "
            "values for a whole image, and no boxes."
        )


def _named_end(graph: Graph, name: str, learned: set[Node], ends: list[End]) -> End:
    wire = graph.find(name)
    if wire is None or wire.node not in learned:
        raise InputError(f"--output names {name}, which is no output of a layer in this graph.")
    end = _before_softmax(End(wire.node.inputs[0], "classes") if wire.node.op in _RANKINGS else End(wire))
    return _with_use([*(each for each in sorted(ends, key=lambda each: each.rank) if each.wire == end.wire), end])


def _with_use(ends: list[End]) -> End:
    """Outputs that are ranked anywhere are class scores, whatever loss they were trained on."""
    uses = {end.use for end in ends if end.wire == ends[0].wire}
    return replace(ends[0], use="classes" if "classes" in uses else "values" if "values" in uses else "unknown")


def _before_softmax(end: End) -> End:
    wire = passed(end.wire) if end.wire.node.op == "Identity" else end.wire
    is_softmax = wire.node.op in ("Softmax", "LogSoftmax") and wire.node.inputs
    return replace(end, wire=wire.node.inputs[0], use="classes") if is_softmax else replace(end, wire=wire)


def _ends(
    graph: Graph, products: set[Node], learned: set[Node], within: set[Node], stated: Sequence[Wire]
) -> Iterator[End]:
    """What a loss, a ranking or a threshold reads after the last weights, and what nothing reads."""
    tail = [node for node in graph.nodes if node in learned and node in within]
    inner = upstream(node.input(0) for node in products)
    labels = forward(node for node in graph.nodes if node not in inner and _may_be_labels(node)) - learned
    trained = {differentiated_name(node) for node in graph.nodes}
    readings = {node: end for node in tail if node not in inner and (end := _read_by(node, learned, labels))}
    later = forward(user for node in readings for user in node.users if not is_gradient(user))
    final = forward(products - inner)
    for node, end in readings.items():
        if node not in later and (node in final or end.wire.node.name in trained):
            is_loss = node.op not in (*_RANKINGS, *_TESTS) or "logistic_loss" in node.name
            is_trained = any(each.name in trained for each in (node, end.wire.node)) and is_loss
            yield _before_softmax(replace(end, rank=0 if is_trained else 1 if is_loss else 2))
    unread = (node for node in tail if all(is_gradient(user) or _is_aside(user) for user in node.users))
    for wire in stated or (Wire(node) for node in unread if node in final):
        if wire.node not in later and wire.node not in readings and not _is_aside(wire.node):
            yield _before_softmax(End(wire))


def _may_be_labels(node: Node) -> bool:
    return is_delivery(node) or (node.op in PLACEHOLDERS and node.shape() != ())


def _is_aside(node: Node) -> bool:
    return node.op in _ASIDES or node.op.endswith("Summary") or node.op.startswith(("Assign", "Optional"))


def _read_by(node: Node, learned: set[Node], labels: set[Node]) -> End | None:
    op, sides = operation(node), [wire for wire in node.inputs if wire.node in learned]
    if not sides:
        return None
    is_difference = op == "SquaredDifference" or (op == "Sub" and any(user.op in _ERRORS for user in node.users))
    has_labels = any(wire.node in labels or (is_delivery(wire.node) and wire.port) for wire in node.inputs)
    if op in _RANKINGS:
        return End(sides[0], "classes")
    if op in _ENTROPIES or op == "Log":
        return End(_probabilities(sides[0], learned), "classes")
    if len(sides) == 1 and is_difference and len(node.inputs) == 2:
        return End(sides[0], "values")
    if "logistic_loss" in node.name and op != "ZerosLike":
        return End(_probabilities(sides[0], learned), "classes")
    if op in _TESTS and not any(operation(user) == "Select" for user in node.users):
        return End(sides[0])
    return End(_probabilities(sides[0], learned)) if has_labels and op in ("Mul", "Sub") else None


def _probabilities(wire: Wire, learned: set[Node]) -> Wire:
    """The softmax or sigmoid behind the clipping and reshaping that a loss puts before its logarithm."""
    if wire.node.op == "Reshape" and wire.node.input(1).op.startswith("Concat") and wire.node.inputs[0].node in learned:
        wire = wire.node.inputs[0]  # Cross-entropy's own flattening of the outer axes.
    found, seen = wire, set()
    while found not in seen and found.node.op not in ("Softmax", "Sigmoid"):
        seen.add(found)
        sides = [each for each in found.node.inputs if each.node in learned]
        is_bounding = operation(found.node) in ("Add", "Sub", "Maximum", "Minimum", "ClipByValue", "Reshape")
        if (is_bounding and len(sides) == 1) or (found.node.input(1).op == "Sum" and sides):
            found = sides[0]
    return found if found.node.op in ("Softmax", "Sigmoid") else wire


def _share_labels(networks: list[_Network]) -> bool:
    """Heads that were trained towards the same labels are rivals, or aids to training, and no separate outputs."""
    found = []
    for network in networks:
        for entropy in (user for user in network.end.wire.node.users if user.op in _ENTROPIES):
            wires = [wire for node in upstream([entropy.input(1)]) for wire in node.inputs] + [entropy.inputs[1]]
            slices = (wire.node for wire in wires if wire.node.op in ("Split", "Unpack", "StridedSlice"))
            is_sliced = any(node.op != "StridedSlice" or node.input(0).op != "Shape" for node in slices)
            found += [] if is_sliced else [frozenset(wire for wire in wires if _may_be_labels(wire.node))]
    return len(found) == len(networks) and len(set(found)) == 1


def _merit(probe: Probe, variables: set[Node]) -> tuple[bool, bool]:
    """A notebook cell that is run twice leaves a second network and optimizer, so the saved values count first."""
    updates = [update for variable in variables for update in writers_of(variable, "Apply")]
    slots = [wire.node for update in updates for wire in update.inputs[1:3] if wire.node.is_variable]
    pairs = ((probe.tensors.get(node.name), probe.initial_values(node)[1]) for node in [*variables, *slots])
    has_moved = any(now is not None and then is not None and not np.allclose(now, then, 1e-6, 0) for now, then in pairs)
    return has_moved, bool(updates)
