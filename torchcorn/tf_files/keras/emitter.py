"""What a layer's translation writes its operations with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchcorn.tf_files.graph_defs import check_node_count
from torchcorn.tf_files.keras.structure import KerasLayer
from torchcorn.tf_files.keras.weight_order import STATISTICS
from torchcorn.tf_files.nodes import Listing
from torchcorn.tf_files.tensors import Tensors

Sizes = tuple[int, ...] | None  # With -1 for a size that is open or was not worked out. None where the rank is not.


class Unsupported(ValueError):
    """Why a layer cannot be imported, in words that follow its name."""


@dataclass(frozen=True)
class Symbol:
    """A node's first output."""

    name: str
    shape: Sizes = None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)


def of_rank(rank: int | None) -> Sizes:
    return None if rank is None else (-1,) * rank


@dataclass
class Written:
    """All that a model's layers have written so far."""

    is_keras3: bool
    listings: list[Listing] = field(default_factory=list)
    tensors: Tensors = field(default_factory=dict)
    frozen: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    variables: dict[tuple[int, str], Symbol] = field(default_factory=dict)
    names: dict[str, int] = field(default_factory=dict)

    def add(self, listing: Listing, shape: Sizes) -> Symbol:
        check_node_count(len(self.listings) + 1)
        listing.name = self.unique(listing.name)
        self.listings.append(listing)
        return Symbol(listing.name, shape)

    def unique(self, wanted: str) -> str:
        name = wanted = wanted.replace(":", "_")
        while name in self.names:
            self.names[wanted] += 1
            name = f"{wanted}_{self.names[wanted]}"
        self.names[name] = 0
        return name


@dataclass(frozen=True)
class Emitter:
    """Writes the operations of one call of one layer."""

    written: Written
    layer: KerasLayer
    scope: str
    is_trainable: bool
    is_training: bool  # The call is fixed to training, even in prediction.

    def op(self, op: str, *inputs: Any, shape: Sizes = None, **attributes: Any) -> Symbol:
        """An operation on symbols and numbers. A setting is checked here, whatever the file gave."""
        sources = [(self.tensor(source).name, 0) for source in inputs]
        return self.written.add(Listing(f"{self.scope}/{op}", op, sources, attributes), shape)

    def each(self, op: str, *inputs: Any, **attributes: Any) -> Symbol:
        """An operation on each element, whose inputs broadcast."""
        symbols = [self.tensor(source) for source in inputs]
        shapes = [symbol.shape for symbol in symbols if symbol.shape is not None]
        widest = max(shapes, key=len) if len(shapes) == len(symbols) else None
        is_plain = sum(len(shape) > 1 for shape in shapes) <= 1
        return self.op(op, *symbols, shape=widest if is_plain or widest is None else of_rank(len(widest)), **attributes)

    def tensor(self, value: Any, dtype: type = np.float32) -> Symbol:
        if isinstance(value, Symbol):
            return value
        array = np.array(value)
        if array.dtype.kind not in ("iu" if dtype is np.int32 else "fiu"):
            raise Unsupported(f"has {value!r:.60} where numbers should be")
        return self.op("Const", shape=array.shape, value=array.astype(dtype), dtype=np.dtype(dtype).name)

    def integers(self, value: Any) -> Symbol:
        return self.tensor(value, np.int32)

    def array(self, role: str, shape: Sequence[int]) -> np.ndarray:
        """A weight's values, which must have this shape where it is not -1."""
        if (array := self.layer.weights.get(role)) is None:
            raise Unsupported("does not have the weights in the file that its settings call for")
        if array.ndim != len(shape) or any(size not in (-1, own) for size, own in zip(shape, array.shape, strict=True)):
            raise Unsupported(f"has a {role} of shape {array.shape}, which does not fit its settings")
        return array

    def weight(self, role: str, shape: Sequence[int], as_image_kernel: bool = False) -> Symbol:
        written, array, key = self.written, self.array(role, shape), (id(self.layer.weights), role)
        if key not in written.variables:
            array = array[None, None] if as_image_kernel else array
            setting = role.removesuffix("_kernel")
            training = {kind: self.layer.config.get(f"{setting}_{kind}") for kind in ("regularizer", "constraint")}
            attributes = {"shape": array.shape, "dtype": "float32"} | {k: v for k, v in training.items() if v}
            variable = written.add(Listing(f"{self.scope}/{role}", "VarHandleOp", (), attributes), array.shape)
            written.variables[key], written.tensors[variable.name] = variable, array
            if not self.is_trainable and role not in STATISTICS:
                written.frozen.add(variable.name)
        return written.variables[key]


def one_of(key: str, value: Any, *allowed: Any) -> Any:
    if value not in allowed:
        raise Unsupported(f"has {key}={value!r:.60}, which cannot be imported")
    return value


def two(key: str, value: Any, least: int = 1) -> tuple[int, int]:
    """A setting for height and width."""
    first, second = value if isinstance(value, list) and len(value) == 2 else (value, value)
    if not all(type(number) is int and least <= number < 2**31 for number in (first, second)):
        one_of(key, value)
    return first, second
