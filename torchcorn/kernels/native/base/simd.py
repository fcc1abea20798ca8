"""Pointers and vectors for numba, which has neither in a usable form. LLVM lowers the vectors to any CPU.

A kernel's `Floats` or `Bytes` argument is passed as a tensor and arrives as a pointer to its first element.
Vectors take `+ - * /` and comparisons, lane by lane. The `_some` forms touch only the first `count` floats, where a
`count` above LANES means all.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from torchcorn.kernels.native.base.target import BLOCKING

LANES, STRIP = BLOCKING

FLOAT_LANES = ir.VectorType(ir.FloatType(), LANES)
_INT = ir.IntType(32)
_INT_LANES = ir.VectorType(_INT, LANES)
_BYTE_LANES = ir.VectorType(ir.IntType(8), LANES)


class Pointer(types.CPointer):
    """A C pointer that also takes `pointer + elements`."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


class Lanes(types.Type):
    """One register's worth of floats, or of truth values."""

    def __init__(self, bits: int) -> None:
        self.bits = bits
        super().__init__(f"Lanes({LANES} x {bits})")


if TYPE_CHECKING:
    Floats = Any
    Bytes = Any
    Integers = Any
    Table = Any
    Vector = Any
    Mask = Any
else:
    Floats, Bytes = Pointer(types.float32), Pointer(types.uint8)
    Integers, Table = Pointer(types.int64), Pointer(Floats)
    Vector, Mask = Lanes(32), Lanes(1)

register_model(Pointer)(models.PointerModel)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, FLOAT_LANES if lanes.bits == 32 else ir.VectorType(ir.IntType(1), LANES))


# Emitters write LLVM instructions. The matrix kernel and the transforms are put together from them.


def emit_load(builder: ir.IRBuilder, pointer: ir.Value, lanes: ir.Type = FLOAT_LANES) -> ir.Value:
    return builder.load(builder.bitcast(pointer, lanes.as_pointer()), align=1)


def emit_store(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def _emit_masked_load(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value) -> ir.Value:
    """The other lanes are zero."""
    arguments = [pointer, _INT(4), _emit_first_lanes(builder, count), FLOAT_LANES(None)]
    return _emit_call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOAT_LANES, arguments)


def _emit_masked_store(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value, count: ir.Value) -> None:
    arguments = [vector, pointer, _INT(4), _emit_first_lanes(builder, count)]
    _emit_call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), arguments)


def _emit_first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", _INT_LANES([*range(LANES)]), emit_splat(builder, builder.trunc(count, _INT)))


def emit_load_some(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value) -> ir.Value:
    if BLOCKING.has_masks:
        return _emit_masked_load(builder, pointer, count)
    result = cgutils.alloca_once(builder, FLOAT_LANES)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(emit_load(builder, pointer), result)
        with part:
            builder.store(_emit_masked_load(builder, pointer, count), result)
    return builder.load(result)


def emit_store_some(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value, count: ir.Value) -> None:
    if BLOCKING.has_masks:
        _emit_masked_store(builder, pointer, vector, count)
        return
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            emit_store(builder, pointer, vector)
        with part:
            _emit_masked_store(builder, pointer, vector, count)


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Ask for a cache line. It is only a hint: the address need not be valid."""
    read, keep, data = _INT(0), _INT(3), _INT(1)
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, read, keep, data])


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, _INT(0))
    return builder.shuffle_vector(first, first, _INT_LANES(None))


def emit_multiply_add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
    return _emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOAT_LANES, [left, right, addend])


def emit_step(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value | int, stride: ir.Value | int = 1) -> ir.Value:
    """`pointer + count * stride`."""
    count, stride = (cgutils.intp_t(value) if isinstance(value, int) else value for value in (count, stride))
    return builder.gep(pointer, [builder.mul(count, stride)])


def emit_cases(builder: ir.IRBuilder, value: ir.Value, cases: Iterable[int], emit: Callable[[int], None]) -> None:
    """Write one version of some code for each value that an integer may have."""
    for case in cases:
        with builder.if_then(builder.icmp_signed("==", value, value.type(case))):
            emit(case)


def _emit_call(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make an emitter, a function of a builder and LLVM values, callable from compiled code."""

    def define(emit: Callable[..., Any]) -> Any:
        def name() -> None: ...

        name.__name__ = name.__qualname__ = emit.__name__
        _overload(name, emit, result, *parameters)
        return name

    return define


def _overload(function: Callable[..., Any], emit: Callable[..., Any], result: Any, *parameters: Any) -> None:
    class Typing(ConcreteTemplate):
        key = function
        cases = (result(*parameters),)

    @lower_builtin(function, *parameters)
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        # Our loops are short and already in vectors. Unrolling them would cost time, both to run and to compile.
        builder.function.attributes.add("optsize")
        value = emit(builder, *arguments)
        return context.get_dummy_value() if result is types.void else value

    infer_global(function, types.Function(Typing))


