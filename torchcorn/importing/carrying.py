"""A TensorFlow model's weights, averages, optimizer and step as a checkpoint of ours."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from torchcorn.data.samples import batch_size_for
from torchcorn.errors import InputError, some_of
from torchcorn.importing.lowering.values import StoredWeight
from torchcorn.importing.tracing.graph_training import FoundTraining
from torchcorn.model.network import Network
from torchcorn.model.variables import ENDINGS, Variable, slots_of, variables_of
from torchcorn.recipe.settings import Recipe
from torchcorn.runs.card import RunInfo
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.tf_files.tensors import Tensors

_SMALLEST_POWER = 1e-30  # Below this, float32 has lost too many digits to count the updates by.
_LEAST_BATCH = 32  # Smaller batches say little of a mean and a variance.


def network_with(
    recipe: Recipe,
    shape: Sequence[int],
    outputs: int,
    weights: Mapping[str, StoredWeight],
    pixels: Tensor | None,
    changed: Tensors | None = None,
) -> Network:
    """The network in evaluation mode. Batch norms that come without statistics get those of `pixels`."""
    dtype = getattr(torch, recipe.train.weight_type)
    network = Network(recipe, shape, outputs, fresh=False).to(dtype).eval()
    state, unmeasured = network.state_dict(), dict[str, None]()
    for variable in variables_of(network.plan):
        if variable.key not in weights:
            unmeasured[variable.key.rpartition(".")[0]] = None
            continue
        array = (changed or {}).get(variable.key, weights[variable.key].array)
        if not np.isfinite(array).all():
            name = weights[variable.key].name
            raise InputError(f"{name} holds NaN or infinity: that training diverged. Use an earlier checkpoint.")
        state[variable.key].copy_(variable.to_torch(array.reshape(variable.shape), dtype))
    if unmeasured and (pixels is None or len(pixels) < 2):
        raise InputError(
            f"The graph normalises by each batch's own statistics in {some_of([*unmeasured], 3)}, and keeps no moving "
            "averages that were ever updated. Give --data, with two or more images to measure them on."
        )
    if unmeasured and pixels is not None:
        # In the order of their labels, the batches would each be of one class.
        mixed = pixels[torch.from_numpy(np.random.default_rng(0).permutation(len(pixels)))]
        count = math.ceil(len(pixels) / max(batch_size_for(tuple(shape)), _LEAST_BATCH))
        _measure_statistics(network, unmeasured, mixed.tensor_split(count))
    return network


def carry_state(
    info: RunInfo,
    weights: Mapping[str, StoredWeight],
    tensors: Tensors,
    training: FoundTraining,
    step_in_name: int | None,
    pixels: Tensor | None,
    unsaid: list[str],
) -> Checkpoint:
    """Adds to `unsaid` whatever the recipe keeps and the checkpoint lacks, and the reverse."""
    recipe, card = info.recipe, info.card
    state = network_with(recipe, card.shape, card.outputs, weights, pixels).state_dict()
    variables = variables_of(info.plan)
    if pixels is not None and (measured := sum(variable.key not in weights for variable in variables) // 2):
        unsaid.append(f"the moving averages of {measured} batch norms: they were measured on {len(pixels):,} images")

    averages, averaged = _companions("average", ENDINGS["average"], weights, tensors, training), {}
    if averages and recipe.average.decay:
        averaged = network_with(recipe, card.shape, card.outputs, weights, pixels, averages).state_dict()
    elif averages:
        unsaid.append("the checkpoint's averages: they are left out, because average.decay is 0")
    elif recipe.average.decay:
        unsaid.append("averages: the checkpoint holds none, so they start from the weights")
    frozen = set(recipe.model.freeze)
    trained = [each for each in variables if each.is_trained and not frozen & {each.key, each.key.rpartition(".")[0]}]
    slots = _optimizer_slots(recipe, trained, weights, tensors, training)
    is_said = any("the optimizer's state" in gap or "the loss, the optimizer" in gap for gap in unsaid)
    if slots_of(recipe) and not slots and not is_said:
        unsaid.append("the optimizer's state: the files hold none for it, so it starts afresh")

    step = _stored_step(recipe, tensors, training)
    updates = _adam_updates(recipe, tensors, training, step)
    if step is None:
        step = updates if updates is not None else step_in_name or 0
        origin = "Adam's count of updates" if updates is not None else "the number in its name" if step else "zero"
        if step or not is_said:
            unsaid.append(f"the step: the files hold none, so {origin} stands in for it ({step:,})")
    if slots and recipe.optimizer.type in ("adam", "adamw"):
        slots |= {f"{each.key}/step": torch.tensor(float(step if updates is None else updates)) for each in trained}
    return Checkpoint(step, info, state, averaged, slots)


def _companions(
    role: str, ending: str, weights: Mapping[str, StoredWeight], tensors: Tensors, training: FoundTraining
) -> Tensors:
    """Each weight's average or optimizer slot, by state_dict key, for those that have one."""
    # An optimizer made inside a variable scope puts that scope before the whole name.
    found, scoped = {}, [n for n in tensors if n.endswith(f"/{ending}") and n.rpartition("/")[0] not in tensors]
    for key, weight in weights.items():
        name = training.companions.get(weight.name, {}).get(role) or f"{weight.name}/{ending}"
        if name not in tensors and len(others := [other for other in scoped if other.endswith(f"/{name}")]) == 1:
            (name,) = others
        is_float = name in tensors and tensors[name].dtype.kind == "f"
        if is_float and (array := weight.laid_out(tensors[name])) is not None:
            found[key] = array
    return found


def _optimizer_slots(
    recipe: Recipe,
    variables: Sequence[Variable],
    weights: Mapping[str, StoredWeight],
    tensors: Tensors,
    training: FoundTraining,
) -> dict[str, Tensor]:
    """torch's slots, less Adam's count. A variable that was never trained gets the values that they start with."""
    stored = {slot: _companions(slot, ending, weights, tensors, training) for slot, ending in slots_of(recipe).items()}
    # RMSProp's momentum holds the rate, and SGD's does not.
    kinds = {training.sections.get("optimizer", {}).get("type", recipe.optimizer.type), recipe.optimizer.type}
    if kinds == {"rmsprop", "sgd"} or not all(stored.values()):
        return {}
    dtype = getattr(torch, recipe.train.weight_type)
    return {
        f"{each.key}/{slot}": each.to_torch(
            arrays[each.key].reshape(each.shape) if each.key in arrays else np.full(each.shape, slot == "square_avg"),
            dtype,
        )
        for slot, arrays in stored.items()
        for each in variables
    }


def _stored_step(recipe: Recipe, tensors: Tensors, training: FoundTraining) -> int | None:
    counters = [name for name, array in tensors.items() if array.shape == () and array.dtype.kind == "i"]
    names = [training.step.name] if training.step else []
    names += [*(recipe.model.tf_step or ())[:1], "global_step", *(counters if len(counters) == 1 else ())]
    for name in names:
        if name in tensors and tensors[name].size == 1:
            if not 0 <= (step := tensors[name].item()) < 2**31:
                raise InputError(f"The checkpoint's step, {name}, is {step}, which no run can be at.")
            return int(step)
    return None


def _adam_updates(recipe: Recipe, tensors: Tensors, training: FoundTraining, step: int | None) -> int | None:
    """How often Adam has updated: each of its two power variables holds beta ** (updates + 1)."""
    names, settings = training.companions.get("", {}), training.sections.get("optimizer", {})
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


def _measure_statistics(network: nn.Module, names: Iterable[str], batches: Iterable[Tensor]) -> None:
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
