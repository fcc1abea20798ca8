"""Whole imports of each form, against the outputs that TensorFlow and Keras gave before saving."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import torchcorn
from tests.importing.keras_applications import FORMS, SIZES
from tests.records.making import raw_records, write
from tests.tf_files.forms import edit_config, forms_fixture, layer_named  # noqa: F401
from torchcorn.errors import InputError
from torchcorn.recipe.layer_rules import kind
from torchcorn.runs.folder import open_checkpoint

MODELS = [
    *(
        f"keras{version}-{name}.{ending}"
        for version in "23"
        for name in ("blocks", "shared")
        for ending in ("h5", "keras")
    ),
    *(
        "keras3-channels_first.keras",
        "keras2-assorted.keras",
        "keras3-assorted.h5",
        "keras2-transfer.h5",
        "keras3-transfer.h5",
        "keras3-transfer.keras",
    ),
    *("keras2-blocks", "keras3-blocks", "module-signed", "module-unsigned", "savedmodel1", "frozen.pb", "frozen.pbtxt"),
    *("single-file", "single-file-shards", "partitioned", "swapped", "bfloat16", "float16"),
]


def assert_gives(run, reference):
    """Probabilities are compared as logits, which hide nothing. Those are known up to a constant."""
    with torch.no_grad():
        ours = torchcorn.load(run)(torch.from_numpy(reference["images"]).movedim(-1, 1)).numpy()
    theirs = reference["outputs"].astype(np.float64)
    scale = np.abs(ours).max()
    if theirs.min() > 0 and np.allclose(theirs.sum(1), 1):
        ours, theirs = (logits - logits.mean(1, keepdims=True) for logits in (ours, np.log(theirs)))
    assert np.abs(ours - theirs).max() <= 1e-4 * scale


def imported(source, folder, **options):
    result = torchcorn.import_tf(source, folder / "run", pixel_range=(0, 255), **options)
    return open_checkpoint(result.run).info.recipe, "\n".join(result.unsaid)


@pytest.mark.parametrize("name", MODELS)
def test_each_form_gives_the_original_s_outputs(forms, tmp_path, name):
    imported(forms / name, tmp_path)
    assert_gives(tmp_path / "run", np.load((forms / name).with_suffix(".npz")))


@pytest.mark.parametrize("name", ["keras2-coded.h5", "keras3-coded.keras"])
def test_an_import_can_start_after_a_lambda(forms, tmp_path, name):
    with pytest.raises(InputError, match=r"(?s)Lambda \(scale\).*never run"):
        imported(forms / name, tmp_path)
    torchcorn.import_tf(forms / name, tmp_path / "run", pixel_range=(0, 1), input="scale", shape=(12, 12, 3))
    assert_gives(tmp_path / "run", np.load((forms / name).with_suffix(".npz")))


@pytest.mark.parametrize("name", ["keras2-blocks", "keras2-blocks.h5", "keras3-blocks.keras"])
def test_dropout_batch_norm_and_the_compile_settings_are_kept(forms, tmp_path, name):
    recipe, _ = imported(forms / name, tmp_path)
    layers = recipe.model.layers
    assert [(each.keep, each.per) for each in layers if kind(each) == "dropout"] == [(0.9, "image"), (0.75, "element")]
    variance = "biased" if "keras3" in name else "unbiased"
    norms = [(each.decay, each.variance) for each in layers if kind(each) == "batch_norm"]
    assert norms == [(0.95, variance), (0.99, variance)]
    assert (recipe.optimizer.type, recipe.optimizer.learning_rate, recipe.optimizer.momentum) == ("sgd", 0.02, 0.9)
    assert layers[-1].l2 == (0.02 if "." in name else 0)


def test_what_is_frozen_stays_so_and_augmentation_is_listed(forms, tmp_path):
    recipe, unsaid = imported(forms / "keras3-transfer.keras", tmp_path)
    assert {"conv1", "batch_norm1"} <= set(recipe.model.freeze) and "conv2" not in recipe.model.freeze
    assert (recipe.loss.label_smoothing, recipe.optimizer.epsilon) == (0.1, 1e-7)
    assert "RandomRotation" in unsaid and "the loss" not in unsaid


@pytest.mark.parametrize(
    ("edit", "listed"),
    [
        (lambda c: c["compile_config"].update(loss="categorical_hinge"), "the loss: Keras's categoricalhinge"),
        (lambda c: c["compile_config"]["optimizer"].update(class_name="Lion"), "the optimizer: Keras's lion"),
        (lambda c: c["compile_config"]["optimizer"]["config"].update(clipnorm=1.0), "the optimizer's clipnorm"),
        (
            lambda c: layer_named(c, "head")["config"]["kernel_regularizer"].update(class_name="L1"),
            "regularizer of head",
        ),
    ],
)
def test_training_that_is_not_ours_is_listed(forms, tmp_path, edit, listed):
    assert listed in imported(edit_config(forms / "keras3-blocks.keras", tmp_path / "model.keras", edit), tmp_path)[1]


@pytest.mark.parametrize("name", ["keras2-stepped", "keras3-stepped"])
def test_one_training_step_equals_keras_s(forms, tmp_path, name):
    after = np.load(forms / f"{name}-after.npz")
    write(tmp_path / "train.tfrecords", raw_records(after["images"], after["labels"].tolist()))
    imported(forms / f"{name}.keras", tmp_path)
    with pytest.raises(AssertionError):
        assert_gives(tmp_path / "run", after)
    overrides = ["train.steps=1", "train.batch_size=4", "train.kernels=stock", "data.validation=0"]
    torchcorn.train(tmp_path / "run" / "recipe.toml", tmp_path / "train.tfrecords", tmp_path / "run", overrides)
    assert_gives(tmp_path / "run", after)


def test_an_operation_as_tensorflow_2_3_stored_it(forms, tmp_path):
    def edit(config):
        layer = next(each for each in config["config"]["layers"] if each["config"].get("function") == "math.multiply")
        node = {"name": "sixth", "op": "RealDiv", "input": ["x", "y"], "attr": {"T": {"type": "DT_FLOAT"}}}
        layer["config"] = {
            "name": "sixth",
            "trainable": True,
            "dtype": "float32",
            "node_def": node,
            "constants": {"1": 6.0},
        }
        layer.update(class_name="TensorFlowOpLayer", inbound_nodes=[[[*layer["inbound_nodes"][0][:3], {}]]])

    imported(edit_config(forms / "keras2-blocks.h5", tmp_path / "model.h5", edit), tmp_path)
    assert_gives(tmp_path / "run", np.load(forms / "keras2-blocks.npz"))


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZES)
def test_keras_applications_in_each_form(forms, tmp_path, name):
    script = Path(__file__).with_name("keras_applications.py")
    subprocess.run([sys.executable, script, tmp_path, name], check=True, capture_output=True)
    for form, path in FORMS.items():
        reference = np.load(tmp_path / name / ("keras3.npz" if "keras3" in form else "keras2.npz"))
        torchcorn.import_tf(tmp_path / name / path, tmp_path / form, pixel_range=reference["pixel_range"].tolist())
        assert_gives(tmp_path / form, reference)
