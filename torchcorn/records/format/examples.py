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
    """SequenceExample, which reads an Example as its context. A private pool keeps it clear of TensorFlow's."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def add(owner: Any, name: str, number: int, kind: int | str, repeated: bool = False, **more: int) -> None:
        typed = {"type": field.TYPE_MESSAGE, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
        label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
        owner.field.add(name=name, number=number, label=label, **typed, **more)

    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    lists = {"bytes": field.TYPE_BYTES, "float": field.TYPE_FLOAT, "int64": field.TYPE_INT64}
    for number, (name, kind) in enumerate(lists.items(), 1):
        add(file.message_type.add(name=f"{name.title()}List"), "value", 1, kind, repeated=True)
        add(feature, f"{name}_list", number, f"{name.title()}List", oneof_index=0)
    add(file.message_type.add(name="FeatureList"), "feature", 1, "Feature", repeated=True)

    example = file.message_type.add(name="SequenceExample")
    maps = [("context", "feature", "Feature"), ("feature_lists", "feature_list", "FeatureList")]
    for number, (member, name, value) in enumerate(maps, 1):
        owner = file.message_type.add(name=f"{value}s")
        entry = owner.nested_type.add(name=f"{value}Entry", options={"map_entry": True})
        add(entry, "key", 1, field.TYPE_STRING)
        add(entry, "value", 2, value)
        add(owner, name, 1, f"{value}s.{value}Entry", repeated=True)
        add(example, member, number, f"{value}s")

    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("SequenceExample")), message.DecodeError
