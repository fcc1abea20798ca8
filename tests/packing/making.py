"""Generated inputs, and a reader of our output that shares no code with the package's."""

import gzip
import struct
import zlib

import numpy as np
from PIL import Image

from torchcorn.records.layouts.manifest import read_manifest, read_names


def noise(key, height=12, width=12):
    return np.random.default_rng(zlib.crc32(str(key).encode())).integers(0, 256, (height, width, 3), np.uint8)


def photos(root, *names):
    """A different picture for each name."""
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(name)).save(path)
    return root


def class_folders(root, classes=("a", "b"), count=10):
    return photos(root, *(f"{name}/{number}.png" for name in classes for number in range(count)))


def write_idx(path, array):
    data = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def records(out, split):
    """Each record's image bytes and list of labels, as TensorFlow reads them."""
    import tensorflow as tf

    manifest = read_manifest(out)
    files = [str(out / name) for name in manifest.splits[split].files]
    dataset = tf.data.TFRecordDataset(files, "GZIP" if manifest.gzip else "")
    features = [tf.train.Example.FromString(record).features.feature for record in dataset.as_numpy_iterator()]
    assert all(set(feature) == {"img_raw", "label"} for feature in features)
    return [(feature["img_raw"].bytes_list.value[0], list(feature["label"].int64_list.value)) for feature in features]


def names(out):
    return {split: set(read_names(out, split)) for split in read_manifest(out).splits}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
