"""A graph's loss and penalties, known by their gradients: the graph's own, computed on trial numbers, against ours."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchcorn.importing.lowering.inlets import PLACEHOLDERS
from torchcorn.importing.lowering.numpy_ops import softmax
from torchcorn.importing.lowering.pipelines import delivered_shape, is_delivery
from torchcorn.importing.lowering.values import tidy
from torchcorn.importing.tracing.graph_layers import FoundNetwork
from torchcorn.importing.tracing.probing import Probe, differentiated_name, forward, is_gradient, passed
from torchcorn.recipe.layer_rules import Shape
from torchcorn.tf_files.nodes import Node, Wire, reach, upstream

Given = dict[Wire, np.ndarray]
Gradient = Callable[[np.ndarray], np.ndarray | None]


@dataclass(frozen=True)
class Trial:
    """A batch on which the loss's gradient can be computed."""

    given: Given  # The images, the outputs and the labels.
    output: Wire
    labels: np.ndarray | None  # None where the graph holds its own.

    @property
    def count(self) -> int:
        return len(self.given[self.output])


def read_loss(
    found: FoundNetwork, gradients: set[Node], is_regression: bool
) -> tuple[dict[str, Any], list[Trial], list[str]]:
    """The recipe's [loss], the trials that ran, and what is not carried over. `gradients` feed the optimizer."""
    ours = "the mean squared error" if is_regression else "the mean cross-entropy"
    unknown = [f"the loss: it is none of torchcorn's{_peculiarities(found)}, so training here minimises {ours}"]
    output = found.choice.heads[0].wire
    scope = {node for node in gradients if differentiated_name(node) == output.node.name}
    entering = {passed(wire) for node in scope for wire in node.inputs if wire.node not in scope}
    entering = {wire for wire in entering if is_gradient(wire.node) and wire.node not in scope}
    if found.is_several or len(entering) != 1 or found.end.kind == "softmax":
        return {}, [], unknown
    (wire,) = entering
    trials = _trials(found, wire, is_regression)
    reader = _regression if is_regression else _classification
    readings = [reader(_gradient(found.probe, wire, trial), trial) for trial in trials]
    known = [reading for reading in readings if reading and readings[0] and reading[0] == readings[0][0]]
    if not known or len(known) < len(readings):
        return {}, trials, unknown
    (settings, _, gaps), sums = known[0], [factor for _, factor, _ in known]
    means = [factor * trial.count for factor, trial in zip(sums, trials, strict=True)]
    is_mean = np.allclose(means, means[0], 1e-5) and (len(trials) > 1 or abs(sums[0] - 1) > 1e-5)
    if not is_mean and not np.allclose(sums, sums[0], 1e-5):
        return {}, trials, unknown
    if (factor := tidy(means[0] if is_mean else sums[0], 5)) != 1:
        gaps = [*gaps, f"the loss: it is {factor:g} times the {'mean' if is_mean else 'sum'} that is used here"]
    return settings | {"reduction": "mean" if is_mean else "sum"}, trials, gaps + _side_losses(found, gradients)


def _peculiarities(found: FoundNetwork) -> str:
    """For the message alone. They decide nothing."""
    after, signs = forward([found.choice.heads[0].wire.node]), []
    for entropy in sorted((node for node in after if "CrossEntropy" in node.op), key=str)[:1]:
        labels, later = upstream([entropy.input(1)], after), forward([entropy])
        signs += ["a second softmax"] * any(node.op == "Softmax" for node in upstream([entropy.input(0)]) & after)
        signs += ["label smoothing"] * any(node.op.startswith("Add") and node.input(0).op == "Mul" for node in labels)
        is_weighted = any(node.op == "Mul" and node.input(1).op.startswith("Gather") for node in later)
        signs += ["weighting of samples"] * is_weighted
    return f" (it has {', '.join(signs)})" if signs else ""


