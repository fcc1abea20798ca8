"""Where `auto` takes a kernel.

The choice depends on shapes and the number of threads, never on a timing or on what is compiled already: the same call
always gives the same bits.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchcorn.kernels.conv import MANY_CHANNELS
from torchcorn.kernels.window import Window

# Each layer costs a fixed time in Python, on one thread, and saves a time that goes with its pixels and its width. In
# `auto`, a batch needs this much of their product for each layer and thread.
_LAYER_VOLUME = 1 << 18
_MOST_THREADS = 4  # With more, stock torch's own fixed costs weigh as much.
_PREDICTION_FACTOR = 8  # Prediction saves less.
_FEW_IMAGES_FACTOR = 1.5  # So does a backward pass with fewer images than threads.
# A few photos to grade are a one-off, which would not repay the second that the kernels take to load.
_PREDICTION_BATCH = 16
_PREDICTION_PIXELS = 1 << 18
# Kernels start once the convolutions of a call have asked for this many multiplications, so that small networks never
# wait for numba to load.
LEAST_WORK = 20e6

_TILE_CHANNELS = 16  # fewer are padded with zeros, except for the colours of a first layer
_TILE_PIXELS = 64  # in a batch; transforming the filters costs the same for any number
_TILE_SIDE = 3
_TILE_GAIN = 3  # One thread on tiles matches this many of stock torch's.
_LARGE_WEIGHT = 1 << 20  # Direct sums lay a weight out afresh, which a large one must repay with enough pixels.
_LARGE_WEIGHT_PIXELS = 128
_HUGE_WEIGHT = 1 << 23  # Each thread has its own sum of the gradient.
_DENSE_INPUTS = 4096
_DENSE_UNITS = 128  # at most, or as few rows in the batch
_ONEDNN_WEIGHTS, _ONEDNN_ROWS = 1 << 17, 64  # at least


def least_batch(module: nn.Module) -> int | None:
    """The fewest pixels on which the kernels repay one thread's work in Python. None if they never do."""
    weights = [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.ndim > 1]
    taps = sum(weight.numel() for weight in weights if weight.ndim == 4)
    if taps:
        return math.ceil(_LAYER_VOLUME * len(weights) / math.sqrt(taps / len(weights)))
    dense = [part for part in module.modules() if isinstance(part, nn.Linear)]
    widest = max((layer.in_features * layer.out_features for layer in dense), default=0)
    if len(dense) == len(weights) and onednn_wins(widest, _ONEDNN_ROWS):
        return max(1, _ONEDNN_ROWS * dense[0].in_features // _MOST_THREADS)
    return None


def is_large(value: Any, least_pixels: int) -> bool:
    """Whether a batch of images is large enough, or any tensor within lists, tuples and dicts is."""
    if not isinstance(value, torch.Tensor):
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        return any(is_large(item, least_pixels) for item in items)
    if value.ndim == 0 or not value.is_cpu or value.is_nested:
        return False
    # The shortest axis is the channels, wherever it stands.
    pixels = value.numel() // max(1, min(value.shape[1:])) if value.ndim == 4 else value.numel()
    threads = min(torch.get_num_threads(), _MOST_THREADS)
    needed = least_pixels * threads
    if torch.is_grad_enabled():
        return pixels >= needed * (_FEW_IMAGES_FACTOR if len(value) < threads else 1)
    return pixels >= _PREDICTION_FACTOR * needed and (len(value) >= _PREDICTION_BATCH or pixels >= _PREDICTION_PIXELS)


def tiles_win(weight: Tensor, count: int, rows: int, columns: int) -> bool:
    """Whether Winograd's algorithm beats direct sums."""
    filters, channels = weight.shape[:2]
    return (
        filters >= _TILE_CHANNELS
        and not MANY_CHANNELS <= channels < _TILE_CHANNELS
        and count * rows * columns >= _TILE_PIXELS
        and min(rows, columns) >= _TILE_SIDE
    )


def convolution_wins(weight: Tensor, window: Window, by_tiles: bool, count: int, pixels: int) -> bool:
    # Where windows overlap, the backward pass gives whole images to threads.
    by_images = torch.is_grad_enabled() and weight.shape[1] > 1 and (window.size, window.stride) != ((1, 1), (1, 1))
    if by_images and count * (_TILE_GAIN if by_tiles else 1) < torch.get_num_threads():
        return False
    return by_tiles or weight.numel() <= (_HUGE_WEIGHT if pixels >= _LARGE_WEIGHT_PIXELS else _LARGE_WEIGHT)


def dense_wins(weight: Tensor, rows: int) -> bool:
    units, inputs = weight.shape
    return torch.is_grad_enabled() and inputs >= _DENSE_INPUTS and min(rows, units) <= _DENSE_UNITS and rows > 1


def onednn_wins(weights: int, rows: int) -> bool:
    is_measured = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_measured and weights >= _ONEDNN_WEIGHTS and rows >= _ONEDNN_ROWS
