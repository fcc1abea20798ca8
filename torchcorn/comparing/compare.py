"""`compare`: the same training on TensorFlow and here, side by side."""

import logging
import math
import os
import tempfile
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from torchcorn import __version__
from torchcorn.atomic import atomic_path
from torchcorn.comparing.checks import difference
from torchcorn.comparing.child import Child, own_child, tensorflow_child
from torchcorn.comparing.gradients import check_gradients
from torchcorn.comparing.lockstep import check_draws, hold_against, reference_steps
from torchcorn.comparing.original import compare_original, names_run
from torchcorn.comparing.outcome import check_first_step, tensorflow_outcome, torchcorn_outcome
from torchcorn.comparing.reading import check_reading
from torchcorn.data.opening import DataSource
from torchcorn.errors import InputError
from torchcorn.model.variables import require_twin
from torchcorn.recipe.files import RecipeSource, load_recipe
from torchcorn.recipe.idle import refuse_idle_keys
from torchcorn.recipe.settings import Recipe
from torchcorn.reporting.comparison_section import COMPARISON_VERSION, SCOPE, comparison_figure
from torchcorn.reporting.page import report
from torchcorn.reporting.pictures import figure_bytes
from torchcorn.runs.card import RunInfo
from torchcorn.terminal import progress
from torchcorn.training.job import Job, prepare_job
from torchcorn.training.state import initial_checkpoint

logger = logging.getLogger(__name__)

# Multiplications in the forward passes, which keep each run to about a minute on two cores. They come from the
# shapes and not from a clock, so the same command always makes the same comparison.
_FLOAT64_STEP_WORK, _FLOAT64_WORK, _FLOAT32_WORK = 4e9, 5e10, 6e11
_FLOAT64_STEPS, _FLOAT32_STEPS = (12, 100), (5, 2000)  # The fewest and the most.


def compare(
    recipe: RecipeSource,
    data: DataSource,
    overrides: Iterable[str] = (),
    *,
    original: str | os.PathLike[str] | None = None,
    python: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Train `recipe` on TensorFlow and here from the same weights, batches and masks. `passed` is the verdict.

    Both runs are cut short, and the float64 one takes small batches, unless `overrides` set train.steps or
    train.batch_size. `python` is an interpreter that has TensorFlow. `out` is a folder for comparison.json, .png and
    .html; without it nothing is written.

    Given an imported run in place of a recipe, it runs the model that the run came from beside it, on `data`.
    `original` is that model's path, if it has moved.
    """
    if isinstance(recipe, str | os.PathLike) and names_run(recipe):
        return compare_original(recipe, data, overrides, original=original, python=python, out=out)
    if original is not None:
        raise InputError(f"--original is for comparing an imported run's folder, and {recipe!s:.200} is a recipe.")
    overrides = list(overrides)
    settings = load_recipe(recipe, [*overrides, "train.folds=0"])  # One run on each side, scored on a test split.
    refuse_idle_keys(settings, overrides)
    require_twin(settings, "compare")
    if out is not None and Path(out).is_file():
        raise InputError(f"{out} is a file. Give a folder for the comparison's three files.")
    fixed = {key.strip() for key, _, value in (override.partition("=") for override in overrides) if value.strip()}
    with (
        tensorflow_child(python) as tensorflow,
        tempfile.TemporaryDirectory(prefix="torchcorn-compare-", ignore_cleanup_errors=True) as scratch,
    ):
        version = tensorflow.ask("start", threads=torch.get_num_threads())["version"]
        job = prepare_job(settings, data, Path(scratch), overrides=overrides)
        result = {
            "version": COMPARISON_VERSION,
            "recipe": "" if isinstance(recipe, Recipe) else str(recipe),
            "scope": SCOPE,
            "overrides": overrides,
            "data": str(data),
            "versions": {"tensorflow": version, "torch": str(torch.__version__), "torchcorn": __version__},
            "threads": torch.get_num_threads(),
            **_compare(tensorflow, job, fixed, Path(scratch)),
        }
    # Through JSON and back, so that the result is what the file holds: infinity and NaN become None.
    text = msgspec.json.format(msgspec.json.encode(result), indent=2)
    result = msgspec.json.decode(text)
    if out is not None:
        for name, content in {"json": text + b"\n", "png": figure_bytes(comparison_figure(result))}.items():
            with atomic_path(Path(out) / f"comparison.{name}") as partial:
                partial.write_bytes(content)
        report([Path(out) / "comparison.json"], Path(out) / "comparison.html")
    return result


def _compare(tensorflow: Child, job: Job, fixed: set[str], scratch: Path) -> dict[str, Any]:
    exact, usual = (initial_checkpoint(info) for info in _runs(job.info, fixed))
    sizes = [
        {"steps": each.info.recipe.last_step, "batch_size": each.info.recipe.train.batch_size}
        for each in (exact, usual)
    ]
    logger.info(
        "Comparing %s steps of %s images in float64, and %s steps of %s in float32. The recipe has %s steps of %s; "
        "--set train.steps=N and train.batch_size=N fix both runs.",
        *(f"{number:,}" for size in sizes for number in size.values()),
        f"{job.info.recipe.last_step:,}",
        f"{job.info.recipe.train.batch_size:,}",
    )
    # The timed run comes first, while TensorFlow's peak memory is still that run's alone.
    theirs = tensorflow_outcome(tensorflow, usual, job.train, job.test)
    ours = torchcorn_outcome(usual, job.train, job.test, scratch)
    with own_child("tfrecord") as tfrecord:
        checks = check_reading([each.dataset for each in (job.train, job.test) if each], [tensorflow, tfrecord])
    checks += check_draws(tensorflow, exact, job.train)
    with progress("Both, float64", exact.info.recipe.last_step) as advance:
        arithmetic = hold_against(reference_steps(tensorflow, exact, job.train), exact, job.train, advance)
    checks += [*arithmetic.checks(), *check_first_step(ours, theirs), *check_gradients(tensorflow, exact, job.train)]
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
