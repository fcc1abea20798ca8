"""A GraphDef in protobuf's text form, as tf.train.write_graph writes it by default."""

import re
from functools import cache
from typing import Any

from google.protobuf import text_format

from torchcorn.records.format.schema import message_classes
from torchcorn.tf_files.tensors import Damaged, type_name

MAX_TEXT_BYTES = 2**27

# Text goes by TensorFlow's own names for the fields.
_MESSAGES = {
    "Dimension": "size 1 int64",
    "Shape": "dim 2 Dimension*, unknown_rank 3 bool",
    "Tensor": "dtype 1 int32, tensor_shape 2 Shape, tensor_content 4 bytes, float_val 5 float*, double_val 6 double*, "
    "int_val 7 int32*, string_val 8 bytes*, int64_val 10 int64*, bool_val 11 bool*, half_val 13 int32*, "
    "uint32_val 16 uint32*, uint64_val 17 uint64*",
    "Named": "name 1 string",
    "ValueList": "s 2 bytes*, i 3 int64*, f 4 float*, b 5 bool*, type 6 int32*, shape 7 Shape*, tensor 8 Tensor*, "
    "func 9 Named*",
    "Value": "list 1 ValueList?, s 2 bytes?, i 3 int64?, f 4 float?, b 5 bool?, type 6 int32?, shape 7 Shape?, "
    "tensor 8 Tensor?, func 10 Named?",
    "Node": "name 1 string, op 2 string, input 3 string*, attr 5 Value{}",
    "Argument": "name 1 string, type 3 int32",
    "Prototype": "name 1 string, input_arg 2 Argument*, output_arg 3 Argument*",
    "Function": "signature 1 Prototype, node_def 3 Node*, ret 4 string{}, control_ret 6 string{}",
    "Library": "function 1 Function*",
    "Graph": "node 1 Node*, library 2 Library",
}
_TYPE = re.compile(rb"(?m)^([ \t]*d?type: *)DT_(\w+?)(?:_REF)?(?=\r?$)")
_ALIASES = {"float": "float32", "double": "float64", "half": "float16"}
_NUMBERS = {type_name(number): number for number in range(32)}


def binary_graph(text: bytes) -> bytes:
    if len(text) > MAX_TEXT_BYTES:
        raise Damaged(f"it is past the limit of {MAX_TEXT_BYTES // 2**20} MiB for text; write it with as_text=False")

    def numbered(match: re.Match[bytes]) -> bytes:
        name = match[2].decode().lower()
        return b"%b%d" % (match[1], _NUMBERS.get(_ALIASES.get(name, name), 0))

    try:
        graph = text_format.Parse(_TYPE.sub(numbered, text).decode(), _graph_class()(), allow_unknown_field=True)
    except (text_format.ParseError, UnicodeError, RecursionError) as error:
        raise Damaged(f"its text is cut short, or is no graph ({error!s:.100})") from error
    return bytes(graph.SerializeToString())


@cache
def _graph_class() -> Any:
    return message_classes(_MESSAGES)["Graph"]
