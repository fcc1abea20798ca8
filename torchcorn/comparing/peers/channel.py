"""Messages between `compare` and its children: a line of JSON, then the bytes of the arrays that it lists.

This file also runs under TensorFlow 1's Python 3.7.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import sys
from pathlib import Path
from typing import IO, Any

import numpy as np

READY = b"\ntorchcorn peer is ready\n"  # What came before it was printed while the libraries loaded.


def send(stream: IO[bytes], message: dict[str, Any]) -> None:
    """Arrays may stand anywhere in the message."""
    arrays = []

    def describe(value: Any) -> dict[str, Any]:
        arrays.append(np.asarray(value, order="C"))
        return {"__array__": [arrays[-1].dtype.str, arrays[-1].shape]}

    stream.write(json.dumps(message, default=describe).encode() + b"\n")
    for array in arrays:
        stream.write(array.reshape(-1).view(np.uint8).data)
    stream.flush()


def receive(stream: IO[bytes]) -> dict[str, Any]:
    def fill(table: dict[str, Any]) -> Any:
        if "__array__" not in table:
            return table
        array = np.empty(table["__array__"][1], table["__array__"][0])
        if stream.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:  # type: ignore[attr-defined]
            raise EOFError
        return array

    line = stream.readline()
    if not line:
        raise EOFError
    return json.loads(line, object_hook=fill)


def serve(peer: Any) -> None:
    """Answer each message with the peer's method that it names, until the parent closes the pipe."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the replies.
    replies.write(READY)
    replies.flush()
    while True:
        try:
            request = receive(sys.stdin.buffer)
        except EOFError:
            return
        send(replies, getattr(peer, request.pop("method"))(**request))


def pixel_digest(pixels: np.ndarray) -> str:
    return hashlib.sha256(np.asarray(pixels, np.float64).tobytes()).hexdigest()


def peak_memory() -> int:
    """The most bytes that this process has held."""
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 10)()  # PROCESS_MEMORY_COUNTERS: two 32-bit fields, then PeakWorkingSetSize.
        ctypes.windll.psapi.GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, ctypes.sizeof(counters))
        return counters[1]
    if sys.platform == "linux":  # There getrusage would count the parent's peak too.
        return int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
