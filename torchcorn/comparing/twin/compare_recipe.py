"""Choose the two runs, make them on both sides, and gather the checks."""

import logging
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from torchcorn.comparing.checks import difference
from torchcorn.comparing.child import Child, own_child, tensorflow_child
from torchcorn.comparing.twin.feeding import ShortRun
from torchcorn.comparing.twin.gradients import check_gradients
from torchcorn.comparing.twin.lockstep import check_draws, hold_against, reference_steps
from torchcorn.comparing.twin.outcome import check_first_step, tensorflow_outcome, torchcorn_outcome
from torchcorn.comparing.twin.reading import check_reading
from torchcorn.data.opening import DataSource
from torchcorn.model.variables import require_twin
from torchcorn.recipe.files import RecipeSource, load_recipe
from torchcorn.recipe.idle import refuse_idle_keys
from torchcorn.recipe.settings import Recipe
from torchcorn.reporting.comparison_section import COMPARISON_VERSION, SCOPE
from torchcorn.runs.card import RunInfo
from torchcorn.terminal import progress
from torchcorn.training.job import Job, prepare_job
from torchcorn.training.state import initial_checkpoint

logger = logging.getLogger(__name__)

# Multiplications in the forward passes, which keep each run to about a minute on two cores. They come from the
# shapes and not from a clock, so the same command always makes the same comparison.
_FLOAT64_STEP_WORK, _FLOAT64_WORK, _FLOAT32_WORK = 4e9, 5e10, 6e11
_FLOAT64_STEPS, _FLOAT32_STEPS = (12, 100), (5, 2000)  # The fewest and the most.


def compare_recipe(
    recipe: RecipeSource, data: DataSource, overrides: list[str], python: str | None, scratch: Path
) -> dict[str, Any]:
    settings = load_recipe(recipe, [*overrides, "train.folds=0"])  # One run on each side, scored on a test split.
    refuse_idle_keys(settings, overrides)
    require_twin(settings, "compare")
    fixed = {key.strip() for key, _, value in (override.partition("=") for override in overrides) if value.strip()}
    with tensorflow_child(python) as tensorflow:
        version = tensorflow.ask("start", threads=torch.get_num_threads())["version"]
        return {
            "version": COMPARISON_VERSION,
            "recipe": "" if isinstance(recipe, Recipe) else str(recipe),
            "scope": SCOPE,
            "overrides": overrides,
            "versions": {"tensorflow": version},
            "threads": torch.get_num_threads(),
            **_compare(tensorflow, prepare_job(settings, data, scratch, overrides=overrides), fixed, scratch),
        }


def _compare(tensorflow: Child, job: Job, fixed: set[str], scratch: Path) -> dict[str, Any]:
    exact, usual = (ShortRun(initial_checkpoint(info), job.train) for info in _runs(job.info, fixed))
    sizes = [{"steps": each.recipe.last_step, "batch_size": each.recipe.train.batch_size} for each in (exact, usual)]
    logger.info(
        "Comparing %s steps of %s images in float64, and %s steps of %s in float32. The recipe has %s steps of %s; "
        "--set train.steps=N and train.batch_size=N fix both runs.",
        *(f"{number:,}" for size in sizes for number in size.values()),
        f"{job.info.recipe.last_step:,}",
        f"{job.info.recipe.train.batch_size:,}",
    )
    # The timed run comes first, while TensorFlow's peak memory is still that run's alone.
    theirs = tensorflow_outcome(tensorflow, usual, job.test)
    ours = torchcorn_outcome(usual, job.test, scratch)
    with own_child("tfrecord") as tfrecord:
        checks = check_reading([each.dataset for each in (job.train, job.test) if each], [tensorflow, tfrecord])
    checks += check_draws(tensorflow, exact)
    with progress("Both, float64", exact.recipe.last_step) as advance:
        arithmetic = hold_against(reference_steps(tensorflow, exact), exact, advance)
    checks += [*arithmetic.checks(), *check_first_step(ours, theirs), *check_gradients(tensorflow, exact)]
    return {
        "passed": all(check.passed for check in checks),
        "first_mismatch": next(iter(arithmetic.partings), None),
        "checks": [asdict(check) | {"passed": check.passed} for check in checks],
        "losses": arithmetic.losses,
        "arithmetic": sizes[0] | {"by_step": arithmetic.by_step, "by_layer": arithmetic.by_layer},
        "outcome": sizes[1]
        | {
            "recipe_steps": job.info.recipe.last_step,
            "tensorflow": theirs.figures,
            "torchcorn": ours.figures,
            "losses": {"tensorflow": theirs.losses, "torchcorn": ours.losses},
            "drift": list(map(difference, ours.losses, theirs.losses)),
        },
    }


def _runs(info: RunInfo, fixed: set[str]) -> tuple[RunInfo, RunInfo]:
    """The float64 run that gives the verdict, and the float32 run that gives the figures."""
    recipe = info.recipe
    image_work = max(1, sum(placed.weight_count * math.prod(placed.output[:-1]) for placed in info.plan))

    def run(precision: str, batch_size: int, work: float, bounds: tuple[int, int]) -> RunInfo:
        affordable = min(max(int(work / image_work / batch_size), bounds[0]), bounds[1])
        steps = recipe.last_step if "train.steps" in fixed else min(recipe.last_step, affordable)
        train = replace(recipe.train, steps=steps, batch_size=batch_size, precision=precision)
        return replace(info, recipe=replace(recipe, train=train))

    size = recipe.train.batch_size
    small = size if "train.batch_size" in fixed else min(size, max(2, int(_FLOAT64_STEP_WORK / image_work)))
    return run("float64", small, _FLOAT64_WORK, _FLOAT64_STEPS), run("float32", size, _FLOAT32_WORK, _FLOAT32_STEPS)
