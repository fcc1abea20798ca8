"""Keras's activations, each as TensorFlow operations."""

import math
from typing import Any

from torchcorn.tf_files.keras.emitter import Emitter, Symbol, Unsupported, one_of

_SINGLE = {
    **{op.lower(): op for op in ("Relu", "Relu6", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus", "Softsign")},
    **dict.fromkeys(("softmax", "softmax_v2"), "Softmax"),
    **dict.fromkeys(("log_softmax", "log_softmax_v2"), "LogSoftmax"),
    "exponential": "Exp",
}


def activate(emit: Emitter, x: Symbol, name: Any) -> Symbol:
    if name in (None, "linear"):
        return x
    if isinstance(name, str) and name in _SINGLE:
        return emit.each(_SINGLE[name], x)
    match name:
        case "swish" | "silu":
            return emit.each("Mul", x, emit.each("Sigmoid", x))
        case "leaky_relu":
            return leaky_relu(emit, x, negative_slope=0.2)
        case "gelu":
            return gelu(emit, x, approximate=False)
        case "mish":
            return emit.each("Mul", x, emit.each("Tanh", emit.each("Softplus", x)))
        case "hard_swish" | "hard_silu":
            return emit.each("Mul", x, _sixths(emit, x))
        case "hard_sigmoid" if emit.written.is_keras3:
            return _sixths(emit, x)
        case "hard_sigmoid":
            return clip(emit, emit.each("AddV2", emit.each("Mul", x, 0.2), 0.5), 0, 1)
    raise Unsupported(f"has the activation {name!r:.60}, which is not one of Keras's that can be imported")


def relu(emit: Emitter, x: Symbol, *, max_value: Any = None, negative_slope: Any = 0, threshold: Any = 0) -> Symbol:
    one_of("threshold", threshold, 0)
    if negative_slope:
        one_of("max_value", max_value, None)
        return leaky_relu(emit, x, negative_slope=negative_slope)
    if max_value in (None, 6):
        return emit.each("Relu6" if max_value else "Relu", x)
    return emit.each("Minimum", emit.each("Relu", x), max_value)


def leaky_relu(emit: Emitter, x: Symbol, *, alpha: Any = 0.3, negative_slope: Any = None) -> Symbol:
    return emit.each("LeakyRelu", x, alpha=float(f"{alpha if negative_slope is None else negative_slope:.7g}"))


def prelu(emit: Emitter, x: Symbol, *, shared_axes: Any = None) -> Symbol:
    slopes = emit.weight("alpha", [-1] * ((x.rank or 4) - 1))  # Its shape says which axes share one.
    return emit.each("Sub", emit.each("Relu", x), emit.each("Mul", slopes, emit.each("Relu", emit.each("Neg", x))))


def elu(emit: Emitter, x: Symbol, *, alpha: Any = 1) -> Symbol:
    if alpha == 1:
        return emit.each("Elu", x)
    negative = emit.each("Mul", emit.each("Elu", emit.each("Minimum", x, 0)), alpha)
    return emit.each("AddV2", emit.each("Relu", x), negative)


def gelu(emit: Emitter, x: Symbol, *, approximate: Any) -> Symbol:
    if approximate:
        cubic = emit.each("AddV2", x, emit.each("Mul", 0.044715, emit.each("Pow", x, 3)))
        error = emit.each("Tanh", emit.each("Mul", math.sqrt(2 / math.pi), cubic))
    else:
        error = emit.each("Erf", emit.each("RealDiv", x, math.sqrt(2)))
    return emit.each("Mul", emit.each("Mul", 0.5, x), emit.each("AddV2", 1, error))


def softmax(emit: Emitter, x: Symbol, *, axis: Any = -1) -> Symbol:
    one_of("axis", axis, -1, [-1], None, (x.rank or 0) - 1)
    return emit.each("Softmax", x)


def clip(emit: Emitter, x: Symbol, low: Any, high: Any) -> Symbol:
    return emit.each("Maximum", emit.each("Minimum", x, high), low)


def _sixths(emit: Emitter, x: Symbol) -> Symbol:
    return emit.each("RealDiv", emit.each("Relu6", emit.each("AddV2", x, 3)), 6)
