"""The few TensorFlow protobuf messages that checkpoints use. Parsing one yields data and nothing else."""

from functools import cache
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Name, number and type of each field that is read; "*" marks a list. Enums are plain integers on the wire, and a map is
# a list of pairs.
_MESSAGES = {
    "Dimension": "size 1 int64",
    "Shape": "dim 2 Dimension*, unknown_rank 3 bool",
    "Version": "producer 1 int32, min_consumer 2 int32",
    "Extent": "start 1 int64, length 2 int64",
    "Slice": "extent 1 Extent*",
    "BundleHeader": "num_shards 1 int32, endianness 2 int32, version 3 Version",
    "BundleEntry": "dtype 1 int32, shape 2 Shape, shard_id 3 int32, offset 4 int64, size 5 int64, crc32c 6 fixed32, "
    "slices 7 Slice*",
    "Tensor": "dtype 1 int32, shape 2 Shape, content 4 bytes, floats 5 float*, doubles 6 double*, ints 7 int32*, "
    "strings 8 bytes*, longs 10 int64*",
    "ValueList": "i 3 int64*, shape 7 Shape*",
    "Value": "list 1 ValueList, s 2 bytes, i 3 int64, f 4 float, b 5 bool, type 6 int32, shape 7 Shape, "
    "tensor 8 Tensor",
    "Attribute": "key 1 string, value 2 Value",
    "Node": "name 1 string, op 2 string, input 3 string*, attr 5 Attribute*",
    "Graph": "node 1 Node*",
    "MetaGraph": "graph 2 Graph",
}

# TensorFlow's DataType numbers.
DTYPES = {
    number: np.dtype(code)
    for number, code in {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 6: "i1", 9: "<i8", 19: "<f2"}.items()
}


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


def dimensions(shape: Any) -> tuple[int, ...]:
    return tuple(dimension.size for dimension in shape.dim)


@cache
def _pool() -> Any:
    """A private pool, so that TensorFlow's own definitions can live in the same process."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="checkpoint.proto", syntax="proto3")
    for owner, fields in _MESSAGES.items():
        message = file.message_type.add(name=owner)
        for name, number, written in map(str.split, fields.split(",")):
            label = field.LABEL_REPEATED if written.endswith("*") else field.LABEL_OPTIONAL
            added, kind = message.field.add(name=name, number=int(number), label=label), written.rstrip("*")
            if kind in _MESSAGES:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool
