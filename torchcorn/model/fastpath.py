"""Runs a layer list, on the fast kernels where they win and on stock torch elsewhere.

The kernels read the stock modules' own parameters, so there is one state_dict. The choice depends on shapes alone,
never on a timing or on what is compiled already: the same call always gives the same bits.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from torchcorn.kernels.batch_norm import batch_norm
from torchcorn.kernels.conv import FILTER_SIZES, MANY_CHANNELS, conv_block
from torchcorn.kernels.dense import linear
from torchcorn.kernels.dispatch import kernels_apply
from torchcorn.kernels.lrn import local_response_norm
from torchcorn.kernels.pool import max_pool
from torchcorn.model.layers import (
    FlatLinear,
    GlobalAveragePool,
    LocalResponseNorm,
    PaddedConv2d,
    PaddedMaxPool,
    flatten_hwc,
)
from torchcorn.recipe.layers import BatchNorm, Conv, Dense, GlobalPool, Layer, Lrn, MaxPool, Relu, pair
from torchcorn.recipe.shapes import Placed

# Loading the kernels takes most of a second, and compiling them several. In `auto`, a batch must earn that with this
# many multiplications in its convolutions. Training repeats its batches; a few photos to grade are a one-off.
_TRAINING_WORK = 20e6
_PREDICTION_WORK = 1e9
_PREDICTION_BATCH = 16

# Below these sizes, stock torch is as fast.
_CONV_WORK = 8e6
_CONV_CHANNELS = 16  # fewer are padded with zeros, except for the colours of a first layer
_CONV_PIXELS = 256  # in a batch; transforming the filters costs the same for any number
_CONV_SIDE = 3
_NORM_VALUES = 1 << 20  # in a batch
_DENSE_INPUTS = 4096
_DENSE_UNITS = 128  # at most, or as few rows in the batch

_STOCK_TYPES = {
    Conv: PaddedConv2d,
    Relu: nn.ReLU,
    MaxPool: PaddedMaxPool,
    GlobalPool: GlobalAveragePool,
    Lrn: LocalResponseNorm,
    BatchNorm: nn.BatchNorm2d,
    Dense: FlatLinear,
}


def run_layers(
    plan: Sequence[Placed], modules: Mapping[str, Any], x: Tensor, dropout_masks: Mapping[str, Tensor], kernels: str
) -> Tensor:
    """`kernels` is "stock", "fused" (wherever a kernel exists) or "auto" (wherever one is faster)."""
    is_fast = (kernels == "fused" or (kernels == "auto" and _repays_loading(plan, x))) and _fits(plan[0], x)
    index = 0
    while index < len(plan):
        placed, module = plan[index], modules[plan[index].name]
        result = None
        if is_fast and _fits(placed, x) and (kernels == "fused" or _wins(placed, len(x))):
            run = takewhile(lambda later: _is_untouched(later, modules[later.name]), plan[index : index + 3])
            result = _run_kernel([later.layer for later in run], module, x)
        if result is None:
            result = module(x, dropout_masks[placed.name]) if placed.name in dropout_masks else module(x), 1
        x, covered = result
        index += covered
    return x


def _fits(placed: Placed, x: Tensor) -> bool:
    """Padding is planned for one image size, so any other is left to the stock modules."""
    return kernels_apply(x) and x.dim() == len(placed.input) + 1 and (*x.shape[2:], x.shape[1]) == placed.input


def _work(conv: Placed, batch: int) -> int:
    return batch * conv.weight_count * math.prod(conv.output[:2])


def _repays_loading(plan: Sequence[Placed], x: Tensor) -> bool:
    convolutions = [placed for placed in plan if isinstance(placed.layer, Conv)]
    if not (convolutions and kernels_apply(x)):  # Asked first, since reading the batch size would fix it in an export.
        return False
    batch = len(x)
    work = sum(_work(placed, batch) for placed in convolutions)
    if torch.is_grad_enabled():
        return work >= _TRAINING_WORK
    return work >= _PREDICTION_WORK and batch >= _PREDICTION_BATCH


def _wins(placed: Placed, batch: int) -> bool:
    match placed.layer:
        case Conv():
            height, width, filters = placed.output
            return (
                _work(placed, batch) >= _CONV_WORK
                and filters >= _CONV_CHANNELS
                and not MANY_CHANNELS <= placed.input[2] < _CONV_CHANNELS
                and batch * height * width >= _CONV_PIXELS
                and min(height, width) >= _CONV_SIDE
            )
        case BatchNorm():
            return batch * math.prod(placed.input) >= _NORM_VALUES
        case Dense():
            return math.prod(placed.input) >= _DENSE_INPUTS and min(batch, *placed.output) <= _DENSE_UNITS
    return True


def _is_untouched(placed: Placed, module: nn.Module) -> bool:
    """A kernel does not call the module, so one that has been replaced, patched or hooked runs itself."""
    shared = torch.nn.modules.module
    return type(module) is _STOCK_TYPES.get(type(placed.layer)) and not (
        "forward" in vars(module)
        or module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or shared._has_any_global_hook()
    )


def _run_kernel(layers: Sequence[Layer], module: Any, x: Tensor) -> tuple[Tensor, int] | None:
    """The output of one or more of the leading layers, and their number. `module` is the first one's."""
    match layers:
        case [Conv() as conv, *rest] if pair(conv.kernel) in FILTER_SIZES and pair(conv.stride) == (1, 1):
            # ReLU and max-pooling give the same in either order.
            relu, pool, covered = False, None, 1
            for layer in rest:
                if isinstance(layer, Relu):
                    relu = True
                elif isinstance(layer, MaxPool) and not pool and pair(layer.kernel) == pair(layer.stride) == (2, 2):
                    pool = layer.padding
                else:
                    break
                covered += 1
            return conv_block(x, module.weight, module.bias, padding=conv.padding, relu=relu, pool=pool), covered
        case [MaxPool() as window, *_] if _is_square(window):
            return max_pool(x, pair(window.kernel)[0], pair(window.stride)[0], window.padding), 1
        case [GlobalPool(), *_]:
            return x.permute(0, 2, 3, 1).mean((1, 2)), 1  # This way its gradient is in channels-last memory too.
        case [Lrn(), *_]:
            lrn = module.settings
            return local_response_norm(x, lrn.radius, lrn.bias, lrn.alpha, lrn.beta), 1
        case [BatchNorm(), *rest] if _is_learning(module):
            relu = bool(rest) and isinstance(rest[0], Relu)
            module.num_batches_tracked.add_(1)
            tensors = module.running_mean, module.running_var, module.weight, module.bias
            return batch_norm(x, *tensors, momentum=module.momentum, epsilon=module.eps, relu=relu), 1 + relu
        case [Dense(), *_]:
            return linear(flatten_hwc(x), module.weight, module.bias), 1
    return None


def _is_square(window: MaxPool) -> bool:
    return len({*pair(window.kernel)}) == len({*pair(window.stride)}) == 1


def _is_learning(norm: nn.BatchNorm2d) -> bool:
    return norm.training and norm.affine and norm.track_running_stats and norm.momentum is not None
