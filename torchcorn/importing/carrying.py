"""A TensorFlow checkpoint's weights, averages, optimizer and step as a checkpoint of ours."""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from torchcorn.errors import InputError
from torchcorn.importing.matching import misfit, parameters_in
from torchcorn.importing.recovery import Traced
from torchcorn.model.variables import ENDINGS, Variable, slots_of, to_torch
from torchcorn.recipe.settings import Recipe
from torchcorn.runs.card import RunInfo
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.tf_files.bundle import Tensors

logger = logging.getLogger(__name__)

_SMALLEST_POWER = 1e-30  # Below this, float32 has lost too many digits to count the updates by.


def carry_state(
    info: RunInfo,
    variables: Sequence[Variable],
    tensors: Tensors,
    traced: Traced | None,
    step_in_name: int | None,
    unsaid: list[str],
) -> Checkpoint:
    """Adds to `unsaid` whatever the recipe keeps and the checkpoint lacks, and the reverse."""
    recipe = info.recipe
    dtype = getattr(torch, recipe.train.weight_type)
    stored = {variable.key: tensors[variable.name].reshape(variable.shape) for variable in variables}
    for name in (variable.name for variable in variables if not np.isfinite(stored[variable.key]).all()):
        raise InputError(f"{name} holds NaN or infinity: that training diverged. Use an earlier checkpoint.")
    used = {id(tensors[variable.name]) for variable in variables}
    if unused := [name for name, array in parameters_in(tensors).items() if id(array) not in used]:
        logger.warning("Left out %d variables outside this network, such as %s.", len(unused), ", ".join(unused[:3]))

    averages = _companions("average", variables, tensors, traced)
    if averages and not recipe.average.decay:
        unsaid.append("the checkpoint's averages: they are left out, because average.decay is 0")
    elif recipe.average.decay and not averages:
        unsaid.append("averages: the checkpoint holds none, so they start from the weights")
    averages = stored | averages if averages and recipe.average.decay else {}
    slots = _optimizer_slots(recipe, variables, tensors, traced, dtype)
    if slots_of(recipe) and not slots:
        unsaid.append("the optimizer's state: the checkpoint holds none for it, so it starts from zero")

    step = _stored_step(recipe, tensors, traced)
    updates = _adam_updates(recipe, tensors, traced, step)
    if step is None:
        step = updates if updates is not None else step_in_name or 0
        origin = "Adam's count of updates" if updates is not None else "the number in its name" if step else "zero"
        unsaid.append(f"the step: the checkpoint holds none, so {origin} stands in for it ({step:,})")
    if slots and recipe.optimizer.type == "adam":
        slots |= {f"{key}/step": torch.tensor(float(step if updates is None else updates)) for key in stored}
    weights, averaged = ({key: to_torch(array, dtype) for key, array in each.items()} for each in (stored, averages))
    return Checkpoint(step, info, weights, averaged, slots)


def _companions(role: str, variables: Sequence[Variable], tensors: Tensors, traced: Traced | None) -> Tensors:
    """Each variable's average or optimizer slot, by state_dict key, for those that have one."""
    found = {}
    for variable in variables:
        usual = f"{variable.name}/{ENDINGS[role]}"
        stated = traced.training.companions.get(variable.name, {}).get(role) if traced else None
        # An optimizer made inside a variable scope puts that scope before the whole name.
        scoped = [name for name in tensors if name.endswith(f"/{usual}") and name.rpartition("/")[0] not in tensors]
        name = stated or (usual if usual in tensors or len(scoped) != 1 else scoped[0])
        if name in tensors and not misfit(variable, tensors[name]):
            found[variable.key] = tensors[name].reshape(variable.shape)
    return found


def _optimizer_slots(
    recipe: Recipe, variables: Sequence[Variable], tensors: Tensors, traced: Traced | None, dtype: torch.dtype
) -> dict[str, Tensor]:
    """torch's slots, less Adam's count. A variable that was never trained gets zeros."""
    stored = {slot: _companions(slot, variables, tensors, traced) for slot in slots_of(recipe)}
    if not all(stored.values()):
        return {}
    return {
        f"{variable.key}/{slot}": to_torch(arrays.get(variable.key, np.zeros(variable.shape)), dtype)
        for slot, arrays in stored.items()
        for variable in variables
    }


def _stored_step(recipe: Recipe, tensors: Tensors, traced: Traced | None) -> int | None:
    counters = [name for name, array in tensors.items() if array.shape == () and array.dtype.kind == "i"]
    names = [traced.training.step.name] if traced and traced.training.step else []
    names += [*(recipe.model.tf_step or ())[:1], "global_step", *(counters if len(counters) == 1 else ())]
    for name in names:
        if name in tensors and tensors[name].size == 1:
            if not 0 <= (step := tensors[name].item()) < 2**31:
                raise InputError(f"The checkpoint's step, {name}, is {step}, which no run can be at.")
            return int(step)
    return None


def _adam_updates(recipe: Recipe, tensors: Tensors, traced: Traced | None, step: int | None) -> int | None:
    """How often Adam has updated: each of its two power variables holds beta ** (updates + 1)."""
    names: Mapping[str, str] = traced.training.companions.get("", {}) if traced else {}
    settings = traced.training.sections.get("optimizer", {}) if traced else {}
    at_least = None
    for beta_name in ("beta1", "beta2"):
        power = tensors.get(names.get(f"{beta_name}_power", f"{beta_name}_power"), np.empty(0))
        beta = float(np.float32(settings.get(beta_name, getattr(recipe.optimizer, beta_name))))
        if power.size == 1 and 0 < beta < 1 and 0 <= power.item() <= 1:
            updates = max(round(math.log(max(power.item(), _SMALLEST_POWER), beta)) - 1, 0)
            if power.item() > _SMALLEST_POWER:
                return updates
            at_least = updates
    # Both powers have vanished, and with them the bias correction, so any count from here on does the same.
    return step if at_least is None else max(at_least, step or 0)
