"""A run's checkpoint as a tf.train.Saver checkpoint, written without TensorFlow."""

import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from torchcorn.atomic import atomic_path
from torchcorn.errors import CheckFailed, InputError
from torchcorn.model.variables import (
    ENDINGS,
    Variable,
    slots_of,
    unnamed_variables,
    variables_of,
)
from torchcorn.recipe.layer_rules import Weighted
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.tf_files.bundle import Tensors, data_file, part_of, read_bundle, write_bundle
from torchcorn.tf_files.saver import STATE_FILE, state_text


def export_tf(checkpoint: Checkpoint, out: str | os.PathLike[str]) -> Path:
    """Write weights, averages, optimizer slots and the step, and return the prefix that `saver.restore` takes.

    `out` is a folder, which gets model-STEP. A name with a suffix or a step, such as model.ckpt or model-20, is
    the prefix itself.
    """
    tensors, prefix = saver_tensors(checkpoint), _prefix(Path(out), checkpoint.step)
    if part_of(prefix, ".meta").exists():
        raise InputError(f"TensorFlow itself saved {prefix}, which this would replace. Export to another folder.")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=prefix.parent) as scratch:
        staged = Path(scratch) / "model"
        write_bundle(staged, tensors)
        stored = read_bundle(staged)
        if stored.keys() != tensors.keys() or any(stored[name].tobytes() != tensors[name].tobytes() for name in stored):
            raise CheckFailed(f"The checkpoint read back differently, so {prefix} was not written.")
        # The index makes a checkpoint visible, so it goes first and comes last: none ever describes other data.
        with atomic_path(part_of(prefix, ".index")) as index, atomic_path(data_file(prefix)) as data:
            part_of(staged, ".index").replace(index)
            data_file(staged).replace(data)
            part_of(prefix, ".index").unlink(missing_ok=True)
    with atomic_path(prefix.with_name(STATE_FILE)) as partial:
        partial.write_text(state_text(prefix), encoding="ascii")
    return prefix


def saver_tensors(checkpoint: Checkpoint) -> Tensors:
    """Every variable that the recipe's graph has, by name. They are float32, as TensorFlow 1 scripts' are."""
    recipe = checkpoint.info.recipe
    variables = variables_of(checkpoint.info.plan)
    named: list[tuple[str, np.ndarray]] = []
    for variable in variables:
        scale, shift, gradient_scale = _to_users_units(checkpoint, variable, variables)
        named.append((variable.name, variable.to_tensorflow(checkpoint.weights[variable.key]) * scale + shift))
        if recipe.average.decay:
            average = variable.to_tensorflow(checkpoint.chosen("ema")[variable.key])
            named.append((f"{variable.name}/{ENDINGS['average']}", average * scale + shift))
        for slot, ending in slots_of(recipe).items() if variable.is_trained else ():
            stored = checkpoint.optimizer.get(f"{variable.key}/{slot}")
            start = np.full(variable.shape, float(slot == "square_avg"))
            # RMSProp's momentum is a movement of the weight; every other slot is a gradient or its square.
            is_movement = (recipe.optimizer.type, slot) == ("rmsprop", "momentum_buffer")
            factor = scale if is_movement else gradient_scale ** (2 if slot in ("exp_avg_sq", "square_avg") else 1)
            value = start if stored is None else variable.to_tensorflow(stored) * factor
            named.append((f"{variable.name}/{ending}", value))
    if recipe.optimizer.type in ("adam", "adamw"):
        updates = max((int(count) for key, count in checkpoint.optimizer.items() if key.endswith("/step")), default=0)
        for name in ("beta1", "beta2"):
            beta = float(np.float32(getattr(recipe.optimizer, name)))
            named.append((f"{name}_power", np.array(beta ** (updates + 1))))
    named = [(name, value.astype("<f4")) for name, value in named]
    unnamed_step = next(unnamed_variables({variable.name for variable in variables}))
    steps = [recipe.model.tf_step] if recipe.model.tf_step else [(unnamed_step, "int32"), ("global_step", "int64")]
    named += [(name, np.array(checkpoint.step, dtype)) for name, dtype in steps]
    for name, uses in Counter(name for name, _ in named).items():
        if uses > 1 or not name or not name.isprintable():
            raise InputError(f"The recipe's tf_names must be distinct, printable and not empty; {name!r} is not.")
    return dict(named)


def _to_users_units(checkpoint: Checkpoint, variable: Variable, variables: list[Variable]) -> tuple[float, ...]:
    """A regression network learns (value - mean) / std, which the last layer must undo, as no predictor follows it.

    Returns the variable's factor and shift, and the factor on its gradient once the loss is in the user's units.
    """
    recipe, mean, scale = checkpoint.info.recipe, checkpoint.info.card.value_mean, checkpoint.info.value_scale
    if (mean, scale) == (0, 1):
        return 1.0, 0.0, 1.0
    last = recipe.model.layers[-1]
    if not isinstance(last, Weighted) or last.bias is False:
        raise InputError("To give values in your units, a TensorFlow 1 export needs a last layer with a bias.")
    loss_scale = scale ** (2 if recipe.loss.error == "squared" else 1)
    if variable not in variables[-2:]:
        return 1.0, 0.0, loss_scale
    return scale, mean if variable is variables[-1] else 0.0, loss_scale / scale


def _prefix(out: Path, step: int) -> Path:
    is_prefix = not out.is_dir() and (out.suffix or out.name.rpartition("-")[2].isdecimal())
    if not is_prefix and out.is_file():
        raise InputError(f"{out} is a file. Give a folder for the TensorFlow checkpoint.")
    return (out.with_suffix("") if out.suffix == ".index" else out) if is_prefix else out / f"model-{step}"
