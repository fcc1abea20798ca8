"""How far each layer of an import is from the original's tensor: alone, and with the rounding of all before it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcorn.comparing.checks import difference
from torchcorn.comparing.original.side import OriginalSide
from torchcorn.model.user_module import trained_network
from torchcorn.runs.checkpoint import Checkpoint


class LayerGaps:
    def __init__(self, checkpoint: Checkpoint, weights: str, side: OriginalSide) -> None:
        self.side, origin = side, side.origin
        self.plan, self.network = checkpoint.info.plan, trained_network(checkpoint, weights)
        self.children = dict(self.network.named_children())
        # What leads to the tensor that the original is fed at is not run there.
        names = [placed.name for placed in self.plan]
        self.fed_by = names[: names.index(origin.feed.layer) + 1] if origin.feed.layer in names else []
        self.twins = {name: origin.layers[name] for name in names[len(self.fed_by) :] if name in origin.layers}
        self.tensors = list(dict.fromkeys([*origin.outputs, *(tensor for tensor, _ in self.twins.values())]))
        self.values_an_image = sum(math.prod(placed.output) for placed in self.plan)
        self.alone: dict[str, float] = {}
        self.accumulated: dict[str, float] = {}
        for name, layer in self.children.items():
            layer.train(name in origin.batch_statistics)

    def fed(self, pixels: Tensor) -> np.ndarray:
        """What the original takes for these uint8 NCHW pixels, with the channels last."""
        if not self.fed_by:
            return self.side.origin.feed.from_pixels(pixels.movedim(1, -1).numpy())
        held: list[Tensor] = []
        with self.children[self.fed_by[-1]].register_forward_hook(lambda _, __, output: held.append(output.clone())):
            self.outputs(pixels)
        return held[0].movedim(1, -1).numpy()

    def outputs(self, pixels: Tensor) -> np.ndarray:
        with torch.no_grad():
            return np.asarray(self.network(pixels).reshape(len(pixels), -1), np.float64)

    def add(self, pixels: Tensor) -> None:
        theirs = self.side.tensors(self.fed(pixels), self.tensors)
        self._measure(pixels, theirs, self.accumulated, passes_theirs_on=False)
        self._measure(pixels, theirs, self.alone, passes_theirs_on=True)

    def rows(self, limit: float) -> list[dict[str, Any]]:
        """`before` lists the layers that lead to a row's own, and for which the original has no tensor."""
        unseen: dict[str, list[str]] = {}
        rows = []
        for placed in self.plan[len(self.fed_by) :]:
            name, before = placed.name, [each for source in placed.sources for each in unseen.get(source, ())]
            before = list(dict.fromkeys(before))
            if name not in self.alone:
                unseen[name] = [*before, name]
                continue
            gaps = {"difference": self.alone[name], "accumulated": self.accumulated[name]}
            place = {
                "name": name,
                "before": before,
                "tensor": self.twins[name][0] if name in self.twins else self.side.origin.outputs[0],
            }
            rows.append(place | gaps | {"passed": self.alone[name] <= limit})
        return rows

    def _measure(
        self, pixels: Tensor, theirs: Mapping[str, np.ndarray], gaps: dict[str, float], passes_theirs_on: bool
    ) -> None:
        def watch(name: str, layer: nn.Module) -> Any:
            def hook(_: nn.Module, __: Any, ours: Tensor) -> Tensor:
                tensor, channels_first = self.twins[name]
                twin = _as_torch(theirs[tensor], ours, channels_first)
                gaps[name] = max(gaps.get(name, 0.0), difference(ours.numpy(), twin.numpy()))
                return twin if passes_theirs_on and twin.shape == ours.shape else ours

            return layer.register_forward_hook(hook)

        hooks = [watch(name, self.children[name]) for name, (tensor, _) in self.twins.items() if tensor in theirs]
        try:
            outputs = self.outputs(pixels)
        finally:
            for hook in hooks:
                hook.remove()
        if self.twins.get(last := self.plan[-1].name, ("",))[0] not in theirs:
            gaps[last] = max(gaps.get(last, 0.0), self.side.gap(outputs, self.side.outputs(theirs, len(pixels))))


def _as_torch(theirs: np.ndarray, like: Tensor, channels_first: bool) -> Tensor:
    """In the layout of our tensor. One of another size is left as it is, and so counts as infinitely far."""
    tensor = torch.tensor(theirs, dtype=like.dtype)
    if tensor.numel() != like.numel():
        return tensor
    if like.ndim != 4 or channels_first:
        return tensor.reshape(like.shape)
    return tensor.reshape(like.movedim(1, -1).shape).movedim(-1, 1)
