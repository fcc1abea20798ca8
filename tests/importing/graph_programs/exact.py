"""Networks that must be imported exactly."""

import numpy as np
import tensorflow.compat.v1 as tf
from parts import (
    CONFIG,
    PIXELS,
    RANDOM,
    conv,
    dense,
    descend,
    entropy,
    fused_norm,
    images,
    norm_variables,
    piped,
    program,
    switch,
    variable,
    written_norm,
)


@program
def switched_norms():
    training = switch()
    x = tf.nn.relu(fused_norm(conv(images()), training))
    x = tf.nn.relu(written_norm(dense(x + written_norm(conv(x), training), 5), training))
    logits = dense(x)
    return logits, tf.train.MomentumOptimizer(0.05, 0.9).minimize(entropy(logits))


@program
def norm_saved_in_training():
    x = conv(images())
    logits = dense(fused_norm(x, True))
    update = tf.train.RMSPropOptimizer(0.01, momentum=0.5, centered=True).minimize(entropy(logits))
    scale, offset, mean, variance, matrix, bias = tf.global_variables()[1:7]
    y = tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-3)
    return tf.matmul(tf.reshape(y, [6, -1]), matrix) + bias, update


@program
def functional_conds():
    tf.enable_control_flow_v2()
    testing, x = tf.placeholder_with_default(False, [], "testing"), tf.nn.relu(conv(images()))
    x = tf.cond(testing, lambda: x, lambda: tf.nn.dropout(x, rate=0.25, noise_shape=[tf.shape(x)[0], 1, 1, 4]))
    tf.disable_control_flow_v2()
    return dense(x), None, {testing: True}


@program
def dropouts():
    keep, training, x = tf.placeholder(tf.float32, [], "keep"), switch(), conv(images())
    x = x / keep * tf.floor(keep + tf.random_uniform(tf.shape(x)))
    x = tf.nn.dropout(dense(x, 8), keep_prob=tf.cond(training, lambda: 0.6, lambda: 1.0))
    kept = tf.where(tf.random_uniform(tf.shape(x)) < 0.7, x / 0.7, tf.zeros_like(x))
    return dense(tf.cond(training, lambda: kept, lambda: x))


@program
def channels_first():
    x = tf.transpose(images(), [0, 3, 1, 2])
    x = tf.nn.conv2d(x, variable(3, 3, 3, 4), [1, 1, 2, 2], "SAME", data_format="NCHW")
    x = tf.nn.relu(tf.nn.bias_add(x, variable(4), "NCHW"))
    x = tf.concat([x, tf.pad(x[:, :2, 1:], [[0, 0], [0, 0], [0, 1], [0, 0]])], 1)
    scale, offset, mean, variance = (tf.reshape(each, [1, 6, 1, 1]) for each in norm_variables(x))
    x = tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-3)
    x = tf.nn.dropout(tf.reshape(x, [tf.shape(x)[0], -1]), keep_prob=tf.placeholder(tf.float32, [], "keep"))
    return tf.matmul(x, variable(3, 216), transpose_b=True)


@program
def separable_and_atrous():
    x = tf.nn.separable_conv2d(images(6), variable(3, 3, 3, 2), variable(1, 1, 6, 4), [1, 1, 1, 1], "SAME", rate=[2, 2])
    x = tf.nn.atrous_conv2d(x, variable(3, 3, 4, 4), 3, "VALID")
    x = conv(x, padding=[[0, 0], [2, 0], [0, 1], [0, 0]])
    return tf.matmul(tf.reshape(x, [6, -1]), variable(x.shape[1:].num_elements(), 3))


@program
def written_activations():
    x = conv(images())
    x = conv(0.6 * x + 0.4 * tf.abs(x))
    x = conv(tf.nn.relu(x) + variable(4) * (x - tf.abs(x)) * 0.5)
    x = conv(x * tf.nn.relu6(x + 3) * (1 / 6))
    x = conv(0.5 * x * (1 + tf.erf(x / 2**0.5)))
    mean, variance = tf.nn.moments(x, [3], keep_dims=True)
    x = tf.nn.batch_normalization(x, mean, variance, variable(4), variable(4), 1e-5)
    logits = dense(x * tf.sigmoid(x))
    return tf.exp(logits) / tf.reduce_sum(tf.exp(logits), 1, keepdims=True)


