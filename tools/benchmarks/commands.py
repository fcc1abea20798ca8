"""Time and peak memory of each command and public function, on generated photos: a few, and ten times the usual."""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import click
import psutil

from torchcorn.demo.drawing import draw_photos

# A line that ends in a bracket is Python, and they all share one process. Each other line is a whole command.
# These do the same work whatever the number of photos, so they run with the first only.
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
    "import-tf ResNet50.keras --run resnet --pixel-range 0 1",
    "export resnet resnet.pt",
    "export resnet resnet.py",
    "load('run')",
    "load('model.pt')",
    "predict('run', 'photos/13/generated-000.png')",
    "accelerate(build_model('corn', classes=10))",
    "import_tf('ResNet50.keras', 'resnet-2', pixel_range=(0, 1))",
]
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
    "train corn-moisture --data samples --run values --set train.steps=20",
    "predict values samples --by-sample --out answers.xlsx",
    "import-tf MobileNet.keras --run imported --pixel-range 0 1",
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
SHOTS = 5

KERAS_MODELS = """
import keras
keras.applications.MobileNet((64, 64, 3), alpha=0.25, weights=None, classes=10).save("MobileNet.keras")
keras.applications.ResNet50(weights=None).save("ResNet50.keras")
"""
_names = {}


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


def measure(worker, line, folder):
    """The memory is the sum over a command's processes, or over the worker and those that it starts."""
    process, peak = psutil.Process(worker.submit(os.getpid).result()), 0
    future = worker.submit(perform, line, folder)
    while True:
        with suppress(psutil.NoSuchProcess):
            members = [process] * is_python(line) + process.children(recursive=True)
            peak = max(peak, sum(member.memory_info().rss for member in members))
        if future.done():
            return "{:7.2f} s{:7.2f} s".format(*future.result()) + f"{peak / 1e6:7,.0f} MB"
        wait([future], 0.03)


@click.command("commands", help=__doc__)
@click.option("--photos", "counts", multiple=True, type=int, default=[200, 10_000], show_default=True)
@click.option("--skip", metavar="REGEX", default="^$", help="Leave out the lines that match.")
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="Work in this new folder, and keep it.")
def command(counts, skip, keep):
    with tempfile.TemporaryDirectory() as scratch:
        root = (keep or Path(scratch)).absolute()
        root.mkdir(exist_ok=not keep)
        subprocess.run([sys.executable, "-c", KERAS_MODELS], cwd=root, check=True, capture_output=True)
        for count in counts:
            make_photos(folder := root / str(count), count)
            for model in root.glob("*.keras"):
                (folder / model.name).hardlink_to(model)
            click.echo(f"{f'{count:,} generated photos':<88}{'Clock':>9}{'CPU':>9}{'Memory':>10}")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                for line in sorted(EACH + ONCE * (count == counts[0]), key=is_python):
                    if not re.search(skip, line):
                        click.echo(f"  {line:<86}{measure(worker, line, folder)}")
