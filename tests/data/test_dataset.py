import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset

from tests.records.making import encoded, pictures, raw_records, write
from torchcorn import InputError, TFRecordDataset

IMAGES = pictures(50, (48, 48, 3))
EXPECTED = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)


@pytest.fixture(scope="module", params=["raw", "png"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    store = encoded if request.param == "png" else np.ndarray.tobytes
    records = [{"image": store(image), "label": label} for label, image in enumerate(IMAGES)]
    write(folder / "train-00000-of-00002", records[:20])
    write(folder / "train-00001-of-00002", records[20:])
    return folder


def epoch(batches):
    """The labels in order, having checked that each comes with its image."""
    images, labels = map(torch.cat, zip(*batches, strict=True))
    assert images.dtype == torch.uint8 and labels.dtype == torch.int64 and torch.equal(images, EXPECTED[labels])
    return labels.tolist()


def test_samples(folder):
    data = TFRecordDataset(folder)
    assert (len(data), data.shape, data.pixel_range) == (50, (48, 48, 3), (0, 255))
    assert (data.classes, data.names, data.resize) == (None, None, None)
    assert data.place(20) == "train-00001-of-00002, record 0 (byte 0)"
    for index in 0, -1, np.int32(21), torch.tensor(7):
        image, label = data[index]
        assert torch.equal(image, EXPECTED[index]) and type(label) is int and label == index % 50
        assert image.is_contiguous()
    data[0][0].zero_()
    assert torch.equal(data[0][0], EXPECTED[0])
    assert len(list(data)) == 50


def test_gather(folder):
    data = TFRecordDataset(folder)
    for indices in [49, 3, 3, 20, 0, 1], np.array([5], np.uint8), torch.tensor([9, 8]), range(50), []:
        images, labels = data.gather(indices)
        assert epoch([(images, labels)]) == list(indices)
        assert images.permute(0, 2, 3, 1).is_contiguous()
    with pytest.raises(IndexError):
        data.gather([50])
    with pytest.raises(TypeError):
        data.gather([True, False])


def test_batches_are_a_full_seeded_shuffle(folder):
    data = TFRecordDataset(folder)
    assert [len(labels) for _, labels in data.batches(16)] == [16, 16, 16, 2]
    assert epoch(data.batches(16)) == list(range(50))
    first, again, other = (epoch(data.batches(16, shuffle=True, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other and sorted(first) == list(range(50))
    assert min(first[:16]) < 10 and max(first[:16]) >= 40
    with pytest.raises(InputError, match="batch_size"):
        data.batches(0)


def test_samplers_subsets_and_pickling(folder):
    data = TFRecordDataset(folder)
    assert epoch(DataLoader(Subset(data, [40, 2, 7]), 2)) == [40, 2, 7]
    data = pickle.loads(pickle.dumps(data))
    ranks = [epoch(DataLoader(data, 8, sampler=DistributedSampler(data, 2, rank))) for rank in range(2)]
    assert sorted(ranks[0] + ranks[1]) == list(range(50))


@pytest.mark.parametrize("folder", ["png"], indirect=True)
def test_spawned_workers_give_every_record_once(folder):
    loader = DataLoader(TFRecordDataset(folder), 8, shuffle=True, num_workers=2, multiprocessing_context="spawn")
    assert sorted(epoch(loader)) == list(range(50))


def test_a_transform_applies_to_samples_loaders_and_batches(folder):
    from torchvision.transforms import v2

    data = TFRecordDataset(folder, v2.Compose([v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32)]))
    expected = EXPECTED.flip(3).float()
    assert torch.equal(data[3][0], expected[3])
    for batches in DataLoader(data, 16), data.batches(16):
        assert torch.equal(torch.cat([images for images, _ in batches]), expected)


def test_a_subclass_keeps_its_own_samples_in_a_loader(folder):
    class Relabelled(TFRecordDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], -1

    assert next(iter(DataLoader(Relabelled(folder), 2)))[1].tolist() == [-1, -1]


def test_mixed_sizes_batch_through_a_transform(tmp_path):
    records = [{"image": encoded(IMAGES[0, :size]), "label": 0.5} for size in (9, 20)]
    path = write(tmp_path / "a.tfrecords", records)
    with pytest.raises(InputError, match="resize="):
        next(TFRecordDataset(path).batches(2))
    images, values = next(TFRecordDataset(path, lambda image: image[:, :9]).batches(2))
    assert torch.equal(images, EXPECTED[[0, 0], :, :9]) and values.dtype == torch.float32


def test_records_without_labels_say_what_to_pass(tmp_path):
    with pytest.raises(InputError, match=r"no label that can be recognised.*data\.label_key"):
        TFRecordDataset(write(tmp_path / "a.tfrecords", [{"image": encoded(IMAGES[0])}]))


def test_a_file_that_the_tfrecord_package_wrote(tmp_path):
    code = """
import sys
sys.modules["torch"] = None
import tfrecord
writer = tfrecord.TFRecordWriter(sys.argv[1])
for label in range(3):
    writer.write({"image": (bytes([label] * 12), "byte"), "label": (label, "int")})
writer.close()
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.tfrecord"], check=True)
    assert [(image.unique().tolist(), label) for image, label in TFRecordDataset(tmp_path)] == [
        ([n], n) for n in range(3)
    ]


def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    write(tmp_path / "a.tfrecords", raw_records(IMAGES))
    monkeypatch.chdir(tmp_path)
    data = pickle.dumps(TFRecordDataset("a.tfrecords"))
    monkeypatch.chdir(tmp_path.parent)
    assert epoch(pickle.loads(data).batches(50)) == list(range(50))
