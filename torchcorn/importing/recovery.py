"""A recipe for the network in a .meta graph, and a list of what the graph left unsaid."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from torchcorn.errors import InputError
from torchcorn.importing.graph_choice import choose_network
from torchcorn.importing.graph_input import FoundInput, trace_input
from torchcorn.importing.graph_layers import CannotCarry, FoundLayer, FoundNetwork, initial_values
from torchcorn.importing.graph_training import FoundTraining, trace_training
from torchcorn.recipe.settings import Recipe
from torchcorn.records.layouts.raw import square_shape
from torchcorn.tf_files.graph import Graph, Node

_STEP_TYPES = ("int32", "int64")


@dataclass(frozen=True)
class Traced:
    network: FoundNetwork
    input: FoundInput
    training: FoundTraining


def trace(graph: Graph, tensors: Mapping[str, np.ndarray], output: str | None) -> Traced:
    network = choose_network(graph, tensors, output)
    if len(set(network.variables)) < len(network.variables):
        raise CannotCarry(network.output, ", whose layers share variables")
    for variable in network.variables:
        if variable.name not in tensors:
            raise InputError(f"The graph uses the variable {variable.name}, but the checkpoint does not hold it.")
    return Traced(network, trace_input(network), trace_training(graph, network, tensors))


def with_graph_names(graph: Graph, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A Saver that was given a dict stores variables under other names than the graph's. Add the graph's."""
    renamed: dict[str, np.ndarray] = {}
    for save in (node for node in graph.nodes if node.op == "SaveV2"):
        keys = (key.decode(errors="replace") for key in save.input(1).attribute("value").tensor.strings)
        pairs = zip(keys, save.inputs[3:], strict=False)
        renamed |= {node.name: tensors[key] for key, node in pairs if key in tensors and node.is_variable}
    return renamed | dict(tensors)


def image_shape(traced: Traced, tensors: Mapping[str, np.ndarray]) -> tuple[int, int, int] | None:
    """The shape that the graph gives one image. A flat input is a square, by the rule for raw records."""
    shape = traced.input.shape or ()
    if len(shape) in (2, 3):
        return shape[0], shape[1], shape[2] if len(shape) == 3 else 1
    first = tensors[traced.network.variables[0].name]
    return square_shape(len(first), "uint8") if first.ndim == 2 and len(shape) <= 1 else None


def pixel_range_for(found: FoundInput, given: tuple[float, float] | None) -> tuple[float, float]:
    if given is None and not found.is_bytes:
        raise InputError(
            f"The graph does not say what range of pixels reached {found.source}. Give the values of black and "
            "white, as in --pixel-range 0 1 for x / 255, --pixel-range -0.5 0.5 for x / 255 - 0.5, or "
            "--pixel-range 0 255."
        )
    return found.range_for(given or (0, 255))


def recover_recipe(
    traced: Traced,
    tensors: Mapping[str, np.ndarray],
    shape: tuple[int, int, int],
    pixel_range: tuple[float, float] | None,
) -> tuple[Recipe, list[str]]:
    training, gaps = traced.training, list(traced.training.gaps)
    layers = [_layer_table(layer, tensors, training.l2, gaps) for layer in traced.network.layers]
    last = next(layer for layer in reversed(layers) if "tf_names" in layer)
    if last["type"] == "conv" and all(layer["type"] != "global_pool" for layer in layers):
        if math.prod((traced.network.output.shape() or (1, -1))[1:]) != last["channels"]:
            raise CannotCarry(traced.network.output, ", which gives a map and not one row for each image")
        layers.append({"type": "global_pool"})  # Of a single pixel, so it only flattens.
    outputs = last.pop("units", None) or last["channels"]
    model: dict[str, Any] = {"layers": layers}
    if outputs == 1:
        if not training.is_regression:
            raise CannotCarry(traced.network.output, ", a single output without a squared or absolute error")
        model["task"] = "regression"
    elif training.is_regression:
        training.sections.pop("loss", None)
        gaps.append(f"the loss: its {outputs} outputs are taken as class scores, and trained on cross-entropy")
    if training.step and (step := tensors.get(training.step.name)) is not None and step.dtype.name in _STEP_TYPES:
        model["tf_step"] = training.step.name, step.dtype.name
    height, width, channels = shape
    data: dict[str, Any] = {"size": height if height == width else (height, width)}
    data |= {"channels": channels} if channels in (1, 3) else {}
    data |= {} if shape == square_shape(math.prod(shape), "uint8") else {"shape": shape}
    if traced.input.is_pipeline:
        gaps.append(f"the input pipeline up to {traced.input.source}: add any crop or augmentation yourself")
    if not traced.input.batch_size:
        gaps.append("train.batch_size: the graph takes batches of any size")
    table = training.sections | {
        "data": data,
        "input": {"range": pixel_range_for(traced.input, pixel_range), "standardise": traced.input.standardise},
        "model": model,
        "train": {"batch_size": traced.input.batch_size} if traced.input.batch_size else {},
    }
    try:
        return msgspec.convert(table, Recipe), gaps
    except msgspec.ValidationError as error:
        raise InputError(f"The graph has a setting that no recipe can hold: {error}. Use --recipe.") from error


def _layer_table(
    layer: FoundLayer, tensors: Mapping[str, np.ndarray], l2: Mapping[Node, float], gaps: list[str]
) -> dict[str, Any]:
    table = dict(layer.table)
    if table["type"] == "dropout" and table["keep"] is None:
        gaps.append(f"the keep probability of {layer.node.name}: it is fed, so keep = 1 (no dropout) stands in for it")
        table["keep"] = 1.0
    if layer.weight is None:
        return table
    shape = tensors[layer.weight.name].shape
    if len(shape) != (2 if table["type"] == "dense" else 4):
        raise CannotCarry(layer.node, f", whose weights have the shape {shape}")
    if table["type"] == "dense":
        table["units"] = shape[1]
    else:
        table |= {"channels": shape[3], "kernel": shape[0] if shape[0] == shape[1] else shape[:2]}
    deviation, start = initial_values(layer.weight)
    return table | {
        "std": 0.0 if start == 0 else deviation,
        "bias": (initial_values(layer.bias)[1] or 0.0) if layer.bias else False,
        "l2": l2.get(layer.weight, 0.0),
        "tf_names": [variable.name for variable in (layer.weight, layer.bias) if variable],
    }
