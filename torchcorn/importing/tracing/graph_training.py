"""How a graph trains its network: loss, penalties, optimizer, schedule and average. What it cannot tell, it says."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchcorn.errors import some_of
from torchcorn.importing.lowering.flows import FILTERS
from torchcorn.importing.lowering.values import tidy
from torchcorn.importing.tracing.graph_layers import FoundNetwork
from torchcorn.importing.tracing.graph_loss import penalty_rate, read_loss
from torchcorn.importing.tracing.probing import Probe, passed, readers_of, trusting_the_graph, writers_of
from torchcorn.model.variables import STATISTICS
from torchcorn.tf_files.nodes import Node, Wire, run_by, upstream

# The inputs of TensorFlow's update operations, after the variable. Slots have torch's names.
_ADAM_SETTINGS = ("rate", "beta1", "beta2", "epsilon", "gradient")
_RMS_SETTINGS = ("rate", "decay", "momentum", "epsilon", "gradient")
_OPTIMIZERS = {
    "GradientDescent": ("sgd", ("rate", "gradient")),
    "Momentum": ("sgd", ("momentum_buffer", "rate", "gradient", "momentum")),
    "Adam": ("adam", ("exp_avg", "exp_avg_sq", "beta1_power", "beta2_power", *_ADAM_SETTINGS)),
    "RMSProp": ("rmsprop", ("square_avg", "momentum_buffer", *_RMS_SETTINGS)),
    "CenteredRMSProp": ("rmsprop", ("grad_avg", "square_avg", "momentum_buffer", *_RMS_SETTINGS)),
}
_SETTINGS = ("momentum", "beta1", "beta2", "epsilon", "decay")
_SLOTS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "square_avg", "grad_avg")


@dataclass
class FoundTraining:
    sections: dict[str, dict[str, Any]] = field(default_factory=dict)  # As in a recipe.
    l2: dict[Node, float] = field(default_factory=dict)
    trained: set[Node] | None = None  # None where the graph has no optimizer to say.
    step: Node | None = None
    # Companion variables, such as {"w": {"average": "w/ExponentialMovingAverage"}}. Beta powers are under "".
    companions: dict[str, dict[str, str]] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)


@trusting_the_graph()
def read_training(network: FoundNetwork, is_regression: bool) -> FoundTraining:
    probe = network.probe
    found = FoundTraining(step=_step_variable(probe))
    weights = [(part, weight) for made in network.layers for part, weight in made.weights.items()]
    leaves = (leaf for part, weight in weights if part not in STATISTICS for leaf in weight.known.leaves())
    variables = list(dict.fromkeys(leaf.node for leaf in leaves if "variable" in leaf.marks))
    updates = {variable: update for variable in variables if (update := _update_that_ran(variable, probe))}
    stored = [weight.source for _, weight in weights if weight.source.is_variable]
    _read_average(probe, stored, set(updates.values()), found)
    others = [writer for variable in variables for writer in _other_writers(variable)]
    if not updates:
        reason = f"it is written out by hand, as in {others[0]}" if others else "the graph has none"
        found.gaps.append(f"the loss, the optimizer and the learning rate: {reason}")
        return found
    found.trained = set(updates)
    found.gaps += [f"what {writer} does to the weights, apart from the optimizer" for writer in others[:1]]
    gradients = _read_optimizer(probe, updates, found)
    flowing = upstream(wire.node for wire in gradients.values())
    found.sections["loss"], trials, gaps = read_loss(network, flowing, is_regression)
    found.gaps += gaps
    choice = network.choice
    names = {node.name for node in upstream(end.wire.node for end in (*choice.heads, *choice.copies, *choice.left_out))}
    rates = {variable: penalty_rate(probe, variable, wire, names, trials) for variable, wire in gradients.items()}
    _read_penalties(network, rates, found)
    norms = (made for made in network.layers if made.kind == "batch_norm" and not (made.statistics or made.trained_on))
    if fixed := [made.node.name for made in norms if any(each.source in updates for each in made.weights.values())]:
        found.gaps.append(f"that {some_of(fixed)} trained on its moving averages: here it uses each batch's statistics")
    return found


def _step_variable(probe: Probe) -> Node | None:
    counters = [
        passed(node.inputs[0]).node
        for node in probe.graph.nodes
        if node.op in ("AssignAdd", "AssignAddVariableOp") and len(node.inputs) == 2 and node.input(1).op == "Const"
        if probe.number(node.inputs[1]) == 1 and "local_step" not in node.input(0).name
    ]
    named = [counter for counter in counters if counter.name.endswith("global_step")]
    return next(iter(named or counters), None) if named or len(set(counters)) == 1 else None


def _update_that_ran(variable: Node, probe: Probe) -> Node | None:
    """Of several optimizers, the last whose slots have left zero."""
    order = {user: position for position, user in enumerate(variable.users)}
    updates = sorted(writers_of(variable, "Apply", "SparseApply"), key=lambda update: -order.get(update, 0))
    return max(updates, key=lambda update: bool(np.any(probe.tensors.get(update.input(1).name, 0))), default=None)


def _other_writers(variable: Node) -> list[Node]:
    """An initializer or a restore overwrites a variable. What reads it first, or adds to it, is part of training."""
    writers = writers_of(variable, "Assign", "Scatter")
    overwrites = ("Assign", "AssignVariableOp")
    return [writer for writer in writers if writer.op not in overwrites or variable in upstream([writer.input(1)])]


def _read_optimizer(probe: Probe, updates: dict[Node, Node], found: FoundTraining) -> dict[Node, Wire]:
    """Returns each variable's gradient."""
    first = next(iter(updates.values()))
    kind, names = _OPTIMIZERS.get(first.op.partition("Apply")[2], ("", ()))
    if not kind or "Sparse" in first.op or len(first.inputs) != len(names) + 1:
        found.gaps.append(f"the optimizer: {first} cannot be carried over, so training starts a new Adam")
        return {each: max(updates[each].inputs, key=lambda wire: "grad" in wire.node.name) for each in updates}
    inputs = {
        variable: dict(zip(names, update.inputs[1:], strict=False))
        for variable, update in updates.items()
        if update.op.removeprefix("Resource") == first.op.removeprefix("Resource")
        and len(update.inputs) == len(first.inputs)
    }
    own, settings = next(iter(inputs.values())), dict[str, Any](type=kind)
    for name in (name for name in _SETTINGS if name in own):
        if (value := probe.number(own[name])) is not None:
            settings[name] = value
        else:
            found.gaps.append(f"optimizer.{name}: it comes from {own[name].node}")
    if first.attributes.get("use_nesterov") and kind == "adam":
        found.gaps.append("Adam's Nesterov momentum: it cannot be carried over")
    settings |= {"nesterov": True} if first.attributes.get("use_nesterov") and settings.get("momentum") else {}
    found.sections["optimizer"] = settings | ({"centered": True} if "grad_avg" in own else {})
    shared = [name for name in ("rate", *_SETTINGS) if name in own]
    differing = {(each[name], own[name]) for each in inputs.values() for name in shared if each[name] != own[name]}
    is_one_setting = all(probe.number(a) is not None and probe.number(a) == probe.number(b) for a, b in differing)
    if len(inputs) < len(updates) or not is_one_setting:
        found.gaps.append("the layers' separate optimizers or learning rates: the first layer's are used for all")
    _read_rate(probe, own["rate"], found)
    for variable, each in inputs.items():
        for name in (name for name in each if name in _SLOTS or name.endswith("_power")):
            owner = variable.name if name in _SLOTS else ""
            found.companions.setdefault(owner, {})[name] = passed(each[name]).node.name
    return {variable: each["gradient"] for variable, each in inputs.items()}


