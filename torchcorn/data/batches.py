"""The batch for each training step."""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcorn.data.augment import DRAWS_PER_IMAGE, augment, to_device
from torchcorn.data.randomness import Stream, batch_positions, borrowed_generators, generator
from torchcorn.data.samples import Samples
from torchcorn.errors import InputError
from torchcorn.recipe.settings import Augment, Loss
from torchcorn.recipe.shapes import network_input
from torchcorn.runs.card import RunInfo

Transform = Callable[[Tensor], Any]
Dropouts = Mapping[str, tuple[tuple[int, ...], float]]  # By name: one image's shape there, and the share that is kept.

_SMALL_IMAGE_BYTES, _HELD_BYTES = 4096, 2**28


@dataclass(frozen=True)
class Batch:
    """One rank's share of a global batch of `global_size`."""

    pixels: Tensor  # NCHW from 0 to 255, cropped and augmented, not yet normalised.
    targets: Tensor
    global_size: int
    dropout_masks: dict[str, Tensor] = field(default_factory=dict)  # By layer name; true where a unit is kept.
    weights: Tensor | None = None


class Batches:
    """`batches[n]` is the batch that follows n updates. Random draws cover the global batch, whatever the share."""

    def __init__(
        self,
        samples: Samples,
        info: RunInfo,
        dropouts: Dropouts | None = None,
        share: slice = slice(None),
        device: torch.device | str = "cpu",
        transform: Transform | None = None,
    ) -> None:
        self.samples, self.recipe, self.share, self.device = samples, info.recipe, share, torch.device(device)
        self.dropouts, self.transform = dropouts or {}, transform
        self.stored_size, self.size = info.card.shape, network_input(info.recipe, info.card.shape)
        self.is_augmented = self.recipe.augment != Augment() or self.recipe.input.crop is not None
        self.class_weights = class_weights(self.recipe.loss, samples.targets, info.card.outputs)
        self.dtype = getattr(torch, self.recipe.train.weight_type)
        self._by_target = np.argsort(samples.targets, kind="stable") if self.recipe.train.stratify else None
        self._held: np.ndarray | None = None

    def __getitem__(self, step: int) -> Batch:
        batch_size, positions = self.recipe.train.batch_size, self.positions(step)[self.share]
        pixels, targets = self._pixels(positions), self.samples.targets[positions]
        if self.transform is not None:
            pixels = self._transformed(self.transform, pixels, step)
        pixels = to_device(pixels, self.device)
        if self.is_augmented:
            pixels = augment(pixels, self.recipe.augment, self.size, self.draws(step)[self.share], self.dtype)
        weights = None if self.class_weights is None else self._tensor(self.class_weights[targets])
        return Batch(pixels, self._tensor(targets), batch_size, self._dropout_masks(step), weights)

    def positions(self, step: int) -> np.ndarray:
        """Which samples make up the global batch."""
        seed, batch_size, count = self.recipe.train.seed, self.recipe.train.batch_size, len(self.samples)
        if self._by_target is None:
            return batch_positions(seed, step, batch_size, count)
        return self._by_target[batch_positions(seed, step, batch_size, count, strata=batch_size)]

    def draws(self, step: int) -> np.ndarray:
        """The uniform numbers that `augment` takes, for the global batch."""
        settings, train = self.recipe.augment, self.recipe.train
        counts = {
            Stream.AUGMENT: DRAWS_PER_IMAGE,
            Stream.GAIN: 1 + self.size[2] if settings.gain or settings.channel_gain else 0,
            Stream.ZOOM: 1 if settings.zoom else 0,
        }
        return np.hstack(
            [generator(train.seed, stream, step).random((train.batch_size, n)) for stream, n in counts.items() if n]
        )

    def between(self, start: int, stop: int) -> Iterator[Batch]:
        """The batches in order. For an accelerator, a thread reads the next while the device works on this one."""
        self._hold_small_images(stop - start)
        # A transform uses the global generators, which a second thread would share with the network.
        if self.device.type != "cuda" or self.transform is not None:
            yield from map(self.__getitem__, range(start, stop))
            return
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(self.device,)) as reader:
            upcoming = reader.submit(self.__getitem__, start)
            for step in range(start, stop):
                current, upcoming = upcoming, reader.submit(self.__getitem__, step + 1)
                yield current.result()

    def _pixels(self, positions: np.ndarray) -> Tensor:
        if self._held is None:
            return self.samples.pixels(positions)
        return torch.from_numpy(self._held.take(positions, axis=0).transpose(0, 3, 1, 2))

    def _hold_small_images(self, steps: int) -> None:
        """Reading small records one by one would take a fifth of a step, so a run that sees most reads them once."""
        size, count = math.prod(self.stored_size), len(self.samples)
        sees_most = 2 * steps * self.recipe.train.batch_size >= count
        if sees_most and size <= _SMALL_IMAGE_BYTES and size * count <= _HELD_BYTES:
            self._held = self.samples.pixels(slice(None)).permute(0, 2, 3, 1).contiguous().numpy()

    def _transformed(self, transform: Transform, pixels: Tensor, step: int) -> Tensor:
        settings, images = self.recipe.train, []
        seeds = generator(settings.seed, Stream.TRANSFORM, step).integers(2**32, size=settings.batch_size)
        with borrowed_generators() as reseed:
            for image, seed in zip(pixels.contiguous(), seeds[self.share].tolist(), strict=True):
                reseed(seed)
                images.append(self._checked(transform(image)).permute(1, 2, 0))
        if len({image.shape for image in images}) > 1:
            raise InputError("The transform gives images of different sizes, and a batch needs one.")
        return torch.stack(images).permute(0, 3, 1, 2)

    def _checked(self, image: object) -> Tensor:
        """Evaluation and exports know no transform, so one that changed the scale or the size would mislead them."""
        if not isinstance(image, Tensor) or image.dtype != torch.uint8:
            given = image.dtype if isinstance(image, Tensor) else type(image).__name__
            raise InputError(
                f"The transform gives {given}, and should give a uint8 tensor, as it takes one. Scale pixels with the "
                "recipe's input.range or within the module, so that evaluation and exports do the same."
            )
        shapes = sorted({(channels, height, width) for height, width, channels in (self.stored_size, self.size)})
        if image.shape not in shapes:
            raise InputError(
                f"The transform gives shape {tuple(image.shape)}, and should give {' or '.join(map(str, shapes))}. "
                "For another size, set data.size; to train on crops, set input.crop to their size."
            )
        return image.as_subclass(Tensor)

    def _dropout_masks(self, step: int) -> dict[str, Tensor]:
        if not self.dropouts:
            return {}
        random, masks = generator(self.recipe.train.seed, Stream.DROPOUT, step), {}
        for name, (shape, keep) in self.dropouts.items():
            channels_last = (self.recipe.train.batch_size, *shape[1:], shape[0])
            masks[name] = self._tensor(random.random(channels_last, np.float32)[self.share] < keep).movedim(-1, 1)
        return masks

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return to_device(tensor.to(self.dtype) if tensor.is_floating_point() else tensor, self.device)


def class_weights(settings: Loss, targets: np.ndarray, class_count: int) -> np.ndarray | None:
    if settings.class_weights is None:
        return None
    if isinstance(settings.class_weights, str):
        counts = np.bincount(targets, minlength=class_count)
        return len(targets) / np.count_nonzero(counts) / np.maximum(counts, 1)
    if len(settings.class_weights) != class_count:
        raise InputError(f"loss.class_weights has {len(settings.class_weights)} values for {class_count} classes.")
    return np.array(settings.class_weights)
