"""Pixels and plots as PNG. No user's text is drawn into them: fonts for it are the browser's job."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from torchcorn.evaluation.verdicts import one_for_each_sample
from torchcorn.runs.metrics import Row

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_CURVES = (
    ("train", "loss", "Training loss"),
    ("validation", "accuracy", "Validation accuracy"),
    ("validation", "mae", "Validation MAE"),
    ("train", "learning_rate", "Learning rate"),
)


def png_bytes(pixels: Tensor, longest_side: int | None = None) -> bytes:
    """One CHW image with values from 0 to 255."""
    channels = pixels[:3] if len(pixels) >= 3 else pixels[:1].expand(3, -1, -1)
    image = Image.fromarray(channels.clamp(0, 255).to(torch.uint8).permute(1, 2, 0).numpy())
    if longest_side:
        image.thumbnail((longest_side, longest_side))
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def new_figure(width: float, height: float, plots: int = 1) -> list[Any]:
    """The figure, then the axes of its plots, which stand side by side."""
    from matplotlib.figure import Figure

    figure = Figure((width, height), layout="constrained")
    for axes in figure.subplots(1, plots, squeeze=False)[0]:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return [figure, *figure.axes]


def figure_bytes(figure: Any) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=150)
    return file.getvalue()


def run_colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def curves(logs: Sequence[Sequence[Row]]) -> dict[str, Any] | None:
    """A panel for each logged quantity, with a line for each run."""
    panels = {}
    for split, key, title in _CURVES:
        lines = [[(row["step"], row[key]) for row in log if row["split"] == split and key in row] for log in logs]
        if any(lines):
            panels[title] = lines
    if not panels:
        return None
    figure, *plots = new_figure(3.6 * len(panels), 2.8, len(panels))
    for axes, (title, lines) in zip(plots, panels.items(), strict=True):
        for index, points in enumerate(lines):
            marker = "." if len(points) < 30 else ""
            axes.plot(*np.reshape(points, (-1, 2)).T, color=run_colour(index), linewidth=1.2, marker=marker)
        axes.set(title=title, xlabel="step")
    return {"png": figure_bytes(figure), "panels": len(panels)}


def predicted_against_true(verdicts: np.ndarray) -> bytes:
    """A dot for each sample, over a faint one for each of its shots."""
    figure, axes = new_figure(4.2, 3.6)
    by_sample, middle = one_for_each_sample(verdicts), verdicts["target"].mean()
    axes.axline((middle, middle), slope=1, color="#999", linewidth=1)
    if len(by_sample) < len(verdicts):
        axes.plot(verdicts["target"], verdicts["said"], ".", markersize=3, alpha=0.5, color="#999", label="photo")
    axes.plot(by_sample["target"], by_sample["sample_said"], "o", **_dots(len(by_sample)), label="sample")
    axes.legend(frameon=False, loc="upper left")
    ends = [*axes.get_xlim(), *axes.get_ylim()]
    span = min(ends), max(ends)  # On a scale of their own, answers that hardly vary would look like a good fit.
    axes.set(xlabel="true value", ylabel="predicted value", xlim=span, ylim=span)
    return figure_bytes(figure)


def bias_over_range(verdicts: np.ndarray) -> bytes:
    """Each sample's error, and the mean error in each part of the range."""
    figure, axes = new_figure(4.2, 3.6)
    by_sample = one_for_each_sample(verdicts)
    targets, errors = by_sample["target"], by_sample["sample_said"] - by_sample["target"]
    part_count = min(10, max(1, len(targets) // 6))
    edges = np.quantile(targets, np.arange(1, part_count) / part_count)
    parts = np.unique(np.searchsorted(edges, targets), return_inverse=True)[1]
    axes.axhline(0, color="#999", linewidth=1)
    axes.plot(targets, errors, "o", **_dots(len(targets)), label="sample")
    axes.plot(*(np.bincount(parts, x) / np.bincount(parts) for x in (targets, errors)), "s-", color=COLOURS[1])
    axes.lines[-1].set_label("mean")
    axes.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    axes.set(xlabel="true value", ylabel="predicted minus true")
    return figure_bytes(figure)


def _dots(count: int) -> dict[str, Any]:
    return {"color": COLOURS[0], "markersize": 5 if count < 300 else 2, "alpha": 0.7, "markeredgewidth": 0}
