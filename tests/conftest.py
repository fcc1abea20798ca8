import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import torchcorn
from tests.helpers import TINY, make_photos
from torchcorn.cli.main import main


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """xdist cannot send captured output that holds a file name which is not UTF-8."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def shared_data():
    """Real data that may not be redistributed. Tests that need it skip where it is absent."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("no shared/data folder beside the checkout")
    return folder


@pytest.fixture(scope="session")
def golden():
    """Twenty steps of a shrunken corn pipeline, recorded on TensorFlow 1.13.1 with generated images."""
    return Path(__file__).parent / "fixtures" / "tf1-golden"


@pytest.fixture(scope="session")
def cli():
    """Run a command in this process, and insist on its exit code and on the absence of a traceback."""

    def run(*arguments, exit_code=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run


@pytest.fixture(scope="session")
def colour_photos(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("colour-photos"))


@pytest.fixture(scope="session")
def colour_run(colour_photos, tmp_path_factory):
    """A finished run of `corn` on `colour_photos`. Copy it before changing it."""
    run = tmp_path_factory.mktemp("colour-run")
    torchcorn.train("corn", colour_photos, run, TINY)
    return run


@pytest.fixture(scope="session")
def value_run(tmp_path_factory):
    """A finished regression run, and its photos."""
    folder = tmp_path_factory.mktemp("value-run")
    photos = make_photos(folder / "photos", ("11,8", "20", "30.5%"))
    torchcorn.train("corn-moisture", photos, folder / "run", [*TINY, "schedule.steps=80"])
    return folder / "run", photos


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache of the test's own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TORCHCORN_CACHE", str(folder))
    return folder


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
