"""The torch calls that have kernels. Each handler takes its call's own arguments.

A handler returns None to leave the call to stock torch, which then also reports any mistake in it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchcorn.kernels import batch_norm, conv, dense, lrn
from torchcorn.kernels.activation_kinds import Activation
from torchcorn.kernels.channels import channel_means, gate_channels, join_channels
from torchcorn.kernels.live.choices import LEAST_WORK, convolution_wins, dense_wins, onednn_wins, tiles_win
from torchcorn.kernels.live.ledger import Ledger
from torchcorn.kernels.live.operations import Activate, AddImages, Convolve, Normalise, PadImages, TakeMaxima
from torchcorn.kernels.window import Window, tensorflow_window


def _has_started(ledger: Ledger) -> bool:
    return ledger.takes_all or ledger.work >= LEAST_WORK


def _is_images(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4 and not value.is_nested


def _pair(value: Any) -> tuple[int, int]:
    """Negative numbers, which no window fits, for anything but one or two plain integers."""
    values = value if isinstance(value, list | tuple) else (value,)
    return (values[0], values[-1]) if 0 < len(values) <= 2 and all(type(item) is int for item in values) else (-1, -1)


def _window(size: Any, stride: Any, padding: Any) -> Window:
    rows, columns = _pair(padding)
    return Window(_pair(size), _pair(stride), (rows, rows, columns, columns))


def _conv2d(
    ledger: Ledger,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if not (_is_images(input) and _is_images(weight) and _pair(dilation) == (1, 1)):
        return None
    count, _, height, width = input.shape
    filters, _, *size = weight.shape
    window = _window(size, stride, 0 if padding == "valid" else padding)
    if padding == "same" and window.stride == (1, 1):
        window = tensorflow_window(height, width, window.size, 1, "same")
    if not conv.covers(input, weight, bias, window, groups):
        return None
    rows, columns = window.places(height, width)
    pixels = count * rows * columns
    ledger.work += pixels * weight.numel()
    by_tiles = conv.has_tiles(window, groups) and (ledger.takes_all or tiles_win(weight, count, rows, columns))
    wins = ledger.takes_all or convolution_wins(weight, window, by_tiles, count, pixels)
    if not (wins and _has_started(ledger) and ledger.has_values(weight, bias)):
        return None
    earlier = ledger.waiting_step(input)
    if not ((earlier and isinstance(earlier.operation, PadImages)) or ledger.will_have_values(input)):
        return None
    return ledger.defer(input, Convolve(window, groups, by_tiles, (weight, bias)), (count, filters, rows, columns))


def _pad(
    ledger: Ledger, input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor | None:
    if not (_has_started(ledger) and _is_images(input) and mode == "constant" and value in (None, 0, -math.inf)):
        return None
    if len(pad) != 4 or not all(type(margin) is int and margin >= 0 for margin in pad) or not any(pad):
        return None
    (count, channels, height, width), (left, right, top, bottom) = input.shape, pad
    shape = count, channels, top + height + bottom, left + width + right
    return ledger.defer(input, PadImages((top, bottom, left, right), value or 0.0), shape)


def _max_pool2d(
    ledger: Ledger,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    if not (_has_started(ledger) and _is_images(input) and _pair(dilation) == (1, 1)) or return_indices:
        return None
    window = _pool_window(input, kernel_size, stride, padding, ceil_mode)
    return window and ledger.defer(input, TakeMaxima(window), (*input.shape[:2], *window.places(*input.shape[2:])))


def _pool_window(images: Tensor, size: Any, stride: Any, padding: Any, ceil_mode: bool) -> Window | None:
    window, sides = _window(size, size if stride in (None, [], ()) else stride, padding), images.shape[2:]
    top, _, left, _ = window.margins
    if not window.fits(*sides) or 2 * top > window.size[0] or 2 * left > window.size[1]:
        return None
    bottom, right = map(_ceil_margin, sides, window.size, window.stride, (top, left))
    return window.widened((0, bottom, 0, right)) if ceil_mode else window


def _ceil_margin(length: int, size: int, stride: int, padding: int) -> int:
    """What `ceil_mode` adds for one more window, unless that would start beyond the image."""
    missing = -(length + 2 * padding - size) % stride
    return missing if padding + missing < size else 0


def _batch_norm(
    ledger: Ledger,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    per_channel = running_mean, running_var, weight, bias
    if not (_has_started(ledger) and _is_images(input) and batch_norm.covers(input, per_channel, training, eps)):
        return None
    may_wait = not training and ledger.waiting_step(input)
    if not (ledger.has_values(*per_channel) and (may_wait or ledger.has_values(input))):
        return None
    if training:
        statistics = batch_norm.measure(input, per_channel, momentum, eps)
    else:
        statistics = batch_norm.recall(input.shape[1], per_channel, eps)
    return ledger.defer(input, Normalise(statistics, (weight, bias)))


def _activate(activation: Activation, ledger: Ledger, input: Tensor, inplace: bool = False) -> Tensor | None:
    return ledger.defer(input, Activate(activation), in_place=inplace) if ledger.waiting_step(input) else None


def _hardtanh(
    ledger: Ledger, input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor | None:
    return _activate(Activation.RELU6, ledger, input, inplace) if (min_val, max_val) == (0, 6) else None


def _add(in_place: bool, ledger: Ledger, *terms: Any, **options: Any) -> Tensor | None:
    if options or len(terms) != 2 or not all(map(_is_images, terms)) or terms[0].shape != terms[1].shape:
        return None
    images, other = terms if in_place or ledger.waiting_step(terms[0]) else reversed(terms)
    if not (ledger.waiting_step(images) and ledger.will_have_values(other)):
        return None
    if ledger.is_planar(images) != ledger.is_planar(other):
        return None
    return ledger.defer(images, AddImages((other,)), in_place=in_place)


def _mean(ledger: Ledger, input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor | None:
    is_global = isinstance(dim, list | tuple) and sorted(dim) in ([2, 3], [-2, -1])
    if options or not (is_global and _has_started(ledger) and _is_images(input) and ledger.has_values(input)):
        return None
    return channel_means(input, keepdim)


def _multiply(ledger: Ledger, *factors: Any, **options: Any) -> Tensor | None:
    if options or not (_has_started(ledger) and len(factors) == 2 and all(map(_is_images, factors))):
        return None
    images, gates = factors if factors[1].shape[2:] == (1, 1) else reversed(factors)
    if gates.shape != (*images.shape[:2], 1, 1) or not ledger.has_values(images, gates):
        return None
    return ledger.following([images], gate_channels(images, gates))


def _cat(ledger: Ledger, tensors: Sequence[Tensor], dim: Any = 0, **options: Any) -> Tensor | None:
    if options or not (dim in (1, -3) and _has_started(ledger) and tensors and all(map(_is_images, tensors))):
        return None
    if len({(piece.shape[0], piece.shape[2:]) for piece in tensors}) > 1 or not ledger.has_values(*tensors):
        return None
    return ledger.following(tensors, join_channels(tensors))


def _avg_pool2d(
    ledger: Ledger,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    """As a depthwise convolution, where every window has the same divisor."""
    if not (_has_started(ledger) and _is_images(input)) or divisor_override is not None:
        return None
    window = _pool_window(input, kernel_size, stride, padding, False)
    if window is None or window != _pool_window(input, kernel_size, stride, padding, ceil_mode):
        return None
    if (any(window.margins) and not count_include_pad) or not ledger.will_have_values(input):
        return None
    count, depth, *sides = input.shape
    weight = input.new_full((depth, 1, *window.size), 1 / math.prod(window.size))
    return ledger.defer(input, Convolve(window, depth, False, (weight, None)), (count, depth, *window.places(*sides)))


def _adaptive_avg_pool2d(ledger: Ledger, input: Tensor, output_size: Any) -> Tensor | None:
    return _mean(ledger, input, (2, 3), keepdim=True) if _pair(output_size) == (1, 1) else None


def _linear(ledger: Ledger, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not dense.covers(input, weight, bias):
        return None
    if not _has_started(ledger):  # After convolutions, a dense layer is too small a share of the work to matter.
        wins = not ledger.work and onednn_wins(weight.numel(), len(input)) and ledger.has_values(input, weight, bias)
        return dense.linear_by_onednn(input, weight, bias) if wins else None
    if not ledger.has_values(input, weight, bias):
        return None
    return dense.linear(input, weight, bias) if ledger.takes_all or dense_wins(weight, len(input)) else None


def _lrn(ledger: Ledger, images: Tensor, *settings: Any) -> Tensor | None:
    if not (_has_started(ledger) and _is_images(images) and ledger.has_values(images)):
        return None
    return ledger.following([images], lrn.local_response_norm(images, *settings))


HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    torch.conv2d: _conv2d,
    functional.pad: _pad,
    functional.max_pool2d: _max_pool2d,
    torch.max_pool2d: _max_pool2d,
    functional.batch_norm: _batch_norm,
    **dict.fromkeys((functional.relu, torch.relu, Tensor.relu), functools.partial(_activate, Activation.RELU)),
    **dict.fromkeys((torch.relu_, Tensor.relu_), functools.partial(_activate, Activation.RELU, inplace=True)),
    functional.relu6: functools.partial(_activate, Activation.RELU6),
    functional.hardtanh: _hardtanh,
    functional.hardswish: functools.partial(_activate, Activation.HARDSWISH),
    functional.silu: functools.partial(_activate, Activation.SILU),
    **dict.fromkeys((torch.add, Tensor.add), functools.partial(_add, False)),
    Tensor.add_: functools.partial(_add, True),
    **dict.fromkeys((torch.mean, Tensor.mean), _mean),
    functional.adaptive_avg_pool2d: _adaptive_avg_pool2d,
    functional.avg_pool2d: _avg_pool2d,
    **dict.fromkeys((torch.mul, Tensor.mul), _multiply),
    **dict.fromkeys((torch.cat, torch.concat), _cat),
    functional.linear: _linear,
    lrn.stock_lrn: _lrn,
}
