"""The errors that users are meant to read. Each message names the thing and the way out."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

_ALLOCATION_FAILURES = ("DefaultCPUAllocator", "out of memory", "std::bad_alloc")


class InputError(ValueError):
    """A file, recipe or option cannot be used. Commands exit with 2."""


class CheckFailed(RuntimeError):
    """The input was usable, but the result cannot be trusted. Commands exit with 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, after a save. Commands exit with 128 plus its number, as shells expect."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def some_of(names: Sequence[object], limit: int = 8) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(str, names[:limit])) + more


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f'{purpose} needs {module}. In the torchcorn checkout, run: pip install ".[{extra}]"'
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocators raise a RuntimeError, which only its words tell from any other."""
    is_torchs = isinstance(error, RuntimeError) and any(words in str(error) for words in _ALLOCATION_FAILURES)
    return is_torchs or isinstance(error, MemoryError)
