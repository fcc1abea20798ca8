"""Reading records: torchcorn beside `tf.data` and the `tfrecord` package, on generated data with a warm page cache."""

import io
import multiprocessing
import os
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path

import click
import numpy as np
import psutil
from PIL import Image

from tools.benchmarks.pairs import race, show
from torchcorn.records.format.writing import encode_example, write_records
from torchcorn.records.photos import Resize, load_photo, photo_files

BATCH = 100
SHUFFLE_BUFFER = 1000
DISTINCT_IMAGES = 100


@dataclass(frozen=True)
class Case:
    records: int
    shape: tuple[int, int, int]
    encoding: str = "raw"
    uneven: bool = False  # a file name of varying length, before or after the image
    shards: int = 1
    mixed: bool = (
        False  # stored at about 500x375 in varying sizes, a quarter of them upright, and resized as they are read
    )


CASES = {
    "49k": Case(6000, (128, 128, 3)),
    "49k-uneven": Case(6000, (128, 128, 3), uneven=True),
    "784": Case(50_000, (28, 28, 1)),
    "784-uneven": Case(50_000, (28, 28, 1), uneven=True),
    "784-shards": Case(50_000, (28, 28, 1), shards=100),
    "jpeg": Case(4000, (128, 128, 3), "JPEG"),
    "jpeg-mixed": Case(1000, (128, 128, 3), "JPEG", mixed=True),
    "png": Case(2000, (128, 128, 3), "PNG"),
    "jpeg-small": Case(10_000, (32, 32, 3), "JPEG"),
    "png-small": Case(10_000, (28, 28, 1), "PNG"),
    "open": Case(1_000_000, (28, 28, 1), uneven=True),
}


def _images(case: Case, photos: Path | None) -> list[bytes]:
    rng = np.random.default_rng(0)
    sizes = [(int(rng.integers(330, 420)), int(rng.integers(460, 540))) for _ in range(DISTINCT_IMAGES)]
    shapes = [(*size[:: 1 if n % 4 else -1], 3) if case.mixed else case.shape for n, size in enumerate(sizes)]

    def generated(height: int, width: int, channels: int) -> np.ndarray:
        blobs = Image.fromarray(rng.integers(20, 236, (12, 12, 3), np.uint8)).resize((width, height))
        return (np.asarray(blobs) + rng.normal(0, 3, (height, width, 3)))[..., :channels].clip(0, 255).astype(np.uint8)

    def stored(pixels: np.ndarray) -> bytes:
        if case.encoding == "raw":
            return pixels.tobytes()
        file = io.BytesIO()
        Image.fromarray(pixels.squeeze()).save(file, case.encoding, quality=90)
        return file.getvalue()

    if photos:
        return [
            stored(load_photo(path, Resize(*shape))) for path, shape in zip(photo_files(photos), shapes, strict=False)
        ]
    return [stored(generated(*shape)) for shape in shapes]


def _with_name(example: bytes, rng: random.Random) -> bytes:
    def field(tag: int, content: bytes) -> bytes:
        size, digits = len(content), bytearray([tag])
        while size > 0x7F:
            digits.append(size & 0x7F | 0x80)
            size >>= 7
        return bytes([*digits, size]) + content

    entries = example[next(position for position in count(1) if example[position] < 0x80) + 1 :]
    name = field(0x0A, field(0x0A, b"filename") + field(0x12, field(0x0A, field(0x0A, b"x" * rng.randint(1, 60)))))
    return field(0x0A, name + entries if rng.random() < 0.5 else entries + name)


