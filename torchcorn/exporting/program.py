"""torch.export programs (.pt2)."""

import io
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from torchcorn.exporting import archive
from torchcorn.exporting.blueprint import Parts
from torchcorn.exporting.rewrites import streamlined
from torchcorn.model.resizing import FitImages
from torchcorn.runs.card import ModelCard


class AnySize(nn.Module):
    """`FitImages.forward` with its two branches in the graph."""

    def __init__(self, network: nn.Module, card: ModelCard) -> None:
        super().__init__()
        self.fit, self.network = FitImages(card.shape, card.resize.fit, card.resize.filter), network

    def forward(self, images: Tensor) -> Tensor:
        fit, height, width = self.fit, self.fit.height, self.fit.width

        def unchanged(images: Tensor) -> Tensor:
            # Padding and cutting back gives a size that is known beforehand, as the other branch's is.
            return functional.pad(images, (0, width, 0, height))[:, :, :height, :width]

        def resized(images: Tensor) -> Tensor:
            tall, wide = (partial(fit.filtered, is_tall=is_tall) for is_tall in (True, False))
            return _either(fit.is_tall(*images.shape[2:]), tall, wide, images, *fit.windows(images))

        fits = (images.shape[2] == height) & (images.shape[3] == width)
        return self.network(_either(fits, unchanged, resized, images))


def _either(condition: bool, first: Callable[..., Tensor], second: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """`torch.cond` itself would have TorchDynamo read the branches, which takes seconds."""

    def branch(function: Callable[..., Tensor]) -> Callable[..., tuple[Tensor]]:
        return lambda *tensors: (function(*tensors).clone(memory_format=torch.contiguous_format),)

    return torch.ops.higher_order.cond(condition, branch(first), branch(second), operands)[0]


def export_program(network: nn.Module, card: ModelCard, resizes: bool = True) -> "torch.export.ExportedProgram":
    height, width, channels = card.shape
    axes = {0: "batch", 2: "height", 3: "width"} if resizes else {0: "batch"}
    example = torch.zeros(2, channels, *((37, 53) if resizes else (height, width)), dtype=torch.uint8)
    sizes = {axis: torch.export.Dim(name, min=1) for axis, name in axes.items()}
    program = torch.export.export(AnySize(network, card) if resizes else network, (example,), dynamic_shapes=(sizes,))
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # It would carry this machine's paths into the file.
    return program


def save(network: nn.Module, card: ModelCard, images: Tensor, describe: Callable[[Parts], str]) -> bytes:
    program = export_program(streamlined(network) if isinstance(network, fx.GraphModule) else network, card)
    torch.export.save(program, saved := io.BytesIO())
    return archive.described(saved, describe)


def load(path: Path, device: torch.device) -> Callable[[Tensor], Tensor]:
    from torch.export.passes import move_to_device_pass

    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return move_to_device_pass(torch.export.load(file), device).module()
