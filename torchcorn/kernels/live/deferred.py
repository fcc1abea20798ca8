"""A result that is computed when it is first needed, together with the operations that were applied to it by then.

The module's code gets a `Deferred`, which has a shape and no values. Computing it turns that same Python object into
an ordinary tensor. An intermediate result that nothing holds by then is never written to memory; one that is still
held, by a variable or a hook, is computed for itself. Either way each operation runs once.

Autograd functions and TorchScript take a tensor's place in the graph without asking Python. For them a `Deferred` has
a gradient of its own, by stock torch, and it stays a wrapper around its values for as long as they hold it.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from torchcorn.kernels.dispatch import channels_last, needs_gradients, saved_tensor_hooks, stock_gradients
from torchcorn.kernels.live.fusion import run_fused
from torchcorn.kernels.live.operations import AddImages, Deferrable

_Notice = Callable[[Tensor], None]
_UNCHANGED = contextlib.nullcontext()

# What a tensor tells without its values.
DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout", "requires_grad")),
    *(getattr(Tensor, name).__get__ for name in ("is_cpu", "is_cuda", "is_nested", "is_sparse", "is_quantized")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, torch.is_floating_point),
}


def autograd_state() -> tuple[bool, bool, Any]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), saved_tensor_hooks()


class Pending:
    """One operation, on a tensor or on the result of an earlier one."""

    def __init__(self, source: "Tensor | Pending", operation: Deferrable, on_displaced: _Notice | None) -> None:
        """`on_displaced` is for a result that stock torch would lay out in NCHW planes, and is told of that result."""
        self.source, self.operation, self.on_displaced = source, operation, on_displaced
        self.state, self.readers, self.depth = autograd_state(), 0, 1
        self.holder: weakref.ref[Deferred] | None = None
        self.value: Tensor | None = None
        if isinstance(source, Pending):
            source.readers, self.depth = source.readers + 1, source.depth + 1
        self.term: Pending | None = None
        if isinstance(operation, AddImages) and isinstance(other := operation.tensors[0], Deferred):
            # The step is kept and not its tensor, which may yet change in place. It must be computed for itself.
            self.term, self.operation = other.step, AddImages(())
            self.term.readers, self.depth = self.term.readers + 2, max(self.depth, self.term.depth + 1)

    def held_by(self) -> "Deferred | None":
        return None if self.holder is None else self.holder()

    def since(self, is_start: Callable[["Pending"], bool]) -> tuple[Tensor, list[Deferrable]]:
        """The nearest tensor or start before this step, computed, and the operations that lead from there to here."""
        source, steps = self.source, [self]
        while isinstance(source, Pending) and not is_start(source):
            steps.append(source)
            source = source.source
        images = source.compute() if isinstance(source, Pending) else source
        for step in steps:
            if step.term is not None:
                step.operation = AddImages((step.term.compute(),))
        return images, [step.operation for step in reversed(steps)]

    def compute(self) -> Tensor:
        if self.value is None:
            with self._state_of_the_call():
                self.value = run_fused(*self.since(Pending._is_wanted))
                self._hand_over(self.value)
            del self.source, self.operation, self.term
        return self.value

    def _is_wanted(self) -> bool:
        return self.value is not None or self.readers > 1 or self.held_by() is not None

    def _hand_over(self, value: Tensor) -> None:
        holder, self.holder = self.held_by(), None
        if holder is None:
            return
        try:
            torch.utils.swap_tensors(holder, value)
        except RuntimeError:  # C++ holds it too, so it stays a wrapper, with the strides that it has shown.
            self.value = value.contiguous() if self.on_displaced else channels_last(value)
            return
        self.value = holder
        vars(holder).update({name: own for name, own in vars(value).items() if own is not self})
        if self.on_displaced:
            self.on_displaced(holder)

    def _state_of_the_call(self) -> contextlib.AbstractContextManager[Any]:
        if autograd_state() == self.state and not torch.is_autocast_enabled("cpu"):
            return _UNCHANGED
        (grad, inference, hooks), stack = self.state, contextlib.ExitStack()
        if hooks != saved_tensor_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks or (Tensor.detach, Tensor.detach)))
        stack.enter_context(torch.inference_mode(inference))
        stack.enter_context(torch.set_grad_enabled(grad))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        return stack


class Deferred(Tensor):
    step: Pending

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch.overrides.enable_reentrant_dispatch():  # so that autograd records what is computed here
            args, kwargs = map_aggregate((args, kwargs or {}), _values)
        return func(*args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        return _computed(self).numpy(force=force)

    def tolist(self) -> Any:
        return _computed(self).tolist()

    def data_ptr(self) -> int:
        return _computed(self).data_ptr()


def _computed(result: Deferred) -> Tensor:
    with torch._C.DisableTorchFunction():
        return result.step.compute()


def _values(argument: Any) -> Any:
    return _computed(argument).detach() if isinstance(argument, Deferred) else argument


def defer(step: Pending, shape: Sequence[int], replacing: Deferred | None = None) -> Deferred | None:
    """The stand-in for a step's result. An operation in place is `replacing` its input; None if that cannot be."""
    if replacing is None:
        result = _stand_in(step, shape)
    else:
        result, earlier = replacing, replacing.step
        earlier.holder = None
        if step.operation.tensors and torch.is_grad_enabled():
            try:
                torch.utils.swap_tensors(replacing, _stand_in(step, shape))
            except RuntimeError:
                earlier.holder = weakref.ref(replacing)
                return None
        elif replacing.requires_grad:
            replacing.grad_fn.operations.append(step.operation)  # type: ignore[union-attr]
    result.step, step.holder = step, weakref.ref(result)
    return result


def _stand_in(step: Pending, shape: Sequence[int]) -> Deferred:
    if torch.is_grad_enabled():
        images, operations = step.since(lambda earlier: earlier.value is not None)
        tensors = [images, *(tensor for operation in operations for tensor in operation.tensors)]
        if needs_gradients(*tensors):
            return _StockGradient.apply(step, shape, operations, *tensors)
    return _empty_stand_in(step, shape)


def _empty_stand_in(step: Pending, shape: Sequence[int]) -> Deferred:
    _, channels, height, width = shape
    strides = (height * width, width, 1) if step.on_displaced else (1, width * channels, channels)
    result = Tensor._make_wrapper_subclass(Deferred, shape, (channels * height * width, *strides), dtype=torch.float32)
    torch._C._set_throw_on_mutable_data_ptr(result)  # A C++ extension then gets an error, and not a null pointer.
    return result


class _StockGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: Pending, shape: Sequence[int], operations: list[Deferrable], *tensors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.operations = operations
        return _empty_stand_in(step, shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        def stock(images: Tensor, *tensors: Tensor) -> Tensor:
            remaining = iter(tensors)
            for operation in ctx.operations:
                images = operation.stock(images, *(next(remaining) for _ in operation.tensors))
            return images

        return None, None, None, *stock_gradients(stock, ctx.saved_tensors, gradient)
