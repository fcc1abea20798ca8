"""Any Example or SequenceExample as a dict of features, parsed by protobuf."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from torchcorn.errors import InputError
from torchcorn.records.format.framing import CHECKSUM_MISMATCH, intact_frames
from torchcorn.records.sources.compression import open_record_file
from torchcorn.records.sources.locate import Source, find_files

Values = list[bytes] | np.ndarray
Features = dict[str, Any]  # Values; for a SequenceExample's feature list, a tuple with the Values of each step

NOT_AN_EXAMPLE = "its bytes are no tf.train.Example or SequenceExample"


def read_examples(source: Source, split: str | None = None) -> Iterator[Features]:
    """Yield each record, checksum verified, as a dict of features.

    A feature is an int64 array, a float32 array or a list of bytes. A SequenceExample's context gives the same,
    and each of its feature lists a tuple with one such value a step.
    """
    for path in find_files(source, split):
        for frames in intact_frames(open_record_file(path)):
            damaged = set(frames.mismatches().tolist())
            for row in range(len(frames)):
                if row in damaged:
                    raise frames.damage(row, CHECKSUM_MISMATCH).error()
                if (features := parse_example(frames.payload(row))) is None:
                    raise InputError(f"{frames.damage(row, NOT_AN_EXAMPLE)}.")
                yield features


def parse_example(payload: bytes) -> Features | None:
    """The record's features, or None if it holds something else."""
    message_type, parse_error = _schema()
    try:
        message = message_type.FromString(payload)
    except parse_error:
        return None
    if payload and not (message.HasField("context") or message.HasField("feature_lists")):
        return None  # many short texts parse as nothing but unknown fields
    features: Features = {key: _values(feature) for key, feature in sorted(message.context.feature.items())}
    for key, steps in sorted(message.feature_lists.feature_list.items()):
        features[f"feature_lists/{key}" if key in features else key] = tuple(map(_values, steps.feature))
    return features


def kind_of(values: Values | tuple[Values, ...]) -> str:
    """One of "int64", "float32", "bytes" and "sequence", or "empty" where there is neither a number type nor bytes."""
    if isinstance(values, np.ndarray):
        return "float32" if values.dtype.kind == "f" else "int64"
    return "sequence" if isinstance(values, tuple) else "bytes" if values else "empty"


def _values(feature: Any) -> Values:
    kind = feature.WhichOneof("kind")
    if kind == "int64_list":
        return np.array(feature.int64_list.value[:], np.int64)
    if kind == "float_list":
        return np.array(feature.float_list.value[:], np.float32)
    return feature.bytes_list.value[:]


@cache
def _schema() -> tuple[Any, type[Exception]]:
    """SequenceExample, which reads an Example as its context."""
    from google.protobuf.message import DecodeError

    from torchcorn.records.format.schema import message_classes

    messages = {
        "BytesList": "value 1 bytes*",
        "FloatList": "value 1 float*",
        "Int64List": "value 1 int64*",
        "Feature": "bytes_list 1 BytesList?, float_list 2 FloatList?, int64_list 3 Int64List?",
        "Features": "feature 1 Feature{}",
        "FeatureList": "feature 1 Feature*",
        "FeatureLists": "feature_list 1 FeatureList{}",
        "SequenceExample": "context 1 Features, feature_lists 2 FeatureLists",
    }
    return message_classes(messages)["SequenceExample"], DecodeError
