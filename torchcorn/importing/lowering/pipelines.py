"""What goes into a queue, an iterator or a loop over the batch, as more of the same graph.

Four operations are ours. Batched and Unbatched add and remove the batch axis, Alike is any one of its inputs, and Fed
is where nothing more is known.
"""

from collections.abc import Sequence

from torchcorn.importing.lowering.values import CannotCarry
from torchcorn.tf_files.nodes import NOTHING, Graph, Node, Wire, upstream

_ITERATORS = ("IteratorGetNext", "IteratorGetNextSync")
_BATCHING = ("Batch", "ParallelBatch", "MapAndBatch", "PaddedBatch")
_MAPPING = ("Map", "ParallelMap", "MapAndBatch")
_NESTING = ("FlatMap", "Interleave", "ParallelInterleave", "LegacyParallelInterleave")
_STORED = ("TensorSlice", "Tensor", "Generator", "TFRecord", "FixedLengthRecord", "TextLine", "Range")
# These choose, order or hold back elements, and change none.
_ORDERING = (
    *("Shuffle", "ShuffleAndRepeat", "Repeat", "Take", "Skip", "Shard", "Filter", "Cache", "Prefetch", "IgnoreErrors"),
    *("Optimize", "Model", "Options", "Finalize", "MaxIntraOpParallelism", "PrivateThreadPool", "AssertCardinality"),
)
_MOST_STAGES = 100


def is_delivery(node: Node) -> bool:
    """Whether it hands out what a pipeline has prepared."""
    return node.op.startswith("QueueDequeue") or node.op in _ITERATORS


def behind(wire: Wire, graph: Graph) -> Wire | None:
    """The tensor that this one equals, if it comes out of a queue, an iterator or tf.map_fn."""
    node = wire.node
    if node.op.startswith("QueueDequeue"):
        return _enqueued(wire)
    if node.op in _ITERATORS:
        return _iterated(wire, graph)
    if node.op.startswith("TensorArrayGather"):
        return _mapped_by_frames(node)
    if node.op == "TensorListStack":
        return _mapped_by_function(node, graph)
    return None


def delivered_shape(wire: Wire) -> tuple[int, ...] | None:
    node = wire.node
    if (shape := node.shape(wire.port)) is not None or not is_delivery(node):
        return shape
    shapes = node.attributes.get("output_shapes") or node.input(0).attributes.get("shapes") or ()
    shape = shapes[wire.port] if wire.port < len(shapes) else None
    return (-1, *shape) if shape is not None and node.op.startswith(("QueueDequeueMany", "QueueDequeueUpTo")) else shape


def _ours(op: str, name: str, *inputs: Wire, **attributes: object) -> Wire:
    return Wire(Node(name, op, dict(attributes), inputs=list(inputs)))


def _fed(wire: Wire, dtype: str | None = None) -> Wire:
    return _ours("Fed", wire.node.name, _output_shapes=(delivered_shape(wire),), stands_for=wire, dtype=dtype)


def _enqueued(wire: Wire) -> Wire:
    node = wire.node
    enqueues = [user for user in node.input(0).users if user.op.startswith("QueueEnqueue")]
    elements = [enqueue.inputs[1 + wire.port] for enqueue in enqueues]
    # An Estimator's numpy_input_fn feeds its queue directly, and only the queue knows the shape.
    if all(element.node.op in ("Placeholder", "Const") or element.node.is_variable for element in elements):
        return _fed(wire, elements[0].node.attributes.get("dtype") if elements else None)
    if enqueues[0].op.startswith("QueueEnqueueMany"):
        elements = [_ours("Unbatched", node.name, element) for element in elements]
    element = _any_of(node, elements)
    is_many = node.op.startswith(("QueueDequeueMany", "QueueDequeueUpTo"))
    return _ours("Batched", node.name, element, node.inputs[1]) if is_many else element


def _iterated(wire: Wire, graph: Graph) -> Wire:
    iterators = [wire.node.input(0)]
    if iterators[0].op.startswith("IteratorFromStringHandle"):  # Any of the graph's iterators may stand behind it.
        iterators = [node.input(0) for node in graph.nodes if node.op == "IteratorToStringHandle"]
    datasets = [_called(graph, each, "dataset_factory", [])[0] for each in iterators if each.op == "OneShotIterator"]
    datasets += [user.inputs[0] for each in iterators for user in each.users if user.op == "MakeIterator"]
    elements = [_element(dataset.node, graph, 0)[wire.port] for dataset in datasets]
    return _any_of(wire.node, elements) if elements else _fed(wire)


def _any_of(delivery: Node, elements: list[Wire]) -> Wire:
    return elements[0] if len(set(elements)) == 1 else _ours("Alike", delivery.name, *dict.fromkeys(elements))


