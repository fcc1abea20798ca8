"""A recipe's input, loss and updates in TensorFlow 1. It shares no code with torchcorn, and runs on 1.13 to 2.x.

In float32 every part is TensorFlow's own. In float64, brightness, contrast and the average's decay
are written out, because TensorFlow computes those in float32 only; the float32 graph then checks its own.
Constants are made as tensors of the graph's type, since TensorFlow would round Python numbers to float32.
"""

from __future__ import annotations

import math
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.training import moving_averages
from tensorflow_layers import like, standardise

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
    spare = math.ceil(settings["zoom"] * max(height, width) / 2)
    reach = settings["shift"] + spare
    for axis in (0, 1):
        size = spec["shape"][axis]
        for done in range(0, reach, size):  # One mirroring reaches only as far as the image does.
            margin = min(size, reach - done)
            image = tf.pad(image, [[margin] * 2 if each == axis else [0, 0] for each in range(3)], "SYMMETRIC")
    top, left = tf.cast(choice["top"], tf.int32), tf.cast(choice["left"], tf.int32)
    image = tf.image.crop_to_bounding_box(image, top, left, height + 2 * spare, width + 2 * spare)
    if spare:
        for axis, lines in enumerate((choice["rows"], choice["columns"])):
            image = tf.gather(image, tf.cast(lines, tf.int32) + spare, axis=axis)
    changes = {"flip_left_right": tf.image.flip_left_right, "flip_up_down": tf.image.flip_up_down}
    if height == width:
        changes["transpose"] = tf.image.transpose_image
    for name, change in changes.items():
        if settings[name]:
            image = _when(choice[name] > 0, change, image)
    if settings["gain"] or settings["channel_gain"]:
        image = tf.minimum(image * choice["gain"] * choice["channel_gain"], 255)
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
    images = images * like(images, (high - low) / 255) + like(images, low)
    return standardise(images) if spec["input"]["standardise"] else images


def data_loss(spec: Spec, outputs: Any, targets: Any) -> Any:
    settings = spec["loss"]
    if spec["task"] == "regression":
        wanted = (tf.cast(targets, outputs.dtype) - like(outputs, spec["mean"])) / like(outputs, spec["std"])
        losses = (tf.square if settings["error"] == "squared" else tf.abs)(outputs[:, 0] - wanted)
    else:
        losses = _cross_entropies(spec, outputs, tf.cast(targets, tf.int64))
    return (tf.reduce_mean if settings["reduction"] == "mean" else tf.reduce_sum)(losses)


def penalties(spec: Spec, variables: dict[str, Any], trained: list[Any]) -> list[Any]:
    rates = [(variables[layer["name"] + ".weight"], layer["l2"]) for layer in spec["layers"] if layer.get("l2")]
    if spec["optimizer"]["weight_decay"] and spec["optimizer"]["type"] != "adamw":
        rates += [(variable, spec["optimizer"]["weight_decay"]) for variable in trained]
    return [like(variable, rate) * tf.nn.l2_loss(variable) for variable, rate in rates]


def _cross_entropies(spec: Spec, logits: Any, labels: Any) -> Any:
    smoothing, weights, counts = spec["loss"]["label_smoothing"], spec["loss"]["class_weights"], spec["class_counts"]
    if smoothing:
        share = smoothing / len(counts)
        soft = tf.one_hot(labels, len(counts), like(logits, 1 - smoothing + share), like(logits, share))
        losses = tf.nn.softmax_cross_entropy_with_logits_v2(labels=soft, logits=logits)
    else:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    if weights == "balanced":
        present = [count for count in counts if count]
        weights = [sum(present) / len(present) / count if count else 0.0 for count in counts]
    return losses if weights is None else losses * tf.gather(like(logits, weights), labels)


