"""`compare`: choose between its two forms, and write the result."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import torch

from torchcorn import __version__
from torchcorn.atomic import atomic_path
from torchcorn.comparing.original.compare_run import compare_run
from torchcorn.comparing.twin.compare_recipe import compare_recipe
from torchcorn.data.opening import DataSource
from torchcorn.errors import InputError
from torchcorn.recipe.files import RecipeSource
from torchcorn.reporting.comparison_section import comparison_figure
from torchcorn.reporting.page import report
from torchcorn.reporting.pictures import figure_bytes
from torchcorn.runs.folder import run_of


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
    if out is not None and Path(out).is_file():
        raise InputError(f"{out} is a file. Give a folder for the comparison's files.")
    program = os.fspath(python) if python else None
    with tempfile.TemporaryDirectory(prefix="torchcorn-compare-", ignore_cleanup_errors=True) as scratch:
        if isinstance(recipe, str | os.PathLike) and _names_run(Path(recipe)):
            result = compare_run(recipe, data, list(overrides), original, program, Path(scratch))
        elif original is None:
            result = compare_recipe(recipe, data, list(overrides), program, Path(scratch))
        else:
            raise InputError(f"--original is for comparing an imported run's folder, and {recipe!s:.200} is a recipe.")
    result["data"] = str(data)
    result["versions"] |= {"torch": str(torch.__version__), "torchcorn": __version__}
    # Through JSON and back, so that the result is what the file holds: infinity and NaN become None.
    text = msgspec.json.format(msgspec.json.encode(result), indent=2)
    result = msgspec.json.decode(text)
    if out is not None:
        _write(Path(out) / "comparison.json", text + b"\n")
        if "recipe" in result:
            _write(Path(out) / "comparison.png", figure_bytes(comparison_figure(result)))
        report([Path(out) / "comparison.json"], Path(out) / "comparison.html")
    return result


def _names_run(path: Path) -> bool:
    return path.suffix == ".safetensors" or (path.is_dir() and bool(run_of(path).checkpoints()))


def _write(path: Path, content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)
