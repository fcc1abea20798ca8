"""Batch normalisation in training mode, and the ReLU after it, as one operator."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn import functional

from torchcorn.kernels import memory
from torchcorn.kernels.dispatch import channels_last, kernels_apply, needs_stock_gradients, stock_gradients
from torchcorn.kernels.threads import count_parts

if TYPE_CHECKING:
    from torchcorn.kernels.native.normalisation import NormShape

_CHANNEL_MULTIPLE = 16  # of every blocking's lanes


def batch_norm(
    images: torch.Tensor,
    running_mean: torch.Tensor,
    running_variance: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    *,
    momentum: float,
    epsilon: float,
    relu: bool = False,
) -> torch.Tensor:
    """Normalise NCHW images by their own statistics, and move the running ones towards those, as torch does."""
    per_channel = running_mean, running_variance, weight, bias
    if not (
        kernels_apply(images, *per_channel)
        and images.ndim == 4
        and images.shape[1] % _CHANNEL_MULTIPLE == 0
        and images.numel() > images.shape[1]
        and all(tensor.shape == images.shape[1:2] for tensor in per_channel)
    ):
        output = functional.batch_norm(images, *per_channel, training=True, momentum=momentum, eps=epsilon)
        return output.relu() if relu else output

    images = channels_last(images)
    return normalise(images, weight, bias, measure(images, running_mean, running_variance, momentum, epsilon), relu)


class Statistics(NamedTuple):
    mean: torch.Tensor
    variance: torch.Tensor
    epsilon: float
    of_batch: bool  # so that gradients flow through them


def measure(
    images: torch.Tensor, running_mean: torch.Tensor, running_variance: torch.Tensor, momentum: float, epsilon: float
) -> Statistics:
    from torchcorn.kernels.native.normalisation import NormShape

    batch = NormShape(images.numel() // images.shape[1], images.shape[1], False)
    mean, variance = _moments(batch, channels_last(images.detach()))
    running_mean.data.lerp_(mean, momentum)
    running_variance.data.lerp_(variance * (batch.pixels / (batch.pixels - 1)), momentum)
    return Statistics(mean, variance, epsilon, True)


def normalise(images: torch.Tensor, weight: Any, bias: Any, statistics: Statistics, relu: bool) -> torch.Tensor:
    from torchcorn.kernels.native.normalisation import NormShape

    batch = NormShape(images.numel() // images.shape[1], images.shape[1], relu)
    return _BatchNorm.apply(channels_last(images), weight, bias, batch, *statistics[:3])


def stock_norm(
    images: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, statistics: Statistics
) -> torch.Tensor:
    fixed = (None, None) if statistics.of_batch else statistics[:2]
    return functional.batch_norm(images, *fixed, weight, bias, statistics.of_batch, eps=statistics.epsilon)


def _group_sums(kernel: Any, batch: "NormShape", *operands: torch.Tensor) -> torch.Tensor:
    from torchcorn.kernels.native.normalisation import GROUP

    groups = -(-batch.pixels // GROUP)
    sums = memory.empty(groups, 2, batch.channels)
    kernel(count_parts(groups), groups, batch, *operands, sums)
    return sums


def _moments(batch: "NormShape", images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    from torchcorn.kernels.native.normalisation import GROUP, sum_moments

    sums, squares = _group_sums(sum_moments, batch, images).unbind(1)
    origins = images.permute(0, 2, 3, 1).flatten(0, 2)[::GROUP]
    counts = sums.new_full((len(sums), 1), GROUP)
    counts[-1] = (batch.pixels - 1) % GROUP + 1
    mean = sums.addcmul(counts, origins).sum(0) / batch.pixels
    # The sum of (d + shift) squared, where shift leads from the mean to a group's origin.
    shifts = origins - mean
    return mean, squares.addcmul(shifts, (2 * sums).addcmul(counts, shifts)).sum(0) / batch.pixels


def _stock(images: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, epsilon: float, relu: bool) -> torch.Tensor:
    output = functional.batch_norm(images, None, None, weight, bias, training=True, eps=epsilon)
    return output.relu() if relu else output


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        images: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        batch: "NormShape",
        mean: torch.Tensor,
        variance: torch.Tensor,
        epsilon: float,
    ) -> torch.Tensor:
        from torchcorn.kernels.native import normalisation

        precision = (variance + epsilon).rsqrt()
        terms = torch.stack([mean, weight * precision, bias])
        output = memory.empty_images(*images.shape)
        normalisation.forward(count_parts(batch.pixels), batch.pixels, batch, terms, images, output)
        ctx.save_for_backward(images, weight, bias, terms, precision)
        ctx.batch, ctx.stock = batch, functools.partial(_stock, epsilon=epsilon, relu=batch.relu)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from torchcorn.kernels.native import normalisation

        images, weight, bias, terms, precision = ctx.saved_tensors
        if needs_stock_gradients(gradient):
            return *stock_gradients(ctx.stock, (images, weight, bias), gradient), None, None, None, None
        batch, gradient = ctx.batch, channels_last(gradient)
        bias_gradient, moment = _group_sums(normalisation.sum_gradients, batch, terms, images, gradient).sum(0)
        weight_gradient = moment * precision
        corrections = torch.stack([weight_gradient * precision, bias_gradient]) * (weight * precision / -batch.pixels)
        result = memory.empty_images(*images.shape)
        operands = torch.cat([terms, corrections]), images, gradient, result
        normalisation.backward(count_parts(batch.pixels), batch.pixels, batch, *operands)
        return result, weight_gradient, bias_gradient, None, None, None, None
