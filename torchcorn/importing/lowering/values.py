"""A graph's numbers that are known without an image: constants, weights, sizes, and what is computed from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from torchcorn.errors import InputError
from torchcorn.recipe.layer_rules import Shape
from torchcorn.tf_files.nodes import NOTHING, Node, reach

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

    def leaves(self) -> list["Numbers"]:
        found = reach([self], lambda known: known.operands)
        return sorted((known for known in found if not known.operands), key=lambda known: known.node.name)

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


def compact(rows: int, columns: int) -> int | tuple[int, int]:
    return rows if rows == columns else (rows, columns)


def tidy(value: float, digits: int = 7) -> float:
    return float(f"{value:.{digits}g}")


def fixed(value: object, node: Node) -> Numbers:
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


def whole_numbers(value: object, node: Node) -> list[int]:
    return [int(number) for number in fixed(value, node).array.ravel()]


def is_uniform(array: np.ndarray) -> bool:
    return array.size > 0 and bool((array == array.flat[0]).all())
