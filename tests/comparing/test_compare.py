import json
import shutil
import sys
import venv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import torchcorn
from tests.helpers import finish, sets, start
from torchcorn import InputError, TFRecordDataset, compare, pack
from torchcorn.comparing.checks import difference
from torchcorn.comparing.child import own_child
from torchcorn.comparing.twin.compare_recipe import _runs
from torchcorn.comparing.twin.reading import check_reading
from torchcorn.recipe.files import load_recipe
from torchcorn.records.format.writing import encode_example, write_records
from torchcorn.records.layouts.images import ImageRecords
from torchcorn.records.photos import Resize
from torchcorn.reporting.comparison_section import comparison_figure, comparison_tables
from torchcorn.runs.card import ModelCard, RunInfo
from torchcorn.training.job import prepare_job

SMALL_CORN = ["data.size=16", "model.layers.conv1.channels=4", "model.layers.conv2.channels=8", "train.batch_size=6"]


def test_a_bad_label_is_an_error_as_in_tensorflow(tmp_path):
    write_records(tmp_path / "train.tfrecords", [encode_example(bytes(range(192)), label) for label in (0, 1, -100)])
    with pytest.raises(InputError, match="label -100"):
        prepare_job(load_recipe("mnist-softmax"), tmp_path / "train.tfrecords", tmp_path)


def test_three_readers_agree_until_ours_errs(tensorflow, colour_photos, tmp_path, monkeypatch):
    kinds = [{"one_hot": True, "gzip": True, "shards": 2}, {"encoding": "png", "channels": 1}, {"encoding": "jpeg"}]
    for number, options in enumerate(kinds):
        pack(colour_photos, tmp_path / str(number), size=(10, 12), **options)
    mixed = []
    for size in (8, 9):
        Image.effect_noise((size, 7), 50).save(tmp_path / "image.png")
        mixed.append(encode_example((tmp_path / "image.png").read_bytes(), size))
    write_records(tmp_path / "mixed.tfrecords", mixed)
    datasets = [TFRecordDataset(tmp_path / str(number)) for number in range(len(kinds))]
    datasets.append(TFRecordDataset(tmp_path / "mixed.tfrecords", resize=Resize(4, 4)))
    datasets.append(TFRecordDataset(tmp_path / "2", channel_order="bgr").for_model(Resize(4, 4)))
    with own_child("tfrecord") as tfrecord:
        assert [check.difference for check in check_reading(datasets, [tensorflow, tfrecord])] == [0, 0]
        datasets[0].labels[3] += 1
        real = ImageRecords.read_one
        monkeypatch.setattr(ImageRecords, "read_one", lambda it, at: real(it, at) ^ (at == 5 and it.shape[2] == 1))
        checks = check_reading(datasets, [tensorflow, tfrecord])
    assert [check.difference for check in checks] == [2, 2]
    assert "other label at train" in checks[0].detail


