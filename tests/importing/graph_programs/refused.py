"""Graphs that must be refused."""

import tensorflow.compat.v1 as tf
from parts import PIXELS, conv, dense, images, piped, program, variable


@program
def unknown_operations():
    return dense(tf.cumsum(conv(tf.tan(conv(images()))), 1))


@program
def python_code():
    x = tf.py_func(lambda batch: batch[..., ::-1].copy(), [images()], tf.float32, name="flip")
    return dense(conv(tf.reshape(x, [-1, 12, 12, 3])))


@program
def mixes_images():
    x = conv(images())
    return dense(x - tf.reduce_mean(x, 0))


@program
def normalised_by_the_batch():
    x = conv(images())
    return dense(tf.nn.batch_normalization(x, *tf.nn.moments(x, [0, 1, 2]), variable(4), variable(4), 1e-3))


@program
def noisy():
    x = conv(images())
    return dense(x + tf.random_normal(tf.shape(x)))


@program
def random_depth():
    x = conv(images())
    return dense(tf.cond(tf.random_uniform([]) < 0.8, lambda: tf.nn.relu(x), lambda: x))


@program
def fed_gain():
    gain = tf.placeholder(tf.float32, [], "gain")
    return dense(conv(images()) * gain), None, {gain: 2.0}


@program
def two_images():
    other = tf.placeholder(tf.float32, [None, 12, 12, 3], "other")
    return dense(conv(images()) - conv(other)), None, {other: PIXELS}


@program
def segmenter():
    return conv(conv(images()), 2)


@program
def detector():
    boxes = tf.reshape(conv(images()), [-1, 4])
    return tf.image.non_max_suppression(boxes, boxes[:, 0], 3)


@program
def hue_in_the_pipeline():
    return piped(lambda image: tf.image.adjust_hue(tf.cast(image, tf.float32), 0.2))


@program
def unknown_preparation():
    return dense(conv(tf.roll(tf.tan(images()), 1, 1, name="rolled")))
