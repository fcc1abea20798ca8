"""Order, augmentation and dropout are functions of the seed and the step, so a resume needs no saved generator."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import lru_cache

import numpy as np
import torch

_CPU = torch.device("cpu")


class Stream(IntEnum):
    ORDER = 0
    AUGMENT = 1
    DROPOUT = 2
    MODULE = 3
    GAIN = 4
    TRANSFORM = 5
    ZOOM = 6


def generator(seed: int, stream: Stream, index: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, index)))


@contextmanager
def borrowed_generators(device: torch.device = _CPU) -> Iterator[Callable[[int], None]]:
    """Yield a way to seed the global generators, which users' code draws from. They are put back afterwards."""

    def reseed(seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            getattr(torch, device.type).manual_seed(seed)

    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield reseed
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int, strata: int) -> np.ndarray:
    """A shuffle that deals from `strata` equal runs of the positions in turn."""
    chance = generator(seed, Stream.ORDER, epoch)
    shuffled = chance.permutation(count)
    if strata == 1:
        return shuffled
    stratum = np.arange(count) * strata // count
    turn = np.arange(count) - np.searchsorted(stratum, stratum)
    piles = shuffled[np.argsort(stratum[shuffled], kind="stable")]
    return piles[np.lexsort((chance.permutation(strata)[stratum], turn))]


def batch_positions(seed: int, step: int, batch_size: int, count: int, strata: int = 1) -> np.ndarray:
    """Which of `count` records a step sees. Batches run on across epochs, so each record comes once an epoch."""
    start, stop = step * batch_size, (step + 1) * batch_size
    parts = [
        _epoch_order(seed, epoch, count, strata)[max(start - epoch * count, 0) : stop - epoch * count]
        for epoch in range(start // count, (stop - 1) // count + 1)
    ]
    return np.concatenate(parts)
