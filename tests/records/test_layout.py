"""What records state is believed or refused, and a model's layout answers what later records leave open."""

import base64
import io
import pickle

import msgspec
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.records.making import encoded, field, pictures, raw_records, write
from tests.records.reading import everything, opened
from torchcorn.errors import InputError
from torchcorn.records.layouts.layout import Layout
from torchcorn.records.layouts.options import DTYPES, NoLabels
from torchcorn.records.photos import Resize, load_photo

IMAGES = pictures(4, (8, 18, 3))  # the length of 12x12x3
SIZES = {"height": 8, "width": 18, "depth": 3}
OWN_SIZE = Resize(8, 18)


@pytest.fixture
def read(tmp_path):
    paths = (tmp_path / f"{number}.tfrecords" for number in range(1000))
    return lambda records, **options: opened(write(next(paths), records), **options)


def rows(images, key="image", store=np.ndarray.tobytes, **more):
    return [{key: store(image), "label": n % 2} | more for n, image in enumerate(images)]


def stored(layout):
    return msgspec.json.decode(msgspec.json.encode(layout), type=Layout)


def seen(records, resize=OWN_SIZE):
    return everything(records.for_model(resize))


def with_turn(image, orientation, format):
    exif = Image.Exif()
    exif[274] = orientation
    return encoded(image, format, exif=exif)


@pytest.mark.parametrize(
    ("as_stored", "options"),
    [
        (IMAGES, {"shape": (8, 18, 3)}),
        (IMAGES.transpose(0, 3, 1, 2), {"shape": (3, 8, 18)}),
        (IMAGES[..., ::-1], {"shape": (8, 18, 3), "channel_order": "bgr"}),
        (IMAGES.astype(np.uint16) * 16, {"shape": (8, 18, 3), "dtype": "uint16", "pixel_range": (0, 4080)}),
    ],
)
def test_what_was_said_of_the_training_records_holds_for_later_ones(read, caplog, as_stored, options):
    layout = stored(read(rows(as_stored[:2]), **options).layout)
    later = read(rows(as_stored[2:]), layout=layout)
    assert np.array_equal(seen(later), IMAGES[2:])
    assert later.layout == layout and not caplog.text


@pytest.mark.parametrize(("black", "white"), [(-1, 1), (0, 255), (-0.5, 0.5)])
@pytest.mark.parametrize("store", [np.asarray, lambda image: image.astype(np.float32).tobytes()])
def test_a_dull_split_keeps_the_training_range(read, black, white, store):
    def scaled(images):
        return rows(black + images / 255 * (white - black), store=store, **SIZES)

    dull = IMAGES % 2 if white == 255 else 130 + IMAGES // 8
    assert np.array_equal(seen(read(scaled(dull), layout=read(scaled(IMAGES)).layout)), dull)


def test_later_records_on_another_scale_are_refused(read):
    layout = read(rows(IMAGES / 255, store=np.asarray, **SIZES)).layout
    later = rows(IMAGES * 1.0, store=np.asarray, **SIZES)
    with pytest.raises(InputError, match=r"run from 0 to 255, but .* 1 white"):
        seen(read(later, layout=layout))
    assert np.array_equal(seen(read(later, layout=layout, pixel_range=(0, 255))), IMAGES)


def test_later_records_of_another_form_speak_for_themselves(read):
    floats = rows(IMAGES[..., ::-1] / 255, store=np.asarray)
    layout = read(floats, shape=(8, 18, 3), channel_order="bgr").layout
    assert np.array_equal(seen(read(rows(IMAGES, "image/encoded", encoded), layout=layout)), IMAGES)
    assert np.array_equal(seen(read(rows(IMAGES[..., ::-1]), layout=layout)), IMAGES)


def test_size_fields_outrank_the_layout_unless_the_user_overruled_them(read):
    square = read(rows(IMAGES), shape=(12, 12, 3)).layout
    assert read(rows(IMAGES, **SIZES), layout=square).shape == (8, 18, 3)
    swapped = rows(IMAGES, height=18, width=8)
    assert read(swapped, layout=read(swapped, shape=(8, 18, 3)).layout).shape == (8, 18, 3)


