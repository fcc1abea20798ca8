import io
import random
import struct
import sys
import threading
import time
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from torchcorn import InputError
from torchcorn.records.parallel import MAX_THREADS, map_sharing_slow_work
from torchcorn.records.photos import Resize, load_photo, load_photos, photo_files

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
PICTURE = Image.fromarray(PIXELS)


def saved(image, format="png", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def distance(first, second):
    assert np.shape(first) == np.shape(second)
    return np.abs(np.asarray(first, float) - np.asarray(second)).mean()


@pytest.mark.parametrize(
    ("mode", "format"),
    [(mode, "png") for mode in ("RGB", "RGBA", "L", "LA", "P", "1")]
    + [
        ("CMYK", "jpeg"),
        ("CMYK", "tiff"),
        ("L", "jpeg"),
        ("RGB", "webp"),
        ("RGB", "bmp"),
        ("P", "gif"),
        ("RGB", "ppm"),
    ],
)
def test_modes_and_formats_are_read_whatever_the_suffix(tmp_path, mode, format):
    path = tmp_path / "photo.JPG"
    path.write_bytes(saved(PICTURE.convert(mode), format))
    with Image.open(path) as image:
        assert distance(load_photo(path, Resize(8, 10, draft=False)), image.convert("RGB").resize((10, 8))) == 0
    assert load_photo(path, None).shape == (20, 30, 1 if mode in ("L", "LA", "1") else 3)


@pytest.mark.parametrize("format", ["png", "tiff", "ppm"])
def test_16_bit_values_are_scaled(format):
    image = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)
    assert distance(load_photo(saved(image, format), None), PIXELS[..., :1]) == 0


def test_float_values_are_scaled_unless_white_is_unknown():
    values = PIXELS[..., 0].astype(np.float32)
    assert distance(load_photo(saved(Image.fromarray(values / 255), "tiff"), None), PIXELS[..., :1]) == 0
    with pytest.raises(InputError, match="white is unknown"):
        load_photo(saved(Image.fromarray(values), "tiff"), None)


@pytest.mark.parametrize("format", ["jpeg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_are_turned_upright(format, orientation):
    data = saved(PICTURE, format, exif=turned(orientation))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert upright.size == ((20, 30) if orientation > 4 else (30, 20))
    assert distance(load_photo(data, None), upright) == 0
    assert distance(load_photo(data, Resize(9, 12, draft=False)), upright.resize((12, 9))) == 0


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_draft_stays_close_to_the_full_decoding(fit, orientation):
    data = saved(PICTURE.resize((601, 409)), "jpeg", exif=turned(orientation), quality=95, subsampling=0)
    assert (
        0
        < distance(
            load_photo(data, Resize(32, 32, fit=fit, draft=True)), load_photo(data, Resize(32, 32, 3, fit, draft=False))
        )
        < 2
    )


def test_crop_takes_the_centre_and_pad_adds_black():
    assert distance(load_photo(saved(PICTURE), Resize(20, 20, fit="crop")), PIXELS[:, 5:25]) == 0
    assert distance(load_photo(saved(PICTURE), Resize(15, 15, fit="pad")), ImageOps.pad(PICTURE, (15, 15))) == 0


def test_heic_is_read_through_its_extra(tmp_path, monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    smooth = PICTURE.resize((240, 160))
    smooth.info["exif"] = turned(6).tobytes()
    upright = ImageOps.exif_transpose(smooth)
    heif.encode(
        "RGB", smooth.size, smooth.tobytes(), tmp_path / "a.heic", quality=95, chroma=444, exif=smooth.info["exif"]
    )
    assert distance(load_photo(tmp_path / "a.heic", None), upright) < 3
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"a\.heic: .*\[heic\]"):
        load_photo(tmp_path / "a.heic", None)


@pytest.mark.filterwarnings("error")
def test_200_megapixels_are_admitted_without_changing_pillows_limit():
    limit = Image.MAX_IMAGE_PIXELS
    data = saved(Image.new("L", (16320, 12240), 90), "jpeg")
    assert (load_photo(data, Resize(128, 128)) == 90).all()
    assert limit == Image.MAX_IMAGE_PIXELS


def test_more_pixels_than_the_limit_are_refused_from_the_header():
    data = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + data[24:29]
    with pytest.raises(InputError, match="over the limit"):
        load_photo(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:], None)


@pytest.mark.parametrize("format", ["jpeg", "png", "webp", "bmp", "gif"])
@pytest.mark.parametrize("resize", [None, Resize(4, 4)])
def test_half_a_file_is_an_error(format, resize):
    data = saved(PICTURE.resize((90, 60)), format)
    with pytest.raises(InputError):
        load_photo(data[: len(data) // 2], resize)


def test_a_jpeg_filled_up_with_zeros_is_an_error_but_trailing_zeros_are_not():
    data = saved(PICTURE.resize((90, 60)), "jpeg")
    assert distance(load_photo(data + bytes(4096), None), load_photo(data, None)) == 0
    with pytest.raises(InputError, match="cut short"):
        load_photo(data[: len(data) // 2] + bytes(4096), None)


def test_a_flipped_bit_in_a_png_never_gives_other_pixels():
    data, generator = saved(PICTURE), random.Random(0)
    for _ in range(300):
        damaged = bytearray(data)
        damaged[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
        try:
            pixels = load_photo(bytes(damaged), None)
        except InputError:
            continue
        assert distance(pixels, PIXELS) == 0


def test_camera_raw_is_refused_rather_than_read_as_its_thumbnail(tmp_path):
    (tmp_path / "a.NEF").write_bytes(saved(PICTURE, "tiff"))
    (result,) = load_photos(photo_files(tmp_path), None)
    assert "camera raw" in str(result)


def test_photo_files(tmp_path):
    wanted = ["B.JPG", "a/deep/x.webp", "a/no suffix", "b.png"]
    for name in [*wanted, "._b.png", ".git/x.png", "__MACOSX/b.png", "@eaDir/b.png/thumb.jpg"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(saved(PICTURE))
    for name in ("Thumbs.db", "notes.txt", "desktop.ini", "LICENSE"):
        (tmp_path / name).write_text("BM P1 text")
    if sys.platform != "win32":
        (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert photo_files(tmp_path) == [tmp_path / name for name in wanted]


def test_load_photos_keeps_order_and_yields_errors_in_place(tmp_path):
    paths = [tmp_path / f"{shade}.bmp" for shade in range(100)]
    for shade, path in enumerate(paths):
        if shade % 7:
            Image.new("L", (300, 300), shade).save(path)
    for shade, result in enumerate(load_photos(paths, Resize(2, 2))):
        assert (result == shade).all() if shade % 7 else f"{shade}.bmp" in str(result)
    assert shade == 99


def test_slow_work_is_shared_but_runs_only_a_little_ahead():
    threads = []

    def work(item):
        time.sleep(0.001)
        threads.append(threading.current_thread())
        return item

    results = map_sharing_slow_work(work, range(10**9), chunk=2)
    assert [next(results) for _ in range(20)] == list(range(20))
    time.sleep(0.2)
    results.close()
    assert len(threads) <= 20 + 2 * (2 * MAX_THREADS + 1)
    assert threads[-1] is not threading.current_thread()
