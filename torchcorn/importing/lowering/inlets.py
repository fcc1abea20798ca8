"""Where the image enters a graph, and in what shape."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from torchcorn.errors import InputError
from torchcorn.importing.lowering.flows import Flow, Held, Images, Made, Value, in_order
from torchcorn.importing.lowering.formula_layers import settle
from torchcorn.importing.lowering.layer_ops import CONVOLUTIONS, RESIZES
from torchcorn.importing.lowering.numpy_ops import operation
from torchcorn.importing.lowering.pipelines import delivered_shape, is_delivery
from torchcorn.importing.lowering.values import OPEN_BATCH, Numbers
from torchcorn.recipe.layer_rules import Misfit, Shape, pair, spell
from torchcorn.recipe.layers import KINDS, Filtered, Pool
from torchcorn.records.layouts.raw import square_shape
from torchcorn.tf_files.nodes import Node, Wire, reach

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
RESIZED = "resizes: torchcorn has its own way"
_DECODERS = ("DecodeJpeg", "DecodePng", "DecodeBmp", "DecodeGif", "DecodeImage")
_PARSERS = ("ParseExample", "ParseExampleV2", "ParseSingleExample")
_TRIAL_SIDE = 320  # Of the image that is followed until the graph shows its true size.
_LARGEST_SIDE = 1024
_MAX_VALUES = 2**26


class OpenShape(InputError):
    def __init__(self, hint: str = "") -> None:
        super().__init__(f"The graph does not say how large its images are. Give --shape HEIGHT WIDTH CHANNELS.{hint}")


class OtherShape(InputError):
    """The given shape is not the one that the graph states."""


class ShapeFound(Exception):
    """An operation has shown what the inlet left open, so the graph must be followed again."""

    def __init__(self, sizes: Shape, note: str = "") -> None:
        self.sizes, self.note = sizes, note  # There is a note where the graph takes other sizes too.


@dataclass(frozen=True)
class Inlet:
    wire: Wire
    image: tuple[int, int, int]
    tensor: Shape  # As TensorFlow has one image there, with a batch axis where it has one.
    images: Images
    channels_first: bool
    is_bytes: bool  # The graph says that it runs from 0 to 255.
    wanted: Shape | None  # What is known of the image's axes, while some are still open.

    def flow(self) -> Held:
        made = Made("input", (), self.image, self.wire.node, {"is_bytes": self.is_bytes, "inlet": self})
        view, first = None, self.channels_first and len(self.tensor) == 4
        if self.channels_first:
            pixels = np.arange(math.prod(self.image), dtype=np.int32).reshape(self.image)
            view = pixels.transpose(2, 0, 1).reshape(self.tensor)
        return Held(made=made, view=view, shape=self.tensor, images=self.images, channels_first=first)


def is_source(node: Node) -> bool:
    """Whether numbers first appear here, out of a file's bytes or a record."""
    if node.op in ("Slice", "StridedSlice"):  # The pixels of a row that also holds its label.
        return node.input(0).op == "DecodeRaw" and not node.attributes.get("shrink_axis_mask") and _runs_forward(node)
    if operation(node) == "Gather":  # tf.train.slice_input_producer, on an array in the graph.
        return is_delivery(node.input(1))
    return node.op in ("Fed", "DecodeRaw", *_PARSERS) or bool(_decoders(node))


def _runs_forward(node: Node) -> bool:
    strides = node.input(3).input(1) if node.input(3).op == "Fill" else node.input(3)
    return node.op == "Slice" or strides.op == "OnesLike" or bool(np.all(strides.attributes.get("value", 0) == 1))


def _decoders(node: Node) -> list[Node]:
    """tf.image.decode_image chooses among decoders by the file's first bytes."""

    def before(each: Node) -> list[Node]:
        count = {"Merge": None, "Squeeze": 1, "Reshape": 1, "Identity": 1}.get(each.op, 0)
        return [wire.node for wire in each.inputs[:count]]

    ends = [each for each in reach([node], before) if not before(each)] if node.op == "Merge" else [node]
    others = {each.op for each in ends} - {"DecodeRaw"}
    return ends if others and others <= {*_DECODERS} else []


