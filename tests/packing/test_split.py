import numpy as np
import pytest

from torchcorn import InputError
from torchcorn.packing.split import group_keys, hold_out, merge_groups
from torchcorn.records.layouts.class_names import class_value


@pytest.mark.parametrize("seed", range(20))
def test_each_class_gives_its_share_and_keeps_some(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(2, 60, random.integers(1, 15))
    labels = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    fraction = random.uniform(0.01, 0.95)
    held = np.bincount(labels[hold_out(labels, fraction, seed)])
    assert held.tolist() == np.clip(np.rint(sizes * fraction), 1, sizes - 1).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_groups_that_span_classes_stay_whole(seed):
    random = np.random.default_rng(seed)
    labels, groups = random.integers(0, 4, 600), random.integers(0, 40, 600)
    held = hold_out(labels, 0.3, seed, [f"batch {group}" for group in groups])
    assert not set(groups[held]) & set(groups[~held])
    assert np.abs(np.bincount(labels[held]) / np.bincount(labels) - 0.3).max() < 0.1


def test_a_class_with_two_large_groups_gives_one():
    assert hold_out([0] * 20 + [1] * 20, 0.1, 0, np.repeat(range(4), 10)).reshape(2, 20).sum(1).tolist() == [10, 10]


@pytest.mark.parametrize("shots", [1, 3])
def test_measured_values_are_held_out_evenly_along_the_scale(shots):
    samples = np.repeat(np.random.default_rng(0).permutation(200), shots)
    masks = [hold_out(samples / 10, 0.3, seed, samples) for seed in range(5)]
    for held in masks:
        assert np.bincount(samples[held] // 20).tolist() == [6 * shots] * 10
    assert len({held.tobytes() for held in masks}) == 5


def test_the_split_is_pinned():
    """Users' test sets must not change with a release, or scores before and after it cannot be compared."""
    assert np.flatnonzero(hold_out([0, 1] * 10, 0.3, 0)).tolist() == [1, 8, 10, 17, 18, 19]


def test_nothing_to_hold_out():
    assert not hold_out([0, 0, 1], 0, 0).any()
    assert not hold_out([5], 0.3, 0).any()
    assert hold_out([], 0.3, 0).shape == (0,)


def test_groups_merge_through_chains():
    groups = merge_groups("aabbccd", "uvvwwxy").tolist()
    assert len(set(groups[:6])) == 1
    assert groups[6] != groups[0]


@pytest.mark.parametrize(
    ("pattern", "key"),
    [("^[^_]+", "a10"), ("^[^/_]+", "a10"), (r"_(\d+)_", "50"), (r"(a)\d+_(\d+)", "a/50"), ("^(.*)/", "50/ear")],
)
def test_group_keys(pattern, key):
    assert group_keys(["50/ear/a10_50_1.jpg"], pattern) == [key]


def test_a_pattern_that_finds_nothing_is_refused():
    with pytest.raises(InputError, match=r"finds nothing in b\.jpg"):
        group_keys(["1.jpg", "b.jpg"], r"\d*")


def test_class_values():
    numbers = {"11.8": 11.8, "11,8": 11.8, "13%": 13, "13 %": 13, "-3": -3, "007": 7, "１３％": 13, "0": 0}
    assert {name: class_value(name) for name in numbers} == numbers
    assert [class_value(name) for name in ("", "nan", "inf", "1_000", "1.2.3", "12-14", "3D", "%")] == [None] * 8
