"""Whole-batch augmentation, on whichever device holds the pixels."""

import numpy as np
import torch
from torch import Tensor

from torchcorn.recipe.settings import Augment

DRAWS_PER_IMAGE = 9


def augment(pixels: Tensor, settings: Augment, size: tuple[int, ...], draws: np.ndarray, dtype: torch.dtype) -> Tensor:
    """Crop NCHW pixels to `size` and distort them.

    `draws` holds DRAWS_PER_IMAGE uniform numbers for each image. A gain needs one more, and then one for each channel.
    A zoom takes one at the end.
    """
    crop_y, crop_x, shift_y, shift_x, flip_y, flip_x, transpose, brightness, contrast = draws.T[:DRAWS_PER_IMAGE]
    height, width = pixels.shape[2:]
    spans = source_spans(settings, draws)
    rows = _source_lines(height, size[0], settings, crop_y, shift_y, spans, settings.flip_up_down & (flip_y < 0.5))
    columns = _source_lines(width, size[1], settings, crop_x, shift_x, spans, settings.flip_left_right & (flip_x < 0.5))
    rows = (rows + np.arange(len(pixels))[:, None] * height) * width
    if settings.transpose and size[0] == size[1]:
        swapped = transpose[:, None] < 0.5
        rows, columns = np.where(swapped, columns, rows), np.where(swapped, rows, columns)
    pixels = _pick_pixels(pixels, rows, columns)
    if settings.gain or settings.channel_gain:
        # A sensor saturates at white.
        factors = gain_factors(settings, draws[:, DRAWS_PER_IMAGE:][:, : 1 + pixels.shape[1]])
        pixels = pixels.to(dtype).mul_(_per_image(factors, pixels, dtype)).clamp_(max=255)
    if settings.brightness:
        pixels = pixels.to(dtype) + _per_image((2 * brightness - 1) * settings.brightness, pixels, dtype)
    if settings.contrast:
        low, high = settings.contrast
        pixels = adjust_contrast(pixels.to(dtype), _per_image(low + (high - low) * contrast, pixels, dtype))
    return pixels


def gain_factors(settings: Augment, draws: np.ndarray) -> np.ndarray:
    """What each channel of each image is multiplied by."""
    signed = 2 * draws - 1
    return (1 + settings.gain * signed[:, :1]) * (1 + settings.channel_gain * signed[:, 1:])


def source_spans(settings: Augment, draws: np.ndarray) -> np.ndarray:
    """How many source pixels an output pixel spans. Half stay as they are, so that size can still carry the answer."""
    return np.where(draws[:, -1:] < 0.5, 1, (1 + settings.zoom) ** (4 * draws[:, -1:] - 3))


def adjust_contrast(pixels: Tensor, factors: Tensor) -> Tensor:
    """TensorFlow's contrast: about each channel's own mean, and with no clipping."""
    means = pixels.mean((2, 3), keepdim=True)
    return (pixels - means).mul_(factors).add_(means)


def _source_lines(
    full: int,
    cropped: int,
    settings: Augment,
    crop: np.ndarray,
    shift: np.ndarray,
    spans: np.ndarray,
    flipped: np.ndarray,
) -> np.ndarray:
    """For each image, the source row (or column) nearest to each output one, mirrored at the edge."""
    start = np.floor(crop * (full - cropped + 1)) if settings.random_crop else (full - cropped) // 2
    start = start + np.floor(shift * (2 * settings.shift + 1)) - settings.shift
    from_centre = np.arange(cropped) + 0.5 - cropped / 2
    lines = np.floor(start[:, None] + cropped / 2 + spans * from_centre).astype(np.int64) % (2 * full)
    lines = np.minimum(lines, 2 * full - 1 - lines)
    return np.where(flipped[:, None], lines[:, ::-1], lines)


def _pick_pixels(pixels: Tensor, rows: np.ndarray, columns: np.ndarray) -> Tensor:
    """Crop, shift, flip and transpose in one gather: output pixel (y, x) is flat pixel rows[y] + columns[x]."""
    flat = pixels.permute(0, 2, 3, 1).reshape(-1, pixels.shape[1])
    if pixels.device.type == "cpu":  # NumPy copies such short rows several times faster than torch.
        picked = torch.from_numpy(flat.numpy().take(rows[:, :, None] + columns[:, None, :], axis=0))
    else:
        row_starts, offsets = (to_device(torch.from_numpy(lines), pixels.device) for lines in (rows, columns))
        picked = flat[row_starts[:, :, None] + offsets[:, None, :]]
    return picked.permute(0, 3, 1, 2)


def _per_image(values: np.ndarray, pixels: Tensor, dtype: torch.dtype) -> Tensor:
    return to_device(torch.from_numpy(values).to(dtype), pixels.device).view(len(values), -1, 1, 1)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory may be left running, as torch keeps that memory until the copy ends."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor if device.type == "cpu" else tensor.to(device)
