"""A .meta graph as something to ask questions of. No operation in it is ever run."""

import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from torchcorn.errors import InputError
from torchcorn.tf_files.contents import first_bytes
from torchcorn.tf_files.messages import dimensions, message_class
from torchcorn.tf_files.tensors import DTYPES

MAX_GRAPH_BYTES = 2**31  # Protobuf's own limit.
ADDS, DIVIDES = ("Add", "AddV2"), ("RealDiv", "Div")
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_ALIASES = ("Identity", "ReadVariableOp", "Switch", "RefSwitch", "Snapshot", "CheckNumerics", "EnsureShape")
_GRADIENT_SCOPE = re.compile(r"(?:^|/)gradients(?:_\d+)?/(?:(.*)_grad(?:_\d+)?/)?")
_ARITHMETIC: dict[str, Callable[..., float]] = {
    **dict.fromkeys(ADDS, operator.add),
    **dict.fromkeys(DIVIDES, operator.truediv),
    **dict.fromkeys(("Inv", "Reciprocal"), lambda value: 1 / value),
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Cast": float,
}
_MAX_CONSTANT_DEPTH = 8


@dataclass(eq=False)
class Node:
    name: str
    op: str
    attributes: dict[str, Any] = field(default_factory=dict, repr=False)
    inputs: list["Node"] = field(default_factory=list, repr=False)  # With reads and identities skipped.
    ports: list[int] = field(default_factory=list, repr=False)  # Which output of each input.
    users: list["Node"] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        return f"{self.op} ({self.name})"

    def input(self, index: int) -> "Node":
        return self.inputs[index] if index < len(self.inputs) else NOTHING

    def attribute(self, name: str) -> Any:
        """The attribute, or an empty one whose fields are all zero."""
        return self.attributes[name] if name in self.attributes else message_class("Value")()

    @property
    def is_variable(self) -> bool:
        return self.op in _VARIABLES

    @property
    def is_gradient(self) -> bool:
        return _GRADIENT_SCOPE.search(self.name) is not None

    def shape(self, port: int = 0) -> tuple[int, ...] | None:
        """An output's shape as the Saver recorded it, with -1 for an open size."""
        shapes = self.attribute("_output_shapes").list.shape
        if port < len(shapes):
            return None if shapes[port].unknown_rank else dimensions(shapes[port])
        return dimensions(self.attribute("shape").shape) or None


NOTHING = Node("", "nothing")


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    by_name: dict[str, Node]  # A read or an identity gives the node behind it.
    differentiated: frozenset[Node]  # Those that an optimizer's gradients flow through.


def read_graph(path: Path) -> Graph:
    if path.stat().st_size >= MAX_GRAPH_BYTES:
        raise InputError(f"{path} is over 2 GiB, too large for a graph.")
    first_bytes(path)
    damaged = InputError(f"{path} is damaged or cut short. Copy it again, or describe the network with --recipe.")
    try:
        stored = message_class("MetaGraph").FromString(path.read_bytes()).graph.node
    except DecodeError as error:
        raise damaged from error
    nodes = {node.name: Node(node.name, node.op, {item.key: item.value for item in node.attr}) for node in stored}
    wires = {node.name: [_wire(text) for text in node.input if not text.startswith("^")] for node in stored}
    if not nodes or any(name not in nodes for inputs in wires.values() for name, _ in inputs):
        raise damaged
    aliases = {name: wires[name][0] for name, node in nodes.items() if node.op in _ALIASES and wires[name]}
    behind = {name: (name, 0) for name in nodes if name not in aliases}
    for name in aliases:
        chain = [name]
        while chain[-1] not in behind:
            chain.append(aliases[chain[-1]][0])
            if len(chain) > len(nodes):
                raise damaged
        end = chain.pop()
        behind |= dict.fromkeys(chain, behind[end] if end in aliases or not chain else aliases[chain[-1]])
    operations = tuple(node for name, node in nodes.items() if name not in aliases)
    for node in operations:
        for name, port in (behind[name] if name in aliases else (name, port) for name, port in wires[node.name]):
            node.inputs.append(nodes[name])
            node.ports.append(port)
            nodes[name].users.append(node)
    scopes = {match[1] for name in nodes if (match := _GRADIENT_SCOPE.search(name))}
    by_name = {name: nodes[source] for name, (source, _) in behind.items()}
    return Graph(operations, by_name, frozenset(node for node in operations if node.name in scopes))


def upstream(starts: Iterable[Node]) -> set[Node]:
    return _reach(starts, lambda node: node.inputs)


def downstream(starts: Iterable[Node]) -> set[Node]:
    """These nodes and all that use them, short of the gradients."""
    return _reach(starts, lambda node: [user for user in node.users if not user.is_gradient])


def values_of(node: Node) -> np.ndarray:
    """A constant's numbers as they are stored: one may stand for a whole tensor of equal ones."""
    tensor = node.attribute("value").tensor
    dtype = DTYPES.get(tensor.dtype)
    if node.op != "Const" or dtype is None or dtype == np.float16 or len(tensor.content) % dtype.itemsize:
        return np.empty(0)
    if tensor.content:
        return np.frombuffer(tensor.content, dtype)
    return np.array([*tensor.floats, *tensor.doubles, *tensor.ints, *tensor.longs] or [0]).astype(dtype)


def constant(node: Node, depth: int = _MAX_CONSTANT_DEPTH) -> float | None:
    """The one finite number that a node holds, if constants alone decide it."""
    if node.op == "Const":
        values = values_of(node)
        # By way of text, float32's 0.1 becomes the 0.1 that the author typed.
        value = float(str(values[0])) if len(values) and (values == values[0]).all() else math.nan
    elif node.op == "Fill" and depth:
        return constant(node.input(1), depth - 1)
    elif node.op in _ARITHMETIC and depth and len(node.inputs) <= 2:
        try:
            value = _ARITHMETIC[node.op](*(constant(source, depth - 1) for source in node.inputs))
        except (TypeError, ZeroDivisionError):  # An operand is None or 0.
            return None
    else:
        return None
    return tidy(value) if math.isfinite(value) else None


def tidy(value: float, digits: int = 12) -> float:
    return float(f"{value:.{digits}g}")


def operands(node: Node, ops: str | tuple[str, ...], wanted: Callable[[Node], bool]) -> tuple[Node, Node]:
    """Of a two-input node of this kind, the input that is `wanted` and the other. Else NOTHING twice."""
    if node.op in ((ops,) if isinstance(ops, str) else ops) and len(node.inputs) == 2:
        for first, second in (node.inputs, node.inputs[::-1]):
            if wanted(first):
                return first, second
    return NOTHING, NOTHING


def scaled(node: Node) -> tuple[Node, float] | None:
    """The input and the factor, if the node multiplies or divides by a constant."""
    if node.op in DIVIDES and (divisor := constant(node.input(1))):
        return node.input(0), 1 / divisor
    factor, other = operands(node, "Mul", lambda source: constant(source) is not None)
    return None if (value := constant(factor)) is None else (other, value)


def _wire(text: str) -> tuple[str, int]:
    name, _, port = text.partition(":")
    return name, int(port) if re.fullmatch(r"[0-9]{1,6}", port) else 0


def _reach(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found
