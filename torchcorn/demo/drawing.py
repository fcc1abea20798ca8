"""Drawn corn kernels. Wetter ones are drawn larger and paler; that rule is made up, and says nothing of real corn."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

MOISTURE_LEVELS = ("11.8", "13", "14.8", "16.5", "18", "20.6", "22.8", "26.1", "28.7", "30.6")
SIZE = 64

_CANVAS = 2 * SIZE  # Drawn large and shrunk, for smooth edges.
_DRY, _WET = np.array([196, 104, 16]), np.array([240, 222, 132])


def draw_photos(folder: Path, per_level: int, seed: int) -> None:
    """One folder of pictures for each moisture level."""
    random = np.random.default_rng(seed)
    for index, level in enumerate(MOISTURE_LEVELS):
        (folder / level).mkdir(parents=True, exist_ok=True)
        for number in range(per_level):
            picture = draw_kernel(index / (len(MOISTURE_LEVELS) - 1), random)
            picture.save(folder / level / f"generated-{number:03d}.png", compress_level=1)


def draw_kernel(wetness: float, random: np.random.Generator) -> Image.Image:
    """`wetness` runs from 0 to 1. Colour and size scatter around it, so neighbouring levels overlap a little."""
    colour = _DRY + (_WET - _DRY) * random.normal(wetness, 0.022)
    radius = _CANVAS * (0.24 + 0.12 * random.normal(wetness, 0.06))
    centre = _CANVAS * complex(*random.uniform(0.43, 0.57, 2))
    turn = np.exp(2j * np.pi * random.random())
    angles = np.linspace(0, 2 * np.pi, 40)
    # Broad at the crown and narrow at the tip.
    outline = 0.8 * np.sin(angles) * (1 + 0.3 * np.cos(angles)) + 1j * np.cos(angles)
    picture = Image.new("RGB", (_CANVAS, _CANVAS), tuple(random.integers(20, 45) + random.integers(0, 8, 3)))
    pen = ImageDraw.Draw(picture)
    for shape, fill in (
        (outline, colour * 0.8),
        (outline * 0.9, colour),
        (outline * 0.35 - 0.45j, (colour + np.array([250, 240, 210])) / 2),
    ):
        points = centre + radius * turn * shape
        pen.polygon(list(zip(points.real, points.imag, strict=True)), tuple(fill.clip(0, 255).round().astype(int)))
    pixels = np.asarray(picture.filter(ImageFilter.GaussianBlur(1.2)).reduce(2))
    return Image.fromarray(random.normal(pixels, 4).clip(0, 255).astype(np.uint8))
