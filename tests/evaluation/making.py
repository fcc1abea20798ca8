"""Pictures of pure noise, on which any score above chance is a leak, and a model that is quick to learn them."""

import zlib

import numpy as np
from PIL import Image

import torchcorn
from tests.records.making import example, write

LINEAR = '[data]\nsize = 8\n[model]\nlayers = [{ type = "dense" }]\n[schedule]\nsteps = 2\n[train]\nbatch_size = 4\n'


def noise(name, side=8):
    return np.random.default_rng(zlib.crc32(str(name).encode())).integers(0, 256, (side, side, 3), np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def noise_photos(folder, stem="old", count=20, side=8):
    """Named so that each is taken as a sample of its own."""
    for name in (f"{label}/{label}{stem}{number}xx.png" for label in "ab" for number in range(count)):
        save(folder / name, noise(name, side))
    return folder


def sample_photos(folder, values, shots=(1, 2, 3), salt=""):
    """A sheet with a value for each sample, and numbered shots of each."""
    for name in (f"{sample}_{shot}.png" for sample in values for shot in shots):
        save(folder / name, noise(salt + name))
    (folder / "lab.csv").write_text("Sample,Moisture (%)\n" + "".join(f"{s},{v}\n" for s, v in values.items()))
    return folder


def records(path, images, labels):
    rows = [
        {"img_raw": image if isinstance(image, bytes) else image.tobytes()}
        | ({} if label is None else {"label": label})
        for image, label in zip(images, labels, strict=True)
    ]
    return write(path, list(map(example, rows)))


def train(data, run, *overrides, **options):
    run.parent.mkdir(parents=True, exist_ok=True)
    (recipe := run.parent / "linear.toml").write_text(LINEAR + 'kernels = "stock"\n')
    return torchcorn.train(recipe, data, run, overrides, **options)
