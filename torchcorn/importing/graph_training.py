"""How a graph trains its network: loss, penalties, optimizer, schedule and average. What it cannot tell, it says."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchcorn.importing.graph_choice import CROSS_ENTROPIES, optimizer_updates
from torchcorn.importing.graph_layers import FoundNetwork
from torchcorn.tf_files.graph import (
    ADDS,
    DIVIDES,
    NOTHING,
    Graph,
    Node,
    constant,
    downstream,
    operands,
    scaled,
    tidy,
    upstream,
)

# The position of each input of TensorFlow's update operations.
_OPTIMIZERS: dict[str, dict[str, int]] = {
    "GradientDescent": {"rate": 1, "gradient": 2},
    "Momentum": {"momentum_buffer": 1, "rate": 2, "gradient": 3, "momentum": 4},
    "Adam": {"exp_avg": 1, "exp_avg_sq": 2, "beta1_power": 3, "beta2_power": 4, "rate": 5}
    | {"beta1": 6, "beta2": 7, "epsilon": 8, "gradient": 9},
}
_MAX_OPERATIONS = 50


@dataclass
class FoundTraining:
    sections: dict[str, dict[str, Any]] = field(default_factory=dict)  # As in a recipe.
    l2: dict[Node, float] = field(default_factory=dict)
    is_regression: bool = False
    step: Node | None = None
    # Companion variables, such as {"w": {"average": "w/ExponentialMovingAverage"}}. Beta powers are under "".
    companions: dict[str, dict[str, str]] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)


def trace_training(graph: Graph, network: FoundNetwork, tensors: Mapping[str, np.ndarray]) -> FoundTraining:
    found = FoundTraining(step=_step_variable(graph))
    _read_loss(graph, network, found)
    _read_penalties(graph, network, found)
    _read_optimizer(network, tensors, found)
    _read_average(network, found)
    return found


def _step_variable(graph: Graph) -> Node | None:
    counters = [
        node.input(0)
        for node in graph.nodes
        if node.op in ("AssignAdd", "AssignAddVariableOp") and constant(node.input(1)) == 1
    ]
    named = [counter for counter in counters if counter.name.endswith("global_step")]
    return next(iter(named or counters), None) if named or len(set(counters)) == 1 else None


def _read_loss(graph: Graph, network: FoundNetwork, found: FoundTraining) -> None:
    after = downstream([network.output]) - {network.output}
    trained = after & graph.differentiated
    ops = {node.op for node in trained or after}
    is_cross_entropy = bool(ops & {*CROSS_ENTROPIES, "LogSoftmax"}) or {"Softmax", "Log"} <= ops
    is_squared = bool(ops & {"Square", "SquaredDifference", "Pow", "L2Loss"})
    found.is_regression = not is_cross_entropy and (is_squared or "Abs" in ops) and not ops & {"Sigmoid", "Log1p"}
    plain = {*ADDS, *DIVIDES, *CROSS_ENTROPIES, "DivNoNan", "Select", "Mean", "Sum", "Mul", "Neg", "Sub", "Reshape"}
    plain |= {"Squeeze", "Cast", "AddN", "Softmax", "LogSoftmax", "Log", "Square", "SquaredDifference", "Abs", "Pow"}
    plain |= {"Maximum", "Minimum"} if "Log" in ops else set()  # Clipping that keeps the logarithm finite.
    if not trained:
        found.gaps.append("the loss: nothing in the graph is trained on one")
    elif unknown := sorted(ops - plain) if is_cross_entropy or found.is_regression else sorted(ops):
        found.gaps.append(f"the loss: it uses {', '.join(unknown)}, which cannot be carried over")
    else:
        is_mean = bool(ops & {"Mean", "DivNoNan", *DIVIDES})
        found.sections["loss"] = {"reduction": "mean" if is_mean else "sum"}
        if found.is_regression:
            found.sections["loss"]["error"] = "squared" if is_squared else "absolute"
        if factors := sorted({product[1] for node in trained if (product := scaled(node))} - {1, -1}):
            found.gaps.append(f"the loss: its constant factor of {factors[0]:g} is not carried over")
        found.gaps += [f"the loss: {extra} is not carried over" for extra in _entropy_extras(trained)]


def _entropy_extras(trained: set[Node]) -> Iterator[str]:
    for entropy in [node for node in trained if node.op in CROSS_ENTROPIES][:1]:
        if any(node.op == "Softmax" for node in upstream([entropy]) & trained):
            yield "the second softmax, before the cross-entropy's own,"
        if any(node.op in ADDS and scaled(node.input(0)) for node in upstream([entropy.input(1)]) - trained):
            yield "its label smoothing"
        if any(node.op == "Mul" and not scaled(node) for node in downstream([entropy]) & trained):
            yield "its weighting of samples"


def _read_penalties(graph: Graph, network: FoundNetwork, found: FoundTraining) -> None:
    layers = {layer.node for layer in network.layers}
    weights = {layer.weight for layer in network.layers}
    for variable in network.variables:
        rates, others = [], []
        for user in variable.users:
            is_layer = user in layers or user.op in ("MatMul", "Conv2D", "BiasAdd", *ADDS)
            if user in graph.differentiated and not is_layer:
                rate = _penalty_rate(graph, user) if variable in weights else None
                others += [user] if rate is None else []
                rates += [] if rate is None else [rate]
        if rates:  # Each tower repeats the same penalty.
            found.l2[variable] = rates[0]
        found.gaps += [f"the penalty {user} on {variable.name}: it cannot be carried over" for user in others[:1]]


def _penalty_rate(graph: Graph, start: Node) -> float | None:
    """The factor on sum(w**2) / 2 in the loss."""
    node, rate = start, 1.0
    if start.op == "Square":
        node, rate = next((user for user in start.users if user.op == "Sum"), NOTHING), 2.0
    if node.op not in ("L2Loss", "Sum"):
        return None
    for _ in range(_MAX_OPERATIONS):
        onward = [user for user in node.users if user in graph.differentiated or user.op == "AddN"]
        onward = [user for user in onward if not user.is_gradient]
        if not onward:
            return tidy(rate)
        node = max(onward, key=lambda user: user in graph.differentiated)
        if product := scaled(node):
            rate *= product[1]
        elif node.op not in (*ADDS, "AddN", "Pack", "Sum") and (node.op != "Mean" or node.input(0).op == "Pack"):
            return None
    return None


def _read_optimizer(network: FoundNetwork, tensors: Mapping[str, np.ndarray], found: FoundTraining) -> None:
    updates = {variable: _update_that_ran(variable, tensors) for variable in network.variables}
    frozen = [variable.name for variable, update in updates.items() if update is NOTHING]
    first = next((update for update in updates.values() if update is not NOTHING), None)
    if first is None:
        found.gaps.append("the optimizer and learning rate: the graph has none")
        return
    if (kind := first.op.partition("Apply")[2]) not in _OPTIMIZERS:
        found.gaps.append(f"the optimizer: {first} cannot be carried over, so training starts a new Adam")
        return
    if frozen:
        found.gaps.append(f"that {', '.join(frozen)} stayed frozen: training here changes every weight")
    inputs = {name: first.input(position) for name, position in _OPTIMIZERS[kind].items()}
    settings: dict[str, Any] = {"type": "adam" if kind == "Adam" else "sgd"}
    for name in ("momentum", "beta1", "beta2", "epsilon"):
        if name in inputs and (value := constant(inputs[name])) is not None:
            settings[name] = value
        elif name in inputs:
            found.gaps.append(f"optimizer.{name}: it comes from {inputs[name]}")
    if first.attribute("use_nesterov").b and kind == "Adam":
        found.gaps.append("Adam's Nesterov momentum: it cannot be carried over")
    settings["nesterov"] = first.attribute("use_nesterov").b and kind == "Momentum"
    found.sections["optimizer"] = settings
    if not inputs["gradient"].is_gradient:
        found.gaps.append(f"what {inputs['gradient']} does to the gradients: they are used as they are")
    if any(update.input(_OPTIMIZERS[kind]["rate"]) not in (inputs["rate"], NOTHING) for update in updates.values()):
        found.gaps.append("the layers' separate learning rates: the first layer's is used for all")
    _read_rate(inputs["rate"], tensors, found)
    for variable, update in updates.items():
        for name, position in _OPTIMIZERS[kind].items() if update.op == first.op else ():
            if name.startswith(("exp_avg", "momentum_buffer")) or name.endswith("_power"):
                owner = "" if name.endswith("_power") else variable.name
                found.companions.setdefault(owner, {})[name] = update.input(position).name


def _update_that_ran(variable: Node, tensors: Mapping[str, np.ndarray]) -> Node:
    """Of several optimizers, the last whose slots have left zero."""
    updates = optimizer_updates(variable)[::-1]
    return max(updates, key=lambda update: bool(np.any(tensors.get(update.input(1).name, 0))), default=NOTHING)


def _read_rate(rate: Node, tensors: Mapping[str, np.ndarray], found: FoundTraining) -> None:
    """A constant, or tf.train.exponential_decay: rate * decay ** floor(step / period)."""
    rate = rate.input(0) if rate.op == "Cast" else rate
    if (value := constant(rate)) is not None:
        found.sections["optimizer"]["learning_rate"] = value
        return
    if rate.is_variable and np.size(tensors.get(rate.name, [])) == 1 and tensors[rate.name].item() > 0:
        found.sections["optimizer"]["learning_rate"] = tidy(tensors[rate.name].item(), 7)
        found.gaps.append(f"the schedule: the rate is the variable {rate.name}, and stays at its saved value")
        return
    power, start = operands(rate, "Mul", lambda source: source.op == "Pow")
    is_staircase = power.input(1).op == "Floor"
    pace = _per_step(power.input(1).input(0) if is_staircase else power.input(1), found.step)
    initial, decay = constant(start), constant(power.input(0))
    if initial is None or decay is None or not pace or pace < 0 or not 0 < decay <= 1:
        found.gaps.append(f"optimizer.learning_rate and the schedule: they come from {rate}")
        return
    found.sections["optimizer"]["learning_rate"] = initial
    # A smooth decay is a staircase with a stair at every step.
    found.sections["schedule"] = (
        {"decay": decay, "decay_every": tidy(1 / pace)} if is_staircase else {"decay": decay**pace}
    )


def _per_step(node: Node, step: Node | None) -> float | None:
    """The factor c, where the node is c * step."""
    factor = 1.0
    for _ in range(_MAX_OPERATIONS):
        if node is step:
            return factor
        if node.op == "Cast":
            node = node.input(0)
        elif product := scaled(node):
            node, factor = product[0], factor * product[1]
        else:
            break
    return None


def _read_average(network: FoundNetwork, found: FoundTraining) -> None:
    """tf.train.ExponentialMovingAverage does: average -= (average - weight) * (1 - decay)."""
    decay = NOTHING
    for variable in network.variables:
        for gap in (user for user in variable.users if user.op == "Sub" and user.input(0).is_variable):
            for change in gap.users:
                if any(user.op.startswith("AssignSub") and user.input(0) is gap.input(0) for user in change.users):
                    found.companions.setdefault(variable.name, {})["average"] = gap.input(0).name
                    decay = change.input(change.input(0) is gap)
    if decay is NOTHING:
        return
    decay = decay.input(0) if decay.op == "Cast" else decay
    limit, _ = operands(decay.input(1), "Minimum", lambda source: constant(source) is not None)
    if (value := constant(limit)) is not None:
        found.sections["average"] = {"decay": value}
    elif (rest := constant(decay)) is not None:
        found.sections["average"] = {"decay": tidy(1 - rest, 7), "warm_up": False}
    else:
        found.sections["average"] = {"decay": 0.99}
        found.gaps.append(f"average.decay: it comes from {decay}; 0.99 stands in for it")
