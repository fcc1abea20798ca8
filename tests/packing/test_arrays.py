import gzip
import hashlib
import pickle
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from tests.packing.making import records, write_idx
from torchcorn import InputError, pack

RANDOM = np.random.default_rng(0)
DIGITS = {
    part: (RANDOM.integers(0, 256, (count, 6, 5), np.uint8), RANDOM.permutation(count).astype(np.uint8) % 10)
    for part, count in (("train", 40), ("t10k", 10))
}
PLANES = RANDOM.integers(0, 256, (12, 3, 32, 32), np.uint8)


def idx_folder(folder, suffix="", parts=DIGITS):
    for part in parts:
        write_idx(folder / f"{part}-images-idx3-ubyte{suffix}", DIGITS[part][0])
        write_idx(folder / f"{part}-labels-idx1-ubyte{suffix}", DIGITS[part][1])
    return folder


def cifar_folder(folder):
    folder.mkdir(parents=True)
    for number, name in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]):
        rows = (bytes([row % 10]) + PLANES[row].tobytes() for row in (2 * number, 2 * number + 1))
        (folder / f"{name}.bin").write_bytes(b"".join(rows))
    return folder


def assert_holds_digits(out):
    for split, (images, labels) in zip(("train", "test"), DIGITS.values(), strict=True):
        assert records(out, split) == [(image.tobytes(), [label]) for image, label in zip(images, labels, strict=True)]


def assert_holds_planes(out):
    expected = [(planes.transpose(1, 2, 0).tobytes(), [row % 10]) for row, planes in enumerate(PLANES)]
    assert (records(out, "train"), records(out, "test")) == (expected[:10], expected[10:])


@pytest.mark.parametrize(
    ("place", "suffix", "given"),
    [(".", "", "."), ("MNIST/raw", ".gz", "."), (".", ".gz", "train-images-idx3-ubyte.gz")],
)
def test_idx_keeps_its_shape_order_and_split(tmp_path, place, suffix, given):
    idx_folder(tmp_path / "digits" / place, suffix)
    manifest = pack(tmp_path / "digits" / given, tmp_path / "out")
    assert (manifest.shape, manifest.classes) == ((6, 5, 1), tuple("0123456789"))
    assert_holds_digits(tmp_path / "out")


def test_idx_without_a_test_part_is_split_and_can_be_resized(tmp_path):
    manifest = pack(idx_folder(tmp_path / "digits", parts=["train"]), tmp_path / "out", size=8, channels=3, test=0.25)
    assert manifest.splits["test"].class_counts == (1,) * 10
    assert {len(image) for image, _ in records(tmp_path / "out", "test")} == {8 * 8 * 3}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "shorter"),
        (lambda data: data + b"\0", "longer"),
        (lambda data: b"", "not an IDX file"),
        (lambda data: b"<html>Forbidden</html>", "not an IDX file"),
        (lambda data: data[:4] + b"\xff" * 12, "claims"),
        (lambda data: gzip.compress(data)[:-30], "damaged"),
        (lambda data: gzip.compress(data)[:-8] + bytes(8), "damaged"),
        (lambda data: data[:7] + b"\x27" + data[8:-30], "39 images"),
    ],
)
def test_damaged_idx(tmp_path, damage, message):
    file = idx_folder(tmp_path / "digits") / "train-images-idx3-ubyte"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=f"train-images-idx3-ubyte .*{message}"):
        pack(file.parent, tmp_path / "out")


def test_idx_images_without_labels(tmp_path):
    (idx_folder(tmp_path / "digits") / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(InputError, match="no labels file"):
        pack(tmp_path / "digits", tmp_path / "out")


def test_cifar_planes_become_pixels(tmp_path):
    cifar_folder(tmp_path / "cifar" / "cifar-10-batches-bin")
    assert pack(tmp_path / "cifar", tmp_path / "out").classes[:2] == ("airplane", "automobile")
    assert_holds_planes(tmp_path / "out")


@pytest.mark.parametrize(
    ("data", "message"), [(bytes(3072), "3,072 bytes"), (b"\x0a" * 3073, "label 10")], ids=["cut", "label"]
)
def test_damaged_cifar(tmp_path, data, message):
    (cifar_folder(tmp_path / "cifar") / "data_batch_2.bin").write_bytes(data)
    with pytest.raises(InputError, match=f"data_batch_2.bin.*{message}"):
        pack(tmp_path / "cifar", tmp_path / "out")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """torchvision's MNIST, pointed at generated files on a local server."""
    from torchvision.datasets import MNIST

    folder = idx_folder(tmp_path / "served", ".gz")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
    monkeypatch.setattr(MNIST, "resources", [(file.name, md5(file)) for file in folder.iterdir()])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    yield folder
    server.shutdown()
    server.server_close()


def md5(file):
    return hashlib.md5(file.read_bytes()).hexdigest()


def test_mnist_by_name_is_downloaded_once(mirror, tmp_path, cli):
    assert cli("pack", "mnist", "mnist", "--json").stdout.startswith("{")
    for file in list(mirror.iterdir()):
        file.unlink()
    pack("mnist", "mnist")
    assert_holds_digits(tmp_path / "mnist")


def test_a_failed_download_says_what_to_do(mirror, cli):
    (mirror / "train-images-idx3-ubyte.gz").unlink()
    assert "give their folder" in cli("pack", "mnist", "out", exit_code=2).stderr


def test_cifar_by_name_uses_the_files_in_torchs_cache(tmp_path, monkeypatch):
    from torchvision.datasets import CIFAR10

    folder = tmp_path / "hub" / "datasets" / CIFAR10.base_folder
    folder.mkdir(parents=True)
    rows, labels = PLANES.reshape(12, -1), [row % 10 for row in range(12)]
    (folder / "train").write_bytes(pickle.dumps({"data": rows[:10], "labels": labels[:10]}))
    (folder / "test").write_bytes(pickle.dumps({"data": rows[10:], "labels": labels[10:]}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("jihgfedcba")}))
    monkeypatch.setattr(CIFAR10, "url", (tmp_path / "absent").as_uri())
    monkeypatch.setattr(CIFAR10, "train_list", [["train", md5(folder / "train")]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test", md5(folder / "test")]])
    monkeypatch.setitem(CIFAR10.meta, "md5", md5(folder / "batches.meta"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert pack("cifar10", "out").classes == tuple("jihgfedcba")
    assert_holds_planes(tmp_path / "out")


@pytest.mark.slow
def test_the_real_mnist(shared_data, tmp_path):
    pack(shared_data / "mnist", tmp_path)
    read = records(tmp_path, "test")
    assert [label for _, (label,) in read[:5]] == [7, 2, 1, 0, 4]
    stored = gzip.decompress((shared_data / "mnist" / "t10k-images-idx3-ubyte.gz").read_bytes())
    assert b"".join(image for image, _ in read) == stored[16:]
