"""The `torchcorn` program: finds a command, and turns errors into messages and exit codes."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

import click

from torchcorn import __version__
from torchcorn.errors import CheckFailed, InputError, Interrupted, is_out_of_memory
from torchcorn.spelling import recipe_keys
from torchcorn.terminal import printable

# Each command is `command` in the module of its name, which imports heavy libraries only when it runs.
COMMANDS = [
    "demo", "pack", "inspect", "verify", "index", "recipes", "train",
    "evaluate", "predict", "export", "import-tf", "compare", "report",
]  # fmt: skip
_EXIT_ON_CLOSED_PIPE = 141  # 128 plus SIGPIPE, as shells expect.


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time: a progress bar swaps stderr to print above itself.
            print(printable(record.getMessage(), keep="\n"), file=sys.stderr, flush=True)
        except OSError:  # Nobody reads the notices any more, which is no reason to stop the work.
            _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Send what is left nowhere, or Python's last flush would fail and change the exit code."""
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def _in_words(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename2 or error.filename}: {error.strerror}."
    return str(error)


class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"torchcorn.cli.{cmd_name.replace('-', '_')}").command if cmd_name in COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if "" in rest:  # It would stand for the current folder, or for the default.
            raise click.UsageError("An argument is empty. Is a shell variable not set?", ctx)
        if command and any("--set" in parameter.opts for parameter in command.params):
            ctx.with_resource(recipe_keys())
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # A Windows code page lacks most characters.
            sys.stdout.reconfigure(errors="backslashreplace")
        logger = logging.getLogger("torchcorn")
        handler, level = _StderrHandler(), logger.level
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would exit with 1, which here means a failed check.
            _discard(sys.stdout)
            ctx.exit(_EXIT_ON_CLOSED_PIPE)
        except Interrupted as stop:
            logger.warning("%s", stop)
            ctx.exit(128 + stop.signal_number)
        except KeyboardInterrupt:
            logger.warning("Stopped.")
            ctx.exit(128 + signal.SIGINT)
        except (InputError, CheckFailed, OSError) as error:
            logger.error("Error: %s", _in_words(error))
            ctx.exit(1 if isinstance(error, CheckFailed) else 2)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            logger.error("Error: There is not enough memory. Free some, or use a smaller batch, network or image size.")
            ctx.exit(2)
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = True


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="torchcorn")
def main() -> None:
    """Train image models from photos or TFRecords with TensorFlow 1's arithmetic, in PyTorch."""
    # A full collection walks all that torch has imported, often and again at exit: a quarter of a short command.
    gc.set_threshold(700, 10, 1000)
    atexit.register(gc.freeze)
