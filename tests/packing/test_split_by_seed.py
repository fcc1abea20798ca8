"""What must hold of the splits of many seeds, taken together."""

import json
from pathlib import Path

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
