"""Pillow's resize as tensor arithmetic, so that a model gives the same pixels as `load_photo` wherever it is served.

Pillow filters along one axis and then along the other, with weights of 22 bits, and rounds to bytes after each pass.
Those sums are exact in float64, so a matrix product gives the same bytes. Most of the matrix is zero: each block of
output pixels is multiplied only with the window of input pixels that it reads.

TorchScript, torch.export and ONNX all take this code. So nothing in `resized` branches on the size of the images, and
the geometry is held in tensors.
"""

import math

import torch
from torch import Tensor, nn

from torchcorn.records.photos import Resize

_REACH = {"nearest": 0.5, "box": 0.5, "bilinear": 1.0, "hamming": 1.0, "bicubic": 2.0, "lanczos": 3.0}


class FitImages(nn.Module):
    """Brings uint8 NCHW images of any size to the model's."""

    def __init__(self, shape: tuple[int, int, int], resize: Resize) -> None:
        super().__init__()
        self.height, self.width, self.channels = shape
        self.fit: str = resize.fit
        self.filter: str = resize.filter
        self.reach = _REACH[resize.filter]
        self.block = 8  # Output pixels that share a window.

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype != torch.uint8 or images.dim() != 4:
            raise ValueError("Expected uint8 pixels from 0 to 255, shaped (batch, channels, height, width).")
        channels = images.shape[1]
        if channels != self.channels and channels * self.channels != 3:
            raise ValueError(f"Expected {self.channels} channels in (batch, channels, height, width): {images.shape}.")
        rows, columns = images.shape[2], images.shape[3]
        if rows != self.height or columns != self.width:
            source = images.cpu() if images.is_mps else images  # Apple's GPUs have no float64.
            images = self.resized(source, self.is_tall(rows, columns), 0 if images.is_cuda else 1 << 17).to(
                images.device
            )
        if channels < self.channels:
            return images.expand(-1, 3, -1, -1)
        if channels > self.channels:
            red, green, blue = images.int().split(1, 1)
            return ((19595 * red + 38470 * green + 7471 * blue + 32768) // 65536).to(torch.uint8)
        return images

    def is_tall(self, rows: int, columns: int) -> bool:
        """Whether Pillow starts with the columns, which is then less work."""
        height, width = self._filled(rows, columns)
        return rows - height > max(0, 2 * (columns - width))

    def resized(self, images: Tensor, is_tall: bool, strip: int = 0) -> Tensor:
        """With `strip`, that many pixels are filtered at a time, which keeps their float64 copy in the cache."""
        rows, columns = images.shape[2], images.shape[3]
        one = torch.ones(1, dtype=torch.float64, device=images.device)
        # Rows and columns: of the images, of the part that is kept, of what that part becomes, and of the model.
        whole = kept = torch.cat([one * rows, one * columns])
        filled = wanted = torch.cat([one * self.height, one * self.width])
        if self.fit == "crop":
            kept = _rounded(wanted * (whole / wanted).min()).clamp(min=1)
        elif self.fit == "pad":
            filled = _rounded(whole * (wanted / whole).min()).clamp(min=1)
        first, margin = ((whole - kept) / 2).floor(), ((wanted - filled) / 2).floor()

        pixels = images.transpose(2, 3) if is_tall else images
        for axis in [0, 1] if is_tall else [1, 0]:
            size, length = pixels.shape[3], [self.height, self.width][axis]
            window = (self.block + 2 * math.ceil(self.reach)) * size // self._filled(rows, columns)[axis]
            places = torch.arange((length + self.block - 1) // self.block * self.block, device=images.device)
            places = places.view(-1, 1, self.block) - margin[axis]
            taps, weights = self._weights(places, first[axis], kept[axis] / filled[axis], whole[axis], window + 10)
            weights = weights * ((places >= 0) & (places < filled[axis]))
            lines = pixels.flatten(0, 2)
            if strip:
                lines = torch.cat([_filtered(some, taps, weights) for some in lines.split(strip // size + 1)])
            else:
                lines = _filtered(lines, taps, weights)
            pixels = lines[:, :length].view(pixels.shape[0], pixels.shape[1], pixels.shape[2], length).transpose(2, 3)
        return pixels.transpose(2, 3) if is_tall else pixels

    def _filled(self, rows: int, columns: int) -> list[int]:
        if self.fit != "pad":
            return [self.height, self.width]
        height, width = (2 * rows * self.width // columns + 1) // 2, (2 * columns * self.height // rows + 1) // 2
        return [max(1, min(self.height, height)), max(1, min(self.width, width))]

    def _weights(
        self, places: Tensor, first: Tensor, scale: Tensor, size: Tensor, window: int
    ) -> tuple[Tensor, Tensor]:
        """For the output pixels (blocks, 1, block): what each block reads, and weights (blocks, window, block)."""
        centres = first + (places + 0.5) * scale
        spread = scale.clamp(min=1)
        low, high = _rounded(centres - self.reach * spread), _rounded(centres + self.reach * spread)
        taps = low[:, :, :1] - 1 + torch.arange(window, device=places.device)[:, None]
        if self.filter == "nearest":
            # Pillow steps from pixel to pixel, and its rounding decides a centre that lies on an edge.
            steps = torch.where(places == 0, first + scale / 2, scale * (places > 0))
            weights = (taps == steps.flatten().cumsum(0).view_as(places).floor()).double()
        else:
            weights = self._curve((taps - centres + 0.5) * (1 / spread))
            weights = weights * ((taps >= low.clamp(min=0)) & (taps < torch.minimum(high, size)))
            total = weights.sum(1, keepdim=True)
            weights = _rounded(weights / (total + (total == 0)) * 2**22) / 2**22
        return torch.minimum(taps.clamp(min=0), size - 1).long().flatten(), weights

    def _curve(self, offsets: Tensor) -> Tensor:
        if self.filter == "box":
            return ((offsets > -0.5) & (offsets <= 0.5)).double()
        x = offsets.abs()
        if self.filter == "bilinear":
            curve = 1 - x
        elif self.filter == "bicubic":
            curve = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
        elif self.filter == "hamming":  # Its two constants are float32 in Pillow.
            curve = _sinc(x) * (0.5400000214576721 + 0.46000000834465027 * (math.pi * (x + 0.5)).sin())
        else:
            curve = _sinc(x) * _sinc(x / 3)
        return curve * (x < self.reach)


def _filtered(lines: Tensor, taps: Tensor, weights: Tensor) -> Tensor:
    windows = lines.gather(1, taps.expand(lines.shape[0], -1)).view(-1, weights.shape[0], weights.shape[1])
    sums = torch.bmm(windows.transpose(0, 1).double(), weights)
    return (sums + 0.5).clamp(0, 255).to(torch.uint8).transpose(0, 1).flatten(1)


def _rounded(values: Tensor) -> Tensor:
    return (values + 0.5).floor()


def _sinc(x: Tensor) -> Tensor:
    angle = math.pi * (x + 1e-30)
    return angle.sin() / angle
