"""The result of `compare` as tables and a plot."""

import math
from collections.abc import Sequence
from typing import Any

from torchcorn.errors import InputError
from torchcorn.reporting.pictures import new_figure

COMPARISON_VERSION = 1
Table = tuple[str, list[str], list[list[str]]]

SCOPE = {
    "shows": "that torchcorn trains this recipe as TensorFlow would, from the same fresh weights",
    "does not show": "that the recipe or an import equals your own model: `torchcorn compare RUN` runs that",
}

_SIDES = {"tensorflow": "TensorFlow", "torchcorn": "torchcorn"}
_LINES = {"tensorflow": {"color": "#e69f00", "linewidth": 4}, "torchcorn": {"color": "#0b3c5d", "linewidth": 1.3}}
_SMALLEST_SHOWN = 1e-17


def comparison_tables(result: dict[str, Any]) -> list[Table]:
    """A title, a header and rows of text for each table."""
    if result["version"] > COMPARISON_VERSION:
        raise InputError(f"This comparison has format {result['version']}, which is too new. Upgrade torchcorn.")
    arithmetic, outcome, versions = result["arithmetic"], result["outcome"], result["versions"]
    checks = [
        [
            check["part"],
            check["name"],
            _number(check["difference"]),
            _number(check["limit"]),
            "ok" if check["passed"] else "MISMATCH",
            check["detail"],
        ]
        for check in result["checks"]
    ]
    rows = {
        "test accuracy": ("accuracy", lambda value: f"{value:.2%}"),
        "test MAE": ("mae", lambda value: f"{value:.4g}"),
        "time a step, without reading": ("step_seconds", lambda value: f"{value * 1000:,.2f} ms"),
        "peak memory": ("peak_bytes", lambda value: f"{value / 2**20:,.0f} MiB"),
    }
    figures = [
        [name, *("NaN" if outcome[side][key] is None else spell(outcome[side][key]) for side in _SIDES)]
        for name, (key, spell) in rows.items()
        if key in outcome["torchcorn"]
    ]
    figures.append(["last loss", *(_number(outcome["losses"][side][-1], 6) for side in _SIDES)])
    drift = None if None in outcome["drift"] else max(outcome["drift"])
    figures.append(["largest drift of the loss", "", _number(drift)])
    length = f"{outcome['steps']:,} of {outcome['recipe_steps']:,} steps"
    return [
        (
            f"Layer outputs in float64: {arithmetic['steps']:,} steps of {arithmetic['batch_size']:,} images",
            ["layer", "largest difference"],
            [[name, _number(gap)] for name, gap in arithmetic["by_layer"].items()],
        ),
        (
            f"Outcome in float32: {length}, batch {outcome['batch_size']:,}, threads {result['threads']}",
            ["", *(f"{name} {versions[side]}" for side, name in _SIDES.items())],
            figures,
        ),
        ("Both sides were built from the recipe", ["this comparison", ""], [*map(list, SCOPE.items())]),
        (_verdict(result), ["part", "check", "difference", "limit", "result", "detail"], checks),
    ]


def comparison_figure(result: dict[str, Any]) -> Any:
    figure, exact, gaps, usual = new_figure(11, 3.4, 3)
    for axes, losses in ((exact, result["losses"]), (usual, result["outcome"]["losses"])):
        for side, name in _SIDES.items():
            marker = "o" if len(losses[side]) == 1 else ""
            axes.plot(*_points(losses[side]), label=name, marker=marker, **_LINES[side])
        finite = [loss for loss in losses["tensorflow"] if loss is not None]
        if finite and 0 < min(finite) < max(finite) / 30:
            axes.set_yscale("log")
    for kind, differences in result["arithmetic"]["by_step"].items():
        steps, values = _points(differences)
        gaps.semilogy(steps, [max(value, _SMALLEST_SHOWN) for value in values], label=kind, marker=".", markersize=3)
    limit = next(check["limit"] for check in result["checks"] if check["part"] == "float64")
    gaps.axhline(limit, color="black", linestyle=":", label="limit")
    titles = ("Loss in float64", "Difference in float64", "Loss in float32")
    for axes, title in zip((exact, gaps, usual), titles, strict=True):
        axes.set(title=title, xlabel="step")
        axes.locator_params("x", nbins=6, integer=True)
        axes.legend(frameon=False, fontsize="small")
    return figure


def _verdict(result: dict[str, Any]) -> str:
    if result["passed"]:
        return "Passed: torchcorn and TensorFlow agree on this recipe"
    if first := result["first_mismatch"]:
        place = f"step {first['step']}, in {first['name']}" + f" ({first['kind']})" * (first["kind"] != "loss")
        diverged = " TensorFlow's own loss is not finite: lower the rate." * (None in result["losses"]["tensorflow"])
        return f"Failed: they first part ways at {place}.{diverged}"
    return f"Failed: {next(check['name'] for check in result['checks'] if not check['passed'])}"


def _points(values: Sequence[float | None]) -> tuple[range, list[float]]:
    return range(1, len(values) + 1), [math.nan if value is None else value for value in values]


def _number(value: float | None, digits: int = 2) -> str:
    if value is None:
        return "not finite"
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}g}"