def test_no_other_feature_stands_in_for_the_trained_ones(read):
    left, right = map(encoded, IMAGES[:2])
    both = [{"left": left, "image": right, "moisture": 1.5, "label": 3}]
    layout = read(both, image_key="left", label_key="moisture").layout
    later = read(both, layout=layout)
    assert np.array_equal(everything(later), IMAGES[:1]) and later.labels.tolist() == [1.5]
    with pytest.raises(InputError, match="lacks 'left'"):
        read([{"image": right, "moisture": 1.5}], layout=layout)
    assert "lacks 'moisture'" in read([{"left": left, "label": 3}], layout=layout).keys.no_label
    assert read([{"image": left, "weight": 3}], layout=read(rows(IMAGES, store=encoded)).layout).labels is None


@pytest.mark.parametrize("unknown", [-1, b""])
def test_labels_that_stand_for_unknown(read, unknown):
    layout = read(rows(IMAGES, store=encoded)).layout
    with pytest.raises(NoLabels, match="unknown"):
        read(rows(IMAGES, store=encoded, label=unknown), layout=layout, classes=["a", "b"])


def test_labels_are_not_read_where_none_is_wanted(read):
    records = read(rows(IMAGES, store=encoded, label=np.nan), labelled=False, label_key="absent")
    assert records.labels is None and np.array_equal(everything(records), IMAGES)


@pytest.mark.parametrize(
    ("records", "guess"),
    [
        (raw_records(IMAGES), "12x12x3 uint8"),
        ([{"image": encoded(IMAGES[0]), "weight": 3}], "'weight'"),
        ([{"left": encoded(IMAGES[0]), "label": 3}], "'left' is the image"),
        (rows(IMAGES / 255, store=np.asarray, **SIZES), "1 white"),
        (rows(IMAGES.astype(np.int32), **SIZES, label=0), "int32"),
    ],
)
def test_a_guess_is_a_warning_and_is_made_once(read, caplog, records, guess):
    first = read(records)
    layout = first.layout
    assert guess in first.assumptions[0] and guess in caplog.records[0].message
    assert caplog.records[0].levelname == "WARNING"
    later = read(records, layout=layout)
    assert later.layout == layout and not later.assumptions


@pytest.mark.parametrize(
    ("images", "sizes", "message"),
    [
        (IMAGES / 255, SIZES, "fit 8x18x3 float64"),
        (IMAGES / 255, {"shape": [8, 18, 3]}, "fit 8x18x3 float64"),
        (IMAGES[..., 0].astype(np.float16), SIZES | {"depth": 1}, "fit 8x18x1 .* float16"),
        (IMAGES.astype(np.uint16), {"height": 8, "width": 18}, "fit 8x18x3 uint16"),
        (IMAGES, {"height": 400, "width": 300}, "size fields say 400x300"),
        (IMAGES, {"height": 2**30, "width": 2**30}, "size fields say 1073741824x"),
        (IMAGES, {"height": 24, "width": 18, "depth": 3}, "size fields say 24x18x3"),
        (pictures(4, (8, 8, 4)), {"height": 8, "width": 8, "depth": 3}, "size fields say 8x8x3"),
        (IMAGES, {"channels": 1}, "no whole shape is stored"),
        (IMAGES, {"height": 8}, "no whole shape is stored"),
        (pictures(4, (8, 8, 1)).astype(np.float32), {"height": 8, "width": 8}, "8x8x4 uint8; 8x8x1 float32"),
    ],
)
def test_stated_sizes_are_never_overruled(read, images, sizes, message):
    with pytest.raises(InputError, match=message):
        read(rows(images, **sizes))


def test_a_type_that_is_guessed_for_a_given_shape_is_said(read):
    records = read(rows(IMAGES.astype(np.float32)), shape=(8, 18, 3))
    assert "assuming float32" in records.assumptions[0]


def test_float_records_do_not_pass_for_the_trained_uint8_shape(read):
    layout = read(rows(pictures(2, (12, 12, 3)))).layout
    with pytest.raises(InputError, match="look like float32"):
        read(rows(pictures(4).astype(np.float32)), layout=layout)


def test_a_stated_channel_count_decides_between_squares(read):
    assert read(rows(pictures(2, (8, 8, 4)), channels=4)).shape == (8, 8, 4)


def as_npy(image):
    np.save(file := io.BytesIO(), image)
    return file.getvalue()


def as_tensor_proto(image):
    return b"\x08\x04" + field(2, b"".join(field(2, bytes([8, n])) for n in image.shape)) + field(4, image.tobytes())


