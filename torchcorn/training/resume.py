"""Where a run starts: fresh, from an earlier run's weights, or at its own newest checkpoint."""

import dataclasses
import logging

from torchcorn.errors import InputError
from torchcorn.recipe.files import differences
from torchcorn.recipe.layers import Backbone, Weighted
from torchcorn.recipe.settings import Recipe
from torchcorn.runs.card import RunInfo
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.runs.folder import Run, open_checkpoint
from torchcorn.training.state import initial_checkpoint

logger = logging.getLogger(__name__)

# These change when a run stops, what it writes or how it computes, but not what it computes.
_FREE_KEYS = {
    f"train.{key}" for key in ("steps", "log_every", "save_every", "evaluate_every", "keep", "kernels", "start_from")
}


def saved_checkpoint(run: Run, recipe: Recipe) -> Checkpoint | None:
    """The checkpoint to resume from, if the recipe fits it. This comes before any packing, so a refusal is quick."""
    saved = run.newest()
    if saved is None:
        if run.origin_file.exists():
            raise InputError(f"{run.path} was imported, and has no usable checkpoint left. Import it again.")
        if run.checkpoints():
            logger.warning("No checkpoint in %s is whole, so the run starts again from step 0.", run.path)
        return None
    if saved.info.data:
        asked = recipe.sized_for(saved.info.data.count)
        changes = [change for change in differences(saved.info.recipe, asked) if change[0] not in _FREE_KEYS]
        if changes:
            listed = "; ".join(f"{key} was {old!r} and is now {new!r}" for key, old, new in changes)
            raise InputError(
                f"{run.path} was started with another recipe: {listed}. Use a new run folder; "
                f"--set train.start_from={run.path} carries the weights over."
            )
    return saved


def starting_point(run: Run, saved: Checkpoint | None, info: RunInfo) -> Checkpoint:
    if saved is None:
        fresh = initial_checkpoint(info)
        earlier = info.recipe.train.start_from
        return _with_earlier_weights(fresh, open_checkpoint(earlier)) if earlier else fresh
    _check_same_data(run, saved.info, info)
    if saved.step > info.recipe.last_step:
        raise InputError(
            f"{run.path} is at step {saved.step:,}, past this recipe's last step, {info.recipe.last_step:,}. "
            "To go on, raise it with --set train.steps=N."
        )
    logger.info("Resuming %s from step %s.", run.path, f"{saved.step:,}")
    return dataclasses.replace(saved, info=info) if saved.info.data else _adopt_import(run, saved, info)


def _check_same_data(run: Run, old: RunInfo, new: RunInfo) -> None:
    if old.data is None or new.data is None:
        return
    if old.card.classes != new.card.classes:
        difference = f"the classes were {list(old.card.classes)} and are now {list(new.card.classes)}"
    elif old.card != new.card:
        difference = "; ".join(f"{key} was {a} and is now {b}" for key, a, b in differences(old.card, new.card))
    elif old.data.count != new.data.count:
        difference = f"it trained on {old.data.count:,} records, and now there are {new.data.count:,}"
    elif old.data.fingerprint != new.data.fingerprint:
        difference = "the training records differ in content or order"
    else:
        return
    raise InputError(
        f"{run.path} was started with other data ({old.data.source}): {difference}. Use a new run folder; "
        f"--set train.start_from={run.path} carries the weights over."
    )


def _adopt_import(run: Run, saved: Checkpoint, info: RunInfo) -> Checkpoint:
    """An imported recipe is there to be edited, so any edit is accepted that the weights still fit."""
    needed = {name: tensor.shape for name, tensor in initial_checkpoint(info).weights.items()}
    held = {name: tensor.shape for name, tensor in saved.weights.items()}
    if misfits := sorted(name for name in needed | held if needed.get(name) != held.get(name)):
        raise InputError(f"The weights imported into {run.path} do not fit this recipe at: {', '.join(misfits)}.")
    same_optimizer = saved.info.recipe.optimizer.type == info.recipe.optimizer.type
    return dataclasses.replace(saved, info=info, optimizer=saved.optimizer if same_optimizer else {})


def _with_earlier_weights(fresh: Checkpoint, earlier: Checkpoint) -> Checkpoint:
    """Copy every layer. Only the last may differ: it starts afresh where the classes or the task do."""
    old, new = earlier.info.card, fresh.info.card
    head = _head_keys(fresh)
    source = earlier.chosen("ema")
    same_meaning = old.task == new.task and (old.classes == new.classes or not (old.named and new.named))
    fits = {name for name, tensor in fresh.weights.items() if name in source and source[name].shape == tensor.shape}
    if misfits := sorted(set(fresh.weights) - fits - head):
        raise InputError(
            f"train.start_from: the earlier run's layers or image size do not fit this recipe at {', '.join(misfits)}."
        )
    copied = fits if same_meaning and head <= fits else fits - head
    weights = fresh.weights | {name: source[name] for name in copied}
    if old.task == "regression" and head <= copied:
        # The head gives (value - mean) / std, and the new data has its own mean and std.
        for name in head:
            shift = old.value_mean - new.value_mean if name.endswith("bias") else 0
            weights[name] = (weights[name] * old.value_std + shift) / new.value_std
    ending = "." if head <= copied else ", with a new last layer because the classes differ."
    logger.info(
        "Starting from the weights of %s at step %d%s", fresh.info.recipe.train.start_from, earlier.step, ending
    )
    return dataclasses.replace(fresh, weights=weights)


def _head_keys(checkpoint: Checkpoint) -> set[str]:
    last = [placed.name for placed in checkpoint.info.plan if isinstance(placed.layer, Weighted | Backbone)][-1]
    module = [name for name in checkpoint.weights if name.startswith(f"{last}.")][-1].rpartition(".")[0]
    return {name for name in checkpoint.weights if name.rpartition(".")[0] == module}
