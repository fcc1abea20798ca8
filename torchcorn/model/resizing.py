"""Pillow's resize as tensor arithmetic, so that a model sees the pixels of `load_photo` wherever it is served.

Pillow filters along one axis and then the other, with weights of 22 bits, and rounds to bytes after each pass. Those
sums are exact in float64, so a matrix product gives the same bytes. Most of the matrix is zero: each block of output
pixels is multiplied only with the window of input pixels that it reads.

TorchScript, torch.export and ONNX all take this code, so only `forward` branches on the size of the images.
"""

import math

import torch
from torch import Tensor, nn


class FitImages(nn.Module):
    """Brings uint8 NCHW images of any size to the model's."""

    def __init__(self, shape: tuple[int, int, int], fit: str, filter: str) -> None:
        super().__init__()
        self.height, self.width, self.channels = shape
        self.fit, self.filter = fit, filter
        self.reach = {"box": 0.5, "bicubic": 2.0, "lanczos": 3.0}.get(filter, 1.0)
        self.block = 8  # Output pixels that share a window.

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype != torch.uint8 or images.dim() != 4:
            raise ValueError("Expected uint8 pixels from 0 to 255, shaped (batch, channels, height, width).")
        _, channels, rows, columns = images.shape
        if channels != self.channels and channels * self.channels != 3:
            raise ValueError(f"Expected {self.channels} channels in (batch, channels, height, width): {images.shape}.")
        if rows != self.height or columns != self.width:
            source = images.cpu() if images.is_mps else images  # Apple's GPUs have no float64.
            taps, weights = self.windows(source)
            strip = 1 << (24 if images.is_cuda else 17)
            images = self.filtered(source, taps, weights, self.is_tall(rows, columns), strip).to(images.device)
        if channels < self.channels:
            return images.expand(-1, 3, -1, -1)
        if channels > self.channels:
            red, green, blue = images.int().split(1, 1)
            return ((19595 * red + 38470 * green + 7471 * blue + 32768) // 65536).to(torch.uint8)
        return images

    def is_tall(self, rows: int, columns: int) -> bool:
        """Whether Pillow starts with the vertical pass, which is then less work."""
        height, width = self._filled(rows, columns)
        return rows - height > max(0, 2 * (columns - width))

    def windows(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The pixels that each block reads (axis, blocks, 1, window), and their weights (..., block, window)."""
        rows, columns = images.shape[2], images.shape[3]
        one = torch.ones([1, 1, 1, 1], dtype=torch.float64, device=images.device)
        # Rows and columns: of the images, of the part that is kept, of what that part becomes, and of the model.
        whole = kept = torch.cat([one * rows, one * columns])
        filled = wanted = torch.cat([one * self.height, one * self.width])
        if self.fit == "crop":
            kept = _rounded(wanted * (whole / wanted).min()).clamp(min=1)
        elif self.fit == "pad":
            filled = _rounded(whole * (wanted / whole).min()).clamp(min=1)
        first, scale = ((whole - kept) / 2).floor(), kept / filled

        height, width = self._filled(rows, columns)
        span = self.block + math.ceil(2 * self.reach)
        window = max(span, max(span * rows // height, span * columns // width)) + 2
        blocks = (max(self.height, self.width) - 1) // self.block + 1
        places = torch.arange(blocks * self.block, device=images.device).view(-1, self.block, 1)
        places = places - ((wanted - filled) / 2).floor()

        centres, spread = first + (places + 0.5) * scale, scale.clamp(min=1)
        low = _rounded(centres - self.reach * spread).clamp(min=0)
        taps = low[:, :, :1] + torch.arange(window, device=images.device)
        if self.filter == "nearest":
            # Pillow steps from pixel to pixel, and its rounding decides a centre that lies on an edge.
            steps = (first + scale / 2) * (places == 0) + scale * (places > 0)
            weights = (taps == steps.flatten(1).cumsum(1).view_as(places).floor()).double()
        else:
            is_read = (taps >= low) & (taps < torch.minimum(_rounded(centres + self.reach * spread), whole))
            weights = self._curve((taps - centres + 0.5) * (1 / spread), one) * is_read
            weights = _rounded(weights / weights.sum(3, keepdim=True).clamp(min=1e-9) * 2**22) / 2**22
        return torch.minimum(taps, whole - 1).long(), weights * ((places >= 0) & (places < filled))

    def filtered(self, images: Tensor, taps: Tensor, weights: Tensor, is_tall: bool, strip: int = 0) -> Tensor:
        """With `strip`, that many values are filtered at a time, which bounds their float64 copy."""
        pixels = images.transpose(2, 3) if is_tall else images
        for axis in [0, 1] if is_tall else [1, 0]:
            length = [self.height, self.width][axis]
            blocks = (length - 1) // self.block + 1
            read, matrices = taps[axis, :blocks].flatten(), weights[axis, :blocks]
            lines = pixels.permute(3, 0, 1, 2)
            if strip:
                sums = lines.new_empty([blocks * self.block, lines.shape[1], lines.shape[2], lines.shape[3]])
                step = strip // (read.shape[0] * lines.shape[1] * lines.shape[2] + 1) + 8
                for start in range(0, lines.shape[3], step):
                    sums[..., start : start + step] = _product(lines[..., start : start + step], read, matrices)
            else:
                sums = _product(lines, read, matrices)
            pixels = sums[:length].permute(1, 2, 0, 3)
        return pixels.transpose(2, 3) if is_tall else pixels

    def _filled(self, rows: int, columns: int) -> list[int]:
        if self.fit != "pad":
            return [self.height, self.width]
        height, width = (2 * rows * self.width // columns + 1) // 2, (2 * columns * self.height // rows + 1) // 2
        return [max(1, min(self.height, height)), max(1, min(self.width, width))]

    def _curve(self, offsets: Tensor, one: Tensor) -> Tensor:
        if self.filter == "box":
            return ((offsets > -0.5) & (offsets <= 0.5)).double()
        x = offsets.abs()
        if self.filter == "bilinear":
            curve = 1 - x
        elif self.filter == "bicubic":
            curve = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
        else:
            pi = one * 3.1415927410125732 - 8.742278e-8  # In two parts, as ONNX keeps plain numbers in float32.
            angle = x.clamp(min=1e-9) * pi
            if self.filter == "hamming":  # Its two constants are float32 in Pillow.
                taper = 0.5400000214576721 + 0.46000000834465027 * (angle + pi / 2).sin()
            else:
                taper = (angle / 3).sin() / (angle / 3)
            curve = angle.sin() / angle * taper
        return curve * (x < self.reach)


def _product(lines: Tensor, taps: Tensor, matrices: Tensor) -> Tensor:
    """Filter bytes along the first of their four axes."""
    _, count, channels, across = lines.shape
    windows = lines.clone(memory_format=torch.contiguous_format).index_select(0, taps).double()
    sums = torch.bmm(matrices, windows.view(matrices.shape[0], matrices.shape[2], count * channels * across))
    # Clamped first: OpenCV drops a number that is added straight after a float64 product.
    pixels = _rounded(sums.clamp(0, 255)).to(torch.uint8).flatten()  # torch 2.11 cannot export the view without it.
    return pixels.view(matrices.shape[0] * matrices.shape[1], count, channels, across)


def _rounded(values: Tensor) -> Tensor:
    return (values + 0.5).floor()
