"""What a tensor of the graph stands for: numbers that are known now, or something that flows from the image."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from torchcorn.errors import InputError
from torchcorn.recipe.layer_rules import Shape
from torchcorn.tf_files.nodes import NOTHING, Node, Wire

# An open batch is followed as this many images. What would differ for the other count depends on the batch.
OPEN_BATCH, OTHER_BATCH = 7, 11
FED_NUMBER = 0.618034  # Stands in for a fed number, such as a keep probability. No author types it.

# What known numbers depend on: a float variable, the size of an open batch, a fed number, or a random draw.
Mark = Literal["variable", "batch", "fed", "drawn"]
# What a damaged or hand-edited node makes of code that trusts its attributes and operands.
MISFITS = (ArithmeticError, AssertionError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
MAX_ELEMENTS = 2**28  # In any one tensor.
_REARRANGEMENTS = ("Reshape", "Squeeze", "ExpandDims", "Transpose", "Cast", "StopGradient")


class CannotCarry(InputError):
    """The graph holds something that a recipe cannot express."""

    def __init__(self, node: Node, reason: str = "torchcorn has no such operation") -> None:
        super().__init__(f"Cannot carry over {node}: {reason}.")
        self.node, self.reason = node, reason


@dataclass(eq=False)
class Numbers:
    """Numbers that do not depend on the image, and how they were computed."""

    array: np.ndarray
    node: Node = NOTHING
    marks: frozenset[Mark] = frozenset()
    operands: tuple["Numbers", ...] = ()
    compute: Callable[..., np.ndarray] | None = None
    other: np.ndarray | None = None  # Of a shape: what it would be for OTHER_BATCH images.

    @property
    def shape(self) -> Shape:
        return self.array.shape

    def recomputed(self, leaves: Mapping["Numbers", np.ndarray]) -> np.ndarray:
        """With other values for some of the numbers that it starts from."""
        done = dict(leaves)

        def value(known: Numbers) -> np.ndarray:
            if known not in done:
                done[known] = known.compute(*map(value, known.operands)) if known.compute else known.array
            return done[known]

        return value(self)

    def leaves(self) -> Iterator["Numbers"]:
        pending, seen = [self], {self}
        while pending:
            known = pending.pop()
            if not known.operands:
                yield known
            pending += [operand for operand in dict.fromkeys(known.operands) if operand not in seen]
            seen.update(known.operands)

    def for_other_batch(self) -> np.ndarray:
        if "batch" not in self.marks:
            return self.array
        return self.recomputed({leaf: leaf.other for leaf in self.leaves() if leaf.other is not None})

    def stored(self) -> "Numbers | None":
        """The variable or constant that this only rearranges."""
        known = self
        while known.operands and known.node.op in _REARRANGEMENTS:
            known = known.operands[0]
        return None if known.operands else known

    def then(self, compute: Callable[[np.ndarray], np.ndarray]) -> "Numbers":
        return Numbers(compute(self.array), Node(self.node.name, "computed"), self.marks, (self,), compute)


@dataclass(frozen=True)
class StoredWeight:
    """One of a layer's variables. `arrange` only moves numbers, so it also serves for averages and optimizer slots."""

    known: Numbers
    arrange: Callable[[np.ndarray], np.ndarray] = np.asarray

    @property
    def array(self) -> np.ndarray:
        return self.arrange(self.known.array)

    @property
    def source(self) -> Node:
        return (self.known.stored() or self.known).node

    @property
    def name(self) -> str:
        """A partitioned variable goes by the name that its parts share."""
        is_joined = self.source.op.startswith("Concat")
        parts = {leaf.node.name.rpartition("/part_")[0] for leaf in self.known.leaves() if leaf.node.is_variable}
        return parts.pop() if is_joined and len(parts) == 1 and all(parts) else self.source.name

    def laid_out(self, companion: np.ndarray) -> np.ndarray | None:
        """An array that is stored like this weight's variable, in the weight's own layout."""
        stored = self.known.stored()
        if stored is None or stored.shape != companion.shape:
            return None
        return self.arrange(self.known.recomputed({stored: companion}))


class BatchMoments(NamedTuple):
    """The tensors that hold a batch's own mean and variance."""

    means: tuple[Wire, ...]
    variances: tuple[Wire, ...]


