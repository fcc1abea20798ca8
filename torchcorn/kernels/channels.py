"""What networks do with whole channels: their means, gates on them, and concatenation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchcorn.kernels import memory
from torchcorn.kernels.dispatch import channels_last, needs_stock_gradients
from torchcorn.kernels.threads import count_parts


def channel_means(images: Tensor, keepdim: bool) -> Tensor:
    """`images.mean((2, 3), keepdim)`."""
    return _ChannelMeans.apply(channels_last(images), keepdim)


def gate_channels(images: Tensor, gates: Tensor) -> Tensor:
    """`images * gates`, with one gate for each image's each channel."""
    return _Gate.apply(channels_last(images), gates.contiguous())


def join_channels(pieces: Sequence[Tensor]) -> Tensor:
    """`torch.cat(pieces, 1)`."""
    return _Join.apply(*map(channels_last, pieces))


def _gate_and_sum(images: Tensor, *operands: Tensor | None) -> None:
    from torchcorn.kernels.native.channel_moves import gate_and_sum

    count, channels, height, width = images.shape
    gate_and_sum(count_parts(count), count, height * width, channels, images, *operands)


class _ChannelMeans(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, keepdim: bool) -> Tensor:
        count, channels, height, width = ctx.shape = images.shape
        sums = memory.empty(count, channels, *(1, 1) * keepdim)
        _gate_and_sum(images, None, None, None, sums)
        return sums.div_(height * width)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # A view takes no memory, and suits any layout.
        count, channels, height, width = ctx.shape
        return (gradient / (height * width)).reshape(count, channels, 1, 1).expand(ctx.shape), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, gates: Tensor) -> Tensor:
        output = memory.empty_images(*images.shape)
        _gate_and_sum(images, gates, output, None, None)
        # As on stock torch, a factor is only kept for the other's gradient, and is otherwise free to change.
        ctx.save_for_backward(images if ctx.needs_input_grad[1] else None, gates if ctx.needs_input_grad[0] else None)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        images, gates = ctx.saved_tensors
        if needs_stock_gradients(gradient):
            return (
                None if gates is None else gradient * gates,
                None if images is None else (gradient * images).sum((2, 3), keepdim=True),
            )
        result = None if gates is None else memory.empty_images(*gradient.shape)
        sums = None if images is None else memory.empty(*gradient.shape[:2], 1, 1)
        _gate_and_sum(channels_last(gradient), gates, result, None if images is None else channels_last(images), sums)
        return result, sums


def _move_pieces(pieces: Sequence[Tensor], widths: list[int], whole: Tensor, joins: bool) -> None:
    from torchcorn.kernels.native.channel_moves import move_pieces

    count, channels, height, width = whole.shape
    addresses, sizes = torch.tensor([[piece.data_ptr() for piece in pieces], widths], device="cpu")
    pixels = count * height * width
    move_pieces(count_parts(pixels), pixels, len(pieces), addresses, sizes, whole, channels, joins)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *pieces: Tensor) -> Tensor:
        count, _, height, width = pieces[0].shape
        ctx.widths = [piece.shape[1] for piece in pieces]
        whole = memory.empty_images(count, sum(ctx.widths), height, width)
        _move_pieces(pieces, ctx.widths, whole, joins=True)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        if needs_stock_gradients(gradient):
            return gradient.split(ctx.widths, 1)
        count, _, height, width = gradient.shape
        pieces = tuple(memory.empty_images(count, channels, height, width) for channels in ctx.widths)
        _move_pieces(pieces, ctx.widths, channels_last(gradient), joins=False)
        return pieces
