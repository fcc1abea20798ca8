"""A GraphDef's nodes as plain listings, with calls inlined and each If written as the switches of a cond."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torchcorn.tf_files.messages import dimensions
from torchcorn.tf_files.nodes import Body, Graph, Listing, Reference, link, reference
from torchcorn.tf_files.tensors import MAX_TENSOR_BYTES, Damaged, constant_value, type_name, typed

References = Sequence[Reference]

MAX_NODES = 500_000
_MAX_CALL_DEPTH = 64
_MAX_NAME_LENGTH = 2048
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_IFS = ("If", "StatelessIf")

# Inside a function, an input names the producer's output and not its number. These are the operations with several,
# in order. After "=" stands the attribute that says how many tensors an output is.
_BATCH_NORM = "y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3"
_SPARSE = "sparse_indices=sparse_types sparse_values=sparse_types sparse_shapes=sparse_types dense_values=Tdense"
_OUTPUTS = {
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _BATCH_NORM),
    **dict.fromkeys(("ParseExample", "ParseExampleV2", "ParseSingleExample"), _SPARSE),
    **dict.fromkeys(("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"), "loss backprop"),
    **dict.fromkeys(("Switch", "RefSwitch"), "output_false output_true"),
    **dict.fromkeys(("Merge", "RefMerge"), "output value_index"),
    **dict.fromkeys(("TopK", "TopKV2"), "values indices"),
    "MaxPoolWithArgmax": "output argmax",
}


@dataclass(frozen=True)
class _Function:
    arguments: dict[str, str]  # The type of each.
    listings: list[Listing]
    results: list[Reference]
    effects: list[str]


class GraphReader:
    """Reads one GraphDef and its library, within the limits on nodes and on memory."""

    def __init__(self, graph_def: Any, mark: Callable[[Listing], Listing] = lambda listing: listing) -> None:
        """`mark` may change each listing, once calls are inlined."""
        check_node_count(len(graph_def.node))
        self.library = {function.signature.name: function for function in graph_def.library.function}
        self._mark, self._function, self._cached_body = mark, cache(self._read_function), cache(self._body)
        self._nodes = self._constant_bytes = 0
        self._listings = [self._listing(node, reference) for node in graph_def.node]

    def graph(self, added: Iterable[Listing] = ()) -> Graph:
        return self._linked([*self._listings, *added])

    def _linked(self, listings: list[Listing]) -> Graph:
        flat: list[Listing] = []
        for listing in listings:
            self._add(flat, listing, 0)
        return link([*map(self._mark, flat)], self._cached_body)

    def _body(self, name: str) -> Body | None:
        if name not in self.library:
            return None
        function = self._function(name)
        arguments = [Listing(name, "_Arg", attributes={"dtype": dtype}) for name, dtype in function.arguments.items()]
        graph = self._linked([*arguments, *function.listings, Listing("_results", "IdentityN", function.results)])
        results = tuple(graph.wires["_results", port] for port in range(len(function.results)))
        return Body(graph, graph.nodes[: len(arguments)], results)

    def _add(self, flat: list[Listing], listing: Listing, depth: int) -> None:
        self._nodes += 1
        check_node_count(self._nodes)
        name, inputs = listing.name, listing.inputs
        if len(name) > _MAX_NAME_LENGTH:
            raise Damaged(f"a node's name is past the limit of {_MAX_NAME_LENGTH:,} characters")
        if listing.op in _CALLS or listing.op in self.library:
            called = listing.attributes.get("f") if listing.op in _CALLS else listing.op
            results = self._inline(flat, called, name, inputs, listing.controls, depth)
        elif listing.op in _IFS and inputs:
            switches = [f"{name}/switch_{number}" for number in range(len(inputs))]
            for switch, source in zip(switches, inputs, strict=True):
                flat.append(Listing(switch, "Switch", (source, inputs[0]), controls=listing.controls))
            branches = []
            for port, side in enumerate(("else", "then")):
                flat.append(Listing(pivot := f"{name}/pivot_{side}", "Identity", [(switches[0], port)]))
                passed, called = [(switch, port) for switch in switches[1:]], listing.attributes.get(f"{side}_branch")
                branches.append(self._inline(flat, called, f"{name}/{side}", passed, [pivot], depth))
            if len(branches[0]) != len(branches[1]):
                raise Damaged(f"the branches of {name} do not fit each other")
            results = [(f"{name}/merge_{number}", 0) for number in range(len(branches[0]))]
            flat += [Listing(merge, "Merge", pair) for (merge, _), *pair in zip(results, *branches, strict=True)]
            effects = [_effects_of(f"{name}/{side}") for side in ("else", "then")]
            flat.append(Listing(_effects_of(name), "NoOp", controls=effects))
        else:
            flat.append(listing)
            return
        effects = [] if results else [_effects_of(name)]
        flat.append(Listing(name, "IdentityN" if results else "NoOp", results, controls=effects))

    def _inline(
        self, flat: list[Listing], called: Any, scope: str, passed: References, after: Sequence[str], depth: int
    ) -> References:
        if not isinstance(called, str) or called not in self.library:
            raise Damaged(f"{scope} calls a function that it does not hold")
        if depth >= _MAX_CALL_DEPTH:
            raise Damaged(f"its functions call each other past the limit of {_MAX_CALL_DEPTH} levels")
        function = self._function(called)
        if len(passed) != len(function.arguments):
            raise Damaged(f"{scope} passes the wrong number of arguments")
        given = dict(zip(function.arguments, passed, strict=True))
        calls = {inner.name for inner in function.listings if inner.op in _CALLS + _IFS or inner.op in self.library}

        def outside(source: Reference) -> Reference:
            return given.get(source[0]) or (f"{scope}/{source[0]}", source[1])

        def awaited(name: str) -> str:
            return _effects_of(f"{scope}/{name}") if name in calls else outside((name, 0))[0]

        for inner in function.listings:
            # What has no input belongs to its branch only by waiting for it.
            controls = [*map(awaited, inner.controls), *(() if inner.inputs else after)]
            inputs = list(map(outside, inner.inputs))
            self._add(flat, Listing(f"{scope}/{inner.name}", inner.op, inputs, inner.attributes, controls), depth + 1)
        flat.append(Listing(_effects_of(scope), "NoOp", controls=list(map(awaited, function.effects))))
        return list(map(outside, function.results))

    def _read_function(self, name: str) -> _Function:
        stored = self.library[name]
        nodes = {node.name: node for node in stored.node_def}
        seen: dict[str, list[str]] = {}

        def source(text: str) -> Reference:
            producer, *place = text.split(":")
            if producer not in nodes or not place:
                return producer, 0
            node, index = nodes[producer], reference(text)[1]
            if node.op in _OUTPUTS:
                return producer, _first_port(node, place[0]) + index
            # Nearly every other operation has one output. Those of the rest are kept apart, if not in order.
            outputs = seen.setdefault(producer, [])
            if place[0] not in outputs:
                outputs.append(place[0])
            return producer, outputs.index(place[0]) + index

        if any(result.name not in stored.ret for result in stored.signature.output_arg):
            raise Damaged(f"the function {name} lacks a result")
        return _Function(
            {argument.name: type_name(argument.type) for argument in stored.signature.input_arg},
            [self._listing(node, source) for node in stored.node_def],
            [source(stored.ret[result.name]) for result in stored.signature.output_arg],
            sorted(stored.control_ret.values()),
        )

    def _listing(self, node: Any, source: Any) -> Listing:
        texts = list(node.input)
        attributes = {item.key: self._attribute(item.value, node.name) for item in node.attr}
        inputs = [source(text) for text in texts if not text.startswith("^")]
        return Listing(node.name, node.op, inputs, attributes, [text[1:] for text in texts if text.startswith("^")])

    def _attribute(self, value: Any, owner: str) -> Any:
        kind = value.WhichOneof("kind")
        if kind == "list":
            lists = value.list.ListFields()
            return tuple(self._plain(field.name, item, owner) for field, items in lists for item in items)
        return kind and self._plain(kind, getattr(value, kind), owner)

    def _plain(self, kind: str, stored: Any, owner: str) -> Any:
        match kind:
            case "s":
                return stored.decode(errors="replace")
            case "f":
                return typed(stored)
            case "type":
                return type_name(stored)
            case "shape":
                return None if stored.unknown_rank else dimensions(stored)
            case "func":
                return stored.name
            case "tensor":
                value = constant_value(stored, owner)
                self._constant_bytes += value.nbytes if value is not None and any(value.strides) else 0
                if self._constant_bytes > MAX_TENSOR_BYTES:
                    raise Damaged("its constants are past the limit of 2 GiB")
                return value
        return stored


def check_node_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise Damaged(f"it is past the limit of {MAX_NODES:,} operations")


def _effects_of(call: str) -> str:
    return f"{call}/(effects)"


def _first_port(node: Any, output: str) -> int:
    port = 0
    for name, _, counted in (entry.partition("=") for entry in _OUTPUTS[node.op].split()):
        if name == output:
            break
        port += sum(len(item.value.list.type) for item in node.attr if item.key == counted) if counted else 1
    return port