def _write(case: Case, folder: Path, photos: Path | None) -> list[str]:
    rng = random.Random(0)
    examples = [encode_example(image, index % 10) for index, image in enumerate(_images(case, photos))]
    if case.uneven:
        examples = [_with_name(example, rng) for example in examples * 10]
    paths = [folder / f"train.tfrecord-{shard:05}-of-{case.shards:05}" for shard in range(case.shards)]
    for path in paths:
        write_records(path, islice(cycle(examples), case.records // case.shards))
    return list(map(str, paths))


def _epoch(case: Case, batches):
    def run() -> None:
        seen = sum(len(labels) for _, labels in batches())
        assert seen == case.records, seen

    return run


def _ours(case: Case, paths: list[str]):
    from torchcorn import TFRecordDataset

    data, seeds = TFRecordDataset(paths, resize=Resize(*case.shape)), count()
    return _epoch(case, lambda: data.batches(BATCH, shuffle=True, seed=next(seeds)))


def _ours_from_open(case: Case, paths: list[str]):
    from torchcorn import TFRecordDataset

    return _epoch(case, lambda: TFRecordDataset(paths, resize=Resize(*case.shape)).batches(BATCH, shuffle=True))


def _ours_in_loader(case: Case, paths: list[str], workers: int):
    from torch.utils.data import DataLoader

    from torchcorn import TFRecordDataset

    loader = DataLoader(
        TFRecordDataset(paths), BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
    return _epoch(case, lambda: loader)


def _tfrecord_sample(shape: tuple[int, int, int], features: dict):
    return np.frombuffer(features["img_raw"], np.uint8).reshape(shape), features["label"][0]


def _tfrecord(case: Case, paths: list[str], workers: int):
    import warnings

    from tfrecord.tools.tfrecord2idx import create_index
    from tfrecord.torch.dataset import TFRecordDataset
    from torch.utils.data import ChainDataset, DataLoader

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    for path in paths:
        create_index(path, f"{path}.index")
    features, sample = {"img_raw": "byte", "label": "int"}, partial(_tfrecord_sample, case.shape)
    queue = min(SHUFFLE_BUFFER, case.records // case.shards // 2)
    data = ChainDataset([TFRecordDataset(path, f"{path}.index", features, queue, sample) for path in paths])
    loader = DataLoader(data, BATCH, num_workers=workers, persistent_workers=workers > 0)
    return _epoch(case, lambda: loader)


def _tensorflow():
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import tensorflow as tf

    return tf


def _tf_data(case: Case, paths: list[str], by_batch: bool = True, method: str = "bilinear", calls: int = 0):
    tf = _tensorflow()
    features = {"img_raw": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}

    def decode(file):
        image = (tf.io.decode_jpeg if case.encoding == "JPEG" else tf.io.decode_png)(file, channels=case.shape[2])
        if not case.mixed:
            return image
        return tf.saturate_cast(tf.image.resize(image, case.shape[:2], method, antialias=True), tf.uint8)

    def parse_batch(records):
        parsed = tf.io.parse_example(records, features)
        if case.encoding == "raw":
            return tf.reshape(tf.io.decode_raw(parsed["img_raw"], tf.uint8), (-1, *case.shape)), parsed["label"]
        return tf.map_fn(decode, parsed["img_raw"], fn_output_signature=tf.uint8), parsed["label"]

    def parse_one(record):
        parsed = tf.io.parse_single_example(record, features)
        return decode(parsed["img_raw"]), parsed["label"]

    data = tf.data.TFRecordDataset(paths).shuffle(SHUFFLE_BUFFER)
    options = tf.data.Options()
    options.deterministic = False
    data = data.with_options(options)
    if by_batch:
        data = data.batch(BATCH).map(parse_batch, calls or tf.data.AUTOTUNE)
    else:
        data = data.map(parse_one, tf.data.AUTOTUNE).batch(BATCH)
    data = data.prefetch(tf.data.AUTOTUNE)
    return _epoch(case, lambda: data)


def _open_ours(paths: list[str]):
    from torchcorn import TFRecordDataset

    return lambda: TFRecordDataset(paths)


def _tf_bare_pass(paths: list[str]):
    """The quickest pass that tf.data has: large batches, and no parsing."""
    data = _tensorflow().data.TFRecordDataset(paths).batch(1000)
    return lambda: sum(1 for _ in data)


def _memory_to_open(paths: list[str]) -> tuple[int, int]:
    """In a new process: the private bytes that an open dataset keeps, and the peak of allocations as it opens."""
    import tracemalloc

    from torchcorn import TFRecordDataset

    before = psutil.Process().memory_full_info().uss
    data = TFRecordDataset(paths)
    kept = psutil.Process().memory_full_info().uss - before
    del data
    tracemalloc.start()
    TFRecordDataset(paths)
    return kept, tracemalloc.get_traced_memory()[1]


def _run(name: str, paths: list[str], rounds: int, workers: int) -> None:
    case = CASES[name]
    title = f"{name}: {case.records:,} {case.encoding} records of {'x'.join(map(str, case.shape))}"
    if name == "open":
        contenders = {"opening": partial(_open_ours, paths), "tf.data, one bare pass": partial(_tf_bare_pass, paths)}
        show(title, race(contenders, rounds), case.records, "records")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            kept, peak = pool.submit(_memory_to_open, paths).result()
        print(f"  private memory added: {kept / 1e6:.0f} MB; peak of allocations while opening: {peak / 1e6:.0f} MB")
        return
    contenders = {"batches": partial(_ours, case, paths), "tf.data": partial(_tf_data, case, paths)}
    # In so short an epoch, AUTOTUNE may never get past one core.
    contenders["tf.data, fixed threads"] = partial(_tf_data, case, paths, calls=2 * os.cpu_count())
    if case.encoding == "raw":
        contenders["tfrecord"] = partial(_tfrecord, case, paths, workers)
        contenders["our DataLoader"] = partial(_ours_in_loader, case, paths, workers)
    else:
        contenders["tf.data, record by record"] = partial(_tf_data, case, paths, by_batch=False)
    if case.mixed:  # a dataset keeps what it has resized, so its first epoch is the fair comparison
        # Bilinear is TensorFlow's quickest antialiased filter. Bicubic is the one that we use.
        contenders["tf.data, bicubic"] = partial(_tf_data, case, paths, by_batch=False, method="bicubic")
        contenders |= {"batches": partial(_ours_from_open, case, paths), "our later epochs": contenders["batches"]}
    timings = race(contenders, rounds)
    show(title, timings, case.records, "records")
    if case.encoding == "raw":
        print(f"  our DataLoader is {timings['our DataLoader'].speed_against(timings['tfrecord']):.2f}x tfrecord's")


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--rounds", default=7, show_default=True, help="Timed epochs for each contender.")
@click.option("--workers", default=0, show_default=True, help="Worker processes of both DataLoaders.")
@click.option("--photos", type=click.Path(exists=True, path_type=Path), help="Use these, not generated pictures.")
def command(cases: tuple[str, ...], rounds: int, workers: int, photos: Path | None) -> None:
    """Shuffled batches of 100 with checksums on, and opening a million records."""
    for name in cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            _run(name, _write(CASES[name], Path(folder), photos), rounds, workers)
