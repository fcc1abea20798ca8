"""Small generated inputs, and ways to look at runs."""

import os
import subprocess
import sys

import numpy as np
import torch
from PIL import Image

from torchcorn.runs.folder import open_checkpoint
from torchcorn.runs.metrics import read_metrics

COLOURS = ((200, 40, 40), (40, 200, 40), (40, 40, 200), (200, 200, 40))

# `corn` with all its parts (augmentation, dropout, batch norm, warm-up, average), on images small enough to be instant.
TINY = [
    "data.size=16",
    "data.validation=0.2",
    "schedule.steps=30",
    "schedule.epochs=0",
    "schedule.warmup_steps=3",
    "train.batch_size=8",
    "train.log_every=1",
    "train.save_every=10",
    "train.evaluate_every=10",
    "train.kernels=stock",
    "train.folds=0",
]


def make_photos(folder, classes=("red", "green", "blue"), count=12, size=(24, 20), seed=0):
    """Noisy pictures whose colour gives the class away."""
    random = np.random.default_rng(seed)
    for name, colour in zip(classes, COLOURS, strict=False):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = random.normal(colour, 25, (*size, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{seed}-{number}.png")
    return folder


def sets(overrides):
    return [word for override in overrides for word in ("--set", override)]


def start(*arguments, launcher=(), **options):
    """The real program in a process of its own, on one thread."""
    command = [sys.executable, *launcher, "-m", "torchcorn", *map(str, arguments)]
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, **defaults | {"env": os.environ | {"OMP_NUM_THREADS": "1"}} | options)


def finish(process, exit_code=0):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == exit_code, output
    return output


def logged(run, split="train"):
    rows = read_metrics(run / "metrics.jsonl")
    return [(row["step"], row.get("loss", row.get("mae"))) for row in rows if row["split"] == split]


def assert_same_run(first, second, tolerance=0):
    ours, theirs = open_checkpoint(first), open_checkpoint(second)
    assert ours.step == theirs.step
    for group in ("weights", "averages", "optimizer", "buffers"):
        torch.testing.assert_close(getattr(ours, group), getattr(theirs, group), rtol=0, atol=tolerance)
    for split in ("train", "validation", "test"):
        np.testing.assert_allclose(logged(first, split), logged(second, split), rtol=0, atol=tolerance)
