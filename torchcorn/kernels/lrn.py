"""Local response normalisation, with TensorFlow's parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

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
        return _stock(images, radius, bias, alpha, beta)

    from torchcorn.kernels.native.simd import LANES

    output = _Normalise.apply(channels_last(pad_axis(images, 1, LANES)), radius, bias, alpha)
    return first_channels(output, images.shape[1])


def _stock(images: torch.Tensor, radius: int, bias: float, alpha: float, beta: float) -> torch.Tensor:
    squares = functional.pad(images.square(), (0, 0, 0, 0, radius, radius))
    channels = images.shape[1]
    return (
        images * (bias + alpha * sum(squares[:, start : start + channels] for start in range(2 * radius + 1))) ** -beta
    )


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
            (result,) = stock_gradients(lambda alias: _stock(alias, radius, bias, alpha, _BETA), [images], gradient)
        else:
            result = _run(response.backward, ctx.settings, images, gradient)
        return result, None, None, None
