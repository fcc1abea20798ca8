"""Any module on the fast kernels."""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import nn

from torchcorn.errors import InputError
from torchcorn.kernels import memory
from torchcorn.kernels.dispatch import kernels_apply
from torchcorn.kernels.live.interceptor import run_intercepted

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# Watching a module's calls costs microseconds each, and loading the kernels most of a second. In `auto`, a batch must
# have this many pixels to earn that. Training repeats its batches; a few photos to grade are a one-off.
_TRAINING_PIXELS = 1 << 12
_PREDICTION_PIXELS = 1 << 18
_PREDICTION_BATCH = 16


def accelerate(module: ModuleT, kernels: str = "auto") -> ModuleT:
    """A twin of `module` whose calls run on the fast CPU kernels. `module` itself stays on stock torch.

    The two share everything: parameters, children, hooks, attributes and the training flag. `kernels` is "auto"
    (wherever a kernel is faster), "fused" (wherever one exists) or "stock" (nowhere, which undoes `accelerate`).
    """
    if kernels not in ("auto", "fused", "stock"):
        raise InputError(f'kernels must be "auto", "fused" or "stock", not {kernels!r}.')
    if not isinstance(module, nn.Module):
        raise InputError(f"accelerate takes a torch.nn.Module, not {type(module).__name__}.")
    if isinstance(module, torch.jit.ScriptModule):  # Its calls never reach Python.
        return module
    return _twin_of(module, "stock" if kernels == "auto" and not _has_filters(module) else kernels)


def _twin_of(module: ModuleT, kernels: str) -> ModuleT:
    plain = vars(type(module)).get("_plain_class", type(module))
    twin = object.__new__(plain if kernels == "stock" else _twin_class(plain, kernels))
    object.__setattr__(twin, "__dict__", vars(module))
    if kernels != "stock":
        weakref.finalize(twin, memory.release).atexit = False
    return twin


@functools.cache
def _twin_class(plain: Any, kernels: str) -> type:
    """Only `__call__` differs, so tracers and compilers, which read `forward`, see the plain module."""

    class Twin(plain):
        _plain_class = plain

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if kernels_apply() and (kernels == "fused" or _is_large((args, kwargs))):
                return run_intercepted(functools.partial(super().__call__, *args, **kwargs), kernels == "fused")
            return super().__call__(*args, **kwargs)

        def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
            create, arguments, *state = accelerate(self, "stock").__reduce_ex__(protocol)
            return _restore_twin, (create, arguments, kernels), *state

        if hasattr(plain, "__deepcopy__"):

            def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
                return accelerate(copy.deepcopy(accelerate(self, "stock"), memo), kernels)

    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(Twin, name, getattr(plain, name))
    return Twin


def _restore_twin(create: Callable[..., nn.Module], arguments: tuple[Any, ...], kernels: str) -> nn.Module:
    """Pickles name this function."""
    return _twin_of(create(*arguments), kernels)


def _has_filters(module: nn.Module) -> bool:
    has_layers = any(isinstance(layer, nn.Conv2d) for layer in module.modules())  # A lazy one has no weight yet.
    return has_layers or any(tensor.ndim == 4 for tensor in (*module.parameters(), *module.buffers()))


def _is_large(value: Any) -> bool:
    """Whether a batch of images is large enough, or any tensor within lists, tuples and dicts is."""
    if not isinstance(value, torch.Tensor):
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        return any(map(_is_large, items))
    if value.ndim == 0 or not value.is_cpu or value.is_nested:
        return False
    pixels = value.numel() // max(1, min(value.shape[1:])) if value.ndim == 4 else value.numel()
    if torch.is_grad_enabled():
        return pixels >= _TRAINING_PIXELS
    return pixels >= _PREDICTION_PIXELS or (pixels >= _TRAINING_PIXELS and value.shape[0] >= _PREDICTION_BATCH)
