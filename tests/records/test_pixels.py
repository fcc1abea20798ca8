"""The quick decoders and the compiled resize against Pillow, and photos that Pillow alone would mishandle."""

import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from tests.records.making import encoded, flipped, pictures, write
from tests.records.reading import opened
from torchcorn.errors import InputError
from torchcorn.records.photos import Resize, load_photo, load_photos
from torchcorn.records.pixels import bicubic, plain, png_filters, resampling
from torchcorn.records.pixels.compiled import CompiledTwin
from torchcorn.records.pixels.plain import decode_plain

PIXELS = pictures(1, (20, 30, 3))[0]
LARGE = Image.fromarray(PIXELS).resize((601, 409))


def test_the_compiled_resize_gives_pillows_bytes():
    resize, rng = bicubic.compiled(cache=True), np.random.default_rng(0)
    for case in range(300):
        height, width, *size = rng.integers(1, [300, 300, 150, 150]).tolist()
        pixels = rng.integers(0, 256, (height, width, rng.choice([1, 3])), np.uint8)
        pixels = pixels if case % 3 else pixels // 128 * 255  # overshoots the most
        left, top = (rng.integers(0, [width, height]) * (case % 2)).tolist()
        box = (left, top, width - left // 2 % (width - left), height - top // 2 % (height - top))
        expected = resampling.as_image(pixels).resize(size, box=box)
        assert np.array_equal(resize(pixels, size, box), np.atleast_3d(expected)), (pixels.shape, size, box)


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
def test_a_photo_is_the_same_before_and_after_compiling(monkeypatch, fit):
    monkeypatch.setattr(resampling, "resizing", twin := CompiledTwin("bicubic", 2**26))
    sources = [encoded(LARGE, "JPEG"), LARGE.convert("L"), encoded(LARGE.rotate(90, expand=True), "BMP")]
    cases = [(source, Resize(32, 40, 3, fit, draft=draft)) for source in sources for draft in (False, True)]
    before = [load_photo(*case) for case in cases]
    assert twin.loop is None
    twin.expected = 1000
    assert np.array_equal([load_photo(*case) for case in cases], before)
    assert twin.loop is not None


@pytest.mark.parametrize("trouble", ["switched off", pytest.param("damaged cache", marks=pytest.mark.slow)])
def test_resizing_goes_on_without_numbas_help(tmp_path, trouble):
    code = """
import numpy as np
from torchcorn.records.photos import Resize, resize_pixels
from torchcorn.records.pixels import resampling
resampling.resizing.expected = 10**6
assert (resize_pixels(np.full((90, 90, 3), 7, np.uint8), Resize(9, 9)) == 7).all()
print(resampling.resizing.loop is not None)"""
    is_off = trouble == "switched off"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DISABLE_JIT": str(int(is_off))}
    for _ in range(1 if is_off else 2):
        assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == f"{not is_off}\n"
        for path in tmp_path.rglob("*.nb?"):
            path.write_bytes(b"damaged")


@pytest.fixture
def compiled_png(monkeypatch):
    monkeypatch.setattr(plain, "unfiltering", CompiledTwin("png_filters", 0))


def png_of(rows, width, channels, parts=1):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, len(rows), 8, channels - 1, 0, 0, 0))
    pieces = np.array_split(np.frombuffer(zlib.compress(rows.tobytes()), np.uint8), parts)
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunk(b"IDAT", p.tobytes()) for p in pieces) + chunk(b"IEND", b"")


def test_the_quick_png_decoder_gives_pillows_bytes(compiled_png):
    rng = np.random.default_rng(0)
    for case in range(200):
        height, width, channels = *rng.integers(1, 40, 2).tolist(), 3 if case % 3 else 1
        spread = 256 if case % 2 else 3  # small differences bring the ties of Paeth's predictor
        rows = (rng.integers(0, spread, (height, 1 + width * channels)) - 1).astype(np.uint8)
        rows[:, 0] = rng.integers(0, 5, height)
        data = png_of(rows, width, channels, parts=1 + case % 4)
        assert np.array_equal(decode_plain(data), np.atleast_3d(Image.open(io.BytesIO(data))))