for _pointer in (Floats, Bytes):
    _overload(operator.add, emit_step, _pointer, _pointer, types.intp)
_overload(operator.add, ir.IRBuilder.fadd, Vector, Vector, Vector)
_overload(operator.sub, ir.IRBuilder.fsub, Vector, Vector, Vector)
_overload(operator.mul, ir.IRBuilder.fmul, Vector, Vector, Vector)
_overload(operator.truediv, ir.IRBuilder.fdiv, Vector, Vector, Vector)
_overload(operator.eq, lambda builder, left, right: builder.fcmp_ordered("==", left, right), Mask, Vector, Vector)
_overload(operator.lt, lambda builder, left, right: builder.fcmp_ordered("<", left, right), Mask, Vector, Vector)
_overload(operator.le, lambda builder, left, right: builder.fcmp_ordered("<=", left, right), Mask, Vector, Vector)

load = instruction(Vector, Floats)(emit_load)
store = instruction(types.void, Floats, Vector)(emit_store)
load_some = instruction(Vector, Floats, types.intp)(emit_load_some)
store_some = instruction(types.void, Floats, Vector, types.intp)(emit_store_some)
prefetch = instruction(types.void, Floats)(emit_prefetch)
splat = instruction(Vector, types.float32)(emit_splat)
multiply_add = instruction(Vector, Vector, Vector, Vector)(emit_multiply_add)
where = instruction(Vector, Mask, Vector, Vector)(ir.IRBuilder.select)


@instruction(Vector, Vector)
def sqrt(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return _emit_call(builder, f"llvm.sqrt.v{LANES}f32", FLOAT_LANES, [vector])


@instruction(Mask, Vector, Vector)
def beats(builder: ir.IRBuilder, candidate: ir.Value, best: ir.Value) -> ir.Value:
    """Torch's rule for a maximum: the first of equals stays, and NaN wins."""
    return builder.or_(builder.fcmp_ordered(">", candidate, best), builder.fcmp_unordered("uno", candidate, candidate))


@instruction(Vector, Bytes)
def load_bytes(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.sitofp(builder.zext(emit_load(builder, pointer, _BYTE_LANES), _INT_LANES), FLOAT_LANES)


@instruction(types.void, Bytes, Vector)
def store_bytes(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    emit_store(builder, pointer, builder.trunc(builder.fptosi(vector, _INT_LANES), _BYTE_LANES))


@instruction(types.boolean, Floats)
def is_given(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """Whether a tensor was passed, and not None."""
    return cgutils.is_not_null(builder, pointer)


are_given = instruction(types.boolean, Bytes)(cgutils.is_not_null)


@instruction(Table)
def new_table(builder: ir.IRBuilder) -> ir.Value:
    """Room on the stack for the addresses of a patch's pixels."""
    return cgutils.alloca_once(builder, ir.FloatType().as_pointer(), size=64)


@instruction(types.boolean, Vector)
def is_zero(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Whether every lane is."""
    others = builder.bitcast(builder.fcmp_unordered("!=", vector, FLOAT_LANES(None)), ir.IntType(LANES))
    return builder.icmp_unsigned("==", others, others.type(0))


@instruction(Vector, Vector)
def magnitude(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return _emit_call(builder, f"llvm.fabs.v{LANES}f32", FLOAT_LANES, [vector])


@instruction(Vector, Vector, Vector)
def at_least(builder: ir.IRBuilder, vector: ir.Value, bound: ir.Value) -> ir.Value:
    """NaN in `vector` stays."""
    return builder.select(builder.fcmp_ordered(">", bound, vector), bound, vector)


@instruction(Vector, Vector, Vector)
def at_most(builder: ir.IRBuilder, vector: ir.Value, bound: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", bound, vector), bound, vector)


@instruction(Vector, Vector)
def exp(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """2 ** n * exp(r), where r = x - n log 2 is small enough for a short series. For x from -87 to 89."""
    # Adding 1.5 * 2 ** 23 rounds to a whole number, and leaves it in the low bits, here with the exponent's bias.
    rounder = FLOAT_LANES(1.5 * 2**23 + 127)
    shifted = emit_multiply_add(builder, vector, FLOAT_LANES(1 / math.log(2)), rounder)
    whole = builder.fsub(shifted, rounder)
    for digits in (355 / 512, math.log(2) - 355 / 512):  # The first product is exact.
        vector = emit_multiply_add(builder, whole, FLOAT_LANES(-digits), vector)
    series = FLOAT_LANES(1 / math.factorial(6))
    for power in range(5, -1, -1):
        series = emit_multiply_add(builder, series, vector, FLOAT_LANES(1 / math.factorial(power)))
    exponent = builder.shl(builder.bitcast(shifted, _INT_LANES), _INT_LANES(23))
    return builder.fmul(series, builder.bitcast(exponent, FLOAT_LANES))