def _side_losses(found: FoundNetwork, gradients: set[Node]) -> list[str]:
    """A loss may also read the layers before the output, and a layer may keep gradients from passing."""
    output, names = found.choice.heads[0].wire.node, {differentiated_name(node) for node in gradients}
    network = upstream([output])
    tensors = {made.tensor[0].node for made in found.layers if made.tensor} & network - {output}
    sides = sorted(str(user) for node in tensors for user in node.users if user.name in names and user not in network)
    stopped = (node for node in network if node.op == "StopGradient" and node.input(0) in tensors)
    stops = sorted(str(node) for node in stopped if node.input(0).op != "Mean")
    gaps = [f"the loss: its further term from {side} is not carried over" for side in sides[:1]]
    return gaps + [f"{stop}: gradients pass it here" for stop in stops[:1]]


def _trials(found: FoundNetwork, gradient: Wire, is_regression: bool) -> list[Trial]:
    """Two sizes of batch tell a mean from a sum. The graph may fix the size, also by holding its labels."""
    output, (width,) = found.choice.heads[0].wire, found.end.shape
    image, flow = found.delivery or (found.inlet.wire, found.inlet.flow())
    nodes = upstream([gradient.node], [output.node])
    wires = {wire for node in nodes - {output.node} for wire in node.inputs} - {image}
    fed = [wire for wire in wires if is_delivery(wire.node) or wire.node.op in PLACEHOLDERS]
    labels = [wire for wire in fed if wire.node.attributes.get("dtype") != "bool"]
    is_sparse = any(node.op == "OneHot" and node.inputs[0] in labels for node in nodes)
    recorded = output.node.shape(output.port)
    row = recorded[1:] if recorded and min(recorded[1:], default=1) > 0 else (width,)

    def trial(count: int) -> Trial | None:
        given = {image: np.broadcast_to(0.0, flow.full_shape(count)), output: np.zeros((count, *row))}
        values = np.arange(count) * 1.5 - 2 if is_regression else np.arange(count) * 5 % width
        options = [Trial(given, output, None)]
        if labels:
            forms = _label_forms(values, 0 if is_regression or is_sparse else width, delivered_shape(labels[0]))
            options = [Trial(given | {labels[0]: form}, output, values) for form in forms]
        results = ((each, found.probe.array(gradient, each.given)) for each in options)
        return next((each for each, array in results if array is not None and array.size == count * width), None)

    stated = {(node.shape() or (-1,))[0] for node in nodes if node.op == "Const" and not is_gradient(node)}
    usual = [flow.count] if flow.images and not flow.images.is_open else [5, 8]
    for counts in (usual, *([count] for count in sorted(stated) if 1 < count <= 4096)) if len(labels) < 2 else ():
        if len(trials := [each for count in counts if (each := trial(count))]) == len(counts):
            return trials
    return []


def _label_forms(labels: np.ndarray, classes: int, stated: Shape | None) -> list[np.ndarray]:
    """One-hot, in a row or in a column: whichever may be what the graph takes."""
    forms = [(labels[:, None] == np.arange(classes)) * 1.0] * bool(classes) + [labels, labels[:, None]]
    return [
        each for each in forms if not stated or (len(stated) == each.ndim and stated[1:] in (each.shape[1:], (-1,)))
    ]


def _gradient(probe: Probe, wire: Wire, trial: Trial) -> Gradient:
    def at(outputs: np.ndarray) -> np.ndarray | None:
        result = probe.array(wire, trial.given | {trial.output: outputs.reshape(trial.given[trial.output].shape)})
        return None if result is None else result.reshape(outputs.shape)

    return at


def _agrees(found: np.ndarray | None, expected: np.ndarray) -> bool:
    return found is not None and bool(np.abs(found - expected).max() <= 2e-6 * np.abs(expected).max())