def test_paeths_predictor_is_that_of_the_specification():
    predict = np.vectorize(png_filters._paeth.py_func)
    neighbours = np.indices((13, 13, 13)).reshape(3, -1)
    nearest = np.abs(neighbours - ([1, 1, -1] @ neighbours)).argmin(axis=0)
    assert np.array_equal(predict(*neighbours), np.choose(nearest, neighbours))


def test_a_damaged_png_is_left_to_pillow(compiled_png):
    rows = np.ones((4, 7), np.uint8)
    sound = png_of(rows, 2, 3)
    assert decode_plain(sound) is not None
    misfits = [png_of(rows * 5, 2, 3), png_of(rows, 3, 3), png_of(rows, 1, 3), png_of(rows[:0], 2, 3)]
    flips = [flipped(sound, position) for position in range(len(sound) - 12)]
    cuts = [sound[:length] for length in range(len(sound) - 12)]
    assert all(decode_plain(data) is None for data in misfits + flips + cuts)


def test_the_quick_jpeg_decoder_gives_pillows_bytes():
    rng = np.random.default_rng(0)
    for case in range(150):
        pixels = pictures(1, (*rng.integers(1, 70, 2), 3 if case % 5 else 1), case)[0]
        options = {"subsampling": case % 3, "progressive": case % 2, "quality": int(rng.integers(5, 101))}
        data = encoded(pixels, "JPEG", **options)
        assert np.array_equal(decode_plain(data), np.atleast_3d(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("resize", [Resize(32, 32), Resize(20, 50, 1, "crop"), Resize(64, 64, 3, "pad", "lanczos")])
@pytest.mark.parametrize("orientation", [1, 8])
def test_the_same_pixels_give_the_same_input_in_every_form(tmp_path, resize, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    (path := tmp_path / "a.jpg").write_bytes(encoded(LARGE, "JPEG", exif=exif))
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image)
        results = list(load_photos([path, path.read_bytes(), image, encoded(upright), upright], resize))
        assert image.size == LARGE.size
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16"])
@pytest.mark.parametrize("kind", ["profile", "text", "international text"])
def test_large_metadata_does_not_stop_a_png(mode, kind):
    image, texts = Image.fromarray(PIXELS[..., 0]).convert(mode), PngImagePlugin.PngInfo()
    xmp = '<x tiff:Orientation="3"/>' + " " * 2**21
    if kind != "profile":
        (texts.add_text if kind == "text" else texts.add_itxt)("XML:com.adobe.xmp", xmp, zip=True)
    data = encoded(image, pnginfo=texts, icc_profile=bytes(2**21) if kind == "profile" else None)
    expected = load_photo(encoded(image), None)
    assert np.array_equal(load_photo(data, None), expected if kind == "profile" else expected[::-1, ::-1])


@pytest.mark.parametrize(("width", "height", "colours"), [(60_000_000, 1, 0), (1, 9_000_000, 2), (2**20, 3, 6)])
def test_a_thin_picture_is_refused_from_its_header(tmp_path, width, height, colours):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, colours, 0, 0, 0)
    data = encoded(PIXELS)[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded(PIXELS)[33:]
    with pytest.raises(InputError, match="131,072 a side"):
        load_photo(data, Resize(8, 8))
    with pytest.raises(InputError, match="131,072 a side"):
        opened(write(tmp_path / "a.tfrecords", [{"image": data, "label": 0}]))


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "TIFF")])
def test_a_drawing_that_is_only_transparency_is_named(mode, format):
    drawing = Image.fromarray(np.dstack([np.zeros_like(PIXELS), PIXELS[..., 0] // 128 * 255]))
    with pytest.raises(InputError, match="transparency"):
        load_photo(encoded(drawing.convert(mode), format), Resize(8, 8))
    assert not load_photo(encoded(drawing.convert("RGB").convert(mode), format), None).any()


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB"])
def test_a_transparent_colour_is_kept_as_a_colour(mode):
    image = Image.fromarray(PIXELS).convert(mode)
    data = encoded(image, transparency=(0, 0, 0) if mode == "RGB" else 0)
    assert np.array_equal(load_photo(data, Resize(20, 30)), image.convert("RGB"))


def test_a_model_whose_channels_no_photo_has():
    with pytest.raises(InputError, match="takes 5 channels"):
        load_photo(encoded(PIXELS), Resize(8, 8, 5))
