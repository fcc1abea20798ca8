"""Faster forms of a captured graph, still on stock operators."""

import copy
import math

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from torchcorn.exporting.capture import CONVOLUTIONS, add_constant, arguments, as_module, aten, constant
from torchcorn.kernels.winograd_matrices import SIZES, matrices

_CACHE_BYTES = 12 << 20  # For the largest tensor of a piece of the batch. Less leaves two threads too little to share.
_USES_OF_A_WEIGHT = 600  # Every call reads and rearranges its weights, which takes this many multiplies to earn.
_TILE = 8  # Along one axis, the rounding error stays near that of the kernels' tiles of 4x4.
_WINOGRAD_GAIN = 240  # Multiplies that must be saved for each value that is transformed.
_WINOGRAD_PIXELS = 2048  # In one call. With fewer, a dozen small convolutions lose to one.


def streamlined(module: fx.GraphModule, winograd: bool = False) -> fx.GraphModule:
    """Channels-last, with ReLU after max pooling, and in place where it can be."""
    graph, piece = copy.deepcopy(module.graph), images_per_piece(module)
    for node in list(graph.nodes):
        if node.target in CONVOLUTIONS and (weight := constant(node.args[1])) is not None:
            # A convolution's output takes the layout of its weight, and the other operators keep it.
            node.update_arg(1, add_constant(node, weight.to(memory_format=torch.channels_last)))
        elif node.target is aten.max_pool2d.default:
            _speed_up_pool(node)
    for node in graph.nodes:
        if node.target is aten.relu.default and _is_spare(node.args[0]):
            node.target = aten.relu_.default
    for node in graph.nodes:
        if winograd and node.target in CONVOLUTIONS and _winograd_pays(node, piece):
            node.meta["held"] = RowWinograd(node.args[1].meta["held"], constant(node.args[2]), _padding(node))
            node.op, node.args = "call_module", node.args[:1]
    return as_module(graph)


def images_per_piece(module: fx.GraphModule) -> int:
    """As many as stay in the cache, or as it takes to earn the reading of the weights."""
    largest = multiplies = weights = 1
    for node in module.graph.nodes:
        if isinstance(value := node.meta.get("val"), Tensor):
            count = math.prod(size for size in value.shape if isinstance(size, int))
            largest = max(largest, count * value.element_size())
            if node.target in (*CONVOLUTIONS, aten.linear.default) and (weight := constant(node.args[1])) is not None:
                multiplies, weights = multiplies + count * weight[0].numel(), weights + weight.numel()
    return max(1, _CACHE_BYTES // largest, _USES_OF_A_WEIGHT * weights // multiplies)


class RowWinograd(nn.Module):
    """A convolution with Winograd's transform down the rows. At each point, a one-row convolution remains.

    Transforming the columns too would save more multiplies, but leave matrix products so small that stock operators
    run them at a third of a convolution's rate.
    """

    weight: Tensor
    bias: Tensor
    filters: Tensor
    to_points: Tensor
    from_points: Tensor
    probe: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None, padding: list[int]) -> None:
        super().__init__()
        tile, transform, patch = (
            torch.from_numpy(matrices(weight.shape[2], _TILE)[name]) for name in ("tile", "filter", "patch")
        )
        filters = torch.einsum("ph,oihw->powi", transform, weight.double()).float().contiguous()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", weight.new_zeros(len(weight)) if bias is None else bias)
        self.register_buffer("filters", filters.unsqueeze(2).permute(0, 1, 4, 2, 3))
        self.register_buffer("to_points", patch.float())
        self.register_buffer("from_points", tile.T.float().contiguous())
        self.register_buffer("probe", torch.eye(20) * 4095)
        self.padding, self.least_pixels = padding, _WINOGRAD_PIXELS

    def forward(self, x: Tensor) -> Tensor:
        count, channels, rows, columns = x.shape
        is_small = count * rows * columns < self.least_pixels
        # A GPU has better ways, and the transforms would magnify the error of products that are set to be bfloat16.
        if is_small or not x.is_cpu or float((self.probe @ self.probe)[0, 0]) != 4095 * 4095:
            return torch.conv2d(x, self.weight, self.bias, padding=self.padding)
        tile, points = self.from_points.shape
        top = self.padding[0]
        out_rows = rows + 2 * top - (points - tile)
        padded = functional.pad(x.permute(0, 2, 3, 1), [0, 0, 0, 0, top, top + -out_rows % tile])
        patches = padded.unfold(1, points, tile).permute(4, 0, 1, 2, 3)
        tiles = patches.shape[2]
        values = (self.to_points @ patches.flatten(1)).view(points, count, tiles, columns, channels)
        products = [
            torch.conv2d(values[point].permute(0, 3, 1, 2), self.filters[point], padding=[0, self.padding[1]])
            .permute(0, 2, 3, 1)
            .flatten(0, 1)
            for point in range(points)
        ]
        _, out_columns, filters = products[0].shape
        y = torch.bmm(self.from_points.expand(count * tiles, -1, -1), torch.stack(products, 1).flatten(2))
        return y.view(count, tiles * tile, out_columns, filters).add_(self.bias)[:, :out_rows].permute(0, 3, 1, 2)


def pool_in_pairs(x: Tensor) -> Tensor:
    """`max_pool2d(x, 2)` on even sizes, without the indices that it works out."""
    rows = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
    return torch.maximum(rows[:, :, :, ::2], rows[:, :, :, 1::2])


def _speed_up_pool(pool: fx.Node) -> None:
    source, *settings = arguments(pool)
    if source.target is aten.relu.default and len(source.users) == 1:
        pool.replace_all_uses_with(source)
        pool.update_arg(0, source.args[0])
        source.update_arg(0, pool)
        pool.append(source)
    shape = source.meta["val"].shape
    kernel, stride, padding, dilation = ({*sizes} for sizes in settings[:4])
    if (
        kernel | stride == {2}
        and (padding, dilation) == ({0}, {1})
        and len(shape) == 4
        and shape[2] % 2 == shape[3] % 2 == 0
    ):
        pool.target, pool.args = pool_in_pairs, pool.args[:1]


def _is_spare(node: fx.Node) -> bool:
    """Whether `node` makes a new tensor that only one operator reads."""
    makers = (*CONVOLUTIONS, aten.add.Tensor, aten.batch_norm.default, aten.max_pool2d.default, pool_in_pairs)
    return node.target in makers and len(node.users) == 1


def _padding(convolution: fx.Node) -> list[int]:
    _, weight, _, _, padding, *_ = arguments(convolution)
    if isinstance(padding, str):
        return [size // 2 * (padding == "same") for size in weight.meta["held"].shape[2:]]
    return [padding[0], padding[-1]]


def _winograd_pays(convolution: fx.Node, piece: int) -> bool:
    _, weight, bias, stride, _, dilation, groups = arguments(convolution)
    weight, shape = constant(weight), convolution.meta["val"].shape
    if weight is None or (bias is not None and constant(bias) is None) or {*stride, *dilation, groups} != {1}:
        return False
    filters, channels, size, width = weight.shape
    if weight.dtype != torch.float32 or size not in SIZES or width != size or len(shape) != 4:
        return False
    transformed = math.ceil(shape[2] / _TILE) * (_TILE + size - 1)
    saved = (shape[2] * size - transformed) * size * channels * filters
    return (
        saved >= _WINOGRAD_GAIN * transformed * (channels + filters) and piece * shape[2] * shape[3] >= _WINOGRAD_PIXELS
    )
