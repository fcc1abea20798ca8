"""The models of saved_forms.py, saved once for all the tests that import this fixture, and ways to change them."""

import json
import shutil
import subprocess
import sys
import zipfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import h5py
import pytest


@pytest.fixture(name="forms")
def forms_fixture(tmp_path_factory):
    if not (find_spec("tensorflow") and find_spec("tf_keras")):
        pytest.skip("TensorFlow and tf_keras are not both installed")
    return _saved(tmp_path_factory.getbasetemp() / "forms")


@cache
def _saved(folder):
    folder.mkdir()
    script = Path(__file__).with_name("saved_forms.py")
    done = subprocess.run([sys.executable, script, folder], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


def edit_config(source, target, edit):
    """Copy a Keras file, with `edit` applied to its description."""
    if h5py.is_hdf5(source):
        with h5py.File(shutil.copy(source, target), "r+") as file:
            edit(config := json.loads(file.attrs["model_config"]))
            file.attrs["model_config"] = json.dumps(config)
        return target
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        edit(config := json.loads(old.read("config.json")))
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    return target


def layer_named(config, name):
    return next(layer for layer in config["config"]["layers"] if layer["config"]["name"] == name)
