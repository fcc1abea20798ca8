import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def tensorflow_python():
    """Set TENSORFLOW_PYTHON to hold these tests against another TensorFlow, such as 1.13."""
    if "TENSORFLOW_PYTHON" not in os.environ and find_spec("tensorflow") is None:
        pytest.skip("TensorFlow is not installed")
    return os.environ.get("TENSORFLOW_PYTHON", sys.executable)


@pytest.fixture(scope="session")
def run_script(tensorflow_python):
    def run(mode, folder):
        script = Path(__file__).with_name("tensorflow_scripts.py")
        done = subprocess.run([tensorflow_python, script, mode, folder], capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-4000:]
        return folder

    return run


@pytest.fixture(scope="session")
def saved(run_script, tmp_path_factory):
    """A folder for each network in tensorflow_scripts.py, as real TensorFlow saved it."""
    return run_script("save", tmp_path_factory.mktemp("saved"))
