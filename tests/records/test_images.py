import io
import logging
import re
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.records.making import encoded, example, field, pictures, raw_records, write
from tests.records.reading import everything, opened
from torchcorn.errors import InputError
from torchcorn.records.layouts import reader
from torchcorn.records.photos import Resize, load_photo

IMAGES = pictures(4)


@pytest.fixture
def read(tmp_path):
    paths = (tmp_path / f"{number}.tfrecords" for number in range(1000))
    return lambda records, **options: opened(write(next(paths), records), **options)


def smooth(count, shape, seed=0):
    blobs = pictures(count, (4, 4, 3), seed)
    return np.stack([np.asarray(Image.fromarray(blob).resize(shape[1::-1]))[..., : shape[2]] for blob in blobs])


@pytest.mark.parametrize("key", ["img_raw", "image_raw", "image", "image/encoded", "train/image", "Pixels"])
@pytest.mark.parametrize(
    "store",
    [np.ndarray.tobytes, encoded, lambda image: image.astype(np.float32), lambda image: image.astype(np.int64)],
    ids=["raw", "png", "floats", "integers"],
)
def test_usual_keys_and_forms(read, key, store):
    records = read([{"train/label": 7 * n, key: store(image), "id": n} for n, image in enumerate(IMAGES)])
    assert np.array_equal(everything(records), IMAGES)
    assert records.labels.tolist() == [0, 7, 14, 21]


def test_every_wire_form_in_one_file(read):
    images = pictures(8)
    images[:, -2:] = 0
    plain = [{"label": 300 * n - 5, "img_raw": image.tobytes()} for n, image in enumerate(images)]
    payloads = [
        example(plain[0]),
        example(dict(reversed(plain[1].items()))),
        example(plain[2], packed=False),
        example(plain[3], key_first=False),
        example({"label": 99, "img_raw": b"overridden"}) + example(plain[4]),
        example(plain[5]) + b"\x78\x01" + field(9, b"unknown fields"),
        example({f"extra{n}": n for n in range(300)} | plain[6]),
        example({"img_rax": b"near", "labels": 1} | plain[7]),
    ]
    records = read(payloads)
    assert np.array_equal(everything(records), images)
    assert records.labels.tolist() == [300 * n - 5 for n in range(8)]


def test_an_unpacked_float_list(read):
    images = (IMAGES / 255).astype(np.float32)
    records = read([example({"image": image, "label": 1.0}, packed=n % 2) for n, image in enumerate(images)])
    assert np.array_equal(everything(records), images)


def test_raw_pixels_that_begin_like_a_file_format(read):
    images = pictures(5)
    images[0].flat[:4] = list(b"\xff\xd8\xff\xe0")
    images[1].flat[:2] = list(b"BM")
    assert np.array_equal(everything(read(raw_records(images))), images)


@pytest.mark.parametrize("shape", [(6, 6, 3), (5, 5, 1)])
def test_a_square_is_assumed_aloud(read, caplog, shape):
    with caplog.at_level(logging.INFO, "torchcorn"):
        assert read(raw_records(pictures(2, shape))).shape == shape
    assert f"assuming {shape[0]}x{shape[1]}x{shape[2]} uint8" in caplog.text


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        ({"height": 4, "width": 9, "depth": 3}, (4, 9, 3)),
        ({"image/height": 9, "image/width": 4}, (9, 4, 3)),
        ({"shape": [3, 9, 4]}, (3, 9, 4)),
        ({"rows": 12, "cols": 9}, (12, 9, 1)),
        ({"height": 4.0, "width": 9.0}, (4, 9, 3)),
        ({"Height": "4", "imageWidth": "9"}, (4, 9, 3)),
        ({"shape": "(4, 9, 3)"}, (4, 9, 3)),
        ({"shape": np.int32([4, 9, 3]).tobytes()}, (4, 9, 3)),
        ({"image_shape": np.int64([9, 4, 3]).tobytes()}, (9, 4, 3)),
        ({"shape": [1, 4, 9, 3]}, (4, 9, 3)),
        ({"shape": [3, 4, 9]}, (4, 9, 3)),
        ({"height": -6, "width": 2**62}, (6, 6, 3)),
    ],
)
def test_size_fields_are_believed(read, sizes, shape):
    assert read([record | sizes for record in raw_records(IMAGES)]).shape == shape


