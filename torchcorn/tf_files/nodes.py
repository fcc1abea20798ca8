"""The one graph that every form of model becomes. It is data to ask questions of, and nothing in it is ever run."""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torchcorn.tf_files.tensors import Damaged

Reference = tuple[str, int]  # A node's name, and which of its outputs.
Vertex = TypeVar("Vertex")

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_ALIASES = ("Identity", "RefIdentity", "IdentityN", "ReadVariableOp", "Snapshot", "CheckNumerics", "EnsureShape")
_PORT = re.compile(r"(.*):([0-9]{1,6})", re.DOTALL)


class Wire(NamedTuple):
    node: "Node"
    port: int = 0

    def __str__(self) -> str:
        return f"{self.node.name}:{self.port}"


@dataclass(eq=False)
class Node:
    """An operation. Its attributes are plain values under TensorFlow's names, and one at its default may be absent."""

    name: str
    op: str
    attributes: dict[str, Any] = field(default_factory=dict, repr=False)
    obstacle: str = field(default="", repr=False)  # Why it cannot be imported, in words that follow its name.
    inputs: list[Wire] = field(default_factory=list, repr=False)  # With reads and identities skipped.
    controls: list[Wire] = field(default_factory=list, repr=False)  # What must run first.
    users: list["Node"] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        return f"{self.op} ({self.name})"

    def input(self, index: int) -> "Node":
        return self.inputs[index].node if index < len(self.inputs) else NOTHING

    @property
    def is_variable(self) -> bool:
        return self.op in _VARIABLES

    def shape(self, port: int = 0) -> tuple[int, ...] | None:
        """An output's shape as the file records it, with -1 for an open size."""
        shapes = self.attributes.get("_output_shapes", ())
        is_recorded = isinstance(shapes, tuple) and port < len(shapes) and self.op != "VarHandleOp"
        recorded = shapes[port] if is_recorded else None
        if recorded is None and (self.is_variable or self.op.startswith("Placeholder")):
            # Before TensorFlow 1.2, a placeholder of unknown rank was written as a scalar.
            recorded = self.attributes.get("shape") or (() if self.is_variable else None)
        return recorded if isinstance(recorded, tuple) and all(type(size) is int for size in recorded) else None


NOTHING = Node("", "nothing")


@dataclass
class Listing:
    """A node as a file lists it, with its inputs by name."""

    name: str
    op: str
    inputs: Sequence[Reference] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    controls: Sequence[str] = ()
    obstacle: str = ""


@dataclass(frozen=True)
class Body:
    """A function of the graph's library, such as a tf.data map or a loop's body."""

    graph: "Graph"
    arguments: tuple[Node, ...]
    results: tuple[Wire, ...]


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    wires: Mapping[Reference, Wire] = field(repr=False)  # Each node's first output, and what each alias stands for.
    function: Callable[[str], Body | None] = field(default=lambda _: None, repr=False)

    def find(self, name: str) -> Wire | None:
        """The tensor "node" or "node:port". A read or an identity gives the tensor behind it."""
        return _wire(self.wires, reference(name))


def reference(text: str) -> Reference:
    match = _PORT.fullmatch(text)
    return (match[1], int(match[2])) if match else (text, 0)


def link(listings: Sequence[Listing], function: Callable[[str], Body | None] = lambda _: None) -> Graph:
    """Join the nodes, skipping those that only pass a tensor on. One that waits for something stays, as an Identity."""
    if len({listing.name for listing in listings}) < len(listings):
        raise Damaged("two of its nodes have the same name")
    idle = _idle(listings)
    aliases: dict[Reference, Reference] = {}
    kept: list[tuple[Listing, Node]] = []
    for listing in listings:
        is_alias = listing.op in _ALIASES and bool(listing.inputs)
        if is_alias and (listing.op == "IdentityN" or idle.issuperset(listing.controls)):
            aliases |= {(listing.name, port): source for port, source in enumerate(listing.inputs)}
        else:
            op = "Identity" if is_alias else listing.op
            kept.append((listing, Node(listing.name, op, listing.attributes, listing.obstacle)))
    wires = {(node.name, 0): Wire(node) for _, node in kept}

    def resolve(start: Reference) -> Wire:
        chain = [start]
        while chain[-1] in aliases and chain[-1] not in wires:
            chain.append(aliases[chain[-1]])
            if len(chain) > len(aliases) + 1:
                raise Damaged(f"{start[0]} is its own input")
        end = chain.pop()
        if (wire := _wire(wires, end)) is None:
            raise Damaged(f"it has no node {end[0]}, which another takes as input")
        wires.update(dict.fromkeys(chain, wire))
        return wire

    for alias in aliases:
        resolve(alias)
    for listing, node in kept:
        node.inputs = [resolve(source) for source in listing.inputs]
        node.controls = [resolve((name, 0)) for name in listing.controls if name not in idle]
        for wire in node.inputs:
            wire.node.users.append(node)
    return Graph(tuple(node for _, node in kept), wires, function)


def upstream(starts: Iterable[Node], stops: Container[Node] = ()) -> set[Node]:
    """These nodes and all that they are computed from, short of what lies behind `stops`."""
    return reach(starts, lambda node: [] if node in stops else [wire.node for wire in node.inputs])


def run_by(starts: Iterable[Node]) -> set[Node]:
    """These nodes, and all that they are computed from or wait for."""
    return reach(starts, lambda node: [wire.node for wire in node.inputs + node.controls])


def reach(starts: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]) -> set[Vertex]:
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def _wire(wires: Mapping[Reference, Wire], wanted: Reference) -> Wire | None:
    if wanted in wires:
        return wires[wanted]
    first = wires.get((wanted[0], 0))
    return Wire(first.node, wanted[1]) if first and first.node.name == wanted[0] else None


def _idle(listings: Sequence[Listing]) -> set[str]:
    """What changes nothing, so that waiting for it means nothing: reads, and groups of those."""
    groups = {listing.name: set(listing.controls) for listing in listings if listing.op == "NoOp"}
    waiting: dict[str, list[str]] = {}
    for group, members in groups.items():
        for member in members:
            waiting.setdefault(member, []).append(group)
    idle = [listing.name for listing in listings if listing.op == "ReadVariableOp"]
    idle += [group for group, members in groups.items() if not members]
    for name in idle:
        for group in waiting.get(name, ()):
            groups[group].remove(name)
            if not groups[group]:
                idle.append(group)
    return set(idle)