@pytest.fixture(scope="module")
def compared(cli, tensorflow_python, colour_photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("comparison")
    options = [*sets([*SMALL_CORN, "train.steps=7"]), "--python", tensorflow_python, "--out", out, "--json"]
    return json.loads(cli("compare", "corn-tutorial", "--data", colour_photos, *options).stdout), out


def test_the_command_on_a_small_corn_network(compared):
    result, out = compared
    assert result["passed"]
    assert [len(losses) for losses in result["losses"].values()] == [7, 7]
    np.testing.assert_allclose(result["losses"]["torchcorn"], result["losses"]["tensorflow"], rtol=1e-9)
    assert {check["part"] for check in result["checks"]} == {"data", "draws", "float64", "float32"}
    ours, theirs = result["outcome"]["torchcorn"], result["outcome"]["tensorflow"]
    assert (ours["count"], ours["accuracy"]) == (theirs["count"], theirs["accuracy"])
    assert min(side["peak_bytes"] for side in (ours, theirs)) > 50e6
    assert json.loads((out / "comparison.json").read_text()) == result
    assert Image.open(out / "comparison.png").width > 500
    assert "Passed: torchcorn and TensorFlow agree" in (out / "comparison.html").read_text()


def test_a_result_that_is_not_finite_still_shows(compared):
    result = json.loads(json.dumps(compared[0]))
    result["checks"][-1] |= {"passed": False, "difference": None}
    result["arithmetic"]["by_step"]["loss"][-1] = result["outcome"]["drift"][-1] = None
    assert "not finite" in str(comparison_tables(result))
    assert len(comparison_figure(result).axes) == 3
    with pytest.raises(InputError, match="Upgrade torchcorn"):
        comparison_tables(result | {"version": 99})


def test_nan_and_other_shapes_never_pass():
    assert difference(np.array([np.nan]), np.array([np.nan])) == np.inf
    assert difference(np.ones((2, 1)), np.ones(2)) == np.inf


def test_the_runs_are_short_unless_the_user_sets_them():
    def sizes(*overrides):
        card = ModelCard(classes=("a", "b", "c"), shape=(128, 128, 3), resize=Resize(128, 128))
        info = RunInfo(recipe=load_recipe("corn-tutorial", overrides), card=card)
        runs = _runs(info, {override.partition("=")[0] for override in overrides})
        return [(run.recipe.last_step, run.recipe.train.batch_size) for run in runs]

    assert sizes() == [(13, 4), (6, 100)]
    assert sizes("train.steps=150") == [(150, 4), (150, 100)]
    assert sizes("train.steps=2", "train.batch_size=50") == [(2, 50), (2, 50)]


def test_without_tensorflow_it_says_how_to_get_it(cli, tmp_path):
    venv.create(tmp_path / "bare")
    python = tmp_path / "bare" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    command = ["compare", "corn-tutorial", "--data", tmp_path, "--python"]
    assert 'pip install ".[tensorflow]"' in cli(*command, python, exit_code=2).stderr
    assert "Cannot start" in cli(*command, tmp_path / "absent", exit_code=2).stderr


def test_a_backbone_is_refused(cli):
    assert "no TensorFlow twin" in cli("compare", "pretrained", "--data", "photos", exit_code=2).stderr


def test_a_mistake_in_the_source_fails_the_real_command(tensorflow_python, golden, tmp_path):
    package = Path(torchcorn.__file__).parent
    shutil.copytree(package, tmp_path / "torchcorn")
    arithmetic = tmp_path / "torchcorn" / "training" / "arithmetic.py"
    arithmetic.write_text(arithmetic.read_text().replace("= epsilon / math.sqrt(", "= epsilon * math.sqrt("))
    options = [*sets([*SMALL_CORN[1:], "train.steps=2"]), "--python", tensorflow_python]
    recipe = package.parent / "configs" / "corn-tutorial.toml"
    command = start("compare", recipe, "--data", golden / "train.tfrecords", *options, cwd=tmp_path)
    output = finish(command, exit_code=1)
    assert "first part ways at step 1, in conv1.weight" in output
    assert "MISMATCH" in output
    assert "accuracy" not in output  # These records have no test split.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "data", "overrides"),
    [
        ("corn-tutorial", "corn-varieties", ["train.steps=12", "train.batch_size=4"]),
        ("corn", "corn-varieties", ["train.steps=25", "train.batch_size=4"]),
        ("corn-moisture", "corn-count", ["train.steps=25", "train.batch_size=4"]),
        ("cifar10", "corn-varieties", ["train.steps=5", "train.batch_size=8"]),
        ("cifar10-tutorial", "corn-varieties", ["train.steps=25", "train.batch_size=16"]),
        ("mnist-softmax", "mnist", []),
        ("mnist-feed", "mnist", []),
        ("mnist-mlp", "mnist", ["train.steps=310"]),
    ],
)
def test_bundled_recipes_at_full_size(shared_data, tensorflow_python, recipe, data, overrides):
    result = compare(recipe, shared_data / data, overrides, python=tensorflow_python)
    assert result["passed"], result["checks"]
