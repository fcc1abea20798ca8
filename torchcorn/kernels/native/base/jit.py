"""Compile kernels on first use, keep their machine code on disk, and run them on torch's threads.

A call packs its arguments into a job of 8-byte slots. Each thread enters through a few instructions that unpack them,
so no thread needs Python's lock.
"""

import contextlib
import functools
import hashlib
import inspect
import itertools
import logging
import pickle
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import caching, cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from torchcorn.atomic import atomic_path
from torchcorn.kernels.native.base.target import BLOCKING
from torchcorn.kernels.threads import run_parts

logger = logging.getLogger(__name__)

# Kernels allocate nothing and raise nothing, so they need no reference counts and no checks for division by zero.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "no_cpython_wrapper": True}
_SCALARS = {int: (numba.intp, "q"), float: (numba.float32, "f4x"), bool: (numba.boolean, "?7x")}
_ADDRESS = "Q"
_compilations = itertools.count(1)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only other compiled code calls."""
    return numba.njit(**_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A helper for inner loops, which is copied into each caller."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)


class Kernel:
    """A compiled function of `(part, first, last, *arguments)` that does the items from `first` up to `last`.

    Its annotations are its signature. `part` numbers the threads, so that each finds its own scratch space.
    A pointer is passed as a tensor, or as None.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__name__.lstrip('_')}"
        self._annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
        slots = [slot for annotation in self._annotations[3:] for slot in _slots(annotation)]
        self._pointers = [index for index, slot in enumerate(slots) if slot == _ADDRESS]
        self._job = struct.Struct("".join(["=Qqq", *slots]))

    def __call__(self, parts: int, items: int, *arguments: Any) -> None:
        """Share `items` evenly among `parts` threads."""
        values: list[Any] = []
        for argument in arguments:
            values += argument if isinstance(argument, tuple) else (argument,)
        for index in self._pointers:
            values[index] = 0 if values[index] is None else values[index].data_ptr()
        entry, body = self._addresses
        run_parts(parts, entry, self._job.pack(body, parts, items, *values))

    @functools.cached_property
    def _addresses(self) -> list[int]:
        with global_compiler_lock:
            codegen, path = cpu_target.target_context.codegen(), self._cache_path()
            if stored := path and _read_cache(path):
                libraries = [(name, codegen.unserialize_library(state)) for name, state in stored]
            else:
                libraries = self._compile()
                if path:
                    _write_cache(path, [(name, library.serialize_using_object_code()) for name, library in libraries])
            self._libraries = libraries
            return [library.get_pointer_to_function(name) for name, library in libraries]

    def _cache_path(self) -> Path | None:
        try:
            folder = caching.FunctionCache(self._function).cache_path
        except RuntimeError:  # No folder is writable.
            return None
        machine = cpu_target.target_context.codegen().magic_tuple(), BLOCKING, sys.version_info[:2]
        return Path(folder, f"{self._name}-{hashlib.sha256(repr(machine).encode()).hexdigest()[:12]}.nbc")

    def _compile(self) -> list[tuple[str, Any]]:
        # A program that has not set up logging is shown only warnings, and would seem to hang.
        level = logging.INFO if logger.hasHandlers() else logging.WARNING
        logger.log(
            level, "Compiling CPU kernel %d, %s. Later runs load it from a cache.", next(_compilations), self._name
        )
        signature, dispatcher = tuple(map(_numba_type, self._annotations)), helper(self._function)
        dispatcher.compile(signature)
        body, context = dispatcher.overloads[signature], cpu_target.target_context
        name = f"enter.{self._name}"
        module, library = context.create_module(name), context.codegen().create_library(name)
        _emit_entry(module, name, context.call_conv.get_function_type(numba.void, signature))
        library.enable_object_caching()
        library.add_ir_module(module)
        return [(name, library), (body.fndesc.llvm_func_name, body.library)]


def _slots(annotation: Any) -> list[str]:
    fields = annotation.__annotations__.values() if hasattr(annotation, "_fields") else [annotation]
    return [_SCALARS[field][1] if field in _SCALARS else _ADDRESS for field in fields]


def _numba_type(annotation: Any) -> Any:
    if hasattr(annotation, "_fields"):
        return numba.types.BaseTuple.from_types([*map(_numba_type, annotation.__annotations__.values())], annotation)
    return _SCALARS[annotation][0] if annotation in _SCALARS else annotation


def _emit_entry(module: ir.Module, name: str, body: ir.FunctionType) -> None:
    """numba's functions take two pointers for their outcome, then their arguments with each tuple spread out."""
    integer = ir.IntType(64)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [integer, integer, integer.as_pointer()]), name)
    builder = ir.IRBuilder(entry.append_basic_block())
    first_part, last_part, job = entry.args
    function, parts, items, *arguments = (
        builder.load(builder.bitcast(builder.gep(job, [integer(index)]), kind.as_pointer()), align=1)
        for index, kind in enumerate([body.as_pointer(), integer, integer, *body.args[5:]])
    )
    outcome = [cgutils.alloca_once(builder, pointer.pointee) for pointer in body.args[:2]]
    with cgutils.for_range_slice(builder, first_part, last_part, integer(1)) as (part, _):
        bounds = (builder.sdiv(builder.mul(items, edge), parts) for edge in (part, builder.add(part, integer(1))))
        builder.call(function, [*outcome, part, *bounds, *arguments])
    builder.ret_void()


def _checksum(payload: bytes) -> bytes:
    return hashlib.sha256(_source_digest() + payload).digest()


@functools.cache
def _source_digest() -> bytes:
    native = Path(__file__).parents[1]
    sources = [
        *sorted(native.rglob("*.py")),
        native.parent / "activation_kinds.py",
        native.parent / "winograd_matrices.py",
    ]
    return hashlib.sha256(b"".join([numba.__version__.encode(), *map(Path.read_bytes, sources)])).digest()


def _read_cache(path: Path) -> list[tuple[str, Any]] | None:
    """None for a file that is missing, damaged, or made from other sources."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, payload = stored[:32], stored[32:]
    return pickle.loads(payload) if checksum == _checksum(payload) else None


def _write_cache(path: Path, libraries: list[tuple[str, Any]]) -> None:
    payload = pickle.dumps(libraries)
    with contextlib.suppress(OSError), atomic_path(path) as partial:  # On a full disk, the next process compiles again.
        partial.write_bytes(_checksum(payload) + payload)
