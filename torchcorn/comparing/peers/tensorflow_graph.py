"""A recipe as a TensorFlow 1 graph. It shares no code with torchcorn, and runs on TensorFlow 1.13 to 2.x.

In float32 every part is TensorFlow's own. In float64, LRN, brightness, contrast, standardisation and the average's
decay are written out, because TensorFlow computes those in float32 only; the float32 graph then checks its own.
Constants are made as tensors of the graph's type, since TensorFlow would round Python numbers to float32.
"""

from __future__ import annotations

import math
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.training import moving_averages

Spec = dict  # The recipe's sections with every key filled in, and the facts of the data.


def training_input(spec: Spec, pixels: Any, choices: dict[str, Any], dtype: Any) -> Any:
    """`choices` holds what torchcorn's random draws decided for each image."""
    images = tf.cast(pixels, dtype)
    if choices:
        images = tf.map_fn(lambda each: _distort(spec, *each), (images, choices), dtype=dtype)
    return _normalise(spec, images)


def test_input(spec: Spec, pixels: Any, dtype: Any) -> Any:
    return _normalise(spec, tf.image.resize_image_with_crop_or_pad(tf.cast(pixels, dtype), *spec["crop"]))


def _distort(spec: Spec, image: Any, choice: dict[str, Any]) -> Any:
    settings, (height, width), is_exact = spec["augment"], spec["crop"], image.dtype == tf.float64
    for axis in (0, 1):
        size = spec["shape"][axis]
        for done in range(0, settings["shift"], size):  # One mirroring reaches only as far as the image does.
            margin = min(size, settings["shift"] - done)
            image = tf.pad(image, [[margin] * 2 if each == axis else [0, 0] for each in range(3)], "SYMMETRIC")
    top, left = tf.cast(choice["top"], tf.int32), tf.cast(choice["left"], tf.int32)
    image = tf.image.crop_to_bounding_box(image, top, left, height, width)
    changes = {"flip_left_right": tf.image.flip_left_right, "flip_up_down": tf.image.flip_up_down}
    if height == width:
        changes["transpose"] = tf.image.transpose_image
    for name, change in changes.items():
        if settings[name]:
            image = _when(choice[name] > 0, change, image)
    if settings["brightness"]:
        delta = choice["brightness"]
        image = image + delta if is_exact else tf.image.adjust_brightness(image, delta)
    if settings["contrast"]:
        mean, factor = tf.reduce_mean(image, [0, 1], keepdims=True), choice["contrast"]
        image = (image - mean) * factor + mean if is_exact else tf.image.adjust_contrast(image, factor)
    return tf.reshape(image, [height, width, spec["shape"][2]])


def _when(condition: Any, change: Any, image: Any) -> Any:
    return tf.cond(condition, lambda: change(image), lambda: image)


def _normalise(spec: Spec, images: Any) -> Any:
    low, high = spec["input"]["range"]
    images = images * _like(images, (high - low) / 255) + _like(images, low)
    if not spec["input"]["standardise"]:
        return images
    if images.dtype == tf.float32:
        return tf.map_fn(tf.image.per_image_standardization, images)
    mean, variance = tf.nn.moments(images, [1, 2, 3], keep_dims=True)
    floor = _like(images, 1 / math.sqrt(images.shape[1:].num_elements()))
    return (images - mean) / tf.maximum(tf.sqrt(variance), floor)


def layer_outputs(spec: Spec, x: Any, variables: dict[str, Any], masks: dict[str, Any]) -> dict[str, Any]:
    """Each layer's output, in order. Dropout applies only where there is a mask."""
    outputs = {}
    for layer in spec["layers"]:
        kind, name = layer["type"], layer["name"]
        if kind == "conv":
            x = tf.nn.conv2d(x, variables[f"{name}.weight"], [1, *layer["stride"], 1], layer["padding"].upper())
        elif kind == "dense":
            x = tf.matmul(tf.reshape(x, [-1, x.shape[1:].num_elements()]), variables[f"{name}.weight"])
        elif kind == "relu":
            x = tf.nn.relu(x)
        elif kind in ("max_pool", "average_pool"):
            pool = tf.nn.max_pool if kind == "max_pool" else tf.nn.avg_pool
            x = pool(x, [1, *layer["kernel"], 1], [1, *layer["stride"], 1], layer["padding"].upper())
        elif kind == "global_pool":
            x = tf.reduce_mean(x, [1, 2])
        elif kind == "lrn":
            x = _lrn(x, layer)
        elif name in masks:
            x = x / _like(x, layer["keep"]) * tf.cast(tf.ensure_shape(masks[name], x.shape), x.dtype)
        if f"{name}.bias" in variables:
            x = tf.nn.bias_add(x, variables[f"{name}.bias"])
        outputs[name] = x
    return outputs