@pytest.mark.parametrize(
    ("store", "form"),
    [
        (lambda image: base64.urlsafe_b64encode(image.tobytes()), "base64"),  # the length of 24x24 grey
        (lambda image: base64.encodebytes(encoded(image, "JPEG")), "base64"),
        (as_tensor_proto, "serialize_tensor"),
        (as_npy, "numpy.save"),
        (pickle.dumps, "pickle"),
    ],
)
@pytest.mark.parametrize(("sizes", "options"), [({}, {}), (SIZES, {}), ({}, {"shape": (8, 18, 3)})])
def test_wrapped_pixels_are_named(read, store, form, sizes, options):
    with pytest.raises(InputError, match=form):
        read(rows(IMAGES, store=store, **sizes), **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_reaches_the_model(read, dtype):
    assert np.array_equal(seen(read(rows(IMAGES.astype(dtype), **SIZES), dtype=dtype)), IMAGES)


@pytest.mark.parametrize("store", [np.ndarray.tobytes, encoded])
def test_a_range_works_on_uint8(read, store):
    records = read(rows(IMAGES // 16, store=store, **SIZES), pixel_range=(0, 15))
    assert np.array_equal(seen(records), IMAGES // 16 * 17)
    assert np.array_equal(everything(records), IMAGES // 16)


@pytest.mark.parametrize("store", [np.ndarray.tobytes, encoded, lambda image: image / 255])
@pytest.mark.parametrize("resize", [OWN_SIZE, Resize(5, 5, 1, "crop"), Resize(20, 20, 3, "pad")])
@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_a_model_sees_records_as_it_sees_photos(read, store, resize, order):
    records = read(rows(IMAGES[..., :: 1 if order == "rgb" else -1], store=store, **SIZES), channel_order=order)
    assert np.array_equal(seen(records, resize), [load_photo(encoded(image), resize) for image in IMAGES])


def test_four_channels(read):
    rgba, resize = pictures(2, (8, 18, 4)), Resize(4, 9, 4)
    records = read(rows(rgba[..., [2, 1, 0, 3]], **SIZES | {"depth": 4}), channel_order="bgr")
    assert np.array_equal(everything(records), rgba)
    assert np.array_equal(seen(records, resize), [load_photo(encoded(image), resize) for image in rgba])
    assert np.array_equal(seen(records, resize)[0, ..., 3], Image.fromarray(rgba[0, ..., 3]).resize((9, 4)))
    with pytest.raises(InputError, match="3 channels, and the model takes 4"):
        seen(read(rows(IMAGES, **SIZES)), resize)
    with pytest.raises(InputError, match="no colours to reorder"):
        read(raw_records(pictures(2, (5, 5, 1))), channel_order="bgr")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_one_rule_turns_records_and_photos(read, format, orientation):
    files = [with_turn(image, orientation, format) for image in IMAGES]
    records = read(rows(files, store=bytes))
    plain = [Image.open(io.BytesIO(file)) for file in files]
    assert np.array_equal(seen(records), [ImageOps.exif_transpose(image).resize((18, 8)) for image in plain])
    assert np.array_equal(seen(records, Resize(8, 18, upright=False)), plain)
    assert np.array_equal(everything(records), plain)


def test_a_released_model_sees_what_it_saw(read):
    layout = Layout(shape=(12, 12, 3), as_stored=True)
    turned = read(rows([with_turn(image, 3, "PNG") for image in IMAGES], store=bytes), layout=layout)
    assert np.array_equal(seen(turned, Resize(12, 12)), IMAGES)
    mixed = read(rows([IMAGES[0], IMAGES[1, ..., :1]], **SIZES), layout=layout)
    assert np.array_equal(seen(mixed), [IMAGES[0], IMAGES[1, ..., :1].repeat(3, 2)])
    wrongly_sized = read(rows(IMAGES, height=400, width=300), layout=layout, pixel_range=(0, 100))
    assert np.array_equal(seen(wrongly_sized, Resize(12, 12)), IMAGES.reshape(4, 12, 12, 3))


def test_names_and_labels_that_are_not_utf8_stay_distinct(read):
    texts = [b"caf\xe8", b"caf\xe9", b"two\nlines"]
    records = read([{"image": encoded(IMAGES[0]), "label": text, "filename": text} for text in texts])
    assert records.names == list(records.classes) == ["caf\\xe8", "caf\\xe9", "two\nlines"]
