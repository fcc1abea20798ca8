import io
import shutil
import zipfile

import h5py
import numpy as np
import pytest

from tests.tf_files.forms import edit_config, forms_fixture, layer_named  # noqa: F401
from torchcorn.errors import InputError
from torchcorn.tf_files.any_form import open_model


def obstacles(path):
    return {node.name: node.obstacle for node in open_model(path).graph.nodes if node.obstacle}


def renamed_weights(source, target, rename):
    """An archive whose weights lie where other releases of Keras put them."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        with (
            h5py.File(io.BytesIO(old.read("model.weights.h5"))) as given,
            h5py.File(buffer := io.BytesIO(), "w") as made,
        ):

            def copy(name, item):
                if isinstance(item, h5py.Dataset):
                    made[rename(name)] = item[()]

            given.visititems(copy)
        for name in old.namelist():
            new.writestr(name, buffer.getvalue() if name.endswith(".h5") else old.read(name))
    return target


@pytest.mark.parametrize("name", ["keras2-coded.h5", "keras2-coded.keras", "keras3-coded.h5", "keras3-coded.keras"])
def test_a_lambda_is_a_named_node(forms, name):
    assert obstacles(forms / name) == {"scale": "is Python code, which is never run"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sparsity": 0.5}, "has sparsity=0.5"),
        ({"padding": "causal"}, "has padding='causal'"),
        ({"activation": "my_own"}, "has the activation 'my_own'"),
        ({"lora_rank": 4}, "has lora_rank=4"),
        ({"dtype": "int8_from_float32"}, "has dtype="),
        ({"strides": [2, 0]}, "has strides=[2, 0]"),
        ({"filters": 5}, "kernel of shape (3, 3, 3, 4)"),
        ({"use_bias": True}, "does not have the weights"),
    ],
)
def test_a_setting_that_is_not_understood_stops_its_layer(forms, tmp_path, change, cause):
    def edit(config):
        layer_named(config, "stem")["config"].update(change)

    found = obstacles(edit_config(forms / "keras3-blocks.keras", tmp_path / "model.keras", edit))
    assert list(found) == ["stem"] and cause in found["stem"]


def test_a_custom_layer_with_a_stock_name_is_not_taken_for_it(forms, tmp_path):
    def edit(config):
        layer_named(config, "head")["module"] = "mine"

    assert list(obstacles(edit_config(forms / "keras3-blocks.keras", tmp_path / "model.keras", edit))) == ["head"]


def test_a_subclassed_model_is_named(forms, tmp_path):
    path = edit_config(forms / "keras3-blocks.keras", tmp_path / "a.keras", lambda c: c.update(class_name="Mine"))
    with pytest.raises(InputError, match=r"holds a Mine.*model\.export"):
        open_model(path)


def test_a_shared_layer_has_one_set_of_weights(forms):
    graph = open_model(forms / "keras3-shared.keras").graph
    assert sorted(len(node.users) for node in graph.nodes if node.name.endswith("kernel")) == [1, 1, 2, 4]


@pytest.mark.parametrize("version", ["keras2", "keras3"])
def test_a_nested_model_s_weights_go_by_order_where_their_names_do_not_tell(forms, tmp_path, version):
    whole = open_model(forms / f"{version}-transfer.h5")
    with h5py.File(shutil.copy(whole.path, tmp_path / "model.h5"), "r+") as file:
        group = file["model_weights/base"]
        names = {name: f"other{n}/{name.rpartition('/')[2]}" for n, name in enumerate(group.attrs["weight_names"])}
        for old, new in names.items():
            group.move(old, new)
        group.attrs["weight_names"] = list(names.values())
    np.testing.assert_equal(open_model(tmp_path / "model.h5").tensors, whole.tensors)
    assert {name.split("/")[1] for name in whole.frozen} == {"early"}


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("layers/", "layers\\"),
        lambda name: name.replace("layers/", "_layer_checkpoint_dependencies/").replace("_1/", "_2/"),
    ],
)
def test_other_releases_layouts(forms, tmp_path, rename):
    path = renamed_weights(forms / "keras2-blocks.keras", tmp_path / "model.keras", rename)
    np.testing.assert_equal(open_model(path).tensors, open_model(forms / "keras2-blocks.h5").tensors)


def test_an_unzipped_archive(forms, tmp_path):
    shutil.unpack_archive(forms / "keras3-blocks.keras", tmp_path, "zip")
    np.testing.assert_equal(open_model(tmp_path).tensors, open_model(forms / "keras3-blocks.h5").tensors)


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_weights_in_another_file_are_never_read(forms, tmp_path, way):
    with h5py.File(other := tmp_path / "other.h5", "w") as file:
        file["bias"] = np.ones(3, np.float32)
    with h5py.File(shutil.copy(forms / "keras2-blocks.h5", tmp_path / "model.h5"), "r+") as file:
        group = file["model_weights/head/head"]
        del group["bias:0"]
        if way == "link":
            group["bias:0"] = h5py.ExternalLink(other, "bias")
        elif way == "storage":
            group.create_dataset("bias:0", (3,), np.float32, external=[(other, 0, 12)])
        else:
            layout = h5py.VirtualLayout((3,), np.float32)
            layout[:] = h5py.VirtualSource(other, "bias", (3,))
            group.create_virtual_dataset("bias:0", layout)
    with pytest.raises(InputError, match=r"bias:0.*(only links to it|another file)"):
        open_model(tmp_path / "model.h5")


def test_files_that_would_swell_are_refused(forms, tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {"config.json": "{}", "metadata.json": "{}", "model.weights.h5": bytes(2**25)}.items():
            archive.writestr(name, content)
    with pytest.raises(InputError, match="would unpack to 33,554,432 bytes"):
        open_model(tmp_path / "bomb.keras")
    with h5py.File(shutil.copy(forms / "keras2-blocks.h5", tmp_path / "model.h5"), "r+") as file:
        file.create_dataset("model_weights/hollow", (2**28,), np.float32)
    with pytest.raises(InputError, match="times the file's size"):
        open_model(tmp_path / "model.h5")


def test_weights_alone_are_named(forms):
    with pytest.raises(InputError, match="holds weights alone"):
        open_model(forms / "weights-only.h5")