def test_no_shape_lists_the_options(read):
    images = pictures(2, (5, 7, 3))
    with pytest.raises(InputError, match=r"105 bytes.*shape=\(H, W, C\).*data\.shape=\[H,W,C\].*--shape H,W,C"):
        read(raw_records(images))
    with pytest.raises(InputError, match="105 bytes, but 5x7x1 uint8 takes 35"):
        read(raw_records(images), shape=(5, 7))
    assert np.array_equal(everything(read(raw_records(images), shape=(5, 7, 3))), images)


def test_a_grey_photo_among_rgb_is_named(read):
    with pytest.raises(InputError, match=r"record 0 .* 36 bytes where most have 108"):
        read(raw_records([IMAGES[0, ..., 0], *IMAGES]))


@pytest.mark.parametrize("scale", [1 / 255, 1, -2 / 255])
def test_float_bytes_are_not_read_as_a_larger_picture(read, scale):
    images = (IMAGES * float(scale)).astype(np.float32)
    with pytest.raises(InputError, match=r"look like float32 .* 12x12x3 uint8; 6x6x3 float32"):
        read(raw_records(images))
    sized = [record | {"height": 6, "width": 6} for record in raw_records(images)]
    for records in read(raw_records(images), dtype="float32"), read(raw_records(images), shape=(6, 6, 3)), read(sized):
        assert np.array_equal(everything(records), images)
    assert read(raw_records(images), shape=(12, 12, 3)).dtype == "uint8"


def test_no_flat_or_sparse_uint8_picture_is_taken_for_another_type(read):
    rng = np.random.default_rng(0)
    sets = [np.full((2, 16, 16, 3), value) + rng.integers(0, 4, (2, 16, 16, 3)) for value in range(0, 252, 9)]
    sets += [np.full((2, 16, 16, 1), value) for value in (0, 1, 63, 190, 255)]
    sets += [255 * (rng.random((9, 28, 28, 1)) < share) for share in (0.002, 0.05, 0.9)]
    for images in sets:
        assert read(raw_records(images.astype(np.uint8))).shape == images.shape[1:]


def test_rgba_and_uint16_ask_and_can_be_given(read):
    rgba = pictures(3, (6, 6, 4)) | np.array([0, 0, 0, 255], np.uint8)
    with pytest.raises(InputError, match=r"alpha.* 12x12x1 uint8; 6x6x4 uint8.*shape=\(6, 6, 4\)"):
        read(raw_records(rgba))
    assert np.array_equal(everything(read(raw_records(rgba), shape=(6, 6, 4))), rgba)
    deep = IMAGES.astype(np.uint16) * 257
    with pytest.raises(InputError, match="would fit 6x6x3 uint16"):
        read(raw_records(deep))
    records = read(raw_records(deep), dtype=np.uint16)
    assert np.array_equal(everything(records), deep) and records.pixel_range == (0, 65535)


def test_channels_stored_one_after_another(read):
    images = smooth(4, (32, 32, 3))
    read(raw_records(images))
    stripes = np.broadcast_to(pictures(4, (32, 1, 1)), images.shape)
    assert np.array_equal(everything(read(raw_records(stripes))), stripes)
    planes = raw_records(images.transpose(0, 3, 1, 2))
    with pytest.raises(InputError, match=re.escape("shape=(3, 32, 32)")):
        read(planes)
    assert np.array_equal(everything(read(planes, shape=(3, 32, 32))), images)


@pytest.mark.parametrize("bounds", [(0, 1), (-0.5, 0.5), (-1, 1), (0, 255)])
def test_the_range_of_float_pixels(read, bounds):
    images = bounds[0] + IMAGES / 255 * (bounds[1] - bounds[0])
    assert read([{"image": image, "label": 0} for image in images]).pixel_range == bounds


def test_an_unusual_range_must_be_given(read):
    records = [{"image": image / 50 - 2.5, "label": 0} for image in IMAGES]
    with pytest.raises(InputError, match=r"data\.pixel_range"):
        _ = read(records).pixel_range
    assert read(records, pixel_range=(-2.5, 2.6)).pixel_range == (-2.5, 2.6)


