import gzip
import shutil
import struct
from collections import Counter
from random import Random

import cramjam
import numpy as np
import pytest

from tests.tf_files.forms import forms_fixture  # noqa: F401
from tests.tf_files.mutating import damaged_copy
from torchcorn.errors import InputError
from torchcorn.records.format.checksum import masked_crc32c
from torchcorn.records.format.writing import encode_varint
from torchcorn.tf_files import graph_defs
from torchcorn.tf_files.any_form import open_model
from torchcorn.tf_files.messages import message_class
from torchcorn.tf_files.nodes import upstream
from torchcorn.tf_files.table import MAGIC, decode_table

CHECKPOINTS = ["single-file", "single-file-shards", "partitioned", "swapped", "bfloat16", "float16", "savedmodel1"]


def graph_file(folder, nodes, functions=()):
    graph = message_class("Graph")(node=nodes, library={"function": functions})
    (folder / "graph.pb").write_bytes(graph.SerializeToString())
    return folder / "graph.pb"


def constant(name, sizes, **values):
    tensor = {"dtype": 1, "tensor_shape": {"dim": [{"size": size} for size in sizes]}, **values}
    return {"name": name, "op": "Const", "attr": [{"key": "value", "value": {"tensor": tensor}}]}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_variable_gets_the_value_that_tensorflow_held(forms, name):
    model, held = open_model(forms / name), np.load(forms / f"{name}.npz")
    parts = [model.tensors[node.name] for node in model.graph.nodes if node.is_variable and "kernel" in node.name]
    np.testing.assert_array_equal(np.concatenate(parts), held["kernel"], strict=True)
    for bias in "ab":
        np.testing.assert_array_equal(model.tensors[bias], held[bias])


def test_a_snappy_table_reads_as_the_plain_one(golden):
    table, file = decode_table((golden / "model-10.index").read_bytes()), bytearray()

    def add_block(entries):
        rows = [b"\0" + encode_varint(len(key)) + encode_varint(len(value)) + key + value for key, value in entries]
        block = bytes(cramjam.snappy.compress_raw(b"".join(rows) + struct.pack("<II", 0, 1))) + b"\1"
        handle = encode_varint(len(file)) + encode_varint(len(block) - 1)
        file.extend(block + struct.pack("<I", masked_crc32c(block)))
        return handle

    index = [(max(table), add_block(table.items()))]
    handles = add_block([]) + add_block(index)
    assert decode_table(bytes(file) + handles.ljust(40, b"\0") + MAGIC) == table


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, "Keras file") for name in ("keras3-blocks.keras", "keras2-blocks.h5")),
        *((name, "frozen graph") for name in ("frozen.pb", "frozen.pbtxt")),
        *((name, "checkpoint") for name in ("pipeline.meta", "single-file/model")),
    ],
)
def test_the_content_decides_and_not_the_name(forms, tmp_path, name, form):
    assert open_model(shutil.copy(forms / name, tmp_path / "玉米.model")).form == form


@pytest.mark.parametrize("name", ["", "saved_model.pb", "keras_metadata.pb", "variables", "variables/variables.index"])
def test_any_part_names_a_saved_model(forms, name):
    assert open_model(forms / "keras2-blocks" / name).path == forms / "keras2-blocks"


def test_a_folder_names_its_one_model(forms, tmp_path):
    shutil.copytree(forms / "keras2-blocks", tmp_path / "1")
    assert open_model(tmp_path).path == tmp_path / "1"
    shutil.copy(forms / "frozen.pb", tmp_path)
    with pytest.raises(InputError, match=r"several models. Name one: 1, frozen\.pb"):
        open_model(tmp_path)


def test_text_gives_the_same_graph(forms):
    binary, text = (open_model(forms / name).graph.nodes for name in ("frozen.pb", "frozen.pbtxt"))
    np.testing.assert_equal(
        *([(str(n), list(map(str, n.inputs)), n.attributes) for n in each] for each in (binary, text))
    )


@pytest.mark.parametrize("name", ["module-signed", "module-unsigned"])
def test_calls_are_inlined_and_an_if_becomes_switches(forms, name):
    model = open_model(forms / name)
    nodes = upstream([model.outputs[0].node])
    assert {"Switch", "Merge", "MatMul", "Placeholder"} <= {node.op for node in nodes}
    assert not any("Call" in node.op or "If" in node.op for node in nodes)
    assert sorted(model.tensors[node.name].shape for node in nodes if node.is_variable) == [(), (432, 3)]


