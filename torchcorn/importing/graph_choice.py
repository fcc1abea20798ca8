"""Which of a graph's networks to import: the one that was trained."""

from collections.abc import Iterator, Mapping

import numpy as np

from torchcorn.errors import InputError
from torchcorn.importing.graph_layers import CannotCarry, FoundNetwork, initial_values, is_weighted, trace_network
from torchcorn.tf_files.graph import NOTHING, Graph, Node, downstream, upstream

CROSS_ENTROPIES = ("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
_READERS = ("Softmax", "LogSoftmax", "ArgMax", "InTopK", "InTopKV2", "TopKV2")
_ERRORS = ("Square", "Abs", "Pow", "L2Loss")
_MOST_TRACED = 64


def choose_network(graph: Graph, tensors: Mapping[str, np.ndarray], output: str | None = None) -> FoundNetwork:
    weighted = [node for node in graph.nodes if is_weighted(node)]
    if not weighted:
        products = (node for node in graph.nodes if node.op.startswith(("Conv", "MatMul", "Depthwise")))
        if product := next(products, None):
            raise CannotCarry(product.input(1), f", which makes the weights of {product.name}")
        raise InputError("The graph holds no convolution or dense layer. Describe the network with --recipe.")
    learned = downstream(weighted)
    if output is not None:
        node = graph.by_name.get(output.partition(":")[0], NOTHING)
        if node not in learned:
            raise InputError(f"--output names {output}, which is no output of a layer in this graph.")
        return trace_network(node.input(0) if node.op in _READERS else node, learned)
    ends = list(dict.fromkeys(_outputs(graph, learned)))[:_MOST_TRACED]
    merits = {end: _merit(graph, upstream([end]), tensors) for end in ends}
    best = [end for end in ends if merits[end] == max(merits.values())]
    # Towers and evaluation copies share their variables, and so count as one network. So does a network's first part.
    distinct: dict[frozenset[Node], Node] = {}
    for end in best:
        distinct.setdefault(frozenset(node for node in upstream([end]) if node.is_variable), end)
    whole = [end for variables, end in distinct.items() if not any(variables < other for other in distinct)]
    if len(whole) != 1:
        names = ", ".join(end.name for end in whole) or "its last operation"
        raise InputError(f"The graph does not say which network to take. Name its output with --output: {names}.")
    return trace_network(whole[0], learned)


def optimizer_updates(variable: Node) -> list[Node]:
    return [
        user for user in variable.users if user.op.startswith(("Apply", "ResourceApply")) and user.input(0) is variable
    ]


def _outputs(graph: Graph, learned: set[Node]) -> Iterator[Node]:
    """What a loss or a prediction reads, with the losses that were trained on first. Else the graph's loose ends."""
    readers = [node for node in graph.nodes if node in learned and _output_read_by(node, learned) in learned]
    readers.sort(key=lambda node: (node not in graph.differentiated, node.op not in CROSS_ENTROPIES))
    later = downstream(readers)
    yield from (end for node in readers if (end := _output_read_by(node, learned)) not in later)
    if not readers:
        for node in graph.nodes:
            if node in learned and all(user.is_gradient for user in node.users):
                yield node


def _output_read_by(node: Node, learned: set[Node]) -> Node:
    if node.op in CROSS_ENTROPIES or node.op in _READERS:
        return node.input(0)
    difference = node.input(0) if node.op in _ERRORS else node
    if node.op == "SquaredDifference" or (node.op in _ERRORS and difference.op == "Sub"):
        sides = [source for source in difference.inputs if source in learned]
        return sides[0] if len(sides) == 1 else NOTHING
    return NOTHING


def _merit(graph: Graph, network: set[Node], tensors: Mapping[str, np.ndarray]) -> tuple[bool, bool, bool]:
    """A notebook cell that is run twice leaves a second network and optimizer, so the saved values count first."""
    variables = [node for node in network if node.is_variable]
    updates = [update for variable in variables for update in optimizer_updates(variable)]
    slots = [source for update in updates for source in update.inputs[1:3] if source.is_variable]
    starts = ((tensors.get(node.name), initial_values(node)[1]) for node in variables + slots)
    has_moved = any(
        value is not None and start is not None and not np.allclose(value, start, 1e-6, 0) for value, start in starts
    )
    return has_moved, bool(updates), not graph.differentiated.isdisjoint(network)
