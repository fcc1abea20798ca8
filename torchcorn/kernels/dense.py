"""A dense layer with very many inputs. Torch's matrix library is good at its forward pass and poor at its gradients."""

from typing import Any

import torch
from torch.nn import functional

from torchcorn.kernels.dispatch import kernels_apply, needs_stock_gradients, stock_gradients

_INPUT_MULTIPLE = 32  # of every blocking's strip


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`torch.nn.functional.linear`."""
    if (
        kernels_apply(inputs, weight, bias)
        and inputs.ndim == weight.ndim == 2
        and inputs.shape[1] % _INPUT_MULTIPLE == 0
        and (bias is None or bias.shape == weight.shape[:1])
    ):
        return _Linear.apply(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight, bias)
        return functional.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from torchcorn.kernels.native.product import wide_product

        inputs, weight, bias = ctx.saved_tensors
        if needs_stock_gradients(gradient):
            return tuple(stock_gradients(functional.linear, (inputs, weight, bias), gradient))
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            wide_product(gradient, weight.contiguous()) if for_inputs else None,
            wide_product(gradient.T, inputs.contiguous()) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
