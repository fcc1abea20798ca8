"""TorchScript. torch 2.14 deprecates it, so this is the only file that uses it."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, fx, nn

from torchcorn.exporting import archive
from torchcorn.exporting.blueprint import Parts
from torchcorn.exporting.capture import as_module, aten
from torchcorn.exporting.checking import TOLERANCE, difference
from torchcorn.exporting.rewrites import images_per_piece, streamlined
from torchcorn.model.resizing import FitImages
from torchcorn.runs.card import ModelCard


class InPieces(nn.Module):
    """Fits images to the model, and on a CPU runs `piece` of them at a time. With 0 it runs them all at once."""

    classes: list[str]

    def __init__(self, network: nn.Module, card: ModelCard, piece: int) -> None:
        super().__init__()
        self.fit = FitImages(card.shape, card.resize.fit, card.resize.filter)
        self.network, self.classes, self.piece = network, list(card.classes), piece

    def forward(self, images: Tensor) -> Tensor:
        pixels = self.fit(images)
        if not pixels.is_cpu or self.piece == 0:
            return self.network(pixels)
        # glibc gives freed memory back to the system unless it has seen a block this large come and go, and fetching
        # it again for each piece takes as long as the arithmetic. The block is never touched.
        piece = min(self.piece, torch.empty(30 << 20, dtype=torch.uint8, device=pixels.device).numel())
        return torch.cat([self.network(some) for some in pixels.split(piece)])


def save(network: nn.Module, card: ModelCard, images: Tensor, describe: Callable[[Parts], str]) -> bytes:
    piece = 0
    if isinstance(network, fx.GraphModule):
        expected = network(images)
        if difference(torch.cat([network(image) for image in images.split(1)]), expected) < TOLERANCE / 4:
            piece = images_per_piece(network)  # Else the network reads across the batch.
        fast = streamlined(network, winograd=True)
        network = _scriptable(fast if difference(fast(images), expected) < TOLERANCE / 4 else streamlined(network))
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(InPieces(network, card, piece).eval()), saved := io.BytesIO())
    return archive.described(saved, describe)


def load(path: Path, device: torch.device) -> Callable[[Tensor], Tensor]:
    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.filterwarnings("ignore", ".*torch.jit.*")
        return torch.jit.load(file, device)


def _scriptable(module: fx.GraphModule) -> fx.GraphModule:
    """TorchScript picks an operator's overload itself."""
    for node in module.graph.nodes:
        node.target = (
            aten.size if node.target is aten.sym_size.int else getattr(node.target, "overloadpacket", node.target)
        )
    return as_module(module.graph)
