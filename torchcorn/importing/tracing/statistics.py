"""The moving averages of a batch norm in training mode: the graph's updates show which they are."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torchcorn.importing.lowering.flows import Made
from torchcorn.importing.lowering.numpy_ops import operation
from torchcorn.importing.lowering.values import Numbers, StoredWeight, tidy
from torchcorn.importing.tracing.probing import Probe, is_gradient, passed
from torchcorn.tf_files.nodes import Node, Wire, reach, upstream

_USUAL_DECAY = 0.99
# What lies between a statistic and the variable that follows it. A frozen graph has Sub in place of AssignSub.
_UPDATING = ("Sub", "Mul", "Add", "RealDiv", "Identity", "Switch", "Merge", "Reshape", "Squeeze", "Cast", "Assign")


class _MovingStatistic(NamedTuple):
    known: Numbers
    decay: float | None
    is_debiased: bool


def settle_statistics(made: Made, probe: Probe, within: set[Node], is_alone: bool) -> None:
    """Find the moving averages of a batch norm that the graph runs in training mode, and their decay."""
    statistics = made.statistics or made.trained_on
    found = [_moving_average(probe, wires, made.shape[-1], within) for wires in statistics or ()]
    decay = next((each.decay for each in found if each and each.decay is not None), _USUAL_DECAY)
    made.settings.setdefault("decay", decay)
    if any(each and each.is_debiased for each in found):
        made.note = "batch norm's zero_debias: the moving averages go on here without that correction"
    if made.statistics is None:
        return
    if "running_mean" not in made.weights and found[0] and found[1]:
        made.weights["running_mean"] = StoredWeight(found[0].known, np.ravel)
        made.weights["running_var"] = StoredWeight(found[1].known, np.ravel)
    if _has_first_averages(made):
        del made.weights["running_mean"], made.weights["running_var"]
    if is_alone and "running_mean" not in made.weights and len(made.shape) == 3:  # A batch is one image.
        kept = {key: made.settings[key] for key in ("epsilon", "scale", "centre")}
        made.kind, made.settings, made.statistics = "layer_norm", kept | {"over": "pixels"}, None


def _has_first_averages(norm: Made) -> bool:
    """Whether its moving averages are as they were made, which happens where a script forgets its update operations."""
    averages = [norm.weights[part].array for part in ("running_mean", "running_var") if part in norm.weights]
    return bool(averages) and not averages[0].any() and (bool((averages[1] == 1).all()) or not averages[1].any())


def statistics_notes(norms: list[Made]) -> Iterator[str]:
    if moved := sum(bool(norm.statistics) and "running_mean" in norm.weights for norm in norms):
        yield f"that {moved} batch norms were saved in training mode: prediction here uses their moving averages"
    if norms and all(map(_has_first_averages, norms)):
        yield "whether the batch norms' moving averages were ever updated: they are still 0 and 1, and are used so"


def _moving_average(probe: Probe, statistic: Sequence[Wire], size: int, network: set[Node]) -> _MovingStatistic | None:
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
    return _MovingStatistic(known, _decay(probe, statistic, (hidden or averages)[0], updates, size), bool(hidden))


def _decay(probe: Probe, statistic: Sequence[Wire], average: Node, updates: set[Node], size: int) -> float | None:
    """What is left of an average of 1 after a statistic of 0."""
    given = {Wire(average): np.ones(size), **dict.fromkeys(statistic, np.zeros(size))}
    for node in sorted(updates, key=lambda node: node.name):
        is_step = node.op == "Sub" and average in upstream([node.input(1)], [wire.node for wire in statistic])
        is_write = (is_step or node.op.startswith("Assign")) and passed(node.inputs[0]).node is average
        if is_write and (value := probe.number(node.inputs[1], given)) is not None:
            decay = tidy(1 - value if "Sub" in node.op else value, 6)
            if 0 <= decay < 1:
                return decay
    return None
