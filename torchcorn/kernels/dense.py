"""Dense layers, where the matrix library that torch chooses is slow."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchcorn.kernels.dispatch import kernels_apply, needs_stock_gradients, stock_gradients

_INPUT_MULTIPLE = 32  # of every blocking's strip


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` for very many inputs, where torch is good at the output and poor at the gradients."""
    if kernels_apply(inputs, weight, bias) and covers(inputs, weight, bias) and inputs.shape[1] % _INPUT_MULTIPLE == 0:
        return _Linear.apply(inputs, weight, bias, False)
    return functional.linear(inputs, weight, bias)


def covers(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the shapes are right, and the inputs are one row an image."""
    is_flat = inputs.ndim == weight.ndim == 2 and not inputs.is_nested
    return is_flat and inputs.shape[1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])


def linear_by_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On the library of torch's convolutions. Its usual one, MKL, takes nearly twice as long on AMD's AVX-512."""
    return _Linear.apply(inputs, weight, bias, True)


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    # The public way, `to_mkldnn`, copies each operand and loses the gain.
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    from torchcorn.kernels.native.product import wide_product

    return wide_product(left, right.contiguous())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, by_onednn: bool) -> Tensor:
        ctx.save_for_backward(inputs, weight, bias)
        ctx.product = _onednn_product if by_onednn else _wide_product
        if not by_onednn:
            return functional.linear(inputs, weight, bias)
        output = _onednn_product(inputs, weight.T)
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, bias = ctx.saved_tensors
        if needs_stock_gradients(gradient):
            return *stock_gradients(functional.linear, (inputs, weight, bias), gradient), None
        for_inputs, for_weight, for_bias = ctx.needs_input_grad[:3]
        return (
            ctx.product(gradient, weight) if for_inputs else None,
            ctx.product(gradient.T, inputs) if for_weight else None,
            gradient.sum(0) if for_bias else None,
            None,
        )