@pytest.mark.parametrize(
    ("stored", "labels", "classes"),
    [
        ([1, 2, 3, 1], [1, 2, 3, 1], None),
        ([-1, 2**40, 0, -(2**63)], [-1, 2**40, 0, -(2**63)], None),
        (np.eye(10, dtype=int)[[3, 0, 9, 3]], [3, 0, 9, 3], None),
        (np.eye(3)[[2, 0, 1, 1]], [2, 0, 1, 1], None),
        ([1.0, 0.0, 2.0, 1.0], [1, 0, 2, 1], None),
        ([11.5, 13.0, 0.25, 13.0], [11.5, 13.0, 0.25, 13.0], None),
        (["玉米", "cat", "dog", "cat"], [2, 0, 1, 0], ("cat", "dog", "玉米")),
        (["10", "2", "11,8", "2"], [1, 0, 2, 0], ("2", "10", "11,8")),
    ],
)
def test_labels(read, stored, labels, classes):
    records = read(raw_records(IMAGES, stored))
    assert (records.labels.tolist(), records.classes) == (labels, classes)
    assert records.labels.dtype == (np.float32 if isinstance(labels[0], float) else np.int64)


def test_given_classes_order_text_labels(read):
    assert read(raw_records(IMAGES, "abba"), classes=["c", "b", "a"]).labels.tolist() == [2, 1, 1, 2]


@pytest.mark.parametrize(
    ("stored", "options", "message"),
    [
        ([1, 2, 3, 1], {"classes": ["a", "b", "c"]}, "record 2 .* label is 3, .* start at 1"),
        ("abba", {"classes": ["a"]}, "record 1 .* 'b' is not among the classes"),
        ([[0, 1], [1, 1], [1, 0], [1, 0]], {}, "record 1 .* not one-hot"),
        ([0, 1, [1, 2], 1], {}, "record 2 .* holds 2 x int64, but 1 x int64 in the first"),
        ([0, 1, 1, "b"], {}, "record 3 .* holds 1 x bytes"),
        ([0.5, np.nan, 1.0, 1.0], {}, "record 1 .* label is nan"),
        ([b"\x01\0\0\0"] * 4, {}, "record 0 .* neither a number nor text"),
        ([0] * 4, {"label_key": "lable"}, r"'lable' is not among its features: img_raw \(bytes\), label \(int64\)"),
        ([0] * 4, {"dtype": "complex64"}, "dtype must be one of"),
        ([0] * 4, {"shape": (0, 6, 3)}, "shape must be"),
        ([0] * 4, {"pixel_range": (1, 0)}, "pixel_range must be"),
        ([0] * 4, {"classes": ["a", "a"]}, "classes must be"),
    ],
)
def test_bad_labels_and_options(read, stored, options, message):
    with pytest.raises(InputError, match=message):
        read(raw_records(IMAGES, stored), **options)


def test_doubt_about_keys_is_not_settled_by_guessing(read):
    left, right = map(encoded, IMAGES[:2])
    records = [{"left": left, "right": right, "coarse_label": 1, "fine_label": 2}]
    with pytest.raises(InputError, match=r"any of left, right could be the image.*data\.image_key"):
        read(records)
    assert "any of coarse_label, fine_label could be the label" in read(records, image_key="right").keys.no_label
    with pytest.raises(InputError, match="any of mask, train/image could be the image"):
        read([{"mask": left, "train/image": IMAGES[0].tobytes(), "label": 0}])
    chosen = read(records, image_key="right", label_key="fine_label")
    assert np.array_equal(everything(chosen), IMAGES[1:2]) and chosen.labels.tolist() == [2]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"fare": 1.5, "review": "words " * 100}], "hold no image"),
        ([b"This is a line of text"], "no tf.train.Example"),
        ([*raw_records(IMAGES), {"label": 1}], "record 4 .* lacks the feature 'img_raw'"),
        ([{"image": np.full(16, 300), "label": 0}], "do not fit uint8"),
    ],
)
def test_records_without_images_say_so(read, records, message):
    with pytest.raises(InputError, match=message):
        read(records)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        *[(mode, "PNG", {}) for mode in ("RGB", "L", "RGBA", "LA", "P", "1", "I;16")],
        ("RGB", "PNG", {"transparency": (0, 0, 0)}),
        *[(mode, "JPEG", {}) for mode in ("RGB", "L", "CMYK")],
        ("RGB", "JPEG", {"progressive": True, "subsampling": 0, "comment": b"\xff\xc0" * 99}),
        *[("RGB", format, {}) for format in ("BMP", "GIF", "WEBP", "TIFF")],
    ],
)
def test_encoded_images_give_the_pixels_of_load_photo(read, mode, format, options):
    photos = [Image.fromarray(image) for image in smooth(6, (50, 61, 3))]
    files = [
        encoded((photo.convert("L") if mode == "I;16" else photo).convert(mode), format, **options) for photo in photos
    ]
    lies = {"image/format": "raw", "image/height": 28, "image/width": 28}
    records = read([{"image/encoded": file, "label": 0} | lies for file in files], resize=Resize(8, 8))
    assert records.resize is None
    assert np.array_equal(everything(records), np.stack([load_photo(file, None) for file in files]))


