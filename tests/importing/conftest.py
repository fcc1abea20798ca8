import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def run_programs(tensorflow_python, tmp_path_factory):
    def run(first, last):
        folder, script = tmp_path_factory.mktemp("programs"), Path(__file__).with_name("graph_programs")
        done = subprocess.run(
            [tensorflow_python, script, folder, str(first), str(last)], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-4000:]
        return folder

    return run


@pytest.fixture(scope="session")
def programs(run_programs):
    """A folder for each named program in graph_programs, and for its first 16 random ones."""
    return run_programs(0, 16)