def test_a_keras_saved_model_keeps_its_dropouts_and_momentum(forms):
    model = open_model(forms / "keras2-blocks")
    nodes = sorted(upstream([model.outputs[0].node]), key=str)
    assert sorted((n.attributes["rate"], n.attributes["per"]) for n in nodes if n.op == "Dropout") == [
        (0.1, "image"),
        (0.25, "element"),
    ]
    assert sorted(node.attributes["momentum"] for node in nodes if "BatchNorm" in node.op) == [0.95, 0.99]
    assert model.compiled["loss"] == "sparse_categorical_crossentropy"


def test_a_data_function_is_reachable_with_the_right_outputs(forms):
    graph = open_model(forms / "pipeline.meta").graph
    (iterator,) = (node for node in graph.nodes if node.op == "OneShotIterator")
    factory = graph.function(iterator.attributes["dataset_factory"]).graph
    (mapping,) = (node for node in factory.nodes if node.op == "MapDataset")
    body = graph.function(mapping.attributes["f"])
    parse, port = body.results[0].node.input(0).inputs[0]
    assert (parse.op, port) == ("ParseExampleV2", 3)  # After the sparse feature's indices, values and shape.
    assert parse.input(0) is body.arguments[0]


def test_constants_are_filled_as_tensorflow_fills_them(tmp_path):
    nodes = [
        constant("a", [4], float_val=[1, 2]),
        constant("b", [2, 2]),
        constant("c", [2], dtype=14, half_val=[0x3FC0]),
    ]
    values = [node.attributes["value"].tolist() for node in open_model(graph_file(tmp_path, nodes)).graph.nodes]
    assert values == [[1, 2, 2, 2], [[0, 0], [0, 0]], [1.5, 1.5]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html>", "a web page"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (b"\x08\x07\x12\x07pytorch", "ONNX"),
        (b"\x80\x04\x95", "pickle"),
        (gzip.compress(b"model", mtime=0), "Unpack it"),
        (b'{"class_name": "Sequential"}', "holds no weights"),
        (b"\xff\xd8\xff\xe0", "not a TensorFlow checkpoint, SavedModel"),
    ],
)
def test_a_foreign_file_is_named(tmp_path, content, cause):
    (tmp_path / "model.h5").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        open_model(tmp_path / "model.h5")


@pytest.mark.parametrize(
    "name",
    [
        "keras3-blocks.keras",
        "keras3-blocks.h5",
        "frozen.pb",
        "frozen.pbtxt",
        "keras2-blocks/saved_model.pb",
        "single-file/model",
    ],
)
def test_a_cut_file_is_named(forms, tmp_path, name):
    whole, path = (forms / name).read_bytes(), tmp_path / name.rpartition("/")[2]
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match="cut short"):
        open_model(path)


def test_a_saved_model_without_its_variables_is_named(forms, tmp_path):
    with pytest.raises(InputError, match="needs its variables folder"):
        open_model(shutil.copy(forms / "keras2-blocks" / "saved_model.pb", tmp_path))


def test_sizes_past_the_limits_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="past the limit of 2 GiB for one tensor"):
        open_model(graph_file(tmp_path, [constant("a", [2**20, 2**20], float_val=[1, 2])]))
    with pytest.raises(InputError, match="its own input"):
        open_model(graph_file(tmp_path, [{"name": "a", "op": "Identity", "input": ["a"]}]))
    call = [{"name": "a", "op": "f0"}]
    with pytest.raises(InputError, match="64 levels"):
        open_model(graph_file(tmp_path, call, [{"signature": {"name": "f0"}, "node_def": call}]))
    monkeypatch.setattr(graph_defs, "MAX_NODES", 5000)
    doubling = [
        {"signature": {"name": f"f{level}"}, "node_def": [{"name": name, "op": f"f{level + 1}"} for name in "ab"]}
        for level in range(40)
    ]
    with pytest.raises(InputError, match="5,000 operations"):
        open_model(graph_file(tmp_path, call, doubling))


def test_damage_gives_a_model_or_a_message(forms, tmp_path):
    models, random, outcomes = sorted(path for path in forms.iterdir() if path.suffix != ".npz"), Random(0), Counter()
    for _ in range(150):
        try:
            outcomes[bool(open_model(damaged_copy(random.choice(models), tmp_path, random)))] += 1
        except InputError:
            outcomes[False] += 1
    assert min(outcomes[True], outcomes[False]) > 30