def test_grey_and_rgb_jpeg_and_png_in_one_set(read):
    images = smooth(4, (9, 9, 3))
    files = [
        encoded(images[0, ..., :1]),
        encoded(images[1], "JPEG"),
        encoded(images[2, ..., :1], "JPEG"),
        encoded(images[3]),
    ]
    expected = [np.asarray(Image.open(io.BytesIO(file)).convert("RGB")) for file in files]
    assert np.array_equal(everything(read([{"image": file, "label": 0} for file in files])), expected)


@pytest.mark.parametrize("raw", [False, True])
def test_mixed_sizes(read, raw):
    images = [pictures(1, shape)[0] for shape in [(4, 9, 3), (9, 4, 3), (5, 5, 3)] * 2]
    stored = [
        {"image": image.tobytes() if raw else encoded(image), "label": 0, "height": len(image), "width": len(image[0])}
        for image in images
    ]
    records = read(stored)
    assert records.shape is None
    assert all(np.array_equal(records.read_one(index), image) for index, image in enumerate(images))
    with pytest.raises(InputError, match=r"record 1 .* 9x4x3 but the first is 4x9x3.*resize=Resize"):
        everything(records)
    resize = Resize(6, 7, fit="crop")
    records = read(stored, resize=resize)
    assert (records.shape, records.resize) == ((6, 7, 3), resize)
    assert np.array_equal(everything(records), [load_photo(encoded(image), resize) for image in images])


def test_resized_images_are_kept_up_to_a_limit(read, monkeypatch):
    resized = []
    monkeypatch.setattr(reader, "load_photo", lambda *given, name: resized.append(1) or load_photo(*given))
    monkeypatch.setattr(reader, "KEPT_RESIZED_BYTES", 3 * 100 * 100 * 3)
    records = read([{"image": encoded(image), "label": 0} for image in IMAGES], shape=(100, 100, 3))
    expected = [load_photo(encoded(image), Resize(100, 100)) for image in IMAGES]
    everything(records).fill(0)
    assert np.array_equal(everything(records), expected) and len(resized) == 4 + 1


def test_a_shape_resizes_encoded_images(read):
    records = read([{"image": encoded(image), "label": 0} for image in IMAGES], shape=(3, 4, 1))
    assert np.array_equal(records.read_one(1), load_photo(encoded(IMAGES[1]), Resize(3, 4, 1)))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_half_an_image_is_an_error_at_its_record(read, format):
    files = [encoded(image, format) for image in pictures(9, (64, 64, 3))]
    files[7] = files[7][: len(files[7]) // 2]
    records = read([{"image": file, "label": 0} for file in files])
    with pytest.raises(InputError, match=r"record 7 .* cannot be decoded"):
        everything(records)


def test_too_many_pixels_are_refused_from_the_header(read):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    giant = b"\x89PNG\r\n\x1a\n\0\0\0\r" + chunk + struct.pack(">I", zlib.crc32(chunk))
    with pytest.raises(InputError, match=re.escape("60000x60000 pixels, over the limit")):
        read([{"image": giant, "label": 0}])


def test_names_from_a_feature(read):
    named = [record | {"image/filename": f"玉米{n}.jpg"} for n, record in enumerate(raw_records(IMAGES))]
    assert read(named).names == [f"玉米{n}.jpg" for n in range(4)]
    assert read(named + raw_records(IMAGES)).names is None