def inlet_at(wire: Wire, given: Shape | None, shown: Shape | None) -> Inlet:
    """`given` is the user's shape. `shown` is what later operations have said of the image's axes."""
    sizes, batch = _stated(wire)
    name, is_flat = wire.node.name, len(sizes or shown or ()) == 1
    axes = shown or (sizes if len(sizes) in (2, 3) else (-1, -1, -1))
    if len(axes) == 1:
        sizes, axes = axes, given or square_shape(axes[0], "uint8") or ()
        if not axes:
            raise OpenShape
    axes = (*axes, 1)[:3]
    first = axes[0] in (1, 3) and axes[2] not in (1, 3, 4) and axes != given
    stated = (*axes[1:], axes[0]) if first else axes
    is_sought = shown is None and len(sizes) < 2  # A reshape may still show that channels come first.
    count = sizes[0] if is_flat else -1
    if given and count > 0 and count != math.prod(given):
        raise InputError(f"The shape is {spell(given)}, but the graph takes {count:,} values for each image.")
    fixed = stated if shown is None or (is_flat and given and math.prod(stated) != math.prod(given)) else ()
    if given and any(size not in (-1, theirs) for size, theirs in zip(fixed, given, strict=False)):
        takes = spell(stated).replace("-1", "any")
        raise OtherShape(f"The shape is {spell(given)}, but the graph takes images of {takes}.")
    trial = (1, count, 1) if count > 0 else (_TRIAL_SIDE, _TRIAL_SIDE, 3)
    height, width, channels = given or [size if size > 0 else other for size, other in zip(stated, trial, strict=True)]
    if not 0 < height * width * channels <= _MAX_VALUES:
        raise InputError(f"The graph's images are {height}x{width}x{channels}; the limit is {_MAX_VALUES:,} values.")
    own: Shape = (channels, height, width) if first else (height, width, channels)
    own = (math.prod(own),) if is_flat else own[:2] if len(sizes) == 2 else own
    return Inlet(
        wire=wire.node.attributes.get("stands_for", wire),
        image=(height, width, channels),
        tensor=(1, *own) if batch else own,
        images=Images(name, OPEN_BATCH, True) if batch == -1 else Images(name, batch or 1),
        channels_first=first,
        is_bytes=_is_bytes(wire.node),
        wanted=axes if is_sought or not (given or min(stated) > 0) else None,
    )


def _stated(wire: Wire) -> tuple[Shape, int]:
    """One image's sizes as far as the inlet states them, and the batch's: -1 if open, and 0 for no such axis."""
    node, shape = wire.node, delivered_shape(wire)
    if decoders := _decoders(node):
        channels = max(each.attributes.get("channels", 0) for each in decoders) or -1
        return (shape if shape and len(shape) == 3 else (-1, -1, channels)), 0
    if node.op in _PARSERS:
        sparse = node.attributes.get("num_sparse", node.attributes.get("Nsparse", 0))
        own = node.attributes["dense_shapes"][wire.port - 3 * sparse]
        return own, -(node.op == "ParseExample" or len(shape or ()) > len(own))
    if node.op in ("DecodeRaw", "Slice", "StridedSlice") and is_source(node):
        return (shape or (-1,))[-1:], -(len(shape or ()) > 1)
    if not shape:
        return (), 0 if node.attributes.get("is_single") else -1
    is_one_image = len(shape) == 1 or (len(shape) == 3 and shape[2] in (1, 3) and (shape[0] > 1 or shape[1] == -1))
    is_one_image = is_one_image or node.attributes.get("is_single") or (operation(node) == "Gather" and is_source(node))
    return (shape, 0) if is_one_image else (shape[1:], shape[0])


def _is_bytes(node: Node) -> bool:
    node = node.input(0) if node.op in ("Slice", "StridedSlice") and is_source(node) else node
    types = [each.attributes.get("dtype", each.attributes.get("out_type", "uint8")) for each in _decoders(node)]
    return {*(types or [node.attributes.get("out_type" if node.op == "DecodeRaw" else "dtype")])} == {"uint8"}