def _classification(gradient: Gradient, trial: Trial) -> tuple[dict[str, Any], float, list[str]] | None:
    """Cross-entropy's gradient is factor * (softmax - target)."""
    width = trial.given[trial.output].size // trial.count
    first, second, third = np.random.default_rng(0).normal(size=(3, trial.count, width))
    at_first, at_second, change = gradient(first), gradient(second), softmax(first) - softmax(second)
    if at_first is None or at_second is None:
        return None
    if not (factor := float(((at_first - at_second) * change).sum() / (change**2).sum())) > 0:
        return None
    targets = softmax(first) - at_first / factor
    labels = targets.argmax(1) if trial.labels is None else trial.labels
    smoothing = round(float(1 - targets.max(1).mean()) * width / (width - 1), 5) + 0.0
    exact = (np.arange(width) == labels[:, None]) * (1 - smoothing) + smoothing / width
    if not 0 <= smoothing < 1 or not all(_agrees(gradient(z), factor * (softmax(z) - exact)) for z in (first, third)):
        return None
    is_clipped = not _agrees(gradient(third * 30), factor * (softmax(third * 30) - exact))
    gaps = ["the loss: its bound on very small probabilities is not carried over"] * is_clipped
    return {"label_smoothing": smoothing}, factor, gaps


def _regression(gradient: Gradient, trial: Trial) -> tuple[dict[str, Any], float, list[str]] | None:
    """An error's gradient changes sign at the target, and is factor * 2 * error, or factor * its sign."""
    if trial.given[trial.output].size != trial.count:
        return None
    targets = trial.labels
    if targets is None:
        low, high = np.full(trial.count, -1e6), np.full(trial.count, 1e6)
        for _ in range(60):
            if (slope := gradient(targets := (low + high) / 2)) is None:
                return None
            low, high = np.where(slope < 0, targets, low), np.where(slope < 0, high, targets)
    assert targets is not None
    errors = np.random.default_rng(0).choice([-1, 1], trial.count) * np.linspace(1, 2, trial.count)
    if (slope := gradient(targets + errors)) is None:
        return None
    for name, form in (("squared", lambda error: 2 * error), ("absolute", np.sign)):
        factor = float(np.mean(slope / form(errors)))
        scaled = (errors * size for size in (1e-3, -1, 1e3))
        if factor > 0 and all(_agrees(gradient(targets + each), factor * form(each)) for each in scaled):
            return {"error": name}, factor, []
    return None


def penalty_rate(probe: Probe, variable: Node, gradient: Wire, network: set[str], trials: list[Trial]) -> float | None:
    """The r for which the optimizer is given backpropagation's gradient + r * weight, if there is one.

    `network` names the nodes that lead to an output, in every tower.
    """

    def is_inside(node: Node) -> bool:
        return differentiated_name(node) in network or node.name in network

    if is_inside(passed(gradient).node):
        return 0.0
    nodes = reach([gradient.node], lambda node: [] if is_inside(node) else [wire.node for wire in node.inputs])
    inputs = {wire for node in nodes if not is_inside(node) for wire in node.inputs}
    ends = sorted((wire for wire in inputs if is_gradient(wire.node) and is_inside(wire.node)), key=str)
    branches = [wire for wire in ends if passed(wire).node.op == "Merge"][1:]  # Of a cond, only one branch runs.
    shape = probe.tensors[variable.name].shape
    weight, pushed = np.random.default_rng(0).random((2, *shape), np.float32) * 4 - 2

    def given(through: np.ndarray, trial: Mapping[Wire, np.ndarray]) -> np.ndarray | None:
        flowing = {wire: np.zeros_like(through) if wire in branches else through for wire in ends}
        result = probe.array(gradient, {**trial, **flowing, Wire(variable): weight})
        return result if result is not None and result.shape == shape else None

    batches, zero = [trial.given for trial in trials] or [{}], np.zeros_like(weight)
    if not ends or (pull := given(zero, batches[0])) is None:
        return None
    rate = tidy(float(pull.flat[0] / weight.flat[0]), 6)
    is_l2 = rate >= 0 and _agrees(pull, rate * weight) and _agrees(given(1e4 * pushed, batches[0]), 1e4 * pushed + pull)
    is_steady = not any(node.op == "Shape" for node in nodes) or _agrees(given(zero, batches[-1]), pull)
    return rate if is_l2 and is_steady else None
