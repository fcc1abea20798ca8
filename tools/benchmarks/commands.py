"""Wall time and peak memory of each whole command, on generated photos at the usual size and at ten times it."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click
import psutil

from torchcorn.demo.drawing import draw_photos

COMMANDS = [
    "--help",
    "recipes",
    "pack photos records",
    "inspect records",
    "verify records",
    "index records",
    "train corn --data records --run run --set train.steps=20",
    "evaluate run --data records",
    "predict run photos/13/generated-000.png",
    "predict run photos",
    "export run model.pt",
    "predict model.pt photos",
    "export run model.pt2",
    "export run model.onnx",
    "export run tf1 --format tf1",
    "import-tf tf1 --run imported --recipe run/recipe.toml",
    "report run",
]


def measure(words, folder):
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen([sys.executable, "-m", "torchcorn", *words], cwd=folder, stdout=output, stderr=output)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(0.02)
        if process.returncode:
            output.seek(0)
            raise click.ClickException(f"torchcorn {' '.join(words)} failed:\n{output.read().decode()}")
    return time.perf_counter() - start, peak


@click.command("commands", help=__doc__)
@click.option("--photos", "counts", multiple=True, type=int, default=[1000, 10_000], show_default=True)
def command(counts):
    for count in counts:
        click.echo(f"{count:,} generated photos")
        with tempfile.TemporaryDirectory() as scratch:
            draw_photos(Path(scratch) / "photos", count // 10, seed=0)
            for line in COMMANDS:
                seconds, peak = measure(line.split(), scratch)
                click.echo(f"  {line:<60}{seconds:7.2f} s{peak / 1e6:8,.0f} MB")