def _read_rate(probe: Probe, rate: Wire, found: FoundTraining) -> None:
    """A constant, or tf.train.exponential_decay: rate * decay ** floor(step / period)."""
    nodes, now = upstream([rate.node]), probe.number(rate)
    variables = {node for node in nodes if node.is_variable}
    if found.step and variables == {found.step} and (schedule := _exponential(probe, rate, nodes, Wire(found.step))):
        found.sections["optimizer"]["learning_rate"], found.sections["schedule"] = schedule
    elif now is None or now <= 0:
        found.gaps.append(f"optimizer.learning_rate and the schedule: they come from {rate.node}")
    else:
        found.sections["optimizer"]["learning_rate"] = tidy(now)
        if variables or any(node.op == "PlaceholderWithDefault" for node in nodes):
            found.gaps.append(f"the schedule: the rate comes from {rate.node}, and stays at its saved value")


def _exponential(probe: Probe, rate: Wire, nodes: set[Node], step: Wire) -> tuple[float, dict[str, float]] | None:
    powers = [node for node in nodes if node.op == "Pow" and len(node.inputs) == 2]
    if len(powers) != 1:
        return None
    base, exponent = powers[0].inputs
    is_staircase = exponent.node.op == "Floor"
    pace = probe.number(exponent.node.inputs[0] if is_staircase else exponent, {step: 1.0})
    initial, decay = probe.number(rate, {step: 0.0}), probe.number(base)
    if not initial or not decay or not pace or pace < 0 or not 0 < decay <= 1 or initial < 0:
        return None
    for periods in (0.3, 1.5, 2.5, 10.5, 100.5, 1000.5):
        expected = initial * decay ** (math.floor(periods) if is_staircase else periods)
        if not math.isclose(probe.number(rate, {step: periods / pace}) or 0, expected, rel_tol=1e-3, abs_tol=1e-30):
            return None
    # A smooth decay is a staircase with a stair at every step.
    return tidy(initial), {"decay": decay, "decay_every": tidy(1 / pace)} if is_staircase else {"decay": decay**pace}


