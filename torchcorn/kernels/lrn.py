"""Local response normalisation, with TensorFlow's parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_unary

from torchcorn.kernels import memory
from torchcorn.kernels.dispatch import (
    channels_last,
    first_channels,
    kernels_apply,
    needs_stock_gradients,
    pad_axis,
    stock_gradients,
)
from torchcorn.kernels.threads import count_parts

_BETA = 0.75


def local_response_norm(images: torch.Tensor, radius: int, bias: float, alpha: float, beta: float) -> torch.Tensor:
    """Divide NCHW images by `(bias + alpha * sum of the squares within radius channels) ** beta`."""
    if not (kernels_apply(images) and images.ndim == 4 and beta == _BETA and bias > 0 and radius >= 0):
        return stock_lrn(images, radius, bias, alpha, beta)

    from torchcorn.kernels.native.base.simd import LANES

    output = _Normalise.apply(channels_last(pad_axis(images, 1, LANES)), radius, bias, alpha)
    return first_channels(output, images.shape[1])


def stock_lrn(images: torch.Tensor, radius: int, bias: float, alpha: float, beta: float) -> torch.Tensor:
    """The same on stock operators, for any device, script or export. `accelerate` recognises this function."""
    if has_torch_function_unary(images):
        return handle_torch_function(stock_lrn, (images,), images, radius, bias, alpha, beta)
    # The window sum as a banded 1x1 convolution is several times faster than torch's own LRN, and exports.
    index = torch.arange(images.shape[1], device=images.device)
    band = ((index[:, None] - index).abs() <= radius).to(images.dtype)
    return images * (bias + alpha * functional.conv2d(images * images, band[:, :, None, None])) ** -beta


def _run(kernel: Callable[..., None], settings: tuple[int, float, float], *inputs: torch.Tensor) -> torch.Tensor:
    from torchcorn.kernels.native.response import Response, scratch_size

    count, channels, height, width = inputs[0].shape
    response, pixels = Response(channels, *settings), count * height * width
    parts, size = count_parts(pixels), scratch_size(response)
    result = memory.empty_images(count, channels, height, width)
    kernel(parts, pixels, response, memory.empty(parts, size), size, *map(channels_last, inputs), result)
    return result


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: torch.Tensor, radius: int, bias: float, alpha: float) -> torch.Tensor:
        from torchcorn.kernels.native import response

        ctx.settings = radius, bias, alpha
        ctx.save_for_backward(images)
        return _run(response.forward, ctx.settings, images)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from torchcorn.kernels.native import response

        (images,) = ctx.saved_tensors
        if needs_stock_gradients(gradient):
            radius, bias, alpha = ctx.settings
            (result,) = stock_gradients(lambda alias: stock_lrn(alias, radius, bias, alpha, _BETA), [images], gradient)
        else:
            result = _run(response.backward, ctx.settings, images, gradient)
        return result, None, None, None
