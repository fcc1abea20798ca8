"""When a kernel may stand in for stock torch, and how its gradient gives way again."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch.autograd import forward_ad

from torchcorn.kernels import memory
from torchcorn.kernels.threads import count_parts

Padding = Literal["same", "valid"]
_TRANSPOSED_SIZE = 1 << 14  # floats
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


def kernels_apply(*tensors: torch.Tensor | None) -> bool:
    """Whether these are ordinary float32 CPU tensors, and nothing is recording or rewriting torch's operators."""
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
    ):
        return False
    return not tensors or are_plain(*tensors)


def are_plain(*tensors: torch.Tensor | None) -> bool:
    """The part of `kernels_apply` that concerns the tensors."""
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in _PLAIN_TYPES
            and tensor.is_cpu
            and tensor.dtype is torch.float32
            and tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_neg())
            and tensor.numel() > 0
            and torch._C._has_storage(tensor)  # The gradients of `is_grads_batched` have none.
            and forward_ad.unpack_dual(tensor).tangent is None
        ):
            return False
    return _can_compile()


@functools.cache
def _can_compile() -> bool:
    import numba

    return not numba.config.DISABLE_JIT


def saved_tensor_hooks() -> object:
    """The innermost `saved_tensors_hooks`, if any."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def needs_gradients(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def needs_stock_gradients(gradient: torch.Tensor) -> bool:
    """Inside a backward pass: whether its result will be differentiated again, or is otherwise beyond the kernels."""
    return torch.is_grad_enabled() or not kernels_apply(gradient)


def stock_gradients(
    stock: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor | None], gradient: torch.Tensor
) -> list[torch.Tensor | None]:
    """The gradient of each input, by running `stock(*inputs)` under autograd."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Through aliases, the search stops here even if one input was computed from another.
        aliases = [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        wanted = {index: alias for index, alias in enumerate(aliases) if alias is not None and alias.requires_grad}
        found = torch.autograd.grad(stock(*aliases), [*wanted.values()], gradient, create_graph=create_graph)
    by_index = dict(zip(wanted, found, strict=True))
    return [by_index.get(index) for index in range(len(inputs))]


def channels_last(images: torch.Tensor) -> torch.Tensor:
    if images.is_contiguous(memory_format=torch.channels_last):
        return images
    if not (images.is_contiguous() and _repays_transposing(images)):
        return images.contiguous(memory_format=torch.channels_last)
    return _transposed(images, memory.empty_images(*images.shape), images.shape[1])


def channels_first(images: torch.Tensor) -> torch.Tensor:
    if images.is_contiguous():
        return images
    if not (images.is_contiguous(memory_format=torch.channels_last) and _repays_transposing(images)):
        return images.contiguous()
    return _transposed(images, memory.empty(*images.shape), images.shape[2:].numel())


def _repays_transposing(images: torch.Tensor) -> bool:
    """Torch copies between layouts a float at a time."""
    return images.numel() >= _TRANSPOSED_SIZE and not needs_gradients(images) and kernels_apply(images)


def _transposed(source: torch.Tensor, target: torch.Tensor, rows: int) -> torch.Tensor:
    from torchcorn.kernels.native.channel_moves import transpose_each

    count = source.shape[0]
    transpose_each(count_parts(count), count, rows, source.numel() // (count * rows), source, target)
    return target


def pad_axis(tensor: torch.Tensor, axis: int, multiple: int) -> torch.Tensor:
    """Append zeros along one axis, up to a multiple."""
    missing = -tensor.shape[axis] % multiple
    return torch.nn.functional.pad(tensor, (0, 0) * (tensor.ndim - 1 - axis) + (0, missing)) if missing else tensor


def first_channels(images: torch.Tensor, count: int) -> torch.Tensor:
    """Undo the padding of the channels."""
    return images if images.shape[1] == count else channels_last(images[:, :count])
