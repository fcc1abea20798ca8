"""Questions to the part of a graph that trains: what a tensor is when others are given."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from torchcorn.errors import InputError
from torchcorn.importing.lowering.flows import Value
from torchcorn.importing.lowering.inlets import ShapeFound
from torchcorn.importing.lowering.values import MISFITS, Numbers, is_uniform
from torchcorn.importing.lowering.walk import Walk
from torchcorn.tf_files.nodes import NOTHING, Graph, Node, Wire, reach, upstream
from torchcorn.tf_files.tensors import typed

_GRADIENT_SCOPE = re.compile(r"(?:^|/)(?:gradients(?:_\d+)?|gradient_tape)/(?:(.*)_grad(?:_\d+)?/)?")
PASSING = ("Identity", "Switch", "RefSwitch")


@dataclass(frozen=True)
class Probe:
    graph: Graph
    tensors: Mapping[str, np.ndarray]
    switches: Mapping[Wire, bool] = field(default_factory=dict)  # As they stand in training.

    def array(self, wire: Wire, given: Mapping[Wire, ArrayLike] | None = None) -> np.ndarray | None:
        """None where it takes anything else that is fed or drawn, or an operation that is not followed here."""
        values: dict[Wire, Value | None] = {each: Numbers(np.asarray(array)) for each, array in (given or {}).items()}
        try:
            found = Walk(self.graph, self.tensors, values=values, switches=dict(self.switches)).value(wire)
        except (InputError, ShapeFound):
            return None
        return found.array if isinstance(found, Numbers) and found.marks <= {"variable"} else None

    def number(self, wire: Wire, given: Mapping[Wire, ArrayLike] | None = None) -> float | None:
        """The one finite number that a tensor is filled with."""
        array = self.array(wire, given)
        if array is None or array.dtype.kind not in "fiu" or not is_uniform(array) or not np.isfinite(array.flat[0]):
            return None
        return typed(array.flat[0]) if array.dtype == np.float32 else float(array.flat[0])

    def initial_values(self, variable: Node) -> tuple[float | None, float | None]:
        """The deviation of the truncated normal that a variable starts from, and the constant. One at most is known."""
        assign = next((user for user in variable.users if user.name == f"{variable.name}/Assign"), NOTHING)
        if len(assign.inputs) != 2 or not variable.is_variable:
            return None, None
        start = assign.inputs[1]
        draws = [Wire(node) for node in upstream([start.node]) if node.op == "TruncatedNormal"]
        if len(draws) != 1:
            return None, self.number(start)
        middle, deviation = (self.number(start, {draws[0]: np.float32(value)}) for value in (0, 1))
        return deviation if middle == 0 and deviation and deviation > 0 else None, None


@contextmanager
def trusting_the_graph() -> Iterator[None]:
    """Within this, nodes are taken to have the inputs and attributes of their operations."""
    try:
        yield
    except InputError:
        raise
    except MISFITS as error:
        raise InputError(f"The graph is damaged: a node's inputs or attributes do not fit it ({error!r}).") from error


def is_gradient(node: Node) -> bool:
    return _GRADIENT_SCOPE.search(node.name) is not None


def differentiated_name(node: Node) -> str | None:
    """The node whose gradient this one helps to compute."""
    return match[1] if (match := _GRADIENT_SCOPE.search(node.name)) else None


def forward(starts: Iterable[Node]) -> set[Node]:
    """These nodes and all that use them, short of the gradients."""
    return reach(starts, lambda node: [user for user in node.users if not is_gradient(user)])


def passed(wire: Wire) -> Wire:
    """The tensor behind identities and switches."""
    seen = set()
    while wire.node.op in PASSING and wire.node.inputs and wire not in seen:
        seen.add(wire)
        wire = wire.node.inputs[0]
    return wire


def readers_of(variable: Node) -> list[Node]:
    passing = reach(
        [variable], lambda node: [user for user in node.users if user.op in PASSING and user.input(0) is node]
    )
    return sorted({user for node in passing for user in node.users} - passing, key=lambda node: node.name)


def writers_of(variable: Node, *kinds: str) -> list[Node]:
    users = (user for user in readers_of(variable) if user.op.removeprefix("Resource").startswith(kinds))
    return [user for user in users if passed(user.inputs[0]).node is variable]