def _read_penalties(network: FoundNetwork, rates: dict[Node, float | None], found: FoundTraining) -> None:
    if unread := [variable for variable, rate in rates.items() if rate is None]:
        names = some_of([variable.name for variable in unread], 3)
        found.gaps.append(f"what is done to the gradients of {names}, such as clipping, or a penalty that is not L2")
        penalties = (user for variable in unread for user in readers_of(variable) if user.op == "Abs")
        found.gaps += [f"the penalty {user}: it cannot be carried over" for user in list(penalties)[:1]]
    common = min(rate or 0.0 for rate in rates.values())
    if common and "optimizer" in found.sections:
        found.sections["optimizer"]["weight_decay"] = common
    kernels = {made.weights["weight"].source for made in network.layers if made.kind in FILTERS}
    common = found.sections.get("optimizer", {}).get("weight_decay", 0.0)
    found.l2 = {variable: tidy(rate - common) for variable, rate in rates.items() if rate and rate > common}
    if others := [variable.name for variable in found.l2 if variable not in kernels]:
        found.gaps.append(f"the L2 penalty on {some_of(others)}: a layer's `l2` reaches only its kernel")


def _average_updates(variable: Node) -> Iterator[tuple[Wire, Node]]:
    """tf.train.ExponentialMovingAverage does: average -= (average - weight) * (1 - decay)."""
    for gap in (user for user in readers_of(variable) if user.op == "Sub" and len(user.inputs) == 2):
        if (average := passed(gap.inputs[0])).node.is_variable and average.node is not variable:
            writes = writers_of(average.node, "AssignSub")
            yield from ((average, write) for write in writes if gap in upstream([write.input(1)]))


def _read_average(probe: Probe, variables: list[Node], updates: set[Node], found: FoundTraining) -> None:
    forms, last = set(), None
    for variable in variables:
        for average, write in _average_updates(variable):
            found.companions.setdefault(variable.name, {})["average"] = average.node.name
            given = {average: 1.0, Wire(variable): 0.0}
            steps = [{Wire(found.step): count} if found.step else {} for count in (0.0, 5.0, 1e12)]
            rests = [probe.number(write.inputs[1], given | step) for step in steps]
            forms.add(tuple(None if rest is None else round(1 - rest, 7) for rest in rests))
            last = write
    if last is None:
        return
    *early, decay = next(iter(forms))
    if len(forms) > 1 or decay is None or not 0 < decay < 1:
        found.sections["average"] = {"decay": 0.99}
        found.gaps.append(f"average.decay: it comes from {last.input(1)}; 0.99 stands in for it")
        return
    found.sections["average"] = {"decay": decay, "warm_up": early != [decay, decay]}
    if early not in ([decay, decay], [min(decay, 0.1), min(decay, 0.4)]):
        found.gaps.append(f"how the average's decay grows: it comes from {last.input(1)}")
    if updates & run_by([last]):
        found.gaps.append("the order of the average: there it follows each update, and here it comes before it")