@dataclass(eq=False)
class Made:
    """A layer of the recipe. Its shape is (height, width, channels), or (units,) once flat."""

    kind: str
    inputs: tuple["Made", ...]
    shape: Shape
    node: Node
    settings: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, StoredWeight] = field(default_factory=dict)
    tensor: tuple[Wire, bool] | None = None  # The graph's tensor that it equals, and whether that has channels first.
    statistics: BatchMoments | None = None  # Of a batch norm that the graph runs in training mode.
    trained_on: BatchMoments | None = None  # Of one that a switch puts into training mode.
    bypass: tuple[Wire, Wire] | None = None  # Of a dropout: its output and its input.
    note: str = ""  # How training here differs.


def in_order(end: Made) -> list[Made]:
    """Every layer that leads to this one, each after its inputs."""
    done: dict[Made, None] = {}
    pending = [end]
    while pending:
        if missing := [source for source in pending[-1].inputs if source not in done]:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


@dataclass(frozen=True)
class Images:
    """Which images a tensor holds. With a count of 1 every axis belongs to that image; else the first is the batch."""

    source: str
    count: int = 1
    is_open: bool = False


@dataclass(eq=False, kw_only=True)
class Flow:
    """A tensor that depends on the image. `shape` is TensorFlow's, for a batch of one."""

    shape: Shape
    images: Images | None  # None for noise.
    is_learned: bool = False  # Whether a weight has touched it.
    channels_first: bool = False
    is_pooled: bool = False  # It has no batch axis, as it sums over the images.
    wire: Wire | None = None
    note: str = ""  # What the operation that gave it does only in training.

    @property
    def count(self) -> int:
        return self.images.count if self.images else 1

    def full_shape(self, count: int | None = None) -> Shape:
        return (self.shape[0] * (count or self.count), *self.shape[1:]) if self.shape else ()


@dataclass(eq=False, kw_only=True)
class Held(Flow):
    """A layer's output, as it is or rearranged. `view` has the layer's position for each element of the tensor."""

    made: Made
    view: np.ndarray | None = None  # None: all of them, in their order.

    def positions(self) -> np.ndarray:
        return np.arange(math.prod(self.shape), dtype=np.int32).reshape(self.shape) if self.view is None else self.view


@dataclass(eq=False, kw_only=True)
class Formula(Flow):
    """Arithmetic that is not yet layers, as it may turn out to be part of a batch norm or a dropout."""

    node: Node
    op: str
    operands: tuple["Value", ...]
    axes: tuple[int, ...] = ()  # Of a reduction.
    depth: int = 1
    settled: Held | None = None


Value = Numbers | Flow


def typed(value: Any) -> float:
    """By way of text, float32's 0.1 becomes the 0.1 that the author typed."""
    return float(str(np.float32(value)))


def tidy(value: float, digits: int = 7) -> float:
    return float(f"{value:.{digits}g}")


def fixed(value: Value, node: Node) -> Numbers:
    """An operand that must be the same numbers whenever the model runs."""
    if not isinstance(value, Numbers):
        raise CannotCarry(node, "it takes numbers from the image where torchcorn needs constants or weights")
    if "fed" in value.marks:
        fed = next(leaf.node.name for leaf in value.leaves() if "fed" in leaf.marks)
        raise CannotCarry(node, f"it depends on {fed}, which is fed, and the files do not say with what")
    if "drawn" in value.marks:
        raise CannotCarry(node, "it depends on a random number")
    if not np.array_equal(value.array, value.for_other_batch(), equal_nan=value.array.dtype.kind == "f"):
        raise CannotCarry(node, "it depends on the size of the batch")
    return value


def whole_numbers(value: Value, node: Node) -> list[int]:
    return [int(number) for number in fixed(value, node).array.ravel()]


def is_uniform(array: np.ndarray) -> bool:
    return array.size > 0 and bool((array == array.flat[0]).all())


def common_images(flows: list[Flow], node: Node) -> Images | None:
    known = [flow.images for flow in flows if flow.images]
    if len(sources := sorted({images.source for images in known})) > 1:
        raise CannotCarry(node, f"it joins {' and '.join(sources)}, but a model here takes one image")
    return max(known, key=lambda images: (not images.is_open, images.count), default=None)
