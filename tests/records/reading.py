import numpy as np

from torchcorn.records.layouts.images import ImageRecords
from torchcorn.records.layouts.options import Options
from torchcorn.records.sources.locate import find_files


def opened(source, split=None, verify=True, **options):
    return ImageRecords(find_files(source, split), Options(**options), verify)


def everything(records):
    return records.read(np.arange(len(records)))
