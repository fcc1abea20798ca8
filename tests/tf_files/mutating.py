"""Seeded damage to a model's files: to their bytes, and to the messages and JSON within them."""

import copy
import shutil
from contextlib import suppress

from google.protobuf.message import Message

from tests.tf_files.forms import edit_config
from torchcorn.tf_files.messages import message_class
from torchcorn.tf_files.table import MAGIC, decode_table, encode_table

NUMBERS = (0, 1, -1, 2, 3, 7, 14, 19, 255, 2**31 - 1, -(2**31))
ODD_VALUES = (None, True, "", "x", 0, -1, 2**70, 0.5, float("nan"), [], [0], [[]], [1, 1, 1], {}, {"class_name": "x"})
MESSAGES = {"saved_model.pb": "SavedModel", "keras_metadata.pb": "KerasObjects", ".meta": "MetaGraph", ".pb": "Graph"}


def damaged_copy(source, folder, random):
    """`source` is a model's file or folder, and `random` a random.Random."""
    target = folder / source.name
    shutil.rmtree(target, ignore_errors=True)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
    path = random.choice(sorted(path for path in target.rglob("*") if path.is_file())) if source.is_dir() else target
    content, kind = path.read_bytes(), MESSAGES.get(path.name) or MESSAGES.get(path.suffix)
    if random.random() < 0.3 or not content or "weights-only" in path.name:
        path.write_bytes(_changed_bytes(content, random))
    elif path.suffix in (".h5", ".keras"):
        edit_config(source, target, lambda config: _change_json(config, random))
    elif content.endswith(MAGIC):
        table = decode_table(content)
        key = random.choice(sorted(table))
        path.write_bytes(encode_table(table | {key: _changed_bytes(table[key], random)}))
    elif kind:
        _change_message(message := message_class(kind).FromString(content), random)
        path.write_bytes(message.SerializeToString())
    else:
        path.write_bytes(_changed_bytes(content, random))
    return target


def _changed_bytes(content, random):
    if random.random() < 0.2 or not content:
        return content[: random.randrange(len(content) + 1)]
    changed = bytearray(content)
    for _ in range(random.choice((1, 1, 4, 30))):
        changed[random.randrange(min(len(content), random.choice((60, 4000, 10**9))))] = random.randrange(256)
    return bytes(changed)


def _change_json(config, random):
    holders = [config]
    for holder in holders:
        holders += [
            item for item in (holder.values() if isinstance(holder, dict) else holder) if isinstance(item, dict | list)
        ]
    places = [
        (holder, key) for holder in holders for key in (holder if isinstance(holder, dict) else range(len(holder)))
    ]
    for _ in range(random.choice((1, 1, 3))):
        (holder, key), (other, other_key) = random.choice(places), random.choice(places)
        with suppress(LookupError):
            if random.random() < 0.2:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(random.choice((other[other_key], *random.sample(ODD_VALUES, 2))))


def _change_message(message, random):
    messages, texts = [message], [""]
    for each in messages:
        for field, value in each.ListFields():
            items = list(value.values()) if hasattr(value, "keys") else list(value) if field.is_repeated else [value]
            messages += [item for item in items if isinstance(item, Message)]
            texts += [item for item in items if isinstance(item, str)]
    for each in random.choices(messages, k=random.choice((1, 3, 20))):
        field = random.choice(each.DESCRIPTOR.fields)
        value = getattr(each, field.name)
        if isinstance(value, str):
            setattr(each, field.name, random.choice(texts))
        elif type(value) is int and field.type != field.TYPE_FIXED32:
            setattr(each, field.name, random.choice(NUMBERS))
        elif field.is_repeated and field.type in (field.TYPE_STRING, field.TYPE_INT32) and random.random() < 0.8:
            start = random.randrange(len(value) + 1)
            value[start : start + 1] = [random.choice(texts if field.type == field.TYPE_STRING else NUMBERS)]
        else:
            each.ClearField(field.name)
