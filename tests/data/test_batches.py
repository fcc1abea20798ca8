import numpy as np
import pytest
import torch

from torchcorn.data.augment import DRAWS_PER_IMAGE, augment
from torchcorn.data.randomness import batch_positions
from torchcorn.recipe.settings import Augment


def test_a_stratified_batch_takes_one_from_each_run_of_positions():
    batches = [batch_positions(1, step, 8, 40, strata=8) for step in range(10)]
    assert all(sorted(batch // 5) == list(range(8)) for batch in batches)
    assert len({frozenset(batch) for batch in batches}) == 10


@pytest.mark.parametrize("strata", [1, 4])
@pytest.mark.parametrize(("count", "batch_size"), [(10, 5), (10, 7), (3, 8), (1, 2)])
def test_each_record_comes_once_an_epoch(count, batch_size, strata):
    stream = np.concatenate([batch_positions(1, step, batch_size, count, strata) for step in range(count * 3)])
    epochs = stream.reshape(-1, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    assert count < 10 or len({tuple(epoch) for epoch in epochs}) == len(epochs)


def distorted(image, size, **settings):
    draws = np.random.default_rng(0).random((400, DRAWS_PER_IMAGE))
    return augment(image.expand(400, -1, -1, -1), Augment(**settings), size, draws, torch.float64)


def as_set(images):
    return {tuple(image.flatten().tolist()) for image in images}


IMAGE = torch.arange(72, dtype=torch.uint8).view(3, 4, 6)


def test_flips_and_transposes_give_all_eight_orientations():
    square = IMAGE[:, :, :4]
    expected = [torch.rot90(side, turns, (1, 2)) for side in (square, square.flip(2)) for turns in range(4)]
    everything = {"flip_left_right": True, "flip_up_down": True, "transpose": True}
    assert as_set(distorted(square, (4, 4), **everything)) == as_set(expected)
    assert as_set(distorted(IMAGE, (4, 6), flip_left_right=True, transpose=True)) == as_set([IMAGE, IMAGE.flip(2)])


def test_crops_cover_every_position_or_stay_central():
    expected = [IMAGE[:, top : top + 2, left : left + 4] for top in range(3) for left in range(3)]
    assert as_set(distorted(IMAGE, (2, 4), random_crop=True)) == as_set(expected)
    assert as_set(distorted(IMAGE, (2, 4))) == as_set([IMAGE[:, 1:3, 1:5]])


def test_shifts_mirror_at_the_edge():
    padded = torch.from_numpy(np.pad(IMAGE.numpy(), ((0, 0), (2, 2), (2, 2)), "symmetric"))
    expected = [padded[:, top : top + 4, left : left + 6] for top in range(5) for left in range(5)]
    assert as_set(distorted(IMAGE, (4, 6), shift=2)) == as_set(expected)


def test_brightness_adds_and_contrast_keeps_each_channels_mean():
    added = distorted(IMAGE, (4, 6), brightness=63) - IMAGE
    assert added.flatten(1).std(1).max() < 1e-12
    assert -63 <= added.min() < -60 and 60 < added.max() <= 63
    stretched = distorted(IMAGE, (4, 6), contrast=(0.2, 1.8))
    torch.testing.assert_close(stretched.mean((2, 3)), IMAGE.double().mean((1, 2)).expand(400, -1))
    factors = stretched[:, 0].flatten(1).std(1) / IMAGE[0].double().std()
    assert 0.2 <= factors.min() < 0.25 and 1.75 < factors.max() <= 1.8


def test_gain_scales_each_image_a_little_by_channel_and_saturates():
    draws = np.random.default_rng(0).random((400, DRAWS_PER_IMAGE + 4))
    pixels = torch.tensor([100, 240], dtype=torch.uint8).expand(400, 3, 1, 2)
    exposed = augment(pixels, Augment(gain=0.25), (1, 2), draws, torch.float64)
    assert exposed.std(1).max() < 1e-12 and exposed.max() == 255
    assert 75 <= exposed[..., 0].min() < 76 and 124 < exposed[..., 0].max() <= 125
    tints = augment(pixels, Augment(gain=0.25, channel_gain=0.04), (1, 2), draws, torch.float64) / exposed
    assert 0.96 <= tints[..., 0].min() < 0.961 and 1.039 < tints[..., 0].max() <= 1.04
    assert tints[..., 0].std(1).mean() > 0.01


def test_zoom_is_about_the_centre_and_leaves_half_of_the_images_alone():
    image = torch.zeros(1, 200, 200, dtype=torch.uint8)
    image[:, 60:140, 80:120] = 1
    draws = np.random.default_rng(0).random((400, DRAWS_PER_IMAGE + 1))
    zoomed = augment(image.expand(400, -1, -1, -1), Augment(zoom=0.25), (200, 200), draws, torch.float64)
    heights, widths = zoomed.amax(3).sum((1, 2)), zoomed.amax(2).sum((1, 2))
    assert (heights.min(), heights.max()) == (64, 100)
    assert (heights - 2 * widths).abs().max() <= 2
    assert torch.equal(zoomed, zoomed.flip(2, 3))
    assert 170 < (zoomed == image).all(dim=(1, 2, 3)).sum() < 230
