from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch
from PIL import Image

from tests.exporting.serving import noise, served
from torchcorn.exporting.publish import WRITERS
from torchcorn.model.resizing import FitImages
from torchcorn.records.photos import Filter, Fit, Resize, resize_pixels

every_fit = pytest.mark.parametrize("fit", get_args(Fit))
every_filter = pytest.mark.parametrize("filter", get_args(Filter))


def as_a_photo(images, resize):
    pixels = [resize_pixels(image.permute(1, 2, 0).numpy(), resize) for image in images]
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)


@every_fit
@every_filter
def test_tensors_get_the_very_pixels_that_photos_get(fit, filter):
    random = np.random.default_rng(0)
    for longest in (12, 60, 400) * 8:
        height, width, rows, columns = random.integers(1, [40, 40, longest, longest]).tolist()
        channels, given = random.choice([1, 3], 2).tolist()
        images, resize = noise(2, given, rows, columns), Resize(height, width, channels, fit, filter)
        fitted = FitImages((height, width, channels), fit, filter)(images)
        assert torch.equal(fitted, as_a_photo(images, resize)), (rows, columns, resize)


def test_an_empty_batch_is_resized_too():
    assert FitImages((4, 6, 3), "pad", "box")(noise(0, 3, 9, 9)).shape == (0, 3, 4, 6)


def test_a_large_photo_in_strips_gets_pillows_pixels():
    images = noise(1, 3, 700, 900)
    expected = Image.fromarray(images[0].permute(1, 2, 0).numpy()).resize((128, 96))
    assert np.array_equal(FitImages((96, 128, 3), "stretch", "bicubic")(images)[0].permute(1, 2, 0), expected)


@pytest.mark.slow
@every_fit
@every_filter
@pytest.mark.parametrize("format", ["torchscript", "pt2", "onnx"])
def test_each_format_gets_those_pixels_too(tmp_path, format, fit, filter):
    class Pixels(torch.nn.Module):
        def forward(self, images):
            return images.float()

    resize = Resize(20, 44, 3, fit, filter)
    card = SimpleNamespace(shape=(20, 44, 3), resize=resize, classes=["a"], task="classification")
    (path := tmp_path / f"model.{format}").write_bytes(WRITERS[format](Pixels(), card, None, lambda parts: "{}"))
    model = served(path)
    for size in [(20, 44), (1, 1), (20, 50), (7, 90), (301, 40), (100, 333), (240, 528)]:
        assert torch.equal(model(images := noise(2, 3, *size)), as_a_photo(images, resize).float()), size
