"""Whether a photo is like the training photos. It goes by the pixels alone, so any model and any export can say.

An image is measured for its contrast, its light (brightness and colour cast) and its look: the strength of its
detail at each scale and the spread of its tones, with the light divided out. A look is unfamiliar when its
Mahalanobis distance from the training images is well past that of held-out training samples.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torchcorn.data.samples import Samples
from torchcorn.recipe.settings import Augment
from torchcorn.runs.card import Familiar

_MOST_IMAGES = 2000
_SIDE, _SCALES = 64, 4
_COLOUR_SCALE = 2  # Finer detail in colour says more of the JPEG quality than of the subject.
_TONES = (0.05, 0.25, 0.5, 0.75, 0.95)
_DARKEST_TONE = 0.2  # Of the mean. Shadows below it are mostly noise and rounding.
_LEAST_SPREAD = 0.08  # Of any measure of the look, all logarithms. Smaller differences never count.
_FOLDS, _SPARE_RADIUS = 5, 1.5
_SPARE_LIGHT = (0.06, 0.03)  # Past the training range, in brightness and in each channel's cast.
_BLANK_SHARE = 0.25  # Of the least contrast in training.
_SPARE_VALUES = 0.2  # Of the training range.


def learn_familiar(train: Samples, augment: Augment, is_regression: bool) -> Familiar:
    """A model that was trained under random gains knows that much more light."""
    samples = train.spread(_MOST_IMAGES)
    contrast, light, look = map(np.concatenate, zip(*map(_measure, samples.pixel_batches()), strict=True))
    folds = np.unique(samples.lots, return_inverse=True)[1] % _FOLDS
    held_out = [
        _distances(look[folds == fold], *_fit(look[folds != fold])) for fold in np.unique(folds) if folds.max() > 0
    ]
    typical = math.sqrt(look.shape[1])  # The distance of a normal draw, for where there is too little to hold out.
    radius = _SPARE_RADIUS * max(typical, float(np.quantile(np.concatenate([*held_out, [0]]), 0.99)))
    casts = light.shape[1] - 1
    gains = np.array([max(augment.gain, min(augment.brightness / 128, 0.5)), *[augment.channel_gain] * casts])
    spare = np.array([_SPARE_LIGHT[0], *[_SPARE_LIGHT[1]] * casts]) + light.std(0)
    lower, upper = np.quantile(light, [0.25, 0.75], axis=0)
    centre, whitening = _fit(look)
    return Familiar(
        least_contrast=float(contrast.min()),
        least_light=tuple((np.minimum(light.min(0), lower + np.log1p(-gains)) - spare).tolist()),
        most_light=tuple((np.maximum(light.max(0), upper + np.log1p(gains)) + spare).tolist()),
        centre=tuple(centre.tolist()),
        whitening=tuple(map(tuple, whitening.tolist())),
        radius=radius,
        values=(float(train.targets.min()), float(train.targets.max())) if is_regression else None,
    )


def unfamiliar_reasons(familiar: Familiar, pixels: Tensor, outputs: np.ndarray) -> list[str]:
    """For each image, "" or the first thing that is wrong with it."""
    contrast, light, look = _measure(pixels)
    distance = _distances(look, np.array(familiar.centre), np.array(familiar.whitening)) / familiar.radius
    too_little, too_much = light < familiar.least_light, light > familiar.most_light
    checks = {
        "a blank frame": contrast < _BLANK_SHARE * familiar.least_contrast,
        # Other light also changes the look a little, by clipping and noise.
        "another subject: unlike the training photos": distance > np.where((too_little | too_much).any(1), 1.5, 1),
        "other lighting: darker than the training photos": too_little[:, 0],
        "other lighting: brighter than the training photos": too_much[:, 0],
        "other lighting: another colour cast than the training photos": (too_little | too_much).any(1),
    }
    if familiar.values:
        low, high = familiar.values
        is_far = np.abs(outputs - (low + high) / 2) > (0.5 + _SPARE_VALUES) * (high - low)
        checks[f"an answer far outside the training range, {low:g} to {high:g}"] = is_far
    return [next((reason for reason, flags in checks.items() if flags[row]), "") for row in range(len(pixels))]


def _measure(pixels: Tensor) -> list[np.ndarray]:
    """The contrast, the light and the look of each image."""
    colours = pixels[:, :3] if pixels.shape[1] >= 3 else pixels[:, :1]
    size = (min(colours.shape[2], _SIDE), min(colours.shape[3], _SIDE))
    image = _shrunk(colours.contiguous().float(), *size)
    # The highlights show the light, whatever share of the frame the subject fills. The 1 keeps black finite.
    highlights = _quantiles(image, _TONES[-1:])[..., 0] + 1
    brightness = highlights.mean(1, keepdim=True)
    light = torch.cat([brightness, highlights / brightness], 1).log()

    even = image / image.mean((2, 3), keepdim=True).clamp(min=1)
    planes = even.mean(1, keepdim=True)
    look = [(_quantiles(planes, _TONES)[:, 0] + _DARKEST_TONE).log()]
    if even.shape[1] == 3:
        red, green, blue = even.split(1, 1)
        planes = torch.cat([planes, red - green, (red + green) / 2 - blue], 1)
    for scale in range(_SCALES):  # A Laplacian pyramid.
        coarse = _shrunk(planes, max(1, planes.shape[2] // 2), max(1, planes.shape[3] // 2))
        kept = slice(None if scale >= _COLOUR_SCALE else 1)
        smooth = functional.interpolate(coarse[:, kept], planes.shape[2:], mode="bilinear")
        look.append(_strength(planes[:, kept] - smooth))
        planes = coarse
    look.append(_strength(planes - planes.mean((2, 3), keepdim=True)))
    contrast = image.std((2, 3), correction=0).mean(1)
    return [x.double().numpy() for x in (contrast, light, torch.cat(look, 1))]


def _shrunk(planes: Tensor, rows: int, columns: int) -> Tensor:
    """Area means. Where the size halves, these sums are several times as fast as torch's pooling."""
    if planes.shape[2:] != (2 * rows, 2 * columns):
        return functional.adaptive_avg_pool2d(planes, (rows, columns))
    pairs = planes[:, :, ::2] + planes[:, :, 1::2]
    return (pairs[..., ::2] + pairs[..., 1::2]) / 4


def _quantiles(planes: Tensor, shares: tuple[float, ...]) -> Tensor:
    """Of each plane. NumPy sorts several times as fast as torch."""
    ordered = np.sort(planes.flatten(2).contiguous().numpy())
    return torch.from_numpy(ordered[..., [round(share * (ordered.shape[2] - 1)) for share in shares]])


def _strength(detail: Tensor) -> Tensor:
    """The floor is about the rounding of a byte, below which differences mean nothing."""
    return (detail.square().mean((2, 3)).sqrt() + 0.005).log()


def _fit(look: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre = look.mean(0)
    covariance = (look - centre).T @ (look - centre) / len(look) + _LEAST_SPREAD**2 * np.eye(look.shape[1])
    return centre, np.linalg.inv(np.linalg.cholesky(covariance)).T


def _distances(look: np.ndarray, centre: np.ndarray, whitening: np.ndarray) -> np.ndarray:
    return np.linalg.norm((look - centre) @ whitening, axis=1)
