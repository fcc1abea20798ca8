"""Pixels and plots as PNG. No user's text is drawn into them: fonts for it are the browser's job."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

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
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def figure_bytes(figure: Any) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=150)
    return file.getvalue()


def run_colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def curves(logs: Sequence[Sequence[Row]]) -> bytes | None:
    """A panel for each logged quantity, with a line for each run."""
    from matplotlib.figure import Figure

    panels = {}
    for split, key, title in _CURVES:
        lines = [[(row["step"], row[key]) for row in log if row["split"] == split and key in row] for log in logs]
        if any(lines):
            panels[title] = lines
    if not panels:
        return None
    figure = Figure((3.6 * len(panels), 2.8), layout="constrained")
    for axes, (title, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for index, points in enumerate(lines):
            marker = "." if len(points) < 30 else ""
            axes.plot(*np.reshape(points, (-1, 2)).T, color=run_colour(index), linewidth=1.2, marker=marker)
        _label(axes, title=title, xlabel="step")
    return figure_bytes(figure)


def predicted_against_true(values: np.ndarray, targets: np.ndarray) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure((3.8, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axline((targets.mean(), targets.mean()), slope=1, color="#999", linewidth=1)
    axes.plot(targets, values, ".", alpha=0.4, color=COLOURS[0])
    _label(axes, xlabel="true value", ylabel="predicted value")
    return figure_bytes(figure)


def _label(axes: Any, **texts: str) -> None:
    axes.set(**texts)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
