"""What the programs are written with."""

import numpy as np
import tensorflow.compat.v1 as tf

tf.logging.set_verbosity(tf.logging.ERROR)
tf.disable_v2_behavior()
PIXELS = np.random.RandomState(0).randint(0, 256, (6, 12, 12, 3)).astype(np.uint8)
LABELS = np.array([2, 0, 1, 1, 2, 0])
RANDOM = np.random.RandomState(1)
CONFIG = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=2)
CONFIG.graph_options.rewrite_options.disable_meta_optimizer = True
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def variable(*shape, low=-0.4, high=0.4, **options):
    return tf.Variable(RANDOM.uniform(low, high, shape).astype(np.float32), **options)


def size(x, axis=-1):
    return x.shape.as_list()[axis]


def images(batch=None):
    return tf.placeholder(tf.float32, [batch, 12, 12, 3], "images")


def conv(x, channels=4, kernel=3, stride=1, padding="SAME", **options):
    return tf.nn.conv2d(x, variable(kernel, kernel, size(x), channels), [1, stride, stride, 1], padding, **options)


def dense(x, units=3):
    count = x.shape[1:].num_elements()
    weights = variable(count, units, low=-2 / count**0.5, high=2 / count**0.5)
    return tf.matmul(tf.reshape(x, [-1, count]), weights) + variable(units)


def norm_variables(x):
    scale, offset = variable(size(x), low=0.5, high=1.5), variable(size(x))
    return scale, offset, variable(size(x), trainable=False), variable(size(x), low=0.5, high=2, trainable=False)


def fused_norm(x, training):
    scale, offset, mean, variance = norm_variables(x)

    def on_batch():
        y, batch_mean, batch_variance = tf.nn.fused_batch_norm(x, scale, offset)
        pairs = ((mean, batch_mean), (variance, batch_variance))
        with tf.control_dependencies([tf.assign_sub(old, (old - new) * 0.2) for old, new in pairs]):
            return tf.identity(y)

    def on_averages():
        return tf.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False)[0]

    if isinstance(training, bool):
        return on_batch() if training else on_averages()
    return tf.cond(training, on_batch, on_averages)


def written_norm(x, training):
    scale, offset, mean, variance = norm_variables(x)
    moments = tf.nn.moments(x, list(range(len(x.shape) - 1)))

    def updated():
        pairs = zip((mean, variance), moments, strict=True)
        with tf.control_dependencies([tf.assign(old, old * 0.7 + new * 0.3) for old, new in pairs]):
            return tf.identity(moments[0]), tf.identity(moments[1])

    used = tf.cond(training, updated, lambda: (mean.value(), variance.value()))
    return scale * (x - used[0]) / tf.sqrt(used[1] + 1e-3) + offset


def labels():
    return tf.placeholder(tf.int64, [None], "labels")


def entropy(logits):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels(), logits=logits))


def descend(loss):
    return tf.train.GradientDescentOptimizer(0.05).minimize(loss)


def switch(name="training"):
    return tf.placeholder(tf.bool, [], name)


def piped(prepare, batch_first=False):
    records = [pixels.transpose(2, 0, 1).tobytes() for pixels in PIXELS]
    data = tf.data.Dataset.from_tensor_slices(records)
    data = data.map(lambda record: tf.transpose(tf.reshape(tf.decode_raw(record, tf.uint8), [3, 12, 12]), [1, 2, 0]))
    data = data.repeat().batch(6).map(prepare) if batch_first else data.map(prepare).repeat().batch(6)
    return dense(conv(tf.data.make_one_shot_iterator(data.prefetch(1)).get_next()))
