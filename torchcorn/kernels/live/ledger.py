"""What one call of a module has left open: results that wait, and results that lie differently in memory.

Kernels write channels-last memory. Where stock torch would have written NCHW planes, the difference could show, in
`view`, in which tensors share memory, or in the order of a random draw. So such a tensor is noted as displaced, and is
laid out as stock torch's before any call that could tell.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchcorn.kernels.dispatch import are_plain, channels_first
from torchcorn.kernels.live.deferred import Deferred, Pending, autograd_state, defer
from torchcorn.kernels.live.operations import Convolve, Deferrable

# Without gradients, whole networks wait. The module's Python then runs in one go, and is not driven out of the cache by
# the kernels between its lines, which makes it several times faster.
_LONGEST_CHAIN = {True: 6, False: 200}  # by whether gradients are on


class Ledger:
    def __init__(self, takes_all: bool) -> None:
        self.takes_all = takes_all  # whether a kernel runs even where it is not the faster
        self.work = 0  # multiplications in the convolutions so far
        self.steps: list[weakref.ref[Pending]] = []
        self.displaced: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def waiting_step(self, tensor: Any) -> Pending | None:
        """The step behind a tensor, if a further operation may join it."""
        if type(tensor) is Deferred:
            step = tensor.step
            if step.value is None and step.state == autograd_state() and step.depth < _LONGEST_CHAIN[step.state[0]]:
                return step
        return None

    def will_have_values(self, images: Tensor) -> bool:
        """Like `has_values`, but without gradients the images may go on waiting."""
        return bool(not torch.is_grad_enabled() and self.waiting_step(images)) or self.has_values(images)

    def has_values(self, *tensors: Any) -> bool:
        """Compute these if they wait, and tell whether kernels can read them."""
        for tensor in tensors:
            if type(tensor) is Deferred:
                tensor.step.compute()
        return are_plain(*tensors)

    def defer(
        self, images: Tensor, operation: Deferrable, shape: Sequence[int] | None = None, in_place: bool = False
    ) -> Tensor | None:
        """The result of an operation, to be computed later. None if stock torch has to run it now."""
        earlier = self.waiting_step(images)
        if earlier is None and (in_place or not self.has_values(images)):
            return None
        # A convolution follows its weight's layout too.
        is_planar = self.is_planar(images) and not any(map(_lies_channels_last, _filters(operation)))
        step = Pending(earlier or images, operation, self.note_displaced if is_planar else None)
        self.steps.append(weakref.ref(step))
        return defer(step, shape or images.shape, images if in_place else None)  # type: ignore[arg-type]

    def compute_all(self) -> None:
        steps, self.steps = self.steps, []
        for watch in steps:
            if (step := watch()) and step.held_by() is not None:
                step.compute()

    def is_planar(self, images: Tensor) -> bool:
        """Whether this tensor would lie in NCHW planes on stock torch."""
        if type(images) is Deferred:
            return images.step.on_displaced is not None
        return id(images) in self.displaced or not _lies_channels_last(images)

    def following(self, sources: Sequence[Tensor], result: Tensor) -> Tensor:
        """Note a result that stock torch would lay out channels-last only if all its sources were."""
        if any(map(self.is_planar, sources)):
            self.note_displaced(result)
        return result

    def note_displaced(self, result: Any) -> None:
        if type(result) is Tensor and result.ndim == 4 and not result.is_contiguous():
            self.displaced[id(result)] = result

    def put_back(self, tensor: Tensor) -> None:
        """No view of a displaced tensor exists, so it can change its memory and stay the same tensor."""
        if self.displaced.pop(id(tensor), None) is not None:
            tensor.data = channels_first(tensor.detach())


def _filters(operation: Deferrable) -> Sequence[Any]:
    return operation.tensors[:1] if isinstance(operation, Convolve) else ()


def _lies_channels_last(images: Tensor) -> bool:
    _, channel, row, column = images.stride()
    return 0 < channel <= column <= row and channel < row
