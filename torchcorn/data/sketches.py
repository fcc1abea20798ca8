"""A sketch is 32 bytes that change little when an image is resized or saved again, so they find its copies."""

from functools import cache

import numpy as np
import torch
from torch.nn import functional

from torchcorn.data.samples import Samples
from torchcorn.errors import InputError
from torchcorn.runs.seen import Seen

_SIDE, _LENGTH, _SCALE = 8, 32, 200  # The thumbnail's side, the sketch's length, and the byte that stands for 1.
# Lowe's ratio test: a copy lies far nearer to its original than to the next image. A few new images do so by chance.
_NEAREST_RATIO = 0.45
_ENOUGH_COPIES, _COPY_REACH = 5, 2.5


def copies_among(samples: Samples, seen: Seen, farthest: float, chance_share: float) -> np.ndarray:
    """Which samples lie within `farthest` of a seen image. None do, unless more than `chance_share` seem to."""
    if not len(samples):
        return np.zeros(0, bool)
    nearest, distance, next_distance = nearest_sketches(sketch(samples), seen)
    copies = (distance < _NEAREST_RATIO * next_distance) & (distance < farthest)
    if len(np.unique(nearest[copies])) <= chance_share * min(len(samples), len(seen.sketches) // _LENGTH):
        return np.zeros(len(samples), bool)
    if not seen.is_complete:
        raise InputError(
            "This data holds training images at another size or decoding, and not all of them can be told apart. "
            "Give the photos, or records made as the training records were."
        )
    # Where several images are much alike the ratio misses copies, so the sure ones say how far a copy can lie.
    reach = _COPY_REACH * np.median(distance[copies]) if copies.sum() >= _ENOUGH_COPIES else 0
    return copies | (distance < reach)


def sketch(samples: Samples) -> np.ndarray:
    """A random projection of each image's 8x8 grey thumbnail, which is centred and scaled to length 1 first."""
    rows = []
    for pixels in samples.pixel_batches():
        grey = pixels[:, :3].float().mean(1, keepdim=True)
        small = functional.interpolate(grey, _SIDE, mode="bilinear", antialias=True).flatten(1)
        rows.append(functional.normalize(small - small.mean(1, keepdim=True), eps=1) @ _projection())
    return (torch.cat(rows) * _SCALE).round().clamp(-127, 127).to(torch.int8).numpy()


@cache
def _projection() -> torch.Tensor:
    """From NumPy's older generator, whose stream is promised to stay the same."""
    signs = np.random.RandomState(0).randint(2, size=(_SIDE**2, _LENGTH)) * 2 - 1
    return torch.from_numpy(signs / _LENGTH**0.5).float()


def nearest_sketches(sketches: np.ndarray, seen: Seen) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each sketch: the nearest stored one, its distance, and that of the next which differs from it."""
    distinct, rows = np.unique(np.frombuffer(seen.sketches, np.int8).reshape(-1, _LENGTH), True, axis=0)
    stored = torch.from_numpy(distinct).float()
    parts = torch.from_numpy(sketches).float().split(512)
    found = [torch.cdist(part, stored).topk(min(2, len(stored)), largest=False) for part in parts]
    distances = torch.cat([each.values for each in found]).numpy() / _SCALE
    return rows[torch.cat([each.indices[:, 0] for each in found]).numpy()], distances[:, 0], distances[:, -1]
