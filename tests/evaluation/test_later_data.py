"""What the training data and the recipe decide, and how other splits and later data follow it."""

import tracemalloc

import numpy as np
import pytest

import torchcorn
from tests.evaluation.making import noise, noise_photos, records, sample_photos, save, train
from tests.helpers import logged
from tests.records.making import encoded
from torchcorn.evaluation.class_order import better_order, refuse_other_order

IMAGES = [noise(number) for number in range(24)]
REGRESSION = ("model.task=regression", "train.folds=0")


def test_later_records_are_read_as_the_training_records_were(tmp_path):
    def stored(images):
        return [(image[..., ::-1] / 127.5 - 1).astype(np.float32) for image in images]

    data = records(tmp_path / "data.tfrecords", stored(IMAGES), [0, 1] * 12)
    train(data, tmp_path / "run", "data.shape=[8,8,3]", "data.dtype=float32", "data.channel_order=bgr")
    model = torchcorn.export(tmp_path / "run", tmp_path / "model.pt")
    bright = [noise(f"new {number}") // 2 + 128 for number in range(4)]  # By themselves they would seem to span 0 to 1.
    expected = [row["confidence"] for row in torchcorn.predict(model, map(encoded, bright))]
    for name, images in (("raw", stored(bright)), ("png", list(map(encoded, bright)))):
        rows = torchcorn.predict(model, records(tmp_path / f"{name}.tfrecords", images, [None] * 4))
        assert [row["confidence"] for row in rows] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("unknown", [None, -1])
def test_an_unlabelled_test_split_is_predicted_and_not_scored(tmp_path, unknown):
    records(tmp_path / "data" / "train.tfrecords", IMAGES[:8], [0, 1] * 4)
    records(tmp_path / "data" / "val.tfrecords", IMAGES[8:12], [0, 1] * 2)
    test = records(tmp_path / "data" / "test.tfrecords", IMAGES[12:18], [unknown] * 6)
    assert train(tmp_path / "data", tmp_path / "run")["test"] is None
    assert torchcorn.evaluate(tmp_path / "run", tmp_path / "data")["scored"] == "validation"
    assert [len(torchcorn.predict(tmp_path / "run", given)) for given in (test, tmp_path / "data")] == [6, 18]


@pytest.mark.parametrize(
    ("labels", "keys"),
    [([20.0, 23.0], []), ([0.0, 1.0], []), ([20, 23], []), ([0, 7], ["data.numbered_classes=false"])],
)
def test_whole_numbers_can_be_values(tmp_path, labels, keys):
    records(tmp_path / "data" / "train.tfrecords", IMAGES[:8], labels * 4)
    records(tmp_path / "data" / "test.tfrecords", IMAGES[8:10], [type(labels[0])(1)] * 2)
    test = train(tmp_path / "data", tmp_path / "run", *REGRESSION, *keys)["test"]
    assert test["baseline_mae"] == pytest.approx(abs(np.mean(labels) - 1))


def test_class_numbers_are_not_taken_for_values_nor_values_for_classes(tmp_path):
    with pytest.raises(torchcorn.InputError, match="class numbers or values"):
        train(records(tmp_path / "x.tfrecords", IMAGES, [0, 1, 2] * 8), tmp_path / "a", *REGRESSION)
    for name, labels in (("counts", range(50, 74)), ("shares", np.arange(24) / 2 + 11)):
        data = records(tmp_path / f"{name}.tfrecords", IMAGES, list(map(str, labels)))
        with pytest.raises(torchcorn.InputError, match=r"look like measured values.*model.task=regression"):
            train(data, tmp_path / "b")
    assert train(data, tmp_path / "b", "data.numbered_classes=true")["step"] == 2
    assert train(records(tmp_path / "y.tfrecords", IMAGES, list(map(str, range(24)))), tmp_path / "c")["step"] == 2


def test_a_size_works_or_is_refused(tmp_path):
    large = [noise(number, 12) for number in range(8)]
    raw, png = (records(tmp_path / f"{n}.tfrecords", x, [0, 1] * 4) for n, x in enumerate((large, map(encoded, large))))
    cases = [(png, [], (8, 8, 3)), (raw, [], (12, 12, 3)), (raw, ["data.size=6", "data.channels=1"], (6, 6, 1))]
    for number, (data, keys, shape) in enumerate(cases):
        train(data, run := tmp_path / f"run{number}", *keys)
        assert torchcorn.load(run).card.shape == shape
    with pytest.raises(torchcorn.InputError, match=r"data\.size is fixed"):
        torchcorn.evaluate(run, raw, overrides=["data.size=12"])
    with pytest.raises(torchcorn.InputError, match=r"data\.channel_order describes records"):
        train(noise_photos(tmp_path / "photos"), tmp_path / "other", "data.channel_order=bgr")


def test_a_model_of_other_channels_than_photos_have_says_so(tmp_path):
    data = records(tmp_path / "x.tfrecords", [image[..., :2].copy() for image in IMAGES], [0, 1] * 12)
    train(data, tmp_path / "run", "data.shape=[8,8,2]")
    assert len(torchcorn.predict(tmp_path / "run", data)) == 24
    save(tmp_path / "photos" / "0" / "photo.png", IMAGES[0])
    with pytest.raises(torchcorn.InputError, match="takes 2 channels"):
        torchcorn.predict(tmp_path / "run", tmp_path / "photos")
    with pytest.raises(torchcorn.InputError, match="takes 2 channels"):
        torchcorn.evaluate(tmp_path / "run", tmp_path / "photos")


def test_memory_does_not_grow_with_classes_times_records(tmp_path):
    dots = [np.frombuffer(number.to_bytes(3), np.uint8) for number in range(3004)]
    train(records(tmp_path / "a.tfrecords", dots[:4], [9999] * 4), tmp_path / "run", "data.shape=[1,1,3]")
    test = records(tmp_path / "b.tfrecords", dots[4:], range(3000))
    tracemalloc.start()
    count = torchcorn.evaluate(tmp_path / "run", test)["count"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000 and peak < 3000 * 10_000 * 8 / 2


def test_another_order_is_found_only_where_it_fits_far_better():
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(50), 20)
    for order in (random.permutation(50), np.r_[1, 0, 2:50]):
        guesses = np.where(random.random(1000) < 0.9, order[labels], random.integers(50, size=1000))
        assert better_order(guesses, labels, 50).tolist() == order.tolist()
    sound = np.where(random.random(1000) < 0.5, labels, random.integers(50, size=1000))
    for guesses in (sound, np.zeros(1000), random.integers(50, size=1000), np.where(labels == 1, 0, labels)):
        assert better_order(guesses, labels, 50) is None
    assert better_order(random.permutation(50), np.arange(50), 50) is None
    two_of_three = np.repeat([0, 1], 10)  # The data lacks a class, so only its second one has another number.
    assert better_order(2 * two_of_three, two_of_three, 3).tolist() == [0, 2, 1]
    assert better_order(np.full(20, 2), two_of_three, 3) is None

    labels = np.repeat([0, 1, 2], 5)
    with pytest.raises(torchcorn.InputError, match=r"data.classes=\[b, c, a\]"):
        refuse_other_order((labels + 1) % 3, labels, "abc", None)
    with pytest.raises(torchcorn.InputError, match="in order, c,a,b"):
        refuse_other_order((labels + 1) % 3, labels, None, "abc")


def test_keys_for_the_other_kind_of_data_are_refused(cli, tmp_path):
    photos = sample_photos(tmp_path / "photos", {f"S{number}": 11.5 + number for number in range(6)})
    sheet = (photos / "lab.csv").rename(tmp_path / "lab.csv")
    torchcorn.pack(photos, tmp_path / "records", size=8, labels=sheet)
    with pytest.raises(torchcorn.InputError, match=r"data\.test applies to photos"):
        train(tmp_path / "records", tmp_path / "run", "data.test=0.5")
    with pytest.raises(torchcorn.InputError, match=r"data\.classes describes records"):
        train(photos, tmp_path / "run", "data.classes=[b, a]")
    train(tmp_path / "records", tmp_path / "run", "model.task=regression")
    for command in ("evaluate", "report"):
        cli(command, tmp_path / "run", "--data", photos, "--labels", sheet)
        cli(command, tmp_path / "run", "--data", tmp_path / "records", "--labels", sheet, exit_code=2)


def test_a_few_values_are_no_classes_and_a_typed_validation_share_counts(tmp_path):
    photos = sample_photos(tmp_path / "photos", {f"S{number}": 11.5 + number for number in range(12)})
    with pytest.raises(torchcorn.InputError, match="look like measured values"):
        train(photos, tmp_path / "run")
    train(photos, tmp_path / "run", "model.task=regression", "data.validation=0.25")
    assert logged(tmp_path / "run", "validation") and not (tmp_path / "run" / "folds").exists()
