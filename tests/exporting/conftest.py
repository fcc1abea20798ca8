import functools

import pytest

import torchcorn


@pytest.fixture(scope="session")
def exported(colour_run, tmp_path_factory):
    """`colour_run` in a format, written when it is first asked for. Copy the file before changing it."""
    folder = tmp_path_factory.mktemp("exported")
    return functools.cache(lambda format: torchcorn.export(colour_run, folder / f"model.{format}", format))
