"""`pack` beside the original's loop: Pillow's open and resize, then TensorFlow's Example and writer."""

import inspect
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
from PIL import Image

from tools.benchmarks.pairs import race, show
from torchcorn.records.photos import photo_files


def original_loop(source, out, size):
    """It imports for itself, since it is also run as a script of its own."""
    from pathlib import Path

    import tensorflow as tf
    from PIL import Image

    with tf.io.TFRecordWriter(f"{out}-train") as train, tf.io.TFRecordWriter(f"{out}-test") as test:
        for label, folder in enumerate(path for path in Path(source).iterdir() if path.is_dir()):
            files = list(folder.iterdir())
            for number, file in enumerate(files):
                pixels = Image.open(file).resize((size, size)).tobytes()
                feature = {
                    "label": tf.train.Feature(int64_list=tf.train.Int64List(value=[label])),
                    "img_raw": tf.train.Feature(bytes_list=tf.train.BytesList(value=[pixels])),
                }
                example = tf.train.Example(features=tf.train.Features(feature=feature))
                (train if number < int(len(files) * 0.7) else test).write(example.SerializeToString())


def original_idx_loop(source, out):
    """The usual conversion of MNIST: NumPy reads the rows, and TensorFlow writes them one by one."""
    import tensorflow as tf

    images = np.fromfile(source / "train-images-idx3-ubyte", np.uint8, offset=16).reshape(-1, 784)
    labels = np.fromfile(source / "train-labels-idx1-ubyte", np.uint8, offset=8)
    with tf.io.TFRecordWriter(str(out)) as writer:
        for image, label in zip(images, labels.tolist(), strict=True):
            feature = {
                "label": tf.train.Feature(int64_list=tf.train.Int64List(value=[label])),
                "img_raw": tf.train.Feature(bytes_list=tf.train.BytesList(value=[image.tobytes()])),
            }
            writer.write(tf.train.Example(features=tf.train.Features(feature=feature)).SerializeToString())


def calling(function, *arguments, **options):
    return partial(function, *arguments, **options)


def our_pack(source, out, **options):
    from torchcorn import pack

    pack(source, out, **options)


def run(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def copies(photos, folder, count, size, suffix):
    """Three classes of `count` photos in all. Each is cropped its own way, so that none repeats another."""
    sources = [photos[number] for number in np.linspace(0, len(photos) - 1, min(count, len(photos), 300), dtype=int)]
    for first, source in enumerate(sources):
        with Image.open(source) as photo:
            image = photo.convert("RGB").resize((size + 15, size + 15))
        for turn, number in enumerate(range(first, count, len(sources))):
            left, top = divmod(turn % 256, 16)
            path = folder / str(number % 3) / f"{number}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            image.crop((left, top, left + size, top + size)).save(path, quality=90)
    return folder


def race_loops(title, source, work, size, rounds):
    contenders = {
        "torchcorn": partial(calling, our_pack, source, work / "ours", size=size),
        "original loop": partial(calling, original_loop, source, work / "theirs", size),
    }
    show(title, race(contenders, rounds), len(photo_files(source)), "photos")


def race_large(photos, work, count, rounds):
    source = copies(photo_files(photos), work / "photos", count or 300, 1000, ".jpg")
    race_loops("1000-pixel JPEGs (enlarged photos) to 128x128", source, work, 128, rounds)


def race_photos(photos, work, count, rounds):
    race_loops(f"{photos.name} to 128x128, without start-up", photos, work, 128, rounds)


def race_command(photos, work, count, rounds):
    script = work / "original.py"
    script.write_text(f"import sys\n{inspect.getsource(original_loop)}\noriginal_loop(*sys.argv[1:], 128)\n")
    contenders = {
        "torchcorn": partial(calling, run, "-m", "torchcorn", "pack", photos, work / "ours"),
        "original script": partial(calling, run, script, photos, work / "theirs"),
    }
    title = f"{photos.name} as a whole command (the memory is that of the launcher)"
    show(title, race(contenders, rounds), len(photo_files(photos)), "photos")


def race_tiny(photos, work, count, rounds):
    source = copies(photo_files(photos), work / "photos", count or 60_000, 32, ".png")
    race_loops("32-pixel PNGs (reduced photos)", source, work, 32, rounds)


def race_idx(photos, work, count, rounds):
    count = count or 60_000
    random = np.random.default_rng(0)
    for name, shape, limit in (("images-idx3", (count, 28, 28), 256), ("labels-idx1", (count,), 10)):
        header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
        (work / f"train-{name}-ubyte").write_bytes(header + random.integers(0, limit, shape, np.uint8).tobytes())
    contenders = {
        "torchcorn": partial(calling, our_pack, work, work / "ours", test=0),
        "original loop": partial(calling, original_idx_loop, work, work / "theirs"),
    }
    show("IDX rows (generated)", race(contenders, rounds), count, "rows")


CASES = {"large": race_large, "photos": race_photos, "command": race_command, "tiny": race_tiny, "idx": race_idx}


@click.command()
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--case", "cases", type=click.Choice(list(CASES)), multiple=True, help="Run only these.")
@click.option("--count", type=click.IntRange(12), help="Images in the large, tiny and idx cases.")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
def command(photos, cases, count, rounds):
    """Pack the class folders in PHOTOS, and larger and smaller copies, beside the original's loop."""
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as work:
            CASES[case](photos, Path(work), count, rounds)