def make_update(
    spec: Spec, loss: Any, data_gradients: dict[str, Any], trained: list[Any], step: Any
) -> tuple[Any, Any]:
    """The optimizer, and the operation that makes its step."""
    rate = _learning_rate(spec, step, loss)
    optimizer = _optimizer(spec["optimizer"], rate)
    gradients = optimizer.compute_gradients(loss, trained)
    kinds = {layer["name"] + ".weight": layer["type"] for layer in spec["layers"]}
    for index, (key, (whole, variable)) in enumerate(zip(spec["trained"], gradients)):  # noqa: B905
        changed = part = data_gradients[key]
        if key in spec["tied"]:
            changed = _tied(changed, spec["tied"][key])
        if spec["optimizer"]["orthogonalise"] and kinds.get(key) in ("conv", "depthwise_conv"):
            changed = _orthogonalised(changed, kinds[key])
        if changed is not part:
            gradients[index] = whole - part + changed, variable
    before = [loss, *(gradient for gradient, _ in gradients)]  # They read the weights, and would race with the update.
    if spec["optimizer"]["type"] == "adamw":
        shrinking = rate * like(loss, spec["optimizer"]["weight_decay"])
        with tf.control_dependencies(before):
            before = [tf.assign_sub(variable, shrinking * variable) for variable in trained]
    with tf.control_dependencies(before):
        return optimizer, optimizer.apply_gradients(gradients, step)


def _tied(gradient: Any, axes: list[str]) -> Any:
    """The mean over four quarter turns, each of which also moves every channel on by one within its four."""
    turns = [gradient]
    for _ in range(3):
        turned = turns[-1]
        if len(gradient.shape) == 4:
            turned = tf.reverse(tf.transpose(turned, [1, 0, 2, 3]), [0])
        for axis in (len(gradient.shape) - (1 if name == "outputs" else 2) for name in axes):
            count = int(gradient.shape[axis])
            earlier = [at - at % 4 + (at - 1) % 4 if at < count - count % 4 else at for at in range(count)]
            turned = tf.gather(turned, earlier, axis=axis)
        turns.append(turned)
    return tf.add_n(turns) / like(gradient, 4)


def _orthogonalised(gradient: Any, kind: str) -> Any:
    """Five Newton-Schulz rounds on the matrix with a column for each filter."""
    shape = gradient.shape.as_list()
    matrix = tf.reshape(gradient, [-1, shape[3] * (shape[2] if kind == "depthwise_conv" else 1)])
    matrix /= tf.norm(matrix) + like(matrix, 1e-7)
    for _ in range(5):
        gram = tf.matmul(matrix, matrix, transpose_a=True)
        powers = like(gram, -4.775) * gram + like(gram, 2.0315) * tf.matmul(gram, gram)
        matrix = like(gram, 3.4445) * matrix + tf.matmul(matrix, powers)
    return tf.reshape(matrix, shape)


def _learning_rate(spec: Spec, step: Any, loss: Any) -> Any:
    schedule = spec["schedule"]
    start, period, decay = (
        like(loss, value) for value in (spec["optimizer"]["learning_rate"], schedule["decay_every"], schedule["decay"])
    )
    rate = tf.train.exponential_decay(start, step, period, decay, True)
    rate, done, warmup = rate() if callable(rate) else rate, tf.cast(step, loss.dtype), schedule["warmup_steps"]
    if warmup:
        rate *= tf.minimum((done + 1) / warmup, 1)
    if schedule["cosine_to"] is not None:
        elapsed = tf.clip_by_value((done - warmup) / max(1, schedule["steps"] - warmup), like(loss, 0), like(loss, 1))
        floor = like(loss, schedule["cosine_to"])
        rate *= floor + (1 - floor) * (1 + tf.cos(like(loss, math.pi) * elapsed)) / 2
    return rate


def _optimizer(settings: Spec, rate: Any) -> Any:
    def numbers(*names: str) -> list[Any]:
        return [like(rate, settings[name]) for name in names]

    if settings["type"] in ("adam", "adamw"):
        return tf.train.AdamOptimizer(rate, *numbers("beta1", "beta2", "epsilon"))
    if settings["type"] == "rmsprop":
        return tf.train.RMSPropOptimizer(rate, *numbers("decay", "momentum", "epsilon"), centered=settings["centered"])
    if settings["momentum"]:
        return tf.train.MomentumOptimizer(rate, *numbers("momentum"), use_nesterov=settings["nesterov"])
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
