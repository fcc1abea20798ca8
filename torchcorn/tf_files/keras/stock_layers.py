"""Keras's layers, each as the TensorFlow operations that it runs in prediction.

A function's keywords are the settings that it understands. Any other setting stops the import at that layer.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from torchcorn.tf_files.keras import activation_ops
from torchcorn.tf_files.keras.emitter import Emitter, Symbol, Unsupported, of_rank, one_of, two
from torchcorn.tf_files.keras.operation_ops import concatenate, sliced

_IMAGE = of_rank(4)
_LAST, _FIRST = "channels_last", "channels_first"
_RESIZES = {"bilinear": "ResizeBilinear", "nearest": "ResizeNearestNeighbor", "bicubic": "ResizeBicubic"}
_EPSILON = 1e-7  # keras.backend.epsilon()

# In prediction these pass their input on.
TRAINING_ONLY = (
    *("GaussianNoise", "GaussianDropout", "AlphaDropout", "ActivityRegularization", "AugMix", "CutMix", "MixUp"),
    *("RandAugment", "RandomFlip", "RandomRotation", "RandomZoom", "RandomTranslation", "RandomContrast"),
    *("RandomBrightness", "RandomHeight", "RandomWidth", "RandomHue", "RandomSaturation", "RandomSharpness"),
    *("RandomShear", "RandomColorJitter", "RandomColorDegeneration", "RandomGrayscale", "RandomErasing"),
    *("RandomGaussianBlur", "RandomInvert", "RandomPerspective", "RandomPosterization", "RandomElasticTransform"),
)


def dense(emit: Emitter, x: Symbol, *, units: int, use_bias: bool = True) -> Symbol:
    if x.rank == 4:  # At each position of an image, it is a 1x1 convolution.
        kernel = emit.weight("kernel", (-1, units), as_image_kernel=True)
        y = emit.op("Conv2D", x, kernel, shape=_IMAGE, **_window(1, "valid", _LAST))
    else:
        y = emit.op("MatMul", x, emit.weight("kernel", (-1, units)), shape=of_rank(x.rank))
    return _biased(emit, y, use_bias, units, _LAST)


def convolution(
    emit: Emitter,
    x: Symbol,
    *,
    kernel_size: Any,
    filters: int = -1,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str = _LAST,
    dilation_rate: Any = 1,
    groups: int = 1,  # The kernel's shape says it again.
    depth_multiplier: int = 1,
    use_bias: bool = True,
) -> Symbol:
    size, window = two("kernel_size", kernel_size), _window(strides, padding, data_format)
    window["dilations"] = _by_axis(two("dilation_rate", dilation_rate), data_format, 1)
    if emit.layer.kind == "Conv2D":
        y = emit.op("Conv2D", x, emit.weight("kernel", (*size, -1, filters)), shape=_IMAGE, **window)
    else:
        kernel = emit.weight("depthwise_kernel", (*size, -1, depth_multiplier))
        y = emit.op("DepthwiseConv2dNative", x, kernel, shape=_IMAGE, **window)
    if emit.layer.kind == "SeparableConv2D":
        kernel = emit.weight("pointwise_kernel", (1, 1, -1, filters))
        y = emit.op("Conv2D", y, kernel, shape=_IMAGE, **_window(1, "valid", data_format))
    return _biased(emit, y, use_bias, -1, data_format)


def pool(
    op: str,
    emit: Emitter,
    x: Symbol,
    *,
    pool_size: Any,
    strides: Any = None,
    padding: str = "valid",
    data_format: str = _LAST,
) -> Symbol:
    size = _by_axis(two("pool_size", pool_size), data_format, 1)
    return emit.op(op, x, shape=_IMAGE, ksize=size, **_window(strides or pool_size, padding, data_format))


def global_pool(op: str, emit: Emitter, x: Symbol, *, data_format: str = _LAST, keepdims: bool = False) -> Symbol:
    axes = emit.integers([1, 2] if _layout(data_format) == "NHWC" else [2, 3])
    return emit.op(op, x, axes, shape=of_rank(4 if keepdims else 2), keep_dims=bool(keepdims))


def batch_norm(
    emit: Emitter,
    x: Symbol,
    *,
    axis: Any = -1,
    momentum: float = 0.99,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
) -> Symbol:
    axis = axis[0] if isinstance(axis, list) and len(axis) == 1 else axis
    is_last = one_of("axis", axis, -1, 1, (x.rank or 4) - 1) != 1 or x.rank == 2
    channels = emit.array("moving_mean", [-1]).shape
    gamma = emit.weight("gamma", channels) if scale else np.ones(channels)
    beta = emit.weight("beta", channels) if center else np.zeros(channels)
    statistics = [emit.weight(role, channels) for role in ("moving_mean", "moving_variance")]
    settings = {"epsilon": float(epsilon), "momentum": float(momentum), "data_format": "NHWC" if is_last else "NCHW"}
    # Only Keras 2's fused kernel, which takes images, follows the unbiased variance.
    settings["variance"] = "biased" if emit.written.is_keras3 or x.rank == 2 else "unbiased"
    is_training = emit.is_training and emit.is_trainable
    return emit.op("FusedBatchNormV3", x, gamma, beta, *statistics, shape=x.shape, is_training=is_training, **settings)


def layer_norm(
    emit: Emitter, x: Symbol, *, axis: Any = -1, epsilon: float = 1e-3, center: bool = True, scale: bool = True
) -> Symbol:
    last = (x.rank or 0) - 1
    one_of("axis", axis, -1, [-1], last, [last])
    mean = emit.op("Mean", x, emit.integers([-1]), keep_dims=True)
    variance = emit.op("Mean", emit.each("SquaredDifference", x, mean), emit.integers([-1]), keep_dims=True)
    gain = emit.each("Rsqrt", emit.each("AddV2", variance, epsilon))
    y = emit.op("Mul", emit.each("Sub", x, mean), gain, shape=x.shape)
    y = emit.each("Mul", y, emit.weight("gamma", [-1])) if scale else y
    return emit.each("AddV2", y, emit.weight("beta", [-1])) if center else y


def dropout(emit: Emitter, x: Symbol, *, rate: float, noise_shape: Any = None, data_format: str = _LAST) -> Symbol:
    if (settings := dropout_settings(emit.layer.kind, rate, noise_shape)) is None:
        return training_only(emit, x)
    return emit.each("Dropout", x, **settings)


def dropout_settings(kind: str, rate: Any, noise_shape: Any) -> dict[str, Any] | None:
    """The rate, and what is dropped as one: an element, a channel, or all of an image, as in EfficientNet."""
    shapes = {"None": "element", "[None, 1, 1, None]": "channel", "[None, 1, 1, 1]": "image"}
    per = "channel" if kind == "SpatialDropout2D" else shapes.get(str(noise_shape))
    return {"rate": float(rate), "per": per} if per and isinstance(rate, int | float) else None


def training_only(emit: Emitter, x: Symbol, **settings: Any) -> Symbol:
    return emit.each("TrainingOnly", x, layer=emit.layer.kind)


def flatten(emit: Emitter, x: Symbol, *, data_format: str = _LAST) -> Symbol:
    if _layout(data_format) == "NCHW" and x.rank != 2:
        x = permute(emit, x, dims=[*range(2, x.rank or 4), 1])
    return reshape(emit, x, target_shape=[-1])


def reshape(emit: Emitter, x: Symbol, *, target_shape: list[int]) -> Symbol:
    sizes = [sliced(emit, emit.op("Shape", x), 0), *map(emit.integers, target_shape)]
    return emit.op("Reshape", x, emit.op("Pack", *sizes, axis=0), shape=(-1, *target_shape))


def permute(emit: Emitter, x: Symbol, *, dims: list[int]) -> Symbol:
    return emit.op("Transpose", x, emit.integers([0, *dims]), shape=of_rank(len(dims) + 1))


def zero_padding(emit: Emitter, x: Symbol, *, padding: Any, data_format: str = _LAST) -> Symbol:
    return emit.op("Pad", x, emit.integers(_by_axis(_sides("padding", padding), data_format, (0, 0))), shape=_IMAGE)


def cropping(emit: Emitter, x: Symbol, *, cropping: Any, data_format: str = _LAST) -> Symbol:
    spans = [slice(before, -after or None) for before, after in _sides("cropping", cropping)]
    return sliced(emit, x, list(_by_axis(spans, data_format, slice(None))))


def merge(op: str, emit: Emitter, tensors: list[Symbol]) -> Symbol:
    ranks = [tensor.rank for tensor in tensors if tensor.rank is not None]
    if len(set(ranks)) > 1:  # Keras adds axes of size 1 after the batch's.
        for number, tensor in enumerate(tensors):
            for rank in range(tensor.rank or max(ranks), max(ranks)):
                tensors[number] = emit.op("ExpandDims", tensors[number], emit.integers(1), shape=of_rank(rank + 1))
    return reduce(partial(emit.each, op), tensors)


def average(emit: Emitter, tensors: list[Symbol]) -> Symbol:
    return emit.each("RealDiv", merge("AddV2", emit, tensors), len(tensors))


def rescaling(emit: Emitter, x: Symbol, *, scale: Any, offset: Any = 0) -> Symbol:
    if np.ndim(scale) and not (x.shape and x.shape[-1] == np.size(scale)) and x.shape and x.shape[-1] != -1:
        raise Unsupported("has a scale for each channel, of images whose channels do not come last")
    y = emit.each("Mul", x, scale)
    return emit.each("AddV2", y, offset) if np.any(offset) else y


def normalization(
    emit: Emitter, x: Symbol, *, axis: Any = -1, mean: Any = None, variance: Any = None, invert: bool = False
) -> Symbol:
    one_of("invert", invert, False)
    last = (x.rank or 4) - 1
    axis = one_of("axis", axis[0] if isinstance(axis, list) and len(axis) == 1 else axis, None, [], -1, last, 1)
    if mean is None:
        mean, variance = (emit.array(role, [] if axis in (None, []) else [-1]) for role in ("mean", "variance"))
    mean, variance = (np.array(value, np.float32).squeeze() for value in (mean, variance))
    deviation = np.maximum(np.sqrt(np.maximum(variance, 0)), _EPSILON)
    if axis == 1 and last > 1:
        mean, deviation = (value.reshape(-1, *[1] * (last - 1)) for value in (mean, deviation))
    return emit.each("RealDiv", emit.each("Sub", x, mean), deviation)


def resizing(
    emit: Emitter,
    x: Symbol,
    *,
    height: int,
    width: int,
    interpolation: str = "bilinear",
    crop_to_aspect_ratio: bool = False,
    fill_mode: Any = None,  # These two concern pad_to_aspect_ratio alone.
    fill_value: Any = None,
    data_format: str = _LAST,
) -> Symbol:
    one_of("data_format", data_format, _LAST, None)
    op, size = _RESIZES[one_of("interpolation", interpolation, *_RESIZES)], two("size", [height, width])
    if crop_to_aspect_ratio:
        own = _size_of(x)
        x = _middle(emit, x, min(own[0], own[1] * height // width), min(own[1], own[0] * width // height))
    shape = (-1, *size, x.shape[-1] if x.shape else -1)
    return emit.op(op, x, emit.integers(size), shape=shape, half_pixel_centers=True, align_corners=False)


def up_sampling(
    emit: Emitter, x: Symbol, *, size: Any, interpolation: str = "nearest", data_format: str = _LAST
) -> Symbol:
    one_of("data_format", data_format, _LAST, None)
    op = _RESIZES[one_of("interpolation", interpolation, *_RESIZES)]
    sizes = emit.op("Mul", sliced(emit, emit.op("Shape", x), slice(1, 3)), emit.integers(two("size", size)))
    return emit.op(op, x, sizes, shape=_IMAGE, half_pixel_centers=True, align_corners=False)


def center_crop(emit: Emitter, x: Symbol, *, height: int, width: int, data_format: str = _LAST) -> Symbol:
    one_of("data_format", data_format, _LAST, None)
    if any(wanted > own for wanted, own in zip(two("size", [height, width]), _size_of(x), strict=True)):
        raise Unsupported("crops to more than the size of its images")
    return _middle(emit, x, height, width)


def _middle(emit: Emitter, x: Symbol, height: int, width: int) -> Symbol:
    rows, columns = _size_of(x)
    top, left = (rows - height) // 2, (columns - width) // 2
    middle = sliced(emit, x, [slice(None), slice(top, top + height), slice(left, left + width), slice(None)])
    return Symbol(middle.name, (-1, height, width, (x.shape or (-1,))[-1]))


def _size_of(x: Symbol) -> tuple[int, ...]:
    if x.shape is None or len(x.shape) != 4 or min(x.shape[1:3]) < 1:
        raise Unsupported("crops images whose size the file does not state")
    return x.shape[1:3]


def _biased(emit: Emitter, x: Symbol, use_bias: bool, count: int, data_format: str) -> Symbol:
    if not use_bias:
        return x
    return emit.op("BiasAdd", x, emit.weight("bias", [count]), shape=x.shape, data_format=_layout(data_format))


def _window(strides: Any, padding: str, data_format: str) -> dict[str, Any]:
    return {
        "strides": _by_axis(two("strides", strides), data_format, 1),
        "padding": one_of("padding", padding, "same", "valid").upper(),
        "data_format": _layout(data_format),
    }


def _layout(data_format: str) -> str:
    return "NCHW" if one_of("data_format", data_format, _LAST, _FIRST, None) == _FIRST else "NHWC"


def _by_axis(spatial: Any, data_format: str, other: Any) -> tuple[Any, ...]:
    return (other, *spatial, other) if _layout(data_format) == "NHWC" else (other, other, *spatial)


def _sides(key: str, value: Any) -> list[tuple[int, int]]:
    return [two(key, side, least=0) for side in (value if isinstance(value, list) else [value, value])]


LAYERS: dict[str, Callable[..., Symbol]] = {
    "Dense": dense,
    **dict.fromkeys(("Conv2D", "DepthwiseConv2D", "SeparableConv2D"), convolution),
    "MaxPooling2D": partial(pool, "MaxPool"),
    "AveragePooling2D": partial(pool, "AvgPool"),
    "GlobalMaxPooling2D": partial(global_pool, "Max"),
    "GlobalAveragePooling2D": partial(global_pool, "Mean"),
    **dict.fromkeys(("BatchNormalization", "BatchNormalizationV1", "SyncBatchNormalization"), batch_norm),
    "LayerNormalization": layer_norm,
    **dict.fromkeys(("Dropout", "SpatialDropout2D"), dropout),
    **dict.fromkeys(TRAINING_ONLY, training_only),
    **dict.fromkeys(("Activation", "Identity"), lambda emit, x: x),
    "ReLU": activation_ops.relu,
    "LeakyReLU": activation_ops.leaky_relu,
    "PReLU": activation_ops.prelu,
    "ELU": activation_ops.elu,
    "Softmax": activation_ops.softmax,
    "Flatten": flatten,
    "Reshape": reshape,
    "Permute": permute,
    "ZeroPadding2D": zero_padding,
    "Cropping2D": cropping,
    "Add": partial(merge, "AddV2"),
    "Subtract": partial(merge, "Sub"),
    "Multiply": partial(merge, "Mul"),
    "Maximum": partial(merge, "Maximum"),
    "Minimum": partial(merge, "Minimum"),
    "Average": average,
    "Concatenate": lambda emit, tensors, *, axis=-1: concatenate(emit, tensors, axis),
    "Rescaling": rescaling,
    "Normalization": normalization,
    "Resizing": resizing,
    "UpSampling2D": up_sampling,
    "CenterCrop": center_crop,
}
