"""See each torch call that a module makes. A few go to the kernels, and the rest run as they are."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchcorn.kernels.dispatch import kernels_apply, saved_tensor_hooks
from torchcorn.kernels.live.calls import HANDLERS
from torchcorn.kernels.live.deferred import DESCRIPTIONS
from torchcorn.kernels.live.ledger import Ledger


def _spellings(*names: str) -> list[Any]:
    """Every function and method of these names, in place too."""
    homes = torch, Tensor, functional
    found = (getattr(home, name + end, None) for name in names for end in ("", "_") for home in homes)
    return [function for function in found if function is not None]


# These draw nothing, return no view, and give the same values in any layout.
_ANY_LAYOUT = {
    *HANDLERS,
    *_spellings("sub", "mul", "div", "true_divide", "neg", "abs", "pow", "square", "sqrt", "exp", "clamp", "maximum"),
    *_spellings("sigmoid", "hardsigmoid", "tanh", "gelu", "elu", "selu", "mish", "leaky_relu", "prelu", "softplus"),
    *_spellings("sum", "amax", "group_norm", "interpolate", "new_empty", "new_zeros"),
}
_DROPOUTS = {functional.dropout, functional.dropout2d}

_thread = threading.local()


def run_intercepted(call: Callable[[], Any], takes_all: bool) -> Any:
    if getattr(_thread, "is_intercepted", False):  # An accelerated module inside another.
        return call()
    ledger = Ledger(takes_all)
    _thread.is_intercepted = True
    try:
        with _Interceptor(ledger):
            result = call()
        ledger.compute_all()
    finally:
        _thread.is_intercepted = False
    if ledger.displaced:
        for tensor in _tensors_in([result]):
            ledger.put_back(tensor)
    return result


class _Interceptor(TorchFunctionMode):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger, self.hooks = ledger, saved_tensor_hooks()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func in DESCRIPTIONS or _counts_batches(func, args):
            return func(*args, **kwargs)
        if func in _DROPOUTS and _drops_nothing(args[0], **kwargs):
            return args[0]
        ledger, handler = self.ledger, HANDLERS.get(func)
        # Activation checkpointing runs its part again without us, and expects the same tensors to be saved.
        if handler and kernels_apply() and saved_tensor_hooks() == self.hooks:
            result = handler(ledger, *args, **kwargs)
            if result is not None:
                return result

        ledger.compute_all()  # The call may change what they read.
        if not ledger.displaced:
            return func(*args, **kwargs)
        displaced = [tensor for tensor in _tensors_in((args, kwargs)) if id(tensor) in ledger.displaced]
        if func not in _ANY_LAYOUT or (func is torch.conv2d and _has_larger_weight(*args, **kwargs)):
            for tensor in displaced:
                ledger.put_back(tensor)
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        # A result in place keeps its layout, and a new one follows the first images.
        if displaced and all(result is not tensor for tensor in _tensors_in((args, kwargs))):
            first = next(tensor for tensor in _tensors_in((args, kwargs)) if tensor.ndim == 4)
            if ledger.is_planar(first):
                ledger.note_displaced(result)
        return result


def _counts_batches(func: Any, args: Any) -> bool:
    """Batch norm does so between two calls that fuse."""
    return func is Tensor.add_ and args[0].dtype == torch.int64 and type(args[-1]) is int


def _has_larger_weight(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> bool:
    """Torch would copy it into the images' layout."""
    return weight.numel() > input.numel()


def _drops_nothing(values: Tensor, p: float, training: bool, inplace: bool) -> bool:
    return values.ndim == 4 and (p == 0 or (0 < p <= 1 and not training))


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple | dict):
            yield from _tensors_in(value.values() if isinstance(value, dict) else value)