@program
def attention():
    x = conv(images())
    x = x * tf.reshape(tf.sigmoid(dense(tf.reduce_max(x, [1, 2]), 4)), [-1, 1, 1, 4])
    both = tf.concat([tf.reduce_mean(x, 3, keepdims=True), tf.reduce_max(x, 3, keepdims=True)], 3)
    x = tf.tensordot(x * tf.sigmoid(conv(both, 1)), variable(4, 5), 1)
    return dense(tf.nn.l2_normalize(dense(x, 7), 1))


@program
def prepared_inside():
    red, green, blue = tf.split(images() * 255, 3, 3)
    x = tf.concat([blue - 104, green - 117, red - 124], 3) / 60
    x = tf.image.resize_bilinear(x[:, 1:, ::-1], [7, 9]) - RANDOM.rand(7, 9, 3).astype(np.float32)
    return dense(conv(tf.image.rgb_to_grayscale(x)))


@program
def mapped_standardisation():
    return dense(conv(tf.map_fn(tf.image.per_image_standardization, images())))


@program
def mapped_by_function():
    tf.enable_control_flow_v2()
    x = tf.map_fn(lambda image: tf.image.per_image_standardization(image)[2:], images())
    tf.disable_control_flow_v2()
    return dense(conv(x))


@program
def two_heads():
    x = tf.nn.relu(dense(images(), 8))
    heads = [dense(x, 3), dense(x, 2)]
    targets = tf.split(tf.placeholder_with_default(np.zeros((6, 5), np.float32), [None, 5]), [3, 2], 1)
    for head, target in zip(heads, targets, strict=True):
        tf.reduce_mean(tf.square(head - target))
    return heads


@program
def steering():
    value = 2 * tf.atan(dense(tf.nn.elu(conv(images())), 1))
    loss = tf.reduce_mean(tf.abs(value[:, 0] - tf.placeholder(tf.float32, [None], "values")))
    return value, descend(loss + 0.01 * tf.add_n([tf.nn.l2_loss(each) for each in tf.trainable_variables()]))


@program
def dataset_functions():
    return piped(lambda image: tf.image.per_image_standardization(tf.cast(image[2:, :, ::-1], tf.float32)))


@program
def dataset_of_batches():
    return piped(lambda batch: tf.image.resize_nearest_neighbor(tf.cast(batch, tf.float32) / 127.5 - 1, [5, 5]), True)


@program
def decoded_inside():
    file = tf.placeholder(tf.string, [], "file")
    image = tf.image.decode_image(file, 3, expand_animations=False)
    x = tf.image.resize_bilinear(tf.cast(image, tf.float32)[None], [12, 12]) / 255
    x.set_shape([1, 12, 12, 3])
    first = tf.Session(config=CONFIG).run(tf.image.encode_png(PIXELS[0]))
    return dense(conv(x)), None, {file: first}


@program
def noise_in_training():
    training, x = switch(), conv(images())
    x = tf.cond(training, lambda: tf.nn.dropout(x, rate=0.1), lambda: x)
    return dense(tf.cond(training, lambda: x + tf.random_normal(tf.shape(x)), lambda: x))


@program
def layer_norm_as_batch_norm():
    """As Keras 2 builds it."""
    x = conv(images())
    pixels = tf.shape(x)[0] * 144
    grouped = tf.reshape(x, [1, pixels, 4, 1])
    y = tf.nn.fused_batch_norm(grouped, tf.ones([pixels]), tf.zeros([pixels]), data_format="NCHW")[0]
    return dense(tf.reshape(y, tf.shape(x)) * variable(4) + variable(4))


@program
def binary():
    return tf.sigmoid(dense(images(), 1))


@program
def constant_channels():
    x = conv(images())
    return dense(tf.concat([tf.ones_like(x[..., :1]), x, tf.zeros([tf.shape(x)[0], 12, 12, 2])], 3))


@program
def fed_queue():
    """As an Estimator's numpy_input_fn builds it."""
    queue, fed = tf.FIFOQueue(6, [tf.float32], [[12, 12, 3]]), tf.placeholder(tf.float32)
    queue.enqueue_many([fed])
    batch = queue.dequeue_up_to(6)
    return dense(conv(batch)), None, {batch: PIXELS / 255}
