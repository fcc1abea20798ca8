import json
import shutil
from contextlib import nullcontext

import pytest
import torch

import torchcorn
from tests.helpers import make_photos
from tests.records.making import pictures, raw_records, write
from tests.tf_files.forms import edit_config, forms_fixture, layer_named  # noqa: F401
from torchcorn.comparing.child import tensorflow_child
from torchcorn.comparing.original import compare_run
from torchcorn.errors import InputError
from torchcorn.model.predictor import Predictor
from torchcorn.runs.checkpoint import write_checkpoint
from torchcorn.runs.folder import Run, open_checkpoint
from torchcorn.tf_files.messages import message_class

CLASSES = ("blue", "green", "red")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("original") / "photos", count=3)


@pytest.fixture(scope="module")
def child(tensorflow_python):
    with tensorflow_child(peer="original") as started:
        yield started


@pytest.fixture(autouse=True)
def one_child(child, monkeypatch):
    """Starting TensorFlow would be most of each test's time."""
    monkeypatch.setattr(compare_run, "tensorflow_child", lambda *_: nullcontext(child))


def imported(source, folder, pixel_range=(0, 255), **options):
    return torchcorn.import_tf(source, folder / "run", pixel_range=pixel_range, classes=CLASSES, **options).run


@pytest.mark.parametrize(
    "name",
    [
        "keras2-blocks",
        "keras2-transfer.h5",
        "keras3-blocks.h5",
        "module-unsigned",
        "frozen.pbtxt",
        "single-file-shards",
        "swapped",
    ],
)
def test_an_import_passes(forms, photos, tmp_path, name):
    result = torchcorn.compare(imported(forms / name, tmp_path), photos)
    assert result["passed"] and result["outputs"]["equal"] == result["count"] == 9
    assert result["scores"]["tensorflow"] == result["scores"]["torchcorn"] != {}
    assert 0 < max(layer["difference"] for layer in result["layers"]) < 1e-5


@pytest.mark.parametrize("name", ["keras3-blocks", "keras3-blocks.keras"])
@pytest.mark.parametrize("layer", ["conv1", "batch_norm2", "dense1"])
def test_a_changed_weight_fails_at_its_layer_alone(forms, photos, tmp_path, name, layer):
    checkpoint = open_checkpoint(run := imported(forms / name, tmp_path))
    checkpoint.weights[f"{layer}.{'bias' if 'norm' in layer else 'weight'}"].view(-1)[::2] += 0.05
    write_checkpoint(Run(run).checkpoints()[0], checkpoint)
    result = torchcorn.compare(run, photos)
    assert not result["passed"] and result["first_mismatch"]["name"] == layer
    assert [each["name"] for each in result["layers"] if not each["passed"]] == [layer]


def test_the_command_the_page_and_an_original_that_has_moved(forms, photos, tmp_path, cli):
    run = imported(shutil.copy(forms / "frozen.pb", tmp_path / "a.pb"), tmp_path)
    moved = (tmp_path / "a.pb").rename(tmp_path / "<b>.pb")
    with pytest.raises(InputError, match="--original"):
        torchcorn.compare(run, photos)
    cli("compare", run, "--data", photos, "--original", moved, "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out" / "comparison.json").read_text())["passed"]
    page = (tmp_path / "out" / "comparison.html").read_text(encoding="utf-8")
    assert "Passed: the import computes" in page and "&lt;b&gt;.pb" in page and "9 of 9" in page
    with pytest.raises(InputError, match="not the model that this run was imported from"):
        torchcorn.compare(run, photos, original=forms / "keras3-blocks.keras")


def test_a_run_that_was_not_imported_is_named(colour_run, photos):
    with pytest.raises(InputError, match="has no original"):
        torchcorn.compare(colour_run, photos)


def test_none_of_a_keras_file_s_code_is_loaded(forms, photos, tmp_path):
    def edit(config):
        absent = {"module": "absent_package", "class_name": "Absent", "config": {}, "registered_name": None}
        layer_named(config, "scale")["config"]["function"] = absent
        config["config"]["layers"][-1]["config"]["kernel_initializer"] = absent

    source = edit_config(forms / "keras3-coded.keras", tmp_path / "model.keras", edit)
    assert torchcorn.compare(imported(source, tmp_path, (0, 1), input="scale"), photos)["passed"]


def test_operations_with_effects_are_not_run(forms, photos, tmp_path):
    def text(name, content):
        return {
            "name": name,
            "op": "Const",
            "attr": [{"key": "value", "value": {"tensor": {"dtype": 7, "string_val": [content]}}}],
        }

    run, graph = (
        imported(forms / "frozen.pb", tmp_path),
        message_class("Graph").FromString((forms / "frozen.pb").read_bytes()),
    )
    product = next(node for node in graph.node if node.op == "MatMul")
    graph.node.add(**text("path", bytes(tmp_path / "written")))
    graph.node.add(name="write", op="WriteFile", input=["path", "path"])
    product.input.append("^write")
    (changed := tmp_path / "changed.pb").write_bytes(graph.SerializeToString())
    assert torchcorn.compare(run, photos, original=changed)["passed"] and not (tmp_path / "written").exists()
    graph.node.add(name="code", op="PyFuncStateless", input=[product.input[0]])
    product.input[0] = "code"
    changed.write_bytes(graph.SerializeToString())
    with pytest.raises(InputError, match=r"PyFuncStateless \(code\) was not imported"):
        torchcorn.compare(run, photos, original=changed)


def test_averaged_weights_are_compared_too(golden, tmp_path):
    run = torchcorn.import_tf(golden, tmp_path / "run", pixel_range=(-0.5, 0.5)).run
    result = torchcorn.compare(run, golden / "train.tfrecords")
    assert result["passed"] and result["weights"] == "ema"
    checkpoint = open_checkpoint(run)
    checkpoint.averages["conv2.bias"] += 0.01
    write_checkpoint(Run(run).checkpoints()[checkpoint.step], checkpoint)
    assert torchcorn.compare(run, golden / "train.tfrecords")["first_mismatch"]["name"] == "conv2"


def test_a_wrong_pixel_range_fails_though_the_layers_agree(forms, tmp_path):
    """The labels are the original's own answers."""
    images = pictures(200, (12, 12, 3))
    right = torchcorn.load(imported(forms / "frozen.pb", tmp_path / "right"))
    labels = right(torch.from_numpy(images).movedim(-1, 1)).argmax(1)
    chosen = [row for label in labels.unique() for row in (labels == label).nonzero()[:20, 0].tolist()]
    write(data := tmp_path / "test.tfrecords", raw_records(images[chosen], labels[chosen].tolist()))
    assert torchcorn.compare(tmp_path / "right" / "run", data)["passed"]
    result = torchcorn.compare(imported(forms / "frozen.pb", tmp_path, (0, 1)), data)
    assert not result["passed"] and result["first_mismatch"] is None and result["better_range"]["range"] == [0, 255]


def test_outputs_that_differ_fail_though_every_layer_agrees(forms, photos, tmp_path, monkeypatch):
    """What `predict` serves is more than the layers."""
    run, forward = imported(forms / "frozen.pb", tmp_path), Predictor.forward
    monkeypatch.setattr(Predictor, "forward", lambda self, images: 1.01 * forward(self, images))
    result = torchcorn.compare(run, photos)
    assert not result["passed"] and result["first_mismatch"] is None
