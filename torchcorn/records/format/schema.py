"""Protobuf message classes from a short table of their fields. Parsing one yields data and nothing else."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def message_classes(messages: Mapping[str, str]) -> dict[str, Any]:
    """A class for each message, in a private pool so that TensorFlow's own definitions can live in the same process.

    A message lists its fields as "name number type", with commas between. `Type*` is a list, `Type{}` a map from
    strings, and each `Type?` a member of the message's oneof, which is called "kind". An enum is an int32.
    """
    file = descriptor_pb2.FileDescriptorProto(name="private.proto", syntax="proto3")

    def add(message: Any, name: str, number: int, kind: str, is_list: bool = False) -> Any:
        label = _Field.LABEL_REPEATED if is_list else _Field.LABEL_OPTIONAL
        if kind[0].isupper():
            return message.field.add(name=name, number=number, label=label, type=_Field.TYPE_MESSAGE, type_name=kind)
        return message.field.add(name=name, number=number, label=label, type=getattr(_Field, f"TYPE_{kind.upper()}"))

    for owner, fields in messages.items():
        message = file.message_type.add(name=owner, oneof_decl=[{"name": "kind"}] if "?" in fields else [])
        for name, number, written in map(str.split, fields.split(",")):
            kind = written.rstrip("*{}?")
            if written.endswith("{}"):
                entry = message.nested_type.add(
                    name=name.title().replace("_", "") + "Entry", options={"map_entry": True}
                )
                add(entry, "key", 1, "string")
                add(entry, "value", 2, kind)
                kind = entry.name
            field = add(message, name, int(number), kind, is_list=written.endswith(("*", "{}")))
            if written.endswith("?"):
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in messages}
