"""What must hold of a split whatever the seed, and of the seeds taken together."""

import json
from pathlib import Path

import numpy as np

import torchcorn
from tests.evaluation.making import noise, save


def held_out(photos, out, **options):
    torchcorn.pack(photos, out, size=8, **options)
    return {Path(name).stem for name in json.loads((out / "test.names.json").read_text())}


def test_any_measured_value_may_be_held_out(tmp_path):
    names = {f"{letter}x": 10.5 + number for number, letter in enumerate("abcdefghi")}
    for name, value in names.items():
        save(tmp_path / "photos" / str(value) / f"{name}.png", noise(name))
    splits = [held_out(tmp_path / "photos", tmp_path / str(seed), seed=seed) for seed in range(30)]
    assert set().union(*splits) == set(names)


def test_groups_that_share_a_picture_stay_together_also_through_a_third(tmp_path):
    """Each chain of four groups is linked by copies. Each group also has a picture of its own."""
    chains = np.random.default_rng(0).permutation(32).reshape(8, 4).tolist()
    for number, chain in enumerate(chains):
        for place, group in enumerate(chain):
            for shot, picture in enumerate([group, (number, place), (number, place + 1)]):
                save(tmp_path / "photos" / "ab"[number % 2] / f"{group}_{shot}.png", noise(picture))
    for seed in range(3):
        groups = {
            int(name.partition("_")[0])
            for name in held_out(tmp_path / "photos", tmp_path / str(seed), seed=seed, group=r"^\d+")
        }
        assert {len(groups.intersection(chain)) for chain in chains} == {0, 4}
