"""The parts of TensorFlow's protobuf messages that are read. A graph's fields keep their names, for its text form."""

from typing import Any

from torchcorn.records.format.schema import message_classes

_MESSAGES = {
    "Dimension": "size 1 int64",
    "Shape": "dim 2 Dimension*, unknown_rank 3 bool",
    "Version": "producer 1 int32, min_consumer 2 int32",
    "Tensor": "dtype 1 int32, tensor_shape 2 Shape, tensor_content 4 bytes, float_val 5 float*, double_val 6 double*, "
    "int_val 7 int32*, string_val 8 bytes*, int64_val 10 int64*, bool_val 11 bool*, half_val 13 int32*, "
    "uint32_val 16 uint32*, uint64_val 17 uint64*",
    # Checkpoints.
    "Extent": "start 1 int64, length 2 int64",
    "Slice": "extent 1 Extent*",
    "BundleHeader": "num_shards 1 int32, endianness 2 int32, version 3 Version",
    "BundleEntry": "dtype 1 int32, shape 2 Shape, shard_id 3 int32, offset 4 int64, size 5 int64, crc32c 6 fixed32, "
    "slices 7 Slice*",
    "SlicedTensor": "name 1 string, shape 2 Shape, dtype 3 int32",
    "SlicedTensors": "tensor 1 SlicedTensor*",
    "SavedSlice": "name 1 string, slice 2 Slice, data 3 Tensor",
    "SavedSlices": "meta 1 SlicedTensors, data 2 SavedSlice",
    # Graphs.
    "Named": "name 1 string",
    "ValueList": "s 2 bytes*, i 3 int64*, f 4 float*, b 5 bool*, type 6 int32*, shape 7 Shape*, tensor 8 Tensor*, "
    "func 9 Named*",
    "Value": "list 1 ValueList?, s 2 bytes?, i 3 int64?, f 4 float?, b 5 bool?, type 6 int32?, shape 7 Shape?, "
    "tensor 8 Tensor?, func 10 Named?",
    "Attribute": "key 1 string, value 2 Value",
    "Node": "name 1 string, op 2 string, input 3 string*, attr 5 Attribute*",
    "Argument": "name 1 string, type 3 int32",
    "Prototype": "name 1 string, input_arg 2 Argument*, output_arg 3 Argument*",
    "Function": "signature 1 Prototype, node_def 3 Node*, ret 4 string{}, control_ret 6 string{}",
    "Library": "function 1 Function*",
    "Graph": "node 1 Node*, library 2 Library",
    "MetaInfo": "tags 4 string*",
    "SaverNames": "restore_op_name 3 string",
    "Signature": "outputs 2 Named{}",
    "MetaGraph": "info 1 MetaInfo, graph 2 Graph, saver 3 SaverNames, signatures 5 Signature{}, objects 7 Objects",
    # SavedModels.
    "SavedModel": "version 1 int64, meta_graphs 2 MetaGraph*",
    "Child": "node 1 int32, name 2 string",
    "UserObject": "metadata 3 string",
    "Traces": "names 1 string*",
    "SavedVariable": "shape 2 Shape",
    "Object": "children 1 Child*, user 4 UserObject?, function 6 Traces?, variable 7 SavedVariable?, constant 9 Named?",
    "TensorSpec": "name 1 string, shape 2 Shape, dtype 3 int32",
    "Structures": "values 1 Structure*",
    "StructureFields": "fields 1 Structure{}",
    "Structure": "flag 14 bool?, spec 33 TensorSpec?, list 51 Structures?, tuple 52 Structures?, "
    "dict 53 StructureFields?",
    "Trace": "bound_inputs 2 int32*, arguments 3 Structure",
    "Objects": "nodes 1 Object*, traces 2 Trace{}",
    "CheckpointKey": "key 3 string",
    "Tracked": "attributes 2 CheckpointKey*",
    "TrackedObjects": "nodes 1 Tracked*",
    "KerasObject": "metadata 5 string",
    "KerasObjects": "nodes 1 KerasObject*",
}
_CLASSES = message_classes(_MESSAGES)


def message_class(name: str) -> Any:
    return _CLASSES[name]


def dimensions(shape: Any) -> tuple[int, ...]:
    return tuple(dimension.size for dimension in shape.dim)
