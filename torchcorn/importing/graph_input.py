"""What a graph says of its images: their shape, and what happens to the pixels before the first layer."""

from dataclasses import dataclass

from torchcorn.importing.graph_layers import CannotCarry, FoundNetwork
from torchcorn.tf_files.graph import ADDS, DIVIDES, NOTHING, Node, constant, operands, scaled, tidy, upstream

_FEEDS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
_QUEUES = ("QueueDequeue", "IteratorGetNext")
_DECODERS = ("DecodeJpeg", "DecodePng", "DecodeBmp", "DecodeImage")
_NEUTRAL = ("Reshape", "Squeeze", "ExpandDims", "Cast", "StopGradient")
_SELECTIONS = ("Slice", "StridedSlice", "Transpose")
_UINT8 = 4
_MAX_OPERATIONS = 200


@dataclass(frozen=True)
class FoundInput:
    """The first layer gets `scale * fed + offset`, standardised or not."""

    shape: tuple[int, ...] | None = None  # Of one image; -1 for an open size.
    batch_size: int | None = None
    scale: float = 1.0
    offset: float = 0.0
    standardise: bool = False
    source: Node = NOTHING
    is_bytes: bool = False  # What is fed runs from 0 to 255.
    is_pipeline: bool = False  # The source is a step of an input pipeline whose earlier steps were not followed.

    def range_for(self, fed: tuple[float, float]) -> tuple[float, float]:
        low, high = (tidy(round(value * self.scale + self.offset, 6), 6) for value in fed)
        return low, high


def trace_input(network: FoundNetwork) -> FoundInput:
    node, port = network.layers[0].entry, 0
    if network.layers[0].node.input(0) is node:
        port = network.layers[0].node.ports[0]
    scale, offset, standardise, is_queued = 1.0, 0.0, False, False
    shapes: list[tuple[int, ...]] = []
    for _ in range(_MAX_OPERATIONS):
        if not is_queued and (shape := node.shape(port)):
            shapes.append(shape)
        if _is_bytes(node) or node.op in _FEEDS:
            break
        source, factor, shift = _affine(node)
        if source is not NOTHING:
            scale, offset = scale * factor, offset + scale * shift
        elif (source := _standardised(node)) is not NOTHING and (scale, offset, standardise) == (1, 0, False):
            standardise = True
        elif node.op in _NEUTRAL or (node.op == "Split" and constant(node.input(0)) == 0):
            source = node.input(node.op == "Split")
        elif node.op.startswith(_QUEUES):
            is_queued, source = True, _enqueued(node, port)
        elif is_queued:
            source = node.input(0) if node.op in _SELECTIONS else NOTHING
        else:
            raise CannotCarry(node, ", which changes the images before the first layer")
        if source is NOTHING:
            break
        node, port = source, node.ports[node.inputs.index(source)] if source in node.inputs else 0
    known = [shape for shape in shapes if min(shape[1:], default=-1) > 0]
    shape = next((shape for shape in known if len(shape) > 2), known[0] if known else None)
    return FoundInput(
        shape=shape[1:] if shape else None,
        batch_size=shape[0] if shape and shape[0] > 0 else None,
        scale=scale,
        offset=offset,
        standardise=standardise,
        source=node,
        is_bytes=_is_bytes(node),
        is_pipeline=is_queued and not _is_bytes(node),
    )


def _is_bytes(node: Node) -> bool:
    is_typed = node.op in _FEEDS or node.op == "DecodeRaw"
    stated = node.attribute("out_type" if node.op == "DecodeRaw" else "dtype").type
    return stated == _UINT8 if is_typed else node.op in _DECODERS and stated in (0, _UINT8)


def _affine(node: Node) -> tuple[Node, float, float]:
    """The input, factor and shift of a node that applies one constant."""
    if product := scaled(node):
        return *product, 0.0
    term, other = operands(node, (*ADDS, "Sub"), lambda source: constant(source) is not None)
    value = constant(term) or 0.0
    if node.op != "Sub":
        return other, 1.0, value
    return (other, 1.0, -value) if term is node.input(1) else (other, -1.0, value)


def _standardised(node: Node) -> Node:
    """The image in tf.image.per_image_standardization's (image - mean) / max(deviation, rsqrt(count))."""
    centred, floored = node.input(0), node.input(1)
    is_centred = centred.op == "Sub" and centred.input(1).op == "Mean" and centred.input(1).input(0) is centred.input(0)
    has_floor = floored.op == "Maximum" and "Rsqrt" in {earlier.op for earlier in upstream([floored.input(1)])}
    return centred.input(0) if node.op in DIVIDES and is_centred and has_floor else NOTHING


def _enqueued(dequeue: Node, port: int) -> Node:
    """What goes into the queue for this output. A tf.data iterator keeps that out of sight."""
    enqueues = (user for user in dequeue.input(0).users if user.op.startswith("QueueEnqueue"))
    return next(enqueues, NOTHING).input(1 + port)
