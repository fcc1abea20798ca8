"""Compile kernels on first use, keep them in numba's disk cache, and run them on torch's threads."""

import contextlib
import functools
import hashlib
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event

from torchcorn.kernels.native.target import BLOCKING
from torchcorn.kernels.threads import run_parts

logger = logging.getLogger(__name__)

# Kernels allocate nothing and raise nothing, so they need no reference counts and no checks for division by zero.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only other compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


class Kernel:
    """A compiled function of `(part, first, last, *arguments)` that does the items from `first` up to `last`.

    Its annotations are its signature. `part` numbers the threads, so that each finds its own scratch space.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        # numba names a cache file after the function, and watches only the file that the function stands in.
        function.__qualname__ += f"_{_source_digest()}"

    def __call__(self, parts: int, items: int, *arguments: Any) -> None:
        """Share `items` evenly among `parts` threads."""
        compiled = self._compiled
        run_parts(parts, lambda part: compiled(part, items * part // parts, items * (part + 1) // parts, *arguments))

    @functools.cached_property
    def _compiled(self) -> Callable[..., None]:
        dispatcher = numba.njit(nogil=True, **_OPTIONS)(self._function)
        with contextlib.suppress(RuntimeError):  # No folder is writable: compile in each process.
            dispatcher.enable_caching()
        parameters = inspect.signature(self._function).parameters.values()
        with event.install_listener("numba:compile", _CompileNotice()):
            return dispatcher.compile(tuple(_numba_type(parameter.annotation) for parameter in parameters))


def _numba_type(annotation: Any) -> Any:
    if hasattr(annotation, "_fields"):
        return numba.types.BaseTuple.from_types([*map(_numba_type, annotation.__annotations__.values())], annotation)
    return {int: numba.intp, float: numba.float32, bool: numba.boolean}.get(annotation, annotation)


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join([repr(BLOCKING).encode(), *map(Path.read_bytes, sources)])).hexdigest()[:12]


class _CompileNotice(event.Listener):
    """numba sends this event only when its cache has missed."""

    def on_start(self, _: Any) -> None:
        _say_compiling()

    def on_end(self, _: Any) -> None:
        pass


@functools.cache
def _say_compiling() -> None:
    logger.info("Compiling the CPU kernels. This takes some seconds; later runs load them from a cache.")
