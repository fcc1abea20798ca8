"""Any module on the fast kernels."""

import copy
import functools
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import nn

from torchcorn.errors import InputError
from torchcorn.kernels import memory
from torchcorn.kernels.dispatch import kernels_apply
from torchcorn.kernels.live.choices import is_large, least_batch
from torchcorn.kernels.live.interceptor import run_intercepted

ModuleT = TypeVar("ModuleT", bound=nn.Module)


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
    return _twin_of(module, least_batch(module) if kernels == "auto" else {"fused": 0, "stock": None}[kernels])


def _twin_of(module: ModuleT, least_pixels: int | None) -> ModuleT:
    """With `least_pixels` of 0 the twin takes every kernel, and with None no kernel."""
    plain = vars(type(module)).get("_plain_class", type(module))
    twin = object.__new__(plain if least_pixels is None else _twin_class(plain, least_pixels))
    object.__setattr__(twin, "__dict__", vars(module))
    if least_pixels is not None:
        memory.keep_for(twin)
    return twin


@functools.lru_cache
def _twin_class(plain: Any, least_pixels: int) -> type:
    """Only `__call__` differs, so tracers and compilers, which read `forward`, see the plain module."""

    class Twin(plain):
        _plain_class = plain

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if kernels_apply() and (least_pixels == 0 or is_large((args, kwargs), least_pixels)):
                return run_intercepted(functools.partial(super().__call__, *args, **kwargs), least_pixels == 0)
            return super().__call__(*args, **kwargs)

        def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
            create, arguments, *state = _twin_of(self, None).__reduce_ex__(protocol)
            return _restore_twin, (create, arguments, least_pixels), *state

        if hasattr(plain, "__deepcopy__"):

            def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
                return _twin_of(copy.deepcopy(_twin_of(self, None), memo), least_pixels)

    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(Twin, name, getattr(plain, name))
    return Twin


def _restore_twin(create: Callable[..., nn.Module], arguments: tuple[Any, ...], least_pixels: int) -> nn.Module:
    """Pickles name this function."""
    return _twin_of(create(*arguments), least_pixels)
