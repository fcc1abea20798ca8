import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from tests.kernels.references import CHECKS, assert_close, compare_conv, noise, run_check
from torchcorn.kernels.batch_norm import batch_norm
from torchcorn.kernels.conv import conv_block
from torchcorn.kernels.lrn import local_response_norm
from torchcorn.kernels.pool import max_pool


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", CHECKS)
def test_random_shapes_match_float64(name, threads):
    for seed in range(100, 140):
        threads(3 if seed % 8 == 0 else 1)
        run_check(name, seed)


@pytest.mark.parametrize("channels", [2, 16])
@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 9), (2, 3), (5, 2)])
def test_images_smaller_than_the_filter(channels, height, width):
    for pool in (None, "same"):
        tensors = noise(3, channels, height, width), noise(16, channels, 5, 5), noise(16)
        compare_conv(*tensors, "same", True, pool, needs=(channels > 2, True, True))


def check_both_corn_blocks(images):
    first, second = (0.1 * noise(64, 3, 5, 5), 0.1 + 0 * noise(64)), (0.1 * noise(128, 64, 5, 5), 0.1 + 0 * noise(128))
    compare_conv(images, *first, "same", True, "same", needs=(False, True, True))
    compare_conv(conv_block(images, *first, relu=True, pool="same"), *second, "same", True, "same")


def test_real_photos(shared_data):
    paths = [sorted((shared_data / folder).rglob("*.jpg"))[0] for folder in ("corn-count", "corn-varieties")]
    pixels = np.stack([Image.open(path).convert("RGB").resize((128, 128)) for path in paths])
    check_both_corn_blocks(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.5)


def test_flat_backgrounds_where_every_window_ties():
    images = torch.full((2, 3, 40, 40), 0.5)
    images[1, :, 10:20, 10:20] = -0.5
    check_both_corn_blocks(images)


@pytest.mark.parametrize("channels", [3, 16])
def test_long_sums_of_one_sign_keep_their_digits(channels):
    images, weight, bias = torch.full((64, channels, 96, 96), 0.3), noise(16, channels, 3, 3), noise(16)
    output = conv_block(images, weight.requires_grad_(), bias.requires_grad_(), padding="valid")
    output.backward(torch.full_like(output, 0.7))
    total = 0.7 * 64 * 94 * 94
    assert_close(bias.grad, torch.full_like(bias, total))
    assert_close(weight.grad, torch.full_like(weight, 0.3 * total))


def test_batch_norm_of_a_small_spread_on_a_large_mean():
    images, mean, variance = noise(8, 16, 20, 20) + 1000, torch.zeros(16), torch.ones(16)
    batch_norm(images, mean, variance, torch.ones(16), torch.zeros(16), momentum=1.0, epsilon=1e-5)
    assert_close(variance, images.double().var((0, 2, 3)))


@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("pool", [None, "same"])
def test_nan_reaches_the_output_and_the_gradient_of_a_convolution(channels, pool):
    images, weight = noise(2, channels, 15, 15), noise(16, channels, 5, 5).requires_grad_()
    images[0, 1, 7, 14] = math.nan
    output = conv_block(images, weight, relu=True, pool=pool)
    expected = functional.conv2d(images.double(), weight.double(), padding="same").relu()
    expected = functional.max_pool2d(expected, 2, ceil_mode=True) if pool else expected
    assert expected.isnan().any()
    assert output[expected.isnan()].isnan().all()
    assert_close(output[1], expected[1])
    output.sum().backward()
    assert weight.grad.isnan().flatten(1).any(1).all()


def test_nan_passes_through_the_other_operators():
    images, ones = noise(2, 16, 6, 6), torch.ones(16)
    images[0, 5, 2, 2] = math.nan
    assert torch.equal(max_pool(images, 3, 2, "valid").isnan(), functional.max_pool2d(images, 3, 2).isnan())
    assert local_response_norm(images, 2, 1.0, 0.1, 0.75).isnan().nonzero()[:, 1].tolist() == [3, 4, 5, 6, 7]
    normalised = batch_norm(images, ones.clone(), ones.clone(), ones, ones, momentum=0.1, epsilon=1e-5, relu=True)
    assert normalised[:, 5].isnan().all()
    assert not normalised[:, 6].isnan().any()
