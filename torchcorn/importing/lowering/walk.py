"""Following a graph from a tensor back to the image, with each of its switches set one way."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from torchcorn.errors import InputError
from torchcorn.importing.lowering.arranging import arranged, held, label
from torchcorn.importing.lowering.flows import Flow, Formula, Held, Made, Value
from torchcorn.importing.lowering.formula_layers import settle
from torchcorn.importing.lowering.formula_ops import FORMULA_OPS
from torchcorn.importing.lowering.inlets import (
    PLACEHOLDERS,
    Inlet,
    OpenShape,
    ShapeFound,
    inlet_at,
    is_source,
    look_for_shape,
)
from torchcorn.importing.lowering.layer_ops import LAYER_OPS, as_layer_norm
from torchcorn.importing.lowering.numpy_ops import FOLDS, fold, operation
from torchcorn.importing.lowering.pipelines import behind, is_delivery
from torchcorn.importing.lowering.values import (
    FED_NUMBER,
    MISFITS,
    OPEN_BATCH,
    OTHER_BATCH,
    CannotCarry,
    Numbers,
    fixed,
)
from torchcorn.importing.lowering.view_ops import REARRANGING_OPS, VIEW_OPS
from torchcorn.recipe.layer_rules import Shape
from torchcorn.tf_files.nodes import Graph, Node, Wire

OPS: dict[str, Callable[..., Value]] = FORMULA_OPS | VIEW_OPS | LAYER_OPS
_MOST_ATTEMPTS = 5
_CONTROL = ("Identity", "Switch", "Merge", "PlaceholderWithDefault")
_CODE = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_DRAWS = ("RandomUniform", "RandomUniformInt", "SampleDistortedBoundingBox", "SampleDistortedBoundingBoxV2")


class _Needs(Exception):
    def __init__(self, wire: Wire) -> None:
        self.wire = wire


@dataclass
class Walk:
    """The value of any tensor, worked out when it is asked for. One in a branch that is not taken is None."""

    graph: Graph
    tensors: Mapping[str, np.ndarray]
    is_flipped: bool = False  # Whether each switch is set against its default, or to true if it has none.
    start: Wire | None = None  # Where the image enters, if that is not for the graph to say.
    given_shape: Shape | None = None
    shown_shape: Shape | None = None
    held_back: frozenset[Node] = frozenset()  # Switch nodes that go against their test.
    values: dict[Wire, Value | None] = field(default_factory=dict)
    switches: dict[Wire, bool] = field(default_factory=dict)
    inlet: Inlet | None = None  # The latest.
    delivery: tuple[Wire, Held] | None = None  # Where the last pipeline hands the image over.
    notes: dict[str, None] = field(default_factory=dict)  # A set that keeps its order.
    _behind: dict[Wire, Wire | None] = field(default_factory=dict)

    def flipped(self, shown_shape: Shape | None, held_back: frozenset[Node] = frozenset()) -> "Walk":
        walk = replace(self, is_flipped=True, held_back=held_back)
        walk._restart(shown_shape)
        return walk

    def _restart(self, shown_shape: Shape | None) -> None:
        self.shown_shape, self.inlet, self.delivery = shown_shape, None, None
        self.values, self.switches, self.notes = {}, {}, {}

    def outputs(self, wires: Sequence[Wire]) -> list[Value | None]:
        """Starts again each time that the graph shows more of the image's shape."""
        notes: dict[str, None] = {}
        for _ in range(_MOST_ATTEMPTS):
            try:
                values = [self.value(wire) for wire in wires]
            except ShapeFound as found:
                self._restart(found.sizes)
                notes |= {found.note: None} if found.note else {}
                continue
            if self.inlet and self.inlet.wanted and not self.given_shape:
                break
            self.notes |= notes
            return values
        raise OpenShape

    def value(self, wanted: Wire) -> Value | None:
        pending = {wanted: None}  # In place of recursion, as graphs are deeper than Python's stack.
        while pending:
            wire = next(reversed(pending))
            try:
                if wire not in self.values:
                    self.values[wire] = self._named(self._compute(wire), wire)
                del pending[wire]
            except _Needs as needs:
                if needs.wire in pending:
                    raise CannotCarry(wire.node, "it is part of a loop") from None
                pending[needs.wire] = None
            except InputError:
                raise
            except MISFITS as error:
                raise CannotCarry(wire.node, f"its inputs or attributes do not fit it ({error})") from error
        return self.values[wanted]

    def _need(self, wire: Wire) -> Value | None:
        if wire not in self.values:
            raise _Needs(wire)
        return self.values[wire]

    def _named(self, value: Value | None, wire: Wire) -> Value | None:
        if isinstance(value, Flow):
            self.notes |= {value.note: None} if value.note else {}
            if value.wire is None:
                value.wire = wire
                return label(value, value) if isinstance(value, Held) else value
        return value

    def _compute(self, wire: Wire) -> Value | None:
        node, op = wire.node, operation(wire.node)
        if wire == self.start:
            return self._image(wire)
        if node.obstacle or op in _CODE:
            raise CannotCarry(node, f"it {node.obstacle or 'is Python code, which is never run'}")
        if any(self._is_dead(each) for each in node.controls if _is_branch(each.node)):
            return None
        if is_source(node):
            is_dead = any(self._is_dead(each) for each in node.inputs if each.node.op == "Switch")
            return None if is_dead else self._image(wire)
        if wire not in self._behind:
            self._behind[wire] = behind(wire, self.graph) or as_layer_norm(node)
        if earlier := self._behind[wire]:
            return self._delivered(wire, earlier)
        if op == "Const" or node.is_variable or op.startswith("Placeholder"):
            return self._leaf(wire)
        if op in ("Switch", "Merge", "Alike", "Select") and (chosen := self._chosen(wire)) is not NotImplemented:
            return chosen
        if not is_known_operation(node):
            if any(self._is_dead(each) for each in node.inputs[:1]):
                return None
            raise CannotCarry(node)
        # The seeds of a draw do not matter here.
        inputs = node.inputs[:1] if op == "RandomUniform" else node.inputs
        operands = []
        for source in inputs:
            if (operand := self._need(source)) is None:
                return None
            operands.append(operand)
        return self._apply(wire, op, operands)

    def _is_dead(self, wire: Wire) -> bool:
        """Whether a tensor lies in a branch that is not taken. A Switch can say so without its data."""
        node = wire.node
        if node.op == "Identity" and _is_branch(node):
            return self._is_dead(node.inputs[0])
        if operation(node) != "Switch":
            return self._need(wire) is None
        test = self._test(node.inputs[1], node)
        return test is None or (test != wire.port) != (node in self.held_back)

    def _test(self, wire: Wire, user: Node) -> bool | None:
        if (test := self._need(wire)) is None:
            return None
        if isinstance(test, Numbers) and "drawn" in test.marks:
            self.notes[f"the augmentation that {wire.node} chooses at random: add its like under [augment]"] = None
            return bool(test.array)
        if not isinstance(test, Numbers):
            raise CannotCarry(user, "it takes another path for some images than for others")
        if wire.node.op == "Const" and wire not in self.switches:  # A graph's own `is_training = tf.constant(...)`.
            self.switches[wire] = bool(test.array) != self.is_flipped
        return self.switches[wire] if wire.node.op == "Const" else bool(fixed(test, user).array)

    def _chosen(self, wire: Wire) -> Value | None:
        node, op = wire.node, operation(wire.node)
        if op == "Switch":
            data = None if self._is_dead(wire) else self._need(node.inputs[0])
            is_learned = isinstance(data, Flow) and data.is_learned
            if is_learned and "drawn" in getattr(self._need(node.inputs[1]), "marks", ()):
                raise CannotCarry(node, "it chooses among layers at random")
            return data
        if op == "Select":
            test = self._need(node.inputs[0])
            if not isinstance(test, Numbers) or test.array.ndim:
                return NotImplemented
            taken = self._need(node.inputs[1 if fixed(test, node).array else 2])
            return taken if taken is None or taken.shape or not (node.shape() or ()) else NotImplemented
        live = [value for value in map(self._need, node.inputs) if value is not None]
        if op == "Alike":
            return _alike(node, live)
        if len(live) > 1 or wire.port:
            raise CannotCarry(node, "it is part of a loop")
        return live[0] if live else None

    def _leaf(self, wire: Wire) -> Value | None:
        node = wire.node
        dtype = node.attributes.get("dtype", "float32")
        if node.op == "Const":
            if node.attributes.get("value") is None:
                raise CannotCarry(node, f"its values are of the type {dtype}")
            return Numbers(node.attributes["value"], node)
        is_scalar = node.shape() in (None, (), (1,))
        if node.op == "PlaceholderWithDefault":
            default = self._need(node.inputs[0])
            if not isinstance(default, Numbers) or default.array.size != 1:
                return default
            if dtype != "bool":
                return Numbers(default.array, node)
            return self._switch(wire, bool(default.array), dtype)
        is_counted = is_scalar and node.op in PLACEHOLDERS and dtype in ("uint8", "int32", "int64")
        is_tested = any(
            each.op in ("Equal", "NotEqual") or each.attributes.get("DstT") == "bool" for each in node.users
        )
        if (is_scalar and dtype == "bool") or (is_counted and is_tested):
            return self._switch(wire, False, dtype)
        if is_counted:  # Only the size of the batch is of no consequence, so any other use is refused.
            return Numbers(np.array(OPEN_BATCH), node, frozenset(["batch"]), other=np.array(OTHER_BATCH))
        if node.op in PLACEHOLDERS:
            fed = Numbers(np.array(FED_NUMBER, np.float32), node, frozenset(["fed"]))
            return fed if is_scalar else self._image(wire)
        if (array := self.tensors.get(node.name)) is None:
            raise InputError(f"The graph uses the variable {node.name}, but the checkpoint does not hold it.")
        return Numbers(array, node, frozenset(["variable"] if array.dtype.kind == "f" else []))

    def _switch(self, wire: Wire, default: bool, dtype: str) -> Numbers:
        return Numbers(np.array(self.switches.setdefault(wire, default != self.is_flipped), dtype), wire.node)

    def _image(self, wire: Wire) -> Held:
        self.inlet = inlet_at(wire, self.given_shape, self.shown_shape)
        return self.inlet.flow()

    def _delivered(self, wire: Wire, earlier: Wire) -> Value | None:
        value = self._need(earlier)
        if isinstance(value, Flow) and is_delivery(wire.node):
            look_for_shape(self.inlet, wire, [value], bool(self.given_shape))
            value = replace(_laid_out(settle(value), wire.node), wire=wire)
            self.delivery = wire, value
        return value

    def _apply(self, wire: Wire, op: str, operands: list[Value]) -> Value:
        node = wire.node
        if op == "Identity":
            return operands[0]
        if op in _DRAWS:
            return _draw(wire, operands)
        if len(known := [operand for operand in operands if isinstance(operand, Numbers)]) == len(operands):
            return fold(node, wire.port, known)
        look_for_shape(self.inlet, wire, operands, bool(self.given_shape))
        if op in REARRANGING_OPS:
            return REARRANGING_OPS[op](node, wire.port, *operands)
        if op not in OPS or wire.port:
            raise CannotCarry(node, f"its output {wire.port} is used" if wire.port else "torchcorn has no such layer")
        return OPS[op](node, *operands)


