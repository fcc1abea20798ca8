import json

import numpy as np
import pytest
from PIL import Image

import torchcorn


def pack(tmp_path, labels, **options):
    """Pack a noise picture for each name, and return the manifest and the names in each split."""
    photos, random = tmp_path / "photos", np.random.default_rng(0)
    for name in labels:
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(photos / name)
    if not any("/" in name for name in labels):
        (photos / "lab.csv").write_text("".join(f"{name},{label}\n" for name, label in labels.items()), "utf-8")
    manifest = torchcorn.pack(photos, tmp_path / "out", size=4, **options)
    return manifest, [
        json.loads((tmp_path / "out" / f"{split}.names.json").read_bytes()) for split in ("train", "test")
    ]


@pytest.mark.parametrize("form", ["样品 {}_{}.png", "s{}-0{}.png", "plot {} ({}).png", "{2}/s{3}_{1}.png"])
def test_numbered_shots_of_a_sample_stay_in_one_split(tmp_path, form):
    owners = {form.format(n, shot, ("dry", "wet")[n % 2], n // 2): n for n in range(12) for shot in (1, 2, 3)}
    _, (train, test) = pack(tmp_path, {name: 10.5 + n for name, n in owners.items()})
    assert test and not {owners[name] for name in train} & {owners[name] for name in test}


def test_a_pattern_of_the_users_own_splits_photo_by_photo(tmp_path):
    _, (train, test) = pack(tmp_path, {f"s{n}_{k}.png": 10.5 + n for n in range(12) for k in range(3)}, group=".+")
    assert {name.split("_")[0] for name in train} == {name.split("_")[0] for name in test}


@pytest.mark.parametrize(
    "labels",
    [
        {f"{digit}_{k}.png": digit for digit in range(10) for k in range(4)},
        {f"class{n}/class{n}_{k}.png": n for n in range(10) for k in range(4)},
        {f"day{n}_{k}.png": ("dry", "wet")[k % 2] for n in range(10) for k in range(4)},
        {f"IMG_{n:04d}.png": 10.5 + n for n in range(40)},
    ],
    ids=["numbered classes", "named classes", "batches", "camera names"],
)
def test_other_counters_make_no_groups(tmp_path, labels):
    assert pack(tmp_path, labels)[0].samples_from is None


@pytest.mark.parametrize("form", ["样品 {}", "{}", "plot 1.{}"])
def test_a_row_for_each_sample_labels_all_its_shots(tmp_path, form):
    photos, random = tmp_path / "photos", np.random.default_rng(0)
    photos.mkdir()
    values = {form.format(n): f"{n + 20}.5" for n in range(1, 11)}
    for name in (f"{sample}_{shot}.png" for sample in values for shot in (1, 2)):
        Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(photos / name)
    rows = "".join(f"{sample};{value.replace('.', ',')}\n" for sample, value in values.items())
    (photos / "lab.csv").write_text(f"Sample;Moisture\n{rows}", "utf-8-sig")
    torchcorn.pack(photos, tmp_path / "out", size=4, test=0)
    data = torchcorn.TFRecordDataset(tmp_path / "out")
    assert len(data) == 20
    assert [data.classes[label] for label in data.labels] == [values[name.split("_")[0]] for name in data.names]