def _lrn(x: Any, layer: dict[str, Any]) -> Any:
    radius, channels = layer["radius"], int(x.shape[3])
    if x.dtype == tf.float32:
        return tf.nn.lrn(x, radius, layer["bias"], layer["alpha"], layer["beta"])
    squares = tf.pad(tf.square(x), [[0, 0], [0, 0], [0, 0], [radius, radius]])
    sums = tf.add_n([squares[..., start : start + channels] for start in range(2 * radius + 1)])
    return x / tf.pow(_like(x, layer["bias"]) + _like(x, layer["alpha"]) * sums, _like(x, layer["beta"]))


def total_loss(spec: Spec, outputs: Any, targets: Any, variables: dict[str, Any]) -> Any:
    settings = spec["loss"]
    if spec["task"] == "regression":
        wanted = (tf.cast(targets, outputs.dtype) - _like(outputs, spec["mean"])) / _like(outputs, spec["std"])
        losses = (tf.square if settings["error"] == "squared" else tf.abs)(outputs[:, 0] - wanted)
    else:
        losses = _cross_entropies(spec, outputs, tf.cast(targets, tf.int64))
    terms = [(tf.reduce_mean if settings["reduction"] == "mean" else tf.reduce_sum)(losses)]
    for layer in spec["layers"]:
        if layer.get("l2"):
            terms.append(_like(outputs, layer["l2"]) * tf.nn.l2_loss(variables[layer["name"] + ".weight"]))
    return tf.add_n(terms)


def _cross_entropies(spec: Spec, logits: Any, labels: Any) -> Any:
    smoothing, weights, counts = spec["loss"]["label_smoothing"], spec["loss"]["class_weights"], spec["class_counts"]
    if smoothing:
        share = smoothing / len(counts)
        soft = tf.one_hot(labels, len(counts), _like(logits, 1 - smoothing + share), _like(logits, share))
        losses = tf.nn.softmax_cross_entropy_with_logits_v2(labels=soft, logits=logits)
    else:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    if weights == "balanced":
        present = [count for count in counts if count]
        weights = [sum(present) / len(present) / count if count else 0.0 for count in counts]
    return losses if weights is None else losses * tf.gather(_like(logits, weights), labels)


def make_optimizer(spec: Spec, step: Any, dtype: Any) -> Any:
    settings, schedule = spec["optimizer"], spec["schedule"]

    def number(value: float) -> Any:
        return tf.constant(value, dtype)

    rate = tf.train.exponential_decay(
        number(settings["learning_rate"]), step, number(schedule["decay_every"]), number(schedule["decay"]), True
    )
    rate, done, warmup = rate() if callable(rate) else rate, tf.cast(step, dtype), schedule["warmup_steps"]
    if warmup:
        rate *= tf.minimum((done + 1) / warmup, 1)
    if schedule["cosine_to"] is not None:
        elapsed = tf.clip_by_value((done - warmup) / max(1, schedule["steps"] - warmup), number(0), number(1))
        floor = number(schedule["cosine_to"])
        rate *= floor + (1 - floor) * (1 + tf.cos(number(math.pi) * elapsed)) / 2
    if settings["type"] == "adam":
        return tf.train.AdamOptimizer(rate, *(number(settings[name]) for name in ("beta1", "beta2", "epsilon")))
    if settings["momentum"]:
        return tf.train.MomentumOptimizer(rate, number(settings["momentum"]), use_nesterov=settings["nesterov"])
    return tf.train.GradientDescentOptimizer(rate)


def make_averages(spec: Spec, variables: dict[str, Any], step: Any, dtype: Any) -> tuple[dict[str, Any], Any]:
    """The averaged variables, and the operation that updates them."""
    settings = spec["average"]
    if not settings["decay"]:
        return {}, None
    if dtype == tf.float32:
        average = tf.train.ExponentialMovingAverage(settings["decay"], step if settings["warm_up"] else None)
        update = average.apply(list(variables.values()))
        return {key: average.average(variable) for key, variable in variables.items()}, update
    decay, done = tf.constant(settings["decay"], dtype), tf.cast(step, dtype)
    if settings["warm_up"]:
        decay = tf.minimum(decay, (1 + done) / (10 + done))
    shadows = {key: tf.Variable(variable.initial_value, trainable=False) for key, variable in variables.items()}
    updates = [moving_averages.assign_moving_average(shadows[key], variables[key], decay, False) for key in shadows]
    return shadows, tf.group(*updates)


def _like(tensor: Any, value: Any) -> Any:
    return tf.constant(value, tensor.dtype)