def _is_branch(node: Node) -> bool:
    return (node.input(0) if node.op == "Identity" else node).op == "Switch"


def is_known_operation(node: Node) -> bool:
    return any(operation(node) in known for known in (OPS, FOLDS, _DRAWS, _CONTROL))


def _laid_out(flow: Held, node: Node) -> Held:
    """What a pipeline hands over is a layer's whole output, or the image as it came, so that it can be fed."""
    came = flow.made.settings["inlet"].flow().positions() if flow.made.kind == "input" else None
    if flow.view is None or (came is not None and np.array_equal(came.ravel(), flow.view.ravel())):
        return flow
    return held(arranged(flow, node, flow.channels_first), flow, flow.channels_first)


def _draw(wire: Wire, operands: list[Value]) -> Value:
    """Noise for a dropout; or else an augmentation's draw, for which the mildest stands in."""
    node = wire.node
    assert isinstance(operands[0], Numbers)
    sizes = operands[0].array.tolist()
    if node.op.startswith("SampleDistortedBoundingBox"):
        mildest = np.array([[0, 0, 0], [*sizes[:2], -1], [[[0, 0, 1, 1]]]][wire.port])
    elif operation(node) == "RandomUniformInt":
        low, high = (fixed(operand, node).array for operand in operands[-2:])
        mildest = np.broadcast_to(np.clip(0, low, high - 1), sizes)
    elif len(sizes) <= 1:
        mildest = np.broadcast_to(np.float32(0.5), sizes)
    else:
        return Formula(node=node, op="RandomUniform", operands=(), shape=(1, *sizes[1:]), images=None)
    return Numbers(mildest, node, frozenset(["drawn"]))


def _alike(node: Node, values: list[Value]) -> Value:
    """Several threads or datasets feed one queue or iterator. Apart from augmentation, they must do the same."""

    def steps(made: Made) -> object:
        settings = {key: value for key, value in made.settings.items() if key != "inlet"}
        weights = [weight.array.tobytes() for weight in made.weights.values()]
        return made.kind, made.shape, settings, weights, [*map(steps, made.inputs)]

    flows = [settle(value) for value in values if isinstance(value, Flow)]
    first = flows[0]
    for flow in flows[1:]:
        if steps(flow.made) != steps(first.made) or not np.array_equal(flow.positions(), first.positions()):
            raise CannotCarry(node, "the pipelines that feed it prepare their images in different ways")
    return first
