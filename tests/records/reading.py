import numpy as np

from torchcorn.records.images import ImageRecords
from torchcorn.records.locate import find_files
from torchcorn.records.options import checked_options


def opened(source, split=None, verify=True, **options):
    return ImageRecords(find_files(source, split), checked_options(**options), verify)


def everything(records):
    return records.read(np.arange(len(records)))
