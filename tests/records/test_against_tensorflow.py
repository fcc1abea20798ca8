"""Files and Examples that TensorFlow wrote or reads, as the independent reference."""

import numpy as np
import pytest

from tests.records.making import encoded, pictures, write
from tests.records.reading import everything, opened
from tests.records.test_images import smooth
from torchcorn.errors import InputError
from torchcorn.records.format.examples import kind_of, read_examples
from torchcorn.records.format.framing import intact_frames
from torchcorn.records.format.scanning import TAGS, find_features, read_numbers
from torchcorn.records.inspection.verify import verify
from torchcorn.records.sources.compression import open_record_file

KEYS = ["label", "labem", "", "image/encoded", "玉米", "k" * 200]


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


def random_feature(tf, rng):
    count, kind = rng.choice([0, 1, 1, 1, 3, 200]), rng.integers(4)
    if kind == 0:
        return tf.train.Feature(bytes_list={"value": [rng.bytes(rng.choice([0, 5, 130])) for _ in range(count)]})
    if kind == 1:
        return tf.train.Feature(float_list={"value": rng.normal(size=count).tolist()})
    values = rng.integers(-(2**63), 2**63 - 1, count) >> rng.choice([0, 30, 63]) & rng.choice([-1, 127])
    return tf.train.Feature(int64_list={"value": values.tolist()}) if kind == 2 else tf.train.Feature()


def values_of(feature):
    return list(getattr(feature, feature.WhichOneof("kind") or "bytes_list").value)


def test_random_examples_parse_identically(tf, tmp_path):
    rng = np.random.default_rng(0)
    examples = [{key: random_feature(tf, rng) for key in KEYS if rng.random() < 0.7} for _ in range(600)]
    payloads = [tf.train.Example(features={"feature": features}).SerializeToString() for features in examples]
    path = write(tmp_path / "a.tfrecords", payloads)
    for ours, theirs in zip(read_examples(path), examples, strict=True):
        assert {key: list(values) for key, values in ours.items()} == {key: values_of(theirs[key]) for key in theirs}

    (frames,) = intact_frames(open_record_file(path))
    for key, spans in find_features(frames.data, frames.starts, frames.ends, KEYS).items():
        theirs = [features.get(key, tf.train.Feature()) for features in examples]
        strings = {
            row: feature.bytes_list.value[0] for row, feature in enumerate(theirs) if len(feature.bytes_list.value) == 1
        }
        found = np.flatnonzero(spans.tags == TAGS["bytes"])
        assert strings == {row: frames.data[spans.starts[row] : spans.ends[row]].tobytes() for row in found}
        for kind, count in ("int64", 1), ("int64", 3), ("float32", 1), ("float32", 200):
            numbers, sound = read_numbers(frames.data, spans, kind, count)
            lists = [
                (theirs[row].int64_list if kind == "int64" else theirs[row].float_list).value for row in range(600)
            ]
            assert sound.any() and numbers[sound].tolist() == [list(lists[row]) for row in np.flatnonzero(sound)]
            if count == 1:
                assert sound.tolist() == [len(values) == 1 for values in lists]


def test_a_sequence_example(tf, tmp_path):
    rng = np.random.default_rng(1)
    context, steps = random_feature(tf, rng), [random_feature(tf, rng) for _ in range(9)]
    lists = {"feature_list": {"steps": {"feature": steps}}}
    message = tf.train.SequenceExample(context={"feature": {"id": context}}, feature_lists=lists)
    (ours,) = read_examples(write(tmp_path / "a.tfrecords", [message.SerializeToString()]))
    assert list(ours["id"]) == values_of(context)
    assert list(map(list, ours["steps"])) == list(map(values_of, steps))


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_files_that_tensorflow_writes(tf, tmp_path, compression):
    images = pictures(5)
    with tf.io.TFRecordWriter(str(tmp_path / "a"), compression) as writer:
        for label, image in enumerate(images):
            features = {
                "label": {"int64_list": {"value": [label]}},
                "img_raw": {"bytes_list": {"value": [image.tobytes()]}},
            }
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    records = opened(tmp_path)
    assert np.array_equal(everything(records), images) and records.labels.tolist() == list(range(5))