def _element(dataset: Node, graph: Graph, depth: int) -> list[Wire]:
    """Each tensor of one element of a dataset."""
    op = dataset.op.removeprefix("Experimental").rstrip("0123456789").removesuffix("V").removesuffix("Dataset")
    shapes = dataset.attributes.get("output_shapes") or (None,)
    if depth > _MOST_STAGES:
        raise CannotCarry(dataset, f"its pipeline has over {_MOST_STAGES} stages")
    if op == "Zip":
        return [each for wire in dataset.inputs for each in _element(wire.node, graph, depth + 1)]
    if op in _STORED:
        return [_ours("Fed", dataset.name, _output_shapes=(shape,), is_single=op != "Tensor") for shape in shapes]
    if op not in (*_ORDERING, *_BATCHING, *_MAPPING, *_NESTING):
        raise CannotCarry(dataset)
    element = _element(dataset.input(0), graph, depth + 1)
    if op in _MAPPING or op in _NESTING:
        captured = dataset.inputs[1 : 1 + len(dataset.attributes.get("Targuments", ()))]
        element = _called(graph, dataset, "f", element + captured)
    if op in _NESTING:
        inner = _element(element[0].node, graph, depth + 1)
        holds_tensors = any(wire.node.op == "Fed" and wire.node.shape() for wire in inner)
        if holds_tensors and dataset.input(0).op != "TensorDataset":
            raise CannotCarry(dataset, "it makes a dataset of each element")
        return inner
    if op in _BATCHING:
        size = dataset.inputs[1 + len(dataset.attributes.get("Targuments", ()))]
        return [_ours("Batched", dataset.name, wire, size) for wire in element]
    return element


def _called(graph: Graph, caller: Node, attribute: str, arguments: Sequence[Wire]) -> list[Wire]:
    """A copy of a function's nodes that reads these tensors."""
    body = graph.function(caller.attributes.get(attribute, ""))
    if body is None or len(body.arguments) != len(arguments):
        raise CannotCarry(caller, "its function is missing from the file, or does not fit its inputs")
    copies = {node: _unjoined(node, f"{caller.name}/") for node in body.graph.nodes}
    bound = dict(zip(body.arguments, arguments, strict=True))

    def copied(wire: Wire) -> Wire:
        return bound.get(wire.node) or Wire(copies[wire.node], wire.port)

    for node, copy in copies.items():
        copy.inputs, copy.controls = [*map(copied, node.inputs)], [*map(copied, node.controls)]
        copy.users = [copies[user] for user in node.users]
    return [*map(copied, body.results)]


def _unjoined(node: Node, scope: str = "") -> Node:
    return Node(scope + node.name, node.op, node.attributes, node.obstacle)


def _entered(wire: Wire) -> Wire:
    return wire.node.inputs[0] if wire.node.op == "Enter" else wire


def _mapped_by_frames(gather: Node) -> Wire:
    """TensorFlow 1's tf.map_fn writes element i of one TensorArray from element i of another."""
    writes = [user for enter in gather.input(0).users for user in enter.users if user.op.startswith("TensorArrayWrite")]
    if len(writes) != 1:
        raise CannotCarry(gather, "it ends a loop that is no tf.map_fn over the images")
    index, copies = writes[0].inputs[1], dict[Node, Node]()

    def copied(wire: Wire) -> Wire:
        node = wire.node
        if node.op.startswith("TensorArrayRead") and node.inputs[1] == index and node not in copies:
            array = _entered(node.inputs[0]).node
            scatter = next((user for user in array.users if user.op.startswith("TensorArrayScatter")), NOTHING)
            copies[node] = _ours("Unbatched", node.name, scatter.inputs[2]).node
        if node.op == "Enter" or wire == index:
            return _entered(wire) if node.op == "Enter" else _ours("LoopCounter", node.name)
        if node not in copies:
            copies[node] = _unjoined(node)
            copies[node].inputs = [*map(copied, node.inputs)]
            pivots = [each for each in node.controls if each.node.op == "Switch"]
            copies[node].controls = [copied(each) for each in pivots if each.node.input(1).op != "LoopCond"]
        return Wire(copies[node], wire.port)

    return _ours("Batched", gather.name, copied(writes[0].inputs[2]))


def _mapped_by_function(stack: Node, graph: Graph) -> Wire:
    """TensorFlow 2's tf.map_fn does the same with lists, in a While's function."""
    loop, port = stack.inputs[0]
    body = graph.function(loop.attributes.get("body", "")) if loop.op in ("While", "StatelessWhile") else None
    if body is None:
        raise CannotCarry(stack)
    # What the body hands on unchanged is the same in every pass. Nothing else can be followed.
    arguments = [
        wire if result.node is argument else _ours("LoopCounter", loop.name)
        for wire, argument, result in zip(loop.inputs, body.arguments, body.results, strict=True)
    ]
    write = _called(graph, loop, "body", arguments)[port].node
    inside = upstream([write]) - upstream(wire.node for wire in loop.inputs)
    reads = [node for node in inside if node.op == "TensorListGetItem" and node.input(0).op == "TensorListFromTensor"]
    if write.op != "TensorListSetItem" or not reads or any(read.inputs[1] != write.inputs[1] for read in reads):
        raise CannotCarry(loop, "it is a loop, and no tf.map_fn over the images")
    for read in reads:
        read.op, read.inputs = "Unbatched", read.input(0).inputs[:1]
    return _ours("Batched", stack.name, write.inputs[2])
