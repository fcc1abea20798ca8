"""Each kind of layer in TensorFlow's own operations: a function of its input, its settings and its variables.

It shares no code with torchcorn, and runs on TensorFlow 1.13 to 2.x. What TensorFlow computes only in float32 is
written out for float64, and the float32 graph then checks TensorFlow's own.
"""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

# A layer's settings and variables; `mask` and `training`; and `moves`, to which it adds its statistics' next values.
Settings = SimpleNamespace


def like(tensor: Any, value: Any) -> Any:
    """A constant of the tensor's type, since TensorFlow would round a Python number to float32."""
    return tf.constant(value, tensor.dtype.base_dtype)


def conv(x: Any, layer: Settings, groups: int = 0) -> Any:
    groups, kernel, dilation = groups or layer.groups, layer.weight, layer.dilation
    if max(dilation) > 1 and max(layer.stride) > 1:  # TensorFlow takes one or the other, so the kernel gets the gaps.
        for axis, gap in enumerate(dilation):
            gaps = np.eye((int(kernel.shape[axis]) - 1) * gap + 1)[::gap]
            kernel = tf.einsum("hwio,hk->kwio" if axis == 0 else "hwio,wk->hkio", kernel, like(x, gaps))
        dilation = [1, 1]
    # TensorFlow has no gradient for groups on a CPU.
    parts = zip(tf.split(x, groups, 3), tf.split(kernel, groups, 3))  # noqa: B905
    return _biased(
        tf.concat([tf.nn.convolution(*part, layer.padding, layer.stride, dilation) for part in parts], 3), layer
    )


def depthwise_conv(x: Any, layer: Settings) -> Any:
    if layer.stride[0] == layer.stride[1] and 1 in (layer.stride[0], max(layer.dilation)):
        strides = [1, *layer.stride, 1]
        return _biased(tf.nn.depthwise_conv2d(x, layer.weight, strides, layer.padding, layer.dilation), layer)
    layer.weight = tf.reshape(layer.weight, [*layer.kernel, 1, -1])
    return conv(x, layer, int(x.shape[3]))


def dense(x: Any, layer: Settings) -> Any:
    return _biased(tf.matmul(flatten(x, layer), layer.weight), layer)


def flatten(x: Any, layer: Settings) -> Any:
    return tf.reshape(x, [-1, x.shape[1:].num_elements()])


