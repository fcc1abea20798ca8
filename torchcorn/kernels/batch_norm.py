"""Batch normalisation, a residual sum and an activation as one operator."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchcorn.kernels import memory
from torchcorn.kernels.activation_kinds import Activation
from torchcorn.kernels.dispatch import channels_last, kernels_apply, needs_stock_gradients, stock_gradients
from torchcorn.kernels.threads import count_parts

PerChannel = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]  # running mean, variance; weight, bias


def batch_norm(
    images: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    momentum: float,
    epsilon: float,
    relu: bool = False,
) -> Tensor:
    """Normalise NCHW images by their own statistics, and move the running ones towards those, as torch does."""
    per_channel, activation = (running_mean, running_variance, weight, bias), Activation(relu)
    if not (covers(images, per_channel, True, epsilon) and kernels_apply(images, *per_channel)):
        return activation.stock(functional.batch_norm(images, *per_channel, True, momentum, epsilon))
    images = channels_last(images)
    return normalise(images, weight, bias, measure(images, per_channel, momentum, epsilon), None, activation)


def covers(images: Tensor, per_channel: PerChannel, training: bool, epsilon: float) -> bool:
    mean, variance = per_channel[:2]
    shape = images.shape
    return (
        len(shape) == 4
        and epsilon > 0
        and all(tensor is None or (tensor.shape == shape[1:2] and tensor.is_contiguous()) for tensor in per_channel)
        and (shape.numel() > shape[1] or not training)
        and (training and variance is None if mean is None else variance is not None)
        and not any(tensor is not None and tensor.requires_grad for tensor in (mean, variance))
    )


class Statistics(NamedTuple):
    terms: Tensor  # see `native.finishing`
    epsilon: float
    of_batch: bool  # so that gradients flow through them


def measure(images: Tensor, per_channel: PerChannel, momentum: float, epsilon: float) -> Statistics:
    """The statistics of a batch. The running ones move towards them."""
    from torchcorn.kernels.native import normalisation

    images, batch = channels_last(images), _shape(images)
    sums = memory.empty(batch.groups, 2, batch.padded)
    normalisation.sum_moments(count_parts(batch.groups), batch.groups, batch, images, sums)
    return Statistics(_terms(batch, images, sums, per_channel, momentum, epsilon), epsilon, True)


def recall(channels: int, per_channel: PerChannel, epsilon: float) -> Statistics:
    """The running statistics."""
    from torchcorn.kernels.native.normalisation import norm_shape

    return Statistics(_terms(norm_shape(0, channels), None, None, per_channel, 0.0, epsilon), epsilon, False)


def _terms(
    batch: Any, images: Tensor | None, sums: Tensor | None, per_channel: PerChannel, momentum: float, epsilon: float
) -> Tensor:
    from torchcorn.kernels.native import finishing, normalisation
    from torchcorn.kernels.native.base.simd import LANES

    terms = memory.empty(finishing.VARIANCE + 1, batch.channels)
    operands = images, sums, *per_channel[:2], momentum, epsilon, *per_channel[2:], terms
    normalisation.make_terms(1, batch.padded // LANES, batch, *operands)
    return terms


def _shape(images: Tensor) -> Any:
    from torchcorn.kernels.native.normalisation import norm_shape

    count, channels, height, width = images.shape
    return norm_shape(count * height * width, channels)


def normalise(
    images: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Statistics,
    residual: Tensor | None,
    activation: Activation,
) -> Tensor:
    """After a residual, the activation is ReLU or none."""
    residual = None if residual is None else channels_last(residual)
    return _BatchNorm.apply(channels_last(images), weight, bias, residual, statistics, activation)


def stock_norm(images: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Statistics) -> Tensor:
    from torchcorn.kernels.native.finishing import MEAN, VARIANCE

    mean, variance = (None, None) if statistics.of_batch else (statistics.terms[MEAN], statistics.terms[VARIANCE])
    return functional.batch_norm(images, mean, variance, weight, bias, statistics.of_batch, eps=statistics.epsilon)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        statistics: Statistics,
        activation: Activation,
    ) -> Tensor:
        from torchcorn.kernels.native import normalisation

        batch, output = _shape(images), memory.empty_images(*images.shape)
        finish = None, statistics.terms, residual, activation
        normalisation.forward(count_parts(batch.groups), batch.pixels, batch.channels, finish, images, output)
        # As on stock torch, the residual is not kept, and may change afterwards.
        ctx.save_for_backward(images, weight, bias, output if residual is not None and activation else None)
        ctx.settings = batch, statistics, activation
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from torchcorn.kernels.native import normalisation

        images, weight, bias, output = ctx.saved_tensors
        batch, statistics, activation = ctx.settings
        for_images, for_weight, for_bias, for_residual = ctx.needs_input_grad[:4]
        if needs_stock_gradients(gradient):
            stock = functools.partial(_stock, statistics, activation if output is None else Activation.NONE)
            gradient = gradient if output is None else gradient.masked_fill(output <= 0, 0)
            return (
                *stock_gradients(stock, (images, weight, bias), gradient),
                gradient if for_residual else None,
                None,
                None,
            )

        images, gradient, parts = channels_last(images), channels_last(gradient), count_parts(batch.groups)
        output, passed = (None, None) if output is None else (channels_last(output), memory.empty_images(*images.shape))
        sums = memory.empty(batch.groups, 2, batch.padded)
        operands = statistics.terms, images, output, gradient, passed, sums
        normalisation.sum_gradients(parts, batch.groups, batch, activation, *operands)
        if passed is not None:
            gradient, activation = passed, Activation.NONE

        result = memory.empty_images(*images.shape) if for_images else None
        weight_gradient, bias_gradient = memory.empty(batch.channels), memory.empty(batch.channels)
        inputs = statistics.of_batch, activation, statistics.terms, sums, images, gradient
        outputs = memory.empty(parts, 2, batch.padded), result, weight_gradient, bias_gradient
        normalisation.backward(parts, batch.pixels * for_images, batch, *inputs, *outputs)
        gradients = weight_gradient if for_weight else None, bias_gradient if for_bias else None
        return result, *gradients, gradient if for_residual else None, None, None


def _stock(statistics: Statistics, activation: Activation, images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return activation.stock(stock_norm(images, weight, bias, statistics))
