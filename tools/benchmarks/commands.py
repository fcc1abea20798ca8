"""Time and peak memory of each command and public function, on generated photos: a few, and ten times the usual."""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path

import click
import psutil

from torchcorn.demo.drawing import draw_photos

# A line that ends in a bracket is Python, and they all share one process. Each other line is a whole command.
EACH = [
    "pack photos records",
    "inspect records",
    "verify records",
    "index records",
    "train corn --data records --run run --set train.steps=20",
    "evaluate run --data records",
    "predict run photos",
    "export run model.pt",
    "predict model.pt photos",
    "report run",
    "train corn-moisture --data samples --run values --set train.steps=20 --set data.size=128",
    "predict values samples --by-sample --out answers.xlsx",
    "import-tf ../MobileNet.keras --run imported --pixel-range 0 1",
    "compare imported --data records",
    "compare corn --data records --set train.steps=5",
    "pack('photos', 'records-2')",
    "verify('records')",
    "sum(1 for _ in read_examples('records/train.tfrecords'))",
    "sum(1 for _ in TFRecordDataset('records/train.tfrecords'))",
    "sum(1 for _ in TFRecordDataset('records/train.tfrecords').batches(32, shuffle=True))",
    "train('corn', 'records', 'run-2', ['train.steps=20'])",
    "evaluate('run', 'records')",
    "predict('run', 'photos')",
    "export('run', 'model-2.pt')",
    "report('run')",
    "compare('imported', 'records')",
]
# These do the same work whatever the number of photos.
ONCE = [
    "--help",
    "recipes",
    "demo",
    "predict run photos/13/generated-000.png",
    "export run model.pt2",
    "export run model.onnx",
    "export run model.py",
    "export run tf1 --format tf1",
    "import-tf tf1 --run from-tf1 --recipe run/recipe.toml",
    "import-tf ../ResNet50.keras --run resnet --pixel-range 0 1",
    "export resnet resnet.pt",
    "export resnet resnet.py",
    "load('run')",
    "load('model.pt')",
    "predict('run', 'photos/13/generated-000.png')",
    "accelerate(build_model('corn', classes=10))",
    "import_tf('../ResNet50.keras', 'resnet-2', pixel_range=(0, 1))",
]
SHOTS = 5

KERAS_MODELS = """
import keras
keras.applications.MobileNet((64, 64, 3), alpha=0.25, weights=None, classes=10).save("MobileNet.keras")
keras.applications.ResNet50(weights=None).save("ResNet50.keras")
"""
_names = {}  # The worker's, for the lines of Python.


def make_photos(folder, count):
    """The photos in class folders, and again in one folder, as shots of the samples in an Excel sheet."""
    import openpyxl

    draw_photos(folder / "photos", count // 10, seed=0)
    (folder / "samples").mkdir()
    book = openpyxl.Workbook()
    book.active.append(["Sample", "Moisture (%)"])
    for number, photo in enumerate(sorted((folder / "photos").glob("*/*"))):
        sample, shot = divmod(number, SHOTS)
        (folder / "samples" / f"s{sample}_{shot + 1}.png").hardlink_to(photo)
        if shot == 0:
            book.active.append([f"s{sample}", float(photo.parent.name)])
    book.save(folder / "samples" / "moisture.xlsx")


def is_python(line):
    return line.endswith(")")


def perform(line, folder):
    """In the worker. Returns the seconds on the clock and on the CPU, without a function's imports."""
    os.chdir(folder)
    if is_python(line) and not _names:
        exec("from torchcorn import *", _names)
    start, before = time.perf_counter(), os.times()
    if is_python(line):
        eval(line, _names)
    elif (done := subprocess.run([sys.executable, "-m", "torchcorn", *line.split()], capture_output=True)).returncode:
        raise click.ClickException(f"torchcorn {line} failed:\n{(done.stdout + done.stderr).decode()}")
    return time.perf_counter() - start, sum(os.times()[:4]) - sum(before[:4])


def measure(line, worker, folder):
    """The memory is the sum over a command's processes, or over the worker and those that it starts."""
    process, peak = psutil.Process(worker.submit(os.getpid).result()), 0
    future = worker.submit(perform, line, folder)
    while True:
        with suppress(psutil.NoSuchProcess):
            members = [process] * is_python(line) + process.children(recursive=True)
            peak = max(peak, sum(member.memory_info().rss for member in members))
        if future.done():
            return "{:.1f} s ({:.1f}), {:,.0f} MB".format(*future.result(), peak / 1e6)
        wait([future], 0.03)


@click.command("commands", help=__doc__)
@click.option("--photos", "counts", multiple=True, type=int, default=[200, 10_000], show_default=True)
@click.option("--skip", metavar="REGEX", default="^$", help="Leave out the lines that match.")
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="Work in this new folder, and keep it.")
def command(counts, skip, keep):
    with ExitStack() as stack:
        root = (keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))).absolute()
        root.mkdir(exist_ok=not keep)
        subprocess.run([sys.executable, "-c", KERAS_MODELS], cwd=root, check=True, capture_output=True)
        columns = []
        for count in counts:
            make_photos(folder := root / str(count), count)
            columns.append((stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))), folder))
        print_row("Clock (CPU), peak memory", [f"{count:,} photos" for count in counts])
        click.echo("|---" * (1 + len(counts)) + "|")
        for line in sorted(EACH + ONCE, key=is_python):
            if not re.search(skip, line):
                cells = [measure(line, *column) for column in (columns if line in EACH else columns[:1])]
                print_row(f"`{line}`", cells + [""] * (len(counts) - len(cells)))


def print_row(name, cells):
    """In Markdown, for docs/performance.md."""
    click.echo(f"| {' | '.join([name, *cells])} |")
