"""The five TensorFlow 1 pipelines, written without torchcorn's recipes, as the peer for speed and accuracy."""

import os
from collections.abc import Callable
from dataclasses import dataclass

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()


def weights(shape, std, l2=0.0):
    variable = tf.Variable(tf.truncated_normal(shape, stddev=std))
    if l2:
        tf.add_to_collection("penalties", l2 * tf.nn.l2_loss(variable))
    return variable


def conv(x, channels, std, bias, kernel=5):
    x = tf.nn.conv2d(x, weights([kernel, kernel, x.shape[-1], channels], std), [1, 1, 1, 1], "SAME")
    return tf.nn.relu(tf.nn.bias_add(x, tf.Variable(tf.constant(bias, shape=[channels]))))


def pool(x, window):
    return tf.nn.max_pool(x, [1, window, window, 1], [1, 2, 2, 1], "SAME")


def dense(x, units, std, bias, l2=0.0):
    x = tf.reshape(x, [-1, x.shape[1:].num_elements()])
    product = tf.matmul(x, weights([x.shape[-1], units], std, l2))
    return tf.nn.bias_add(product, tf.Variable(tf.constant(bias, shape=[units])))


def corn(x, classes, keep, channels=(64, 128)):
    x = x * (1 / 255) - 0.5
    for count in channels:
        x = pool(conv(x, count, 0.1, 0.1), 2)
    hidden = tf.nn.dropout(tf.nn.relu(dense(x, 10, 0.1, 0.1, 1e-4)), rate=1 - keep)
    return dense(hidden, classes, 0.1, 0.1, 1e-4)


def mnist_softmax(x, classes, keep):
    return dense(x / 255, classes, 0.0, 0.0)


def mnist_feed(x, classes, keep):
    hidden = tf.nn.relu(dense(x / 255, 128, 784**-0.5, 0.0))
    return dense(tf.nn.relu(dense(hidden, 32, 128**-0.5, 0.0)), classes, 32**-0.5, 0.0)


def mnist_mlp(x, classes, keep):
    return dense(tf.nn.relu(dense(x / 255, 500, 0.1, 0.0, 1e-4)), classes, 0.1, 0.0, 1e-4)


def cifar10(x, classes, keep):
    def normalise(x):
        return tf.nn.lrn(x, 4, bias=1.0, alpha=0.001 / 9, beta=0.75)

    x = normalise(pool(conv(x, 64, 0.05, 0.0), 3))
    x = pool(normalise(conv(x, 64, 0.05, 0.1)), 3)
    for units in (384, 192):
        x = tf.nn.relu(dense(x, units, 0.04, 0.1, 0.004))
    return dense(x, classes, 1 / 192, 0.0)


def distort_cifar10(image):
    image = tf.image.random_flip_left_right(tf.random_crop(image, [24, 24, 3]))
    image = tf.image.random_contrast(tf.image.random_brightness(image, 63), 0.2, 1.8)
    return tf.image.per_image_standardization(image)


def centre_cifar10(images):
    return tf.image.per_image_standardization(images[:, 4:28, 4:28])


@dataclass(frozen=True)
class Pipeline:
    network: Callable
    batch_size: int
    rate: float
    optimizer: Callable = tf.train.GradientDescentOptimizer
    decay: tuple[int, float] | None = None
    average: float | None = None
    reduce: Callable = tf.reduce_mean
    distort: Callable | None = None
    prepare_test: Callable = tf.identity


PIPELINES = {
    "corn-tutorial": Pipeline(corn, 100, 0.1, tf.train.AdamOptimizer, (5, 0.99), 0.99),
    "mnist-softmax": Pipeline(mnist_softmax, 100, 0.01, reduce=tf.reduce_sum),
    "mnist-feed": Pipeline(mnist_feed, 100, 0.01),
    "mnist-mlp": Pipeline(mnist_mlp, 200, 0.1, decay=(300, 0.99), average=0.99),
    "cifar10-tutorial": Pipeline(
        cifar10, 128, 0.1, decay=(136_718, 0.1), average=0.9999, distort=distort_cifar10, prepare_test=centre_cifar10
    ),
}


def training_batches(pipeline, images, labels):
    """Endless shuffled batches from pixels held in memory, which is the most favourable input for TensorFlow."""

    def pick(indices):
        return tf.cast(tf.gather(pixels, indices), tf.float32), tf.gather(targets, indices)

    pixels, targets = tf.constant(images), tf.constant(labels, tf.int64)
    order = tf.data.Dataset.range(len(labels)).shuffle(len(labels)).repeat()
    if pipeline.distort:
        samples = order.map(pick).map(lambda x, y: (pipeline.distort(x), y), tf.data.AUTOTUNE)
        batches = samples.batch(pipeline.batch_size, drop_remainder=True)
    else:
        batches = order.batch(pipeline.batch_size, drop_remainder=True).map(pick)
    return tf.data.make_one_shot_iterator(batches.prefetch(1)).get_next()


class Trainer:
    """One session on a pipeline's graph. `images` are uint8 NHWC."""

    def __init__(self, pipeline, images, labels, seed=0, threads=0):
        tf.set_random_seed(seed)
        batch, targets = training_batches(pipeline, images, labels)
        self.inputs = tf.placeholder_with_default(batch, [None, *batch.shape[1:]])
        self.keep = tf.placeholder_with_default(0.5, [])
        self.logits = pipeline.network(self.inputs, int(labels.max()) + 1, self.keep)
        self.pixels = tf.placeholder(tf.uint8, [None, *images.shape[1:]])
        self.prepared = pipeline.prepare_test(tf.cast(self.pixels, tf.float32))
        errors = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=targets, logits=self.logits)
        loss = tf.add_n([pipeline.reduce(errors), *tf.get_collection("penalties")])
        step = tf.Variable(0, trainable=False)
        rate = pipeline.rate
        if pipeline.decay:
            rate = tf.train.exponential_decay(rate, step, *pipeline.decay, staircase=True)
        updates, self.use_averages = [pipeline.optimizer(rate).minimize(loss, step)], []
        if pipeline.average:
            average = tf.train.ExponentialMovingAverage(pipeline.average, step)
            updates.append(average.apply(tf.trainable_variables()))
            self.use_averages = [variable.assign(average.average(variable)) for variable in tf.trainable_variables()]
        self.update = [loss, tf.group(updates)]
        config = tf.ConfigProto(intra_op_parallelism_threads=threads, inter_op_parallelism_threads=threads)
        self.session = tf.Session(config=config)
        self.session.run(tf.global_variables_initializer())

    def step(self):
        return self.session.run(self.update)[0]

    def predict(self, images):
        prepared = self.session.run(self.prepared, {self.pixels: images})
        return self.session.run(self.logits, {self.inputs: prepared, self.keep: 1.0})

    def final_accuracy(self, images, labels):
        """Score the averaged weights, which overwrite the trained ones."""
        self.session.run(self.use_averages)
        guesses = [self.predict(images[start : start + 500]).argmax(1) for start in range(0, len(labels), 500)]
        return float((labels == [guess for part in guesses for guess in part]).mean())