def look_for_shape(inlet: Inlet | None, wire: Wire, operands: Sequence[Value], has_given: bool) -> None:
    """While the image's size is open, the first operation that states it settles it."""
    flow, op = operands[0], operation(wire.node)
    if not isinstance(flow, Flow) or inlet is None or (wanted := inlet.wanted) is None:
        return
    other = operands[1] if len(operands) > 1 and isinstance(operands[1], Numbers) else None
    sizes = _sizes_shown(wire, flow, other, inlet)
    if flow.is_learned:
        is_stated = other is not None and all(leaf.node.op != "Shape" for leaf in other.leaves())
        if is_stated and len(sizes) == 1 and sizes[0] > 0 and not has_given:
            _find_side(settle(flow).made, sizes[0], wanted)
    elif len(sizes) == 1 and op == "MatMul":
        is_flat = len(inlet.tensor) < 3 or len(flow.shape) == len(inlet.tensor)
        shape = sizes if is_flat else square_shape(sizes[0], "uint8")
        raise ShapeFound(shape) if shape else OpenShape()
    elif len(sizes) in (2, 3):
        found = tuple(known if known > 0 else new for known, new in zip(wanted, (*sizes, 1), strict=False))
        note = f"how {wire.node} {RESIZED}, unless --shape or --data gives one size"
        if found != wanted:
            raise ShapeFound(found, note * (op in RESIZES and not has_given))


def _sizes_shown(wire: Wire, flow: Flow, other: Numbers | None, inlet: Inlet) -> Shape:
    """What an operation, its second input or its recorded output says of one image. -1 is a size that stays open."""
    node, op = wire.node, operation(wire.node)
    if other is None:
        recorded = () if op in ("Shape", "Size", "Rank") else delivered_shape(wire) or ()
        return recorded[len(recorded) == 4 or flow.count > 1 :] if len(recorded) >= 3 else ()
    if op == "Reshape":
        sizes = tuple(other.array.ravel().tolist())
        return sizes[len(sizes) == 4 or flow.count > 1 or (len(sizes) > 1 and sizes[0] == -1) :]
    if op in CONVOLUTIONS:
        is_first = inlet.channels_first or (node.attributes.get("data_format") == "NCHW" and flow.shape == inlet.tensor)
        return (other.shape[2], -1, -1) if is_first else (-1, -1, other.shape[2])
    if op == "MatMul":
        return (other.shape[bool(node.attributes.get("transpose_b"))],)
    return (*other.array.tolist(), -1) if op in RESIZES else ()


def _find_side(last: Made, count: int, wanted: Shape) -> None:
    """Seek the one square size that gives a dense layer its inputs with no row left over at any stride."""
    layers = [(made, KINDS[made.kind](**made.settings)) for made in in_order(last)[1:]]
    image, fitting, counts = in_order(last)[0], [], set()
    for side in range(1, _LARGEST_SIDE + 1):
        shapes: dict[Made, Shape] = {image: (side, side, image.shape[2])}
        is_even = True
        with suppress(Misfit):
            for made, layer in layers:
                given = shapes[made.inputs[0]]
                shapes[made] = layer.output([shapes[source] for source in made.inputs], 0)
                if isinstance(layer, Filtered | Pool):
                    spare = pair(layer.kernel)[0] * (layer.padding == "valid")
                    is_even = is_even and (given[0] - spare) % pair(layer.stride)[0] == 0
            counts.add(math.prod(shapes[last]))
            fitting += [(side, is_even)] * (math.prod(shapes[last]) == count)
    if len(counts) == 1:  # After a global pool, the size no longer shows.
        return
    sides = [side for side, is_even in fitting if is_even or len(fitting) == 1]
    if len(sides) != 1:
        raise OpenShape(f" Square images of {fitting[0][0]} to {fitting[-1][0]} pixels would fit." if fitting else "")
    note = f"the images' size: {sides[0]}x{sides[0]} is the square that fits the layers evenly; --shape gives another"
    raise ShapeFound(tuple(sides[0] if size < 0 else size for size in wanted), note)
