"""The moving averages of a batch norm that was saved in training mode: found in the graph, or else measured."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from torchcorn.importing.lowering.numpy_ops import operation
from torchcorn.importing.lowering.values import Numbers, tidy
from torchcorn.importing.tracing.probing import Probe, cone, is_gradient, passed
from torchcorn.tf_files.nodes import Node, Wire, reach

# What lies between a statistic and the variable that follows it. A frozen graph has Sub in place of AssignSub.
_UPDATING = ("Sub", "Mul", "Add", "RealDiv", "Identity", "Switch", "Merge", "Reshape", "Squeeze", "Cast", "Assign")


@dataclass(frozen=True)
class MovingStatistic:
    known: Numbers
    decay: float | None
    is_debiased: bool


def moving_average(probe: Probe, statistic: Sequence[Wire], size: int, network: set[Node]) -> MovingStatistic | None:
    """The one stored vector that the graph moves towards this statistic."""

    def onward(node: Node) -> list[Node]:
        users = [user for user in node.users if user not in network or user.op in ("Switch", "Merge", "Identity")]
        return [user for user in users if operation(user).startswith(_UPDATING) and not is_gradient(user)]

    def stored(updates: set[Node]) -> dict[Node, np.ndarray]:
        nodes = {passed(wire).node for node in updates if node.op not in ("Merge", "Switch") for wire in node.inputs}
        arrays = {node: node.attributes.get("value", probe.tensors.get(node.name, np.empty(0))) for node in nodes}
        return {node: array for node, array in arrays.items() if np.size(array) == size and np.ndim(array)}

    firsts = {user for wire in statistic for user in onward(wire.node) if wire in user.inputs}
    updates = reach(firsts, onward)
    # With zero_debias the statistic goes into a hidden variable, and that into the average.
    hidden = [node for node in stored(updates) if node.name.endswith("/biased")]
    found = stored(updates | reach([user for node in hidden for user in onward(node)], onward))
    averages = [node for node in found if node not in hidden]
    if len(averages) != 1:
        return None
    (average,) = averages
    known = Numbers(found[average], average, frozenset(["variable"] if average.is_variable else []))
    return MovingStatistic(known, _decay(probe, statistic, (hidden or averages)[0], updates, size), bool(hidden))


def _decay(probe: Probe, statistic: Sequence[Wire], average: Node, updates: set[Node], size: int) -> float | None:
    """What is left of an average of 1 after a statistic of 0."""
    given = {Wire(average): np.ones(size), **dict.fromkeys(statistic, np.zeros(size))}
    for node in sorted(updates, key=lambda node: node.name):
        is_write = node.op.startswith("Assign") or (
            node.op == "Sub" and average in cone([node.input(1)], [wire.node for wire in statistic])
        )
        if (
            is_write
            and passed(node.inputs[0]).node is average
            and (value := probe.number(node.inputs[1], given)) is not None
        ):
            decay = tidy(1 - value if "Sub" in node.op else value, 6)
            if 0 <= decay < 1:
                return decay
    return None


def measure_statistics(network: nn.Module, names: Iterable[str], batches: Iterable[Tensor]) -> None:
    """Set these batch norms to the mean and variance of all that they are given, with dropout off.

    Each batch goes through on its own statistics, as it did in the original.
    """
    totals: dict[nn.Module, tuple[int, Tensor, Tensor]] = {}

    def take(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0]
        variance, mean = torch.var_mean(x.transpose(0, 1).flatten(1).double(), 1, correction=0)
        count, sums, squares = totals.get(norm, (0, mean * 0, mean * 0))
        totals[norm] = count + len(x), sums + mean * len(x), squares + (variance + mean**2) * len(x)
        store(norm, mean, variance)

    def store(norm: nn.Module, mean: Tensor, variance: Tensor) -> None:
        norm.get_buffer("running_mean").copy_(mean)
        norm.get_buffer("running_var").copy_(variance.clamp(min=0))

    hooks = [network.get_submodule(name).register_forward_pre_hook(take) for name in names]
    with torch.no_grad():
        for batch in batches:
            network.eval()(batch)
        for norm, (count, sums, squares) in totals.items():
            store(norm, sums / count, squares / count - (sums / count) ** 2)
    for hook in hooks:
        hook.remove()
