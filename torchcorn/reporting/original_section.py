"""The result of `compare RUN` as tables and a plot."""

import math
from typing import Any

from torchcorn.errors import InputError
from torchcorn.reporting.pictures import new_figure

ORIGINAL_VERSION = 1
Table = tuple[str, list[str], list[list[str]]]

_SMALLEST_SHOWN = 1e-9
_MOST_NAMED_TICKS = 40


def original_verdict(result: dict[str, Any]) -> str:
    if result["version"] > ORIGINAL_VERSION:
        raise InputError(f"This comparison has format {result['version']}, which is too new. Upgrade torchcorn.")
    if result["passed"] and result["uses_batch_statistics"]:
        return "Passed: every layer agrees, but the original's answers depend on their batch and the import's do not"
    if result["passed"]:
        return f"Passed: the import computes what the original does, on {result['count']:,} images"
    if first := result["first_mismatch"]:
        return f"Failed: the import first parts from the original at {' or '.join([*first['before'], first['name']])}"
    if better := result["better_range"]:
        black, white = better["range"]
        return (
            f"Failed: the layers agree, but the pixel range looks wrong. On pixels from {black:g} to {white:g}, "
            f"the original gets {better['accuracy']:.1%} of {better['count']:,} images right in place of "
            f"{better['in_place_of']:.1%}. Import it again with --data"
        )
    if result["scores_worse"]:
        return "Failed: the layers agree, but with its stored batch statistics the import scores worse"
    return "Failed: no one layer parts from the original, but the outputs do"


def original_tables(result: dict[str, Any]) -> list[Table]:
    """A title, a header and rows of text for each table: the outcome, and then the layers."""
    outputs, scores, versions = result["outputs"], result["scores"], result["versions"]
    library = f"TensorFlow {versions['tensorflow']}" + (f", Keras {versions['keras']}" if versions.get("keras") else "")
    outcome = [
        ["original", f"{result['original']} ({result['form']}), run in {library}"],
        ["import", f"{result['run']}, run in torch {versions['torch']}"],
        ["data", result["data"]],
        ["equal answers", f"{outputs['equal']:,} of {result['count']:,} ({outputs['equal_share']:.2%})"],
        ["largest difference of the outputs", f"{_gap(outputs['difference'])} (limit {_gap(outputs['limit'])})"],
    ]
    for side, name in (("tensorflow", "the original"), ("torchcorn", "the import")):
        if "accuracy" in scores[side]:
            outcome.append([f"accuracy of {name}", f"{scores[side]['accuracy']:.2%}"])
        elif "mae" in scores[side]:
            outcome.append([f"MAE of {name}", "not finite" if (mae := scores[side]["mae"]) is None else f"{mae:.6g}"])
    outcome += [["note", note] for note in result["notes"]]
    layers = [
        [
            " + ".join([*layer["before"], layer["name"]]),
            layer["tensor"],
            _gap(layer["difference"]),
            _gap(layer["accumulated"]),
            "ok" if layer["passed"] else "MISMATCH",
        ]
        for layer in result["layers"]
    ]
    title = (
        f"Each layer's largest difference on {result['layer_images']:,} images, as a share of the original's largest "
        f"value. Alone, it is given the original's own inputs, and the limit is {_gap(result['limit'])}"
    )
    return [
        (original_verdict(result), ["what", "result"], outcome),
        (title, ["layer", "the original's tensor", "alone", "accumulated", "result"], layers),
    ]


def original_figure(result: dict[str, Any]) -> Any:
    layers = result["layers"]
    figure, axes = new_figure(11, 3.4)
    places = range(1, len(layers) + 1)
    for key, label, style in (
        ("accumulated", "accumulated", {"color": "#e69f00", "linewidth": 2}),
        ("difference", "alone", {"color": "#0b3c5d", "linestyle": "", "marker": "o", "markersize": 4}),
    ):
        gaps = [math.nan if layer[key] is None else max(layer[key], _SMALLEST_SHOWN) for layer in layers]
        axes.semilogy(places, gaps, label=label, **style)
    axes.axhline(result["limit"], color="black", linestyle=":", label="limit")
    if len(layers) <= _MOST_NAMED_TICKS:
        axes.set_xticks(places, [layer["name"][-20:] for layer in layers], rotation=40, ha="right", fontsize="small")
    else:
        axes.locator_params("x", nbins=10, integer=True)
        axes.set_xlabel("layer, in the table's order")
    axes.set_ylabel("largest difference")
    figure.legend(loc="outside upper right", ncols=3, frameon=False, fontsize="small")
    return figure


def _gap(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.1e}" if value else "0"
