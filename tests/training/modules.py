"""Modules as a user would write them."""

import torch
from torch import nn
from torchvision.transforms import v2

JITTER = v2.Compose([v2.RandomResizedCrop(16, scale=(0.5, 1)), v2.ColorJitter(0.2, 0.2)])


class Residual(nn.Module):
    def __init__(self, outputs, shape=(16, 16, 3), width=8):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(shape[2], width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        self.head = nn.Linear(width, outputs)  # Not the last to be registered.
        self.block = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.Dropout(0.2))

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).relu().mean((2, 3)))


class Awkward(nn.Module):
    """Shared, frozen, unused, sometimes used, whole-numbered, lazy and computed weights, and buffers of every sort."""

    def __init__(self, outputs, shape=None):
        super().__init__()
        self.first, self.second, self.unused, self.sometimes = (nn.Linear(3, 3) for _ in range(4))
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.normed = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        self.order = nn.Parameter(torch.tensor([2, 0, 1]), requires_grad=False)
        self.head = nn.LazyLinear(outputs)
        self.register_buffer("floor", torch.full((3,), -torch.inf))
        self.register_buffer("kept", torch.ones(3, dtype=torch.bool))
        self.register_buffer("nothing", torch.zeros(0))
        self.register_buffer("level", torch.zeros(3), persistent=False)

    def forward(self, x):
        x = x.mean((2, 3))[:, self.order]
        if self.training:
            self.level = 0.9 * self.level + 0.1 * x.detach().mean(0)
            if torch.rand(()) < 0.5:
                x = x + self.sometimes(x)
        return self.head(self.normed(self.second(self.first(x - self.level))).maximum(self.floor) * self.kept)
