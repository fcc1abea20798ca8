"""A child process that answers questions."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from torchcorn.comparing.peers import channel
from torchcorn.errors import InputError

_LAST_WORDS = 6  # Lines of a dead child's output to show.
_MOST_STARTUP_LINES = 10_000
_INSTALL = (
    'In the torchcorn checkout, run: pip install ".[tensorflow]". Or name a Python that has TensorFlow with --python.'
)


class Child:
    def __init__(self, name: str, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self.name, self._process, self._log = name, process, log
        self._requests, self._replies, self._is_ready = process.stdin, process.stdout, False

    def ask(self, method: str, **arguments: Any) -> dict[str, Any]:
        try:
            if not self._is_ready:
                lines = (self._replies.readline(2**16) for _ in range(_MOST_STARTUP_LINES))
                if channel.READY.lstrip() not in lines:
                    raise EOFError
                self._is_ready = True
            channel.send(self._requests, {"method": method, **arguments})
            reply = channel.receive(self._replies)
        except (EOFError, OSError) as error:
            raise self._stopped() from error
        if "refusal" in reply:
            raise InputError(reply["refusal"])
        return reply

    def _stopped(self) -> InputError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()[-_LAST_WORDS:]
        if self.name == "TensorFlow" and not self._is_ready:
            reason = f" ({lines[-1].strip()})" if lines else ""
            python = self._process.args[0]  # type: ignore[index]
            return InputError(
                f"compare needs TensorFlow 1.13 or later, and {python!s} cannot load it{reason}. {_INSTALL}"
            )
        if (self._process.returncode or 0) < 0:
            lines.append("If it ran out of memory, lower train.batch_size.")
        return InputError("\n".join([f"{self.name}'s process stopped with code {self._process.returncode}:", *lines]))


def tensorflow_child(python: str | None = None, peer: str = "tensorflow") -> AbstractContextManager[Child]:
    environment = {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONSAFEPATH": ""}  # The script imports the files beside it.
    script = Path(channel.__file__).with_name(f"{peer}_peer.py")
    return _child("TensorFlow", [python or sys.executable, "-B", str(script)], environment)


def own_child(name: str) -> AbstractContextManager[Child]:
    """The peer for "tfrecord" or "torchcorn", on this Python and this copy of the package."""
    paths = [str(Path(channel.__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-P", "-m", f"torchcorn.comparing.peers.{name}_peer"]
    return _child(name, command, {"PYTHONPATH": os.pathsep.join(paths)})


@contextmanager
def _child(name: str, command: list[str], environment: dict[str, str]) -> Iterator[Child]:
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=os.environ | environment
            )
        except OSError as error:
            raise InputError(f"Cannot start {command[0]} ({error.strerror}). Give a Python program's path.") from error
        try:
            yield Child(name, process, log)
        finally:
            process.kill()
            with suppress(OSError), process:  # Closes the pipes, which may hold half a request, and waits.
                pass
