import math
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from tests.kernels.references import CHECKS, assert_close, compare, compare_conv, leaves, noise, run_check
from torchcorn.kernels.activation_kinds import Activation
from torchcorn.kernels.batch_norm import batch_norm, normalise, recall
from torchcorn.kernels.conv import conv_block
from torchcorn.kernels.lrn import local_response_norm
from torchcorn.kernels.pool import max_pool


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", CHECKS)
def test_random_shapes_match_float64(name, threads):
    for seed in range(100, 108 if name == "wide" else 140):
        threads(3 if seed % 4 == 0 else 1)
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


@pytest.mark.parametrize(
    ("channels", "size", "pool", "padding"), [(1, 5, None, "same"), (3, 3, "same", "valid"), (32, 3, None, "same")]
)
def test_relu_passes_no_gradient_where_the_image_is_black(channels, size, pool, padding):
    images = torch.rand(6, channels, 21, 19) * (torch.rand(6, 1, 21, 19) < 0.03)
    images[:, : channels // 2] = 0
    block = partial(conv_block, padding=padding, relu=True, pool=pool)  # In float64 it is stock torch.
    compare(block, block, images, noise(16, channels, size, size), torch.zeros(16))


@pytest.mark.parametrize(("channels", "size", "scale"), [(2, 3, 1e-6), (3, 5, 1e-9), (32, 3, 1e-7)])
def test_a_small_channel_keeps_its_gradient(channels, size, scale):
    images, weight = noise(4, channels, 12, 12), noise(16, channels, size, size)
    images[:, 1] *= scale
    gradient, found = noise(4, 16, 12, 12), []
    for dtype in (torch.float32, torch.float64):
        inputs = leaves([images, weight], dtype)
        found += torch.autograd.grad(conv_block(*inputs), inputs[1], gradient.to(dtype))
    assert_close(found[0][:, 1], found[1][:, 1])


@pytest.mark.parametrize("channels", [3, 16])
def test_a_tap_that_only_meets_padding_has_no_gradient(channels):
    weight = noise(16, channels, 3, 3).requires_grad_()
    conv_block(noise(8, channels, 1, 12), weight).backward(noise(8, 16, 1, 12))
    assert (weight.grad[:, :, ::2] == 0).float().mean() > 0.99 and weight.grad[:, :, 1].all()


@pytest.mark.parametrize("activation", Activation)
def test_activations_over_their_whole_range(activation):
    values = torch.cat([torch.linspace(-100, 100, 4093), torch.tensor([-1e30, 1e30, math.nan])]).view(1, 16, 16, 16)
    found, exact = leaves([values])[0], leaves([values], torch.float64)[0]
    statistics = recall(16, (torch.zeros(16), torch.ones(16), None, None), 1e-30)
    outputs = normalise(found, None, None, statistics, None, activation), activation.stock(exact)
    torch.testing.assert_close(outputs[0].double(), outputs[1], rtol=2e-6, atol=1e-6, equal_nan=True)
    gradients = [
        torch.autograd.grad(y.sum(), x)[0].flatten()[:-1] for y, x in zip(outputs, (found, exact), strict=True)
    ]
    torch.testing.assert_close(gradients[0].double(), gradients[1], rtol=0, atol=2e-6)
