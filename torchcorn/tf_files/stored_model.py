"""What every form of model becomes once it is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torchcorn.tf_files.nodes import Graph, Wire
from torchcorn.tf_files.restoring import Keys
from torchcorn.tf_files.saver import step_in_name
from torchcorn.tf_files.tensors import Tensors

Form = Literal["checkpoint", "frozen graph", "SavedModel", "Keras file"]


@dataclass(frozen=True)
class StoredModel:
    path: Path  # A checkpoint's prefix, a SavedModel's folder, or the file.
    form: Form
    graph: Graph | None  # None for a checkpoint without its .meta file.
    tensors: Tensors = field(default_factory=dict, repr=False)  # By variable node, or else by the checkpoint's key.
    outputs: tuple[Wire, ...] = ()  # As a signature or a Keras model states them.
    compiled: Mapping[str, Any] | None = None  # What Keras's `compile` was given, as Keras wrote it.
    frozen: frozenset[str] = frozenset()  # Variables that Keras does not train.
    notes: tuple[str, ...] = ()  # What the file says of training or precision that the graph does not hold.
    keys: Keys = field(default_factory=dict, repr=False)
    graph_file: Path | None = None  # Where the graph is, and in which message. Neither is set for a Keras file.
    message: Literal["Graph", "MetaGraph", "SavedModel"] | None = None
    meta_graph: int = 0  # Which of a SavedModel's.
    added_call: tuple[str, list[str]] | None = None  # With no signature: the function, and the nodes passed to it.

    @property
    def step(self) -> int | None:
        """The number in a checkpoint's name."""
        return step_in_name(self.path) if self.form == "checkpoint" else None