def test_jpeg_pixels_are_those_of_tensorflows_accurate_decoder(tf, tmp_path):
    files = [encoded(image, "JPEG") for image in smooth(3, (50, 61, 3))]
    ours = everything(opened(write(tmp_path / "a", [{"image": file, "label": 0} for file in files])))
    theirs = np.stack([tf.io.decode_jpeg(file, dct_method="INTEGER_ACCURATE") for file in files])
    assert np.abs(ours.astype(int) - theirs).max() <= 1


@pytest.mark.parametrize(
    ("name", "image_key", "label_key", "shape"),
    [
        ("imgraw_lchenyao_dog_train.tfrecords", "img_raw", "label", (128, 128, 3)),
        ("imgraw_feiyue33_train.tfrecords", "img_raw", "label", (64, 64, 3)),
        ("qini7_digits_test.tfrecords", "img_raw", "label", (32, 32, 1)),
        ("faithmy509_vehicle_train.tfrecords", "image/encoded", "image/class/label", (227, 227, 1)),
        ("imagenet_style_przemekmas", "image/encoded", "image/class/label", "png"),
        ("tfds_mnist", "image", "label", "png"),
        ("tfx_cifar10_train.tfrecord", "image", "label", "png"),
        ("tfx_mnist.tfrecord", "image_floats", "image_class", "floats"),
    ],
)
def test_real_image_records(tf, shared_data, name, image_key, label_key, shape):
    source = shared_data / "tfrecords" / name
    files = sorted(map(str, source.rglob("*-of-*"))) or [str(source)]
    image = (
        tf.io.FixedLenFeature([28, 28, 1], tf.float32) if shape == "floats" else tf.io.FixedLenFeature([], tf.string)
    )
    features = {image_key: image, label_key: tf.io.FixedLenFeature([], tf.int64)}
    parsed = tf.io.parse_example(next(iter(tf.data.TFRecordDataset(files).batch(20_000))), features)
    images = parsed[image_key]
    if shape == "png":
        images = next(iter(tf.data.Dataset.from_tensor_slices(images).map(tf.io.decode_png).batch(20_000)))
    elif shape != "floats":
        images = tf.reshape(tf.io.decode_raw(images, tf.uint8), (-1, *shape))
    records = opened(source, "test" if name == "tfds_mnist" else None)
    assert np.array_equal(everything(records), images) and np.array_equal(records.labels, parsed[label_key])


@pytest.mark.parametrize(
    ("name", "compression", "message"),
    [
        ("qiulongquan_train.tfrecords", "", "200 bytes.*data.shape"),
        ("tfx_taxi_eval-00000-of-00012.gz", "GZIP", "hold no image"),
        ("torchdata_example.tfrecord", "", "hold no image"),
        ("torchdata_sequence_example.tfrecord", "", "hold no image"),
        ("sankalptambe_my_compressed.tfrecord", "GZIP", "no tf.train.Example"),
    ],
)
def test_real_records_that_cannot_be_trained_on(tf, shared_data, name, compression, message):
    path = shared_data / "tfrecords" / name
    payloads = list(tf.data.TFRecordDataset(str(path), compression).as_numpy_iterator())
    result = verify(path)
    assert result.ok and result.records == len(payloads)
    with pytest.raises(InputError, match=message):
        opened(path)
    if "Example" not in message:
        for ours, payload in zip(read_examples(path), payloads, strict=True):
            theirs = tf.train.Example.FromString(payload).features.feature
            plain = {key: list(values) for key, values in ours.items() if kind_of(values) != "sequence"}
            assert plain == {key: values_of(feature) for key, feature in theirs.items()}


def test_the_real_tfds_folder_names_its_absent_shard(shared_data):
    with pytest.raises(InputError, match=r"mnist-train\.tfrecord-00000-of-00001"):
        opened(shared_data / "tfrecords" / "tfds_mnist")
