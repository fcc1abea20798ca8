"""What a tensor that depends on the image stands for: a layer's output, or arithmetic that is not yet layers."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from torchcorn.importing.lowering.values import CannotCarry, Numbers, StoredWeight
from torchcorn.recipe.layer_rules import Shape
from torchcorn.tf_files.nodes import Node, Wire

FILTERS = ("conv", "depthwise_conv", "dense")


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


def common_images(flows: list[Flow], node: Node) -> Images | None:
    known = [flow.images for flow in flows if flow.images]
    if len(sources := sorted({images.source for images in known})) > 1:
        raise CannotCarry(node, f"it joins {' and '.join(sources)}, but a model here takes one image")
    return max(known, key=lambda images: (not images.is_open, images.count), default=None)
