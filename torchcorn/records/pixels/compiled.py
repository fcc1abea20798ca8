"""Compiled twins of Pillow's slowest loops, loaded once there is enough work to repay loading the compiler.

A twin gives Pillow's bytes, so it does not matter which of the two a photo meets.
"""

import logging
import threading
from collections.abc import Callable
from importlib import import_module

import numpy as np

logger = logging.getLogger(__name__)

Loop = Callable[..., np.ndarray]


class CompiledTwin:
    """Stands for what `compiled(cache)` gives in a module of this folder, which is imported only then."""

    def __init__(self, module: str, worth_pixels: int) -> None:
        self._module = f"{__package__}.{module}"
        self._pixels_to_go = worth_pixels
        self._claim = threading.Lock()  # never released: one thread compiles, once, while the others carry on
        self.loop: Loop | None = None
        self.expected = 0  # pictures that are known to be coming

    def for_pixels(self, count: int) -> Loop | None:
        """The twin for a picture of this many pixels, or None while Pillow should do the work."""
        self._pixels_to_go -= count
        self.expected = max(self.expected - 1, 0)
        if self._pixels_to_go < self.expected * count and self._claim.acquire(blocking=False):
            self.loop = self._load()
        return self.loop

    def _load(self) -> Loop | None:
        for cache in (True, False):
            try:
                module = import_module(self._module)
                return None if module.numba.config.DISABLE_JIT else module.compiled(cache)
            except Exception as error:  # a damaged, full or read-only cache raises errors of almost every type
                logger.debug("%s is not available: %r", self._module, error)
        return None