def batch_norm(x: Any, layer: Settings) -> Any:
    mean, variance, channels = layer.running_mean, layer.running_var, int(x.shape[-1])
    scale = layer.weight if layer.scale else tf.ones([channels], x.dtype)
    offset = layer.bias if layer.centre else tf.zeros([channels], x.dtype)
    if not layer.training:
        return tf.nn.batch_normalization(x, mean, variance, offset, scale, like(x, layer.epsilon))
    if x.dtype == tf.float32 and len(x.shape) == 4 and layer.variance == "unbiased" and layer.epsilon >= 1e-5:
        output, batch_mean, batch_variance = tf.nn.fused_batch_norm(x, scale, offset, epsilon=layer.epsilon)
    else:
        batch_mean, batch_variance = tf.nn.moments(x, list(range(len(x.shape) - 1)))
        output = tf.nn.batch_normalization(x, batch_mean, batch_variance, offset, scale, like(x, layer.epsilon))
        if layer.variance == "unbiased":
            count = tf.cast(tf.size(x) // channels, x.dtype)
            batch_variance *= count / (count - 1)
    rate = like(x, 1 - layer.decay)
    layer.moves += [
        (mean, mean - (mean - batch_mean) * rate),
        (variance, variance - (variance - batch_variance) * rate),
    ]
    return output


def layer_norm(x: Any, layer: Settings) -> Any:
    axes = {"channels": [len(x.shape) - 1], "pixels": [1, 2], "all": list(range(1, len(x.shape)))}[layer.over]
    mean, variance = tf.nn.moments(x, axes, keep_dims=True)
    return affine(tf.nn.batch_normalization(x, mean, variance, None, None, like(x, layer.epsilon)), layer)


def affine(x: Any, layer: Settings) -> Any:
    x = x * layer.weight if layer.scale else x
    return x + layer.bias if layer.centre else x


def lrn(x: Any, layer: Settings) -> Any:
    radius, channels = layer.radius, int(x.shape[3])
    if x.dtype == tf.float32:
        return tf.nn.lrn(x, radius, layer.bias, layer.alpha, layer.beta)
    squares = tf.pad(tf.square(x), [[0, 0], [0, 0], [0, 0], [radius, radius]])
    sums = tf.add_n([squares[..., start : start + channels] for start in range(2 * radius + 1)])
    return x / tf.pow(like(x, layer.bias) + like(x, layer.alpha) * sums, like(x, layer.beta))


def standardise(x: Any, layer: Settings | None = None) -> Any:
    if x.dtype == tf.float32:
        return tf.map_fn(tf.image.per_image_standardization, x)
    mean, variance = tf.nn.moments(x, [1, 2, 3], keep_dims=True)
    return (x - mean) / tf.maximum(tf.sqrt(variance), like(x, 1 / math.sqrt(x.shape[1:].num_elements())))


def dropout(x: Any, layer: Settings) -> Any:
    if not layer.training:
        return x
    dropped = x / like(x, layer.keep) * tf.cast(layer.mask, x.dtype)
    return tf.ensure_shape(dropped, x.shape)


def scale(x: Any, layer: Settings) -> Any:
    values = [layer.factor, layer.offset]
    factor, offset = [np.float32(each).tolist() for each in values] if any(map(np.ndim, values)) else values
    return x * like(x, factor) + like(x, offset)


def clip(x: Any, layer: Settings) -> Any:
    x = x if layer.low is None else tf.maximum(x, like(x, layer.low))
    return x if layer.high is None else tf.minimum(x, like(x, layer.high))


def gelu(x: Any, layer: Settings) -> Any:
    if layer.approximate:
        return x / 2 * (1 + tf.tanh(like(x, math.sqrt(2 / math.pi)) * (x + like(x, 0.044715) * x**3)))
    return x / 2 * (1 + tf.erf(x / like(x, math.sqrt(2))))


def pad(x: Any, layer: Settings) -> Any:
    return tf.pad(x, _margins(x, layer), layer.mode.upper(), constant_values=like(x, layer.value))


def crop(x: Any, layer: Settings) -> Any:
    return x[tuple(slice(before, -after or None) for before, after in _margins(x, layer))]


def resize(x: Any, layer: Settings) -> Any:
    def resized(images: Any, size: list[int]) -> Any:
        method = {"nearest": "nearest_neighbor"}.get(layer.method, layer.method)
        options = {"centres": {"half_pixel_centers": True}, "corners": {"align_corners": True}, "origin": {}}
        return getattr(tf.image, f"resize_{method}")(images, size, **options[layer.align])

    if x.dtype == tf.float32:
        return resized(x, layer.size)
    # Resizing is linear, so what it makes of an identity matrix is the matrix that does it.
    rows, columns = (
        tf.cast(resized(tf.eye(int(old))[None, :, None], [new, 1])[0, :, 0], x.dtype)
        for old, new in zip(x.shape[1:3], layer.size)  # noqa: B905
    )
    return tf.einsum("nywc,xw->nyxc", tf.einsum("nhwc,yh->nywc", x, rows), columns)


def _biased(x: Any, layer: Settings) -> Any:
    return x if layer.bias is False else tf.nn.bias_add(x, layer.bias)


def _margins(x: Any, layer: Settings) -> list[list[int]]:
    return [[0, 0], *[layer.rows, layer.columns, layer.channels][1 - len(x.shape) :]]


def _pool(operation: Any) -> Any:
    return lambda x, layer: operation(x, [1, *layer.kernel, 1], [1, *layer.stride, 1], layer.padding)


def _plain(operation: Any) -> Any:
    return lambda x, layer: operation(x)


def _join(operation: Any) -> Any:
    def joined(inputs: list[Any], layer: Settings) -> Any:
        rank = max(len(x.shape) for x in inputs)
        first, *others = [x[:, None, None] if len(x.shape) < rank else x for x in inputs]
        for other in others:
            first = operation(first, other)
        return first

    return joined


_WRITTEN_OUT = (conv, depthwise_conv, dense, flatten, batch_norm, layer_norm, affine, lrn, standardise, dropout, scale)
_IN_NN = ("relu", "relu6", "selu", "sigmoid", "tanh", "softplus", "softsign", "softmax", "log_softmax")

TWINS = {
    **{function.__name__: function for function in (*_WRITTEN_OUT, clip, gelu, pad, crop, resize)},
    **{name: _plain(getattr(tf.nn, name)) for name in _IN_NN},
    **{name: _plain(getattr(tf, name)) for name in ("atan", "erf", "sin", "cos", "exp", "log", "abs")},
    "silu": lambda x, layer: x * tf.sigmoid(x),
    "mish": lambda x, layer: x * tf.tanh(tf.nn.softplus(x)),
    "hard_sigmoid": lambda x, layer: tf.nn.relu6(x + 3) / 6,
    "hard_swish": lambda x, layer: x * tf.nn.relu6(x + 3) / 6,
    "leaky_relu": lambda x, layer: tf.where(x > 0, x, like(x, layer.alpha) * x),
    "prelu": lambda x, layer: tf.nn.relu(x) - layer.weight * tf.nn.relu(-x),
    "elu": lambda x, layer: tf.where(x > 0, x, like(x, layer.alpha) * tf.nn.elu(x)),
    "power": lambda x, layer: tf.pow(x, like(x, layer.exponent)),
    "l2_normalise": lambda x, layer: tf.nn.l2_normalize(x, -1, like(x, layer.epsilon)),
    "max_pool": _pool(tf.nn.max_pool),
    "average_pool": _pool(tf.nn.avg_pool),
    "global_pool": lambda x, layer: tf.reduce_mean(x, [1, 2]),
    "global_max_pool": lambda x, layer: tf.reduce_max(x, [1, 2]),
    "channel_pool": lambda x, layer: getattr(tf, f"reduce_{layer.reduce}")(x, -1, keepdims=True),
    "pick": lambda x, layer: tf.gather(x, layer.channels, axis=len(x.shape) - 1),
    "reshape": lambda x, layer: tf.reshape(x, [-1, *layer.to]),
    "transpose": lambda x, layer: tf.transpose(x, [0, *(axis + 1 for axis in layer.order)]),
    "sum": _join(tf.add),
    "product": _join(tf.multiply),
    "maximum": _join(tf.maximum),
    "concat": lambda inputs, layer: tf.concat(inputs, {"rows": 1, "columns": 2, "channels": -1}[layer.axis]),
}


def layer_outputs(
    layers: list[dict[str, Any]], images: Any, variables: dict[str, Any], masks: dict[str, Any] | None = None
) -> tuple[dict[str, Any], list[tuple[Any, Any]]]:
    """Each layer's output, and each moving statistic with its next value. Without `masks` it is for prediction."""
    outputs, moves = {"input": images}, []  # type: ignore[var-annotated]
    previous = "input"
    for settings in layers:
        name = settings["name"]
        layer = Settings(**settings, moves=moves, mask=(masks or {}).get(name))
        layer.training = masks is not None and not settings["frozen"]
        layer.padding = settings.get("padding", "").upper()
        for key, variable in variables.items():
            if key.startswith(f"{name}."):
                setattr(layer, key.partition(".")[2], variable)
        inputs = [outputs[source] for source in layer.inputs or [previous]]
        outputs[name], previous = TWINS[layer.type](inputs if len(inputs) > 1 else inputs[0], layer), name
    return outputs, moves
