"""`--data`, on a network that was trained on generated pictures: BGR, from -1 to 1, on a border, classes shuffled."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import torchcorn
from torchcorn import InputError, import_tf
from torchcorn.runs.folder import open_checkpoint

NAMES = ("ash", "birch", "cedar", "damson")
ORDER = ("cedar", "ash", "damson", "birch")  # Of the network's outputs.


def write_photos(folder, pixels, labels):
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / label / f"photo{number}.png")
    return folder


@pytest.fixture(scope="module")
def fitted(programs):
    return programs / "fitted" / "model"


@pytest.fixture(scope="module")
def photos(programs, tmp_path_factory):
    made = np.load(programs / "fitted" / "pictures.npz")
    return write_photos(tmp_path_factory.mktemp("photos"), made["pixels"], [ORDER[each] for each in made["outputs"]])


def test_photos_settle_the_range_the_channels_the_border_and_the_classes(cli, programs, fitted, photos, tmp_path):
    output = cli("import-tf", fitted, "--run", tmp_path, "--data", photos).stdout
    assert "--pixel-range -1 1 --channel-order bgr --fit border" in next(
        x for x in output.splitlines() if "chosen" in x
    )
    model, made = torchcorn.load(tmp_path), np.load(programs / "fitted" / "pictures.npz")
    assert tuple(model.classes) == ORDER
    np.testing.assert_allclose(model(torch.from_numpy(made["pixels"]).movedim(-1, 1)), made["logits"], atol=1e-4)


def test_records_settle_the_same(cli, fitted, photos, tmp_path):
    torchcorn.pack(photos, tmp_path / "records", size=8, test=0)
    result = json.loads(
        cli("import-tf", fitted, "--run", tmp_path / "run", "--data", tmp_path / "records", "--json").stdout
    )
    assert (tuple(result["classes"]), result["evidence"][0]["verdict"]) == (ORDER, "chosen")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pixel_range": (0, 255)}, "contradicts --pixel-range 0 255: .* with --pixel-range -1 1"),
        ({"channel_order": "rgb"}, "contradicts --channel-order rgb"),
        ({"fit": "stretch"}, "contradicts --fit stretch"),
        ({"classes": NAMES}, f"contradicts --classes: .* {','.join(ORDER)}"),
        ({"fit": "centre"}, "larger than the graph's"),
    ],
)
def test_an_option_that_the_data_contradicts_is_refused(fitted, photos, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        import_tf(fitted, tmp_path, data=photos, **options)


def test_data_that_shows_nothing_leaves_the_question_open(programs, fitted, tmp_path):
    pixels = np.load(programs / "fitted" / "pictures.npz")["pixels"][:120]
    photos = write_photos(tmp_path / "photos", pixels, np.random.default_rng(0).choice(NAMES, 120))
    with pytest.raises(InputError, match=r"does not say what range.* no way of feeding"):
        import_tf(fitted, tmp_path / "run", data=photos)
    result = import_tf(fitted, tmp_path / "run", pixel_range=(-1, 1), data=photos)
    assert result.classes == ("0", "1", "2", "3")
    assert any("bears these options out" in gap for gap in result.unsaid)


def test_one_probability_is_a_value_until_two_classes_are_named(programs, tmp_path):
    expected = np.load(programs / "binary" / "expected.npz")
    pixels = torch.from_numpy(expected["pixels"]).movedim(-1, 1)
    import_tf(programs / "binary", tmp_path / "value", pixel_range=(0, 1))
    import_tf(programs / "binary", tmp_path / "classes", pixel_range=(0, 1), classes=["no", "yes"])
    for ours in (
        torchcorn.load(tmp_path / "value")(pixels),
        torchcorn.load(tmp_path / "classes")(pixels).softmax(1)[:, 1],
    ):
        np.testing.assert_allclose(ours, expected["outputs"][:, 0], atol=1e-6)


def test_start_from_gives_an_import_a_new_head(programs, colour_photos, tmp_path):
    import_tf(programs / "fitted", tmp_path / "old", pixel_range=(-1, 1))
    overrides = [f"train.start_from={tmp_path / 'old'}", "train.steps=1", "train.folds=0", "train.batch_size=4"]
    torchcorn.train(tmp_path / "old" / "recipe.toml", colour_photos, tmp_path / "new", overrides)
    old, new = open_checkpoint(tmp_path / "old"), open_checkpoint(tmp_path / "new")
    assert len(new.weights["dense2.bias"]) == len(new.info.card.classes) != len(old.weights["dense2.bias"])
    torch.testing.assert_close(new.weights["dense1.weight"], old.weights["dense1.weight"], rtol=0, atol=0.011)
