import gzip
import random

import pytest

from torchcorn.records.format.writing import encode_example, write_records


def test_protobuf_parses_our_examples():
    import tensorflow as tf

    generator = random.Random(0)
    for size in [*range(140), *range(16_330, 16_390), 2**21]:  # around each length at which a varint grows
        image = generator.randbytes(size)
        labels = [generator.choice([0, 1, 127, 128, -1, 2**63 - 1]) for _ in range(generator.choice([1, 1, 10, 200]))]
        encoded = encode_example(image, labels if len(labels) > 1 else labels[0])
        feature = {
            "img_raw": tf.train.Feature(bytes_list=tf.train.BytesList(value=[image])),
            "label": tf.train.Feature(int64_list=tf.train.Int64List(value=labels)),
        }
        expected = tf.train.Example(features=tf.train.Features(feature=feature))
        assert tf.train.Example.FromString(encoded) == expected
        assert len(encoded) == expected.ByteSize()


@pytest.mark.parametrize("compress", [False, True])
def test_the_framing_is_tensorflows(tmp_path, compress):
    import tensorflow as tf

    payloads = [random.Random(size).randbytes(size) for size in (0, 1, 784, 784, 70_000)]
    with tf.io.TFRecordWriter(str(tmp_path / "theirs")) as writer:
        for payload in payloads:
            writer.write(payload)
    write_records(tmp_path / "ours", payloads, compress)
    ours = (tmp_path / "ours").read_bytes()
    assert (gzip.decompress(ours) if compress else ours) == (tmp_path / "theirs").read_bytes()
