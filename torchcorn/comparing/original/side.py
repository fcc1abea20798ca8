"""The model that a run was imported from, as it runs in TensorFlow's process."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchcorn.comparing.checks import difference
from torchcorn.comparing.child import Child
from torchcorn.errors import InputError
from torchcorn.runs.origin import Origin
from torchcorn.tf_files.contents import is_text
from torchcorn.tf_files.keras.harmless import write_harmless_copy
from torchcorn.tf_files.keras.translation import PLACE, Place
from torchcorn.tf_files.nodes import Graph, Node, Wire, upstream
from torchcorn.tf_files.saved_model import VARIABLES
from torchcorn.tf_files.single_file import table_files
from torchcorn.tf_files.stored_model import StoredModel


@dataclass(frozen=True)
class OriginalSide:
    child: Child
    origin: Origin

    def tensors(self, fed: np.ndarray, wanted: Sequence[str]) -> dict[str, np.ndarray]:
        """Those of the wanted tensors that it can give. `fed` is (images, height, width, channels)."""
        feed = self.origin.feed
        images = feed.laid_out(fed)
        images = images[0] if feed.batch_size == 1 else images.reshape(-1, *feed.shape[1:])
        found = dict(self.child.ask("run", images=images, wanted=list(wanted))["tensors"])
        if missing := [name for name in self.origin.outputs if name not in found]:
            raise InputError(f"TensorFlow cannot give {missing[0]}, where the import ends, on its own.")
        return found

    def outputs(self, found: Mapping[str, np.ndarray], count: int) -> np.ndarray:
        return np.concatenate([found[name].reshape(count, -1) for name in self.origin.outputs], 1, dtype=np.float64)

    def gap(self, ours: np.ndarray, theirs: np.ndarray) -> float:
        """Between the run's outputs and the original's, where both have been through the same last function."""
        ending, scores = self.origin.ending, torch.from_numpy(ours)
        if ending == "sigmoid":
            return difference(ours, self.as_ours(theirs))
        scores = scores[:, 1:] - scores[:, :1] if "pair" in ending else scores
        scores = scores.sigmoid() if "logit" in ending else scores.softmax(1) if ending == "softmax" else scores
        return difference(scores.numpy(), theirs)

    def as_ours(self, theirs: np.ndarray) -> np.ndarray:
        """The original's outputs in the form of the run's, to be scored alike."""
        ending, scores = self.origin.ending, torch.from_numpy(theirs)
        undo = {"sigmoid": torch.sigmoid, "logit": torch.logit, "logit pair": torch.logit, "softmax": torch.log}
        scores = undo[ending](scores).clamp(-1e30, 1e30) if ending in undo else scores
        return np.pad(scores.numpy(), [(0, 0), (int("pair" in ending), 0)])


def open_original(child: Child, model: StoredModel, origin: Origin, wanted: list[str], scratch: Path) -> dict[str, Any]:
    """Have TensorFlow's process load what leads from the import's input to these tensors. It names its precision."""
    if model.graph is None:
        raise InputError(f"{model.path} has no .meta file, so TensorFlow has no graph to run.")
    wires = {name: _find(model.graph, name, model.path) for name in (origin.feed.tensor, *wanted)}
    if model.graph_file is None:
        return child.ask("open_keras", **_keras_plan(model, model.graph, wires, origin, scratch))
    prefix = model.path / VARIABLES if model.form == "SavedModel" else model.path
    shards = table_files(prefix)
    is_sharded = bool(shards) and shards[0] != prefix
    return child.ask(
        "open_graph",
        path=str(model.graph_file),
        kind="text" if is_text(model.graph_file) else model.message,
        meta_graph=model.meta_graph,
        call=model.added_call,
        prefix=f"{prefix}-?????-of-{len(shards):05d}" if is_sharded else str(prefix),
        keys=model.keys,
        start=origin.feed.tensor,
        wanted=wanted,
        feeds=origin.feeds,
        bypass=origin.bypass,
    )


def with_averages(model: StoredModel) -> StoredModel | None:
    """As ExponentialMovingAverage.variables_to_restore has a test script load it, if it has averages by those names."""
    names = {name: f"{name}/ExponentialMovingAverage" for name in model.keys}
    averages = {
        name: model.keys.get(average, (average, "")) for name, average in names.items() if average in model.tensors
    }
    return replace(model, keys=model.keys | averages) if averages else None


def _find(graph: Graph, name: str, path: Path) -> Wire:
    if (wire := graph.find(name)) is None:
        raise InputError(f"{path} has no tensor {name}, so it is not the model that this run was imported from.")
    return wire


def _keras_plan(
    model: StoredModel, graph: Graph, wires: dict[str, Wire], origin: Origin, scratch: Path
) -> dict[str, Any]:
    places: dict[Node, Place] = {node: node.attributes[PLACE] for node in graph.nodes if PLACE in node.attributes}
    # A layer that two models share is described twice, with one set of weights.
    calls = Counter((id(place.layer.weights), place.is_before_activation) for place in places.values())
    start = wires[origin.feed.tensor].node
    if start not in places and start.op != "Placeholder":
        raise InputError(f"The import starts at {start.name}, within a Keras layer, where Keras cannot be fed.")
    watched = {}
    for name, (node, _) in wires.items():
        if node is not start and (place := places.get(node)):
            count = calls[id(place.layer.weights), place.is_before_activation]
            if count == 1 or name in origin.outputs:  # Keras may order a shared layer's earlier calls otherwise.
                watched[name] = place.path, place.is_before_activation, count - 1
    blocked = {
        place.path: tuple(origin.feed.shape[1:]) if node is start else None
        for node, place in places.items()
        if node.obstacle
    }
    copy, is_keras3 = write_harmless_copy(model.path, scratch, blocked)
    return {
        "path": str(copy),
        "is_keras3": is_keras3,
        "places": watched,
        "start": places[start].path if start in places else None,
        "before": [places[node].path for node in upstream([start]) - {start} if node in places],
    }
