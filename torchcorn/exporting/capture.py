"""Any module as a flat graph of torch's own operators, with what is constant computed and batch norm folded in."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind, OutputKind
from torch.overrides import TorchFunctionMode

from torchcorn.kernels.lrn import stock_lrn

aten = torch.ops.aten

CONVOLUTIONS = (aten.conv2d.default, aten.conv2d.padding)
ON_NUMBERS = (operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv, operator.truediv)
# Where nothing is changed in place and nothing reads strides, a copy is the thing itself.
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default, aten.contiguous.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default)


def capture(module: nn.Module, example: Tensor) -> fx.GraphModule | None:
    """The module's graph, for batches of any size on any device. None where it branches, or reads memory layouts."""
    sizes = ({0: torch.export.Dim("batch", min=1)},)
    try:
        with _KeepLrnWhole():
            program = torch.export.export(module, (example,), dynamic_shapes=sizes)
    except Exception:  # The strict way is slower, and reads what this one cannot, such as `len(images)`.
        program = torch.export.export(module, (example,), dynamic_shapes=sizes, strict=True)
    program = program.run_decompositions({})  # With no table, this only removes the changes in place.
    if not all(_is_plain(node.target) for node in program.graph.nodes if node.op == "call_function"):
        return None
    graph = _computed(program)
    for node in graph.nodes:
        _fold(node)
    return as_module(graph)


def as_module(graph: fx.Graph) -> fx.GraphModule:
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)
    root = nn.Module()
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            node.target = node.name
            (root.register_buffer if node.op == "get_attr" else root.add_module)(node.name, node.meta["held"])
    return fx.GraphModule(root, graph, "Graph")


def add_constant(before: fx.Node, tensor: Tensor) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.create_node("get_attr", "constant")
    node.meta["held"] = tensor
    return node


def constant(argument: Any) -> Tensor | None:
    return argument.meta["held"] if isinstance(argument, fx.Node) and argument.op == "get_attr" else None


def arguments(node: fx.Node) -> tuple[Any, ...]:
    """Their types follow from the operator."""
    return node.args


def device_of(images: Tensor) -> torch.device:
    return images.device


@torch.library.custom_op("torchcorn::whole_lrn", mutates_args=())
def _whole_lrn(images: Tensor, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    return stock_lrn(images, radius, bias, alpha, beta)


_whole_lrn.register_fake(lambda images, *settings: torch.empty_like(images))


class _KeepLrnWhole(TorchFunctionMode):
    """The kernels know local response normalisation as one call, and would not know its parts."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_whole_lrn if func is stock_lrn else func)(*args, **kwargs or {})


def _is_plain(target: Any) -> bool:
    is_operator = getattr(target, "namespace", None) in ("aten", "torchcorn")
    return target in ON_NUMBERS or (is_operator and "as_strided" not in target.__name__)


def _computed(program: "torch.export.ExportedProgram") -> fx.Graph:
    """A copy of the program's graph, in which all that does not depend on the images is a constant."""
    graph, tensors = fx.Graph(), {**program.state_dict, **program.constants}
    images, output = graph.placeholder("images"), graph.output(None)
    values: dict[fx.Node, Any] = {}  # A node of the new graph, or a constant.
    for node, given in zip(program.graph.nodes, program.graph_signature.input_specs, strict=False):
        values[node] = images if given.kind == InputKind.USER_INPUT else tensors[given.target].detach()
        images.meta |= {"val": node.meta["val"]} if given.kind == InputKind.USER_INPUT else {}

    def in_graph(value: Any) -> Any:
        if isinstance(value, torch.device):
            return graph.call_function(device_of, (images,))
        return add_constant(output, value.contiguous()) if isinstance(value, Tensor) else value

    for node in program.graph.nodes:
        if node.op != "call_function" or not node.users:  # Assertions have none.
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.get)
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if not is_random and not any(isinstance(values[source], fx.Node) for source in node.all_input_nodes):
            values[node] = node.target(*args, **kwargs)
        elif node.target in _COPIES or (node.target is operator.getitem and _is_batch_norm(args[0])):
            values[node] = args[0]
        else:
            with graph.inserting_before(output):
                args, kwargs = fx.node.map_aggregate((args, kwargs), in_graph)
                values[node] = graph.call_function(*_respelled(node.target, args, kwargs))
            values[node].meta["val"] = node.meta["val"][0] if _is_batch_norm(values[node]) else node.meta["val"]
    kinds = [given.kind for given in program.graph_signature.output_specs]
    output.args = (values[program.graph.output_node().args[0][kinds.index(OutputKind.USER_OUTPUT)]],)
    return graph


def _respelled(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    if target is aten._native_batch_norm_legit_no_training.default:
        return aten.batch_norm.default, (*args[:5], False, *args[5:], True), {}
    if target is torch.ops.torchcorn.whole_lrn.default:
        target = stock_lrn
    elif target in _VIEWS:
        target, (first, *rest) = aten.reshape.default, args[1] or [None]
        if isinstance(first, fx.Node) and all(isinstance(size, int) and size > 0 for size in rest):
            args = (args[0], [-1, *rest])  # OpenCV 4 cannot read the size of a batch.
    elif target in (*CONVOLUTIONS, aten.linear.default, aten.max_pool2d.default):  # Rewrites read their arguments.
        omitted = target._schema.arguments[len(args) :]
        args, kwargs = (*args, *(kwargs.get(argument.name, argument.default_value) for argument in omitted)), {}
    return target, tuple(args), dict(kwargs)


def _is_batch_norm(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.target is aten.batch_norm.default


def _fold(node: fx.Node) -> None:
    """Where `node` only scales and shifts the channels of a convolution or dense layer, let that layer do it."""
    layer = node.args[0] if node.args else None
    if not isinstance(layer, fx.Node) or len(layer.users) > 1:
        return
    if layer.target not in CONVOLUTIONS and (layer.target is not aten.linear.default or layer.meta["val"].ndim != 2):
        return
    weight, bias = map(constant, layer.args[1:3])
    if weight is None or (bias is None and layer.args[2] is not None) or not (found := _scale_and_shift(node, weight)):
        return
    scale, shift = found
    scaled = weight * scale.view(-1, *[1] * (weight.ndim - 1))
    shifted = shift if bias is None else bias * scale + shift
    for index, tensor in enumerate((scaled, shifted), 1):
        layer.update_arg(index, add_constant(layer, tensor.to(weight.dtype)))
    node.replace_all_uses_with(layer)
    node.graph.erase_node(node)


def _scale_and_shift(node: fx.Node, weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """What `node` does to each channel, in float64."""
    ones = torch.ones(len(weight), dtype=torch.float64)
    if any(constant(other) is None for other in node.all_input_nodes[1:]):
        return None
    given = [constant(argument) for argument in node.args[1:]]
    if _is_batch_norm(node):
        scale, shift, mean, variance = (
            fill * ones if part is None else part * ones for part, fill in zip(given, (1, 0, 0, 1), strict=False)
        )
        scale = scale * (variance + arguments(node)[7]).rsqrt()
        return scale, shift - mean * scale
    if node.target not in (aten.mul.Tensor, aten.add.Tensor) or node.kwargs or given[0] is None:
        return None
    by_channel = (1, len(weight), 1, 1)[: weight.ndim]
    if given[0].shape not in (by_channel, by_channel[1:]) or given[0].dtype != weight.dtype:
        return None
    numbers = given[0].flatten().double()
    return (numbers, 0 * ones) if node.target is aten.mul.Tensor else (ones, numbers)
