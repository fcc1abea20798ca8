from pathlib import Path

import pytest
from click.testing import CliRunner

from torchcorn.cli.main import main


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
