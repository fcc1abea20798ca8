import numpy as np
import pytest

from torchcorn.records.images import ImageRecords
from torchcorn.records.locate import find_files
from torchcorn.records.options import checked_options


def opened(source, split=None, verify=True, **options):
    return ImageRecords(find_files(source, split), checked_options(**options), verify)


def everything(records):
    return records.read(np.arange(len(records)))


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache of the test's own. Importing this fixture switches it on for a module."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TORCHCORN_CACHE", str(folder))
    return folder
