"""Seeded chains of operations of every kind."""

import numpy as np
import tensorflow.compat.v1 as tf
from parts import RANDOM, conv, dense, images, norm_variables, size, variable


def _norm(x, pick):
    scale, offset, mean, variance = norm_variables(x)
    return pick(
        lambda: tf.nn.batch_normalization(x, mean, variance, pick(offset, None), pick(scale, None), 1e-3),
        lambda: tf.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False)[0],
        lambda: (x - mean) / (tf.sqrt(variance) + 0.01) * scale + offset,
        lambda: tf.nn.batch_normalization(
            x, *tf.nn.moments(x, pick([3], [1, 2], [1, 2, 3], [1]), keep_dims=True), offset, scale, 0.1
        ),
        lambda: tf.image.per_image_standardization(x),
        lambda: tf.nn.lrn(x, 1, 1.5, 0.3, 0.6),
    )()


def _moved(x, pick):
    _, height, width, channels = x.shape.as_list()
    return pick(
        lambda: tf.transpose(x, pick([0, 2, 1, 3], [0, 3, 1, 2], [0, 2, 3, 1])),
        lambda: tf.reverse(x, [pick(1, 2, 3)]),
        lambda: x[:, height // 3 :, :: pick(1, 2, -1), : max(1, channels - 1)],
        lambda: tf.reshape(
            x, [-1, *pick((width, height, channels), (channels, height, width), (1, height * width, channels))]
        ),
        lambda: tf.gather(x, RANDOM.randint(0, size(x, 3), 3), axis=3),
        lambda: tf.tile(x, [1, *pick((2, 1, 1), (1, 1, 2))]),
        lambda: tf.pad(x, [[0, 0], [1, 2], [0, 1], pick([0, 0], [1, 0])], constant_values=pick(0, 0.5)),
        lambda: tf.pad(x, [[0, 0], [height // 2, 0], [0, width // 2], [0, 0]], pick("REFLECT", "SYMMETRIC")),
        lambda: tf.stack(tf.unstack(x, axis=3)[::-1], pick(1, 3)),
        lambda: tf.depth_to_space(conv(x, 8), 2),
        lambda: pick(tf.image.resize_bilinear, tf.image.resize_nearest_neighbor, tf.image.resize_bicubic)(
            x, [pick(3, 7, 14), 5], **pick({}, {"align_corners": True}, {"half_pixel_centers": True})
        ),
    )()


def _elementwise(x, pick):
    numbers = RANDOM.uniform(0.5, 1.5, pick((), (size(x),), x.shape.as_list()[1:], (size(x, 2), 1))).astype(np.float32)
    other = pick(tf.constant, tf.Variable)(numbers)
    return pick(
        *(lambda: x + other, lambda: x - other, lambda: other - x, lambda: x * other, lambda: x / other),
        *(lambda: other / (1 + tf.square(x)), lambda: tf.maximum(x, pick(0.0, 0.1 * x, 1.5 * x, -0.3))),
        *(lambda: tf.clip_by_value(x, pick(0.0, -0.2), pick(0.3, 6.0)), lambda: tf.minimum(x, pick(0.2, 0.5 * x))),
        *(
            lambda: tf.where(x > 0, x, 0.3 * x),
            lambda: tf.nn.relu(x) - other * tf.nn.relu(-x),
            lambda: x * tf.sigmoid(pick(1, 1.7) * x),
        ),
        lambda: (
            x - pick(tf.reduce_mean, tf.reduce_max, tf.reduce_min)(x, pick([1], [3], [1, 2], [2, 3]), keepdims=True)
        ),
        lambda: tf.nn.dropout(x, keep_prob=tf.get_default_graph().get_tensor_by_name("keep:0")),
        lambda: pick(
            tf.nn.relu,
            tf.nn.relu6,
            tf.nn.leaky_relu,
            tf.nn.elu,
            tf.nn.selu,
            tf.tanh,
            tf.nn.softplus,
            tf.nn.softmax,
            tf.abs,
        )(x),
    )()


def _filter(x, pick):
    padding, stride = pick("SAME", "VALID") if min(size(x, 1), size(x, 2)) > 4 else "SAME", pick(1, 1, 2)
    strides = [1, stride, stride, 1]
    return pick(
        lambda: conv(x, pick(1, 2, 5), pick(1, 2, 3), stride, padding) + pick(0.0, variable(1)),
        lambda: tf.nn.depthwise_conv2d(x, variable(2, 3, size(x), pick(1, 2)), strides, padding),
        lambda: tf.nn.atrous_conv2d(x, variable(2, 3, size(x), 3), 2, padding),
        lambda: pick(tf.nn.max_pool, tf.nn.avg_pool)(x, [1, pick(2, 3), 2, 1], strides, padding),
    )()


def _branches(x, pick):
    other = _elementwise(conv(x, size(x)), pick)
    joins = (
        tf.add,
        tf.subtract,
        tf.multiply,
        tf.maximum,
        tf.minimum,
        tf.squared_difference,
        lambda a, b: tf.add_n([a, b, a]),
    )
    return pick(*joins, lambda a, b: tf.concat([a, b], pick(1, 2, 3)))(x, other)


def _stranger(x, pick):
    """What torchcorn lacks, and what mixes the images of a batch."""
    return pick(
        *(
            tf.floor,
            tf.sign,
            tf.math.asinh,
            lambda x: tf.cumsum(x, 2),
            lambda x: tf.roll(x, 1, 1),
            lambda x: tf.reverse(x, [0]),
        ),
        *(lambda x: x / tf.reduce_max(tf.abs(x)), lambda x: tf.cast(tf.cast(x * 4, tf.int32), tf.float32)),
        *(lambda x: x * tf.cast(x > 0.1, tf.float32), lambda x: tf.where(x > 0.1, x, 0.3 * x), lambda x: x + x[:1]),
        lambda x: x * tf.reshape(tf.range(6.0), [6, 1, 1, 1]),
        lambda x: tf.reshape(tf.transpose(x, [1, 0, 2, 3]), [-1, *x.shape.as_list()[1:]]),
    )(x)


def random_graph(seed):
    """Every fourth holds an operation that must be refused."""
    RANDOM.seed(seed)

    def pick(*options):
        return options[RANDOM.randint(len(options))]

    tf.placeholder(tf.float32, [], "keep")
    x, steps = (
        images(pick(None, None, 6)),
        [pick(_norm, _moved, _elementwise, _elementwise, _filter, _branches) for _ in range(6)],
    )
    steps.insert(RANDOM.randint(7), _filter if seed % 4 else _stranger)
    for step in steps:
        x = step(x, pick)
        x = conv(x, 3, 1) if size(x) > 24 else x
    return dense(pick(x, tf.reduce_mean(x, [1, 2])))
