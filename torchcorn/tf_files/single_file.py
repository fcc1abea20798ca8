"""A checkpoint from before TensorFlow 0.12 (SaverDef.V1): a table of tensor slices, in one file for each shard."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from torchcorn.errors import InputError
from torchcorn.tf_files.contents import naming, whole_file
from torchcorn.tf_files.messages import dimensions, message_class
from torchcorn.tf_files.table import MAGIC, decode_table
from torchcorn.tf_files.tensors import DTYPES, Tensors, checked_shape, joined, listed_values

SHARD_ENDING = re.compile(r"-([0-9]{5})-of-([0-9]{5})$")


def table_files(prefix: Path) -> list[Path]:
    """The checkpoint's file or its shards, if it is in this format."""
    if not prefix.parent.is_dir():
        return []
    named = (path for path in prefix.parent.iterdir() if SHARD_ENDING.sub("", path.name) == prefix.name)
    return sorted(path for path in named if is_table(path))


def is_table(path: Path) -> bool:
    if not path.is_file() or path.suffix == ".index":
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(MAGIC), 0))
        return file.read() == MAGIC


def read_single_file(prefix: Path) -> Tensors:
    paths = table_files(prefix)
    if (shard := SHARD_ENDING.search(paths[-1].name)) and len(paths) != int(shard[2]):
        raise InputError(f"{prefix} has {int(shard[2])} shards, but only {len(paths)} whole ones are there.")
    described: dict[str, Any] = {}
    pieces: defaultdict[str, list[tuple[Any, np.ndarray]]] = defaultdict(list)
    for path in paths:
        with naming(path):
            for stored in decode_table(whole_file(path)).values():
                entry = message_class("SavedSlices").FromString(stored)
                described |= {tensor.name: tensor for tensor in entry.meta.tensor if tensor.dtype in DTYPES}
                if (tensor := described.get(entry.data.name)) is not None:
                    pieces[tensor.name].append((entry.data.slice, listed_values(entry.data.data, tensor.dtype)))
    with naming(prefix):
        return {
            name: joined(checked_shape(dimensions(tensor.shape), name), pieces.pop(name, []), name)
            for name, tensor in described.items()
        }
