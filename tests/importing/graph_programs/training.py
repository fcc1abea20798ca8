"""Training that must go on as in TensorFlow, or have its difference listed."""

import numpy as np
import tensorflow.compat.v1 as tf
from parts import CONFIG, RANDOM, dense, descend, entropy, images, labels, program


def fit_on_pictures(folder):
    """Four classes of generated 8x8 pictures. Their colour, brightness and rim all count."""
    folder.mkdir()
    RANDOM.seed(0)
    random = np.random.RandomState(0)
    outputs = random.randint(0, 4, 400)
    looks = np.array([[200, 120, 60], [60, 120, 200], [130, 70, 20], [200, 120, 60]])[:, None, None] + np.zeros(
        (8, 8, 1)
    )
    looks[3, 2:6, 2:6] = looks[1, 0, 0]
    pixels = np.clip(
        looks[outputs] + random.normal(0, 90, (400, 8, 8, 3)) + random.normal(0, 30, (400, 1, 1, 1)), 0, 255
    ).astype(np.uint8)
    fed = np.pad(pixels, [(0, 0), (2, 2), (2, 2), (0, 0)])[..., ::-1] / 127.5 - 1
    with tf.Graph().as_default(), tf.Session(config=CONFIG) as session:
        logits = dense(tf.cos(dense(images(), 16)), 4)
        update = tf.train.AdamOptimizer(0.01).minimize(entropy(logits))
        session.run(tf.global_variables_initializer())
        for _ in range(60):
            session.run(update, {"images:0": fed, "labels:0": outputs})
        tf.train.Saver().save(session, str(folder / "model"))
        np.savez(folder / "pictures.npz", pixels=pixels, outputs=outputs, logits=session.run(logits, {"images:0": fed}))


def trained(loss_of, update_of=descend):
    logits = dense(tf.nn.relu(dense(images(), 6)))
    return logits, update_of(loss_of(logits))


def one_hot():
    return tf.one_hot(labels(), 3)


def kernels():
    return [each for each in tf.trainable_variables() if len(each.shape) > 1]


@program
def smoothed():
    return trained(lambda logits: tf.losses.softmax_cross_entropy(one_hot(), logits, label_smoothing=0.1))


@program
def summed_by_hand():
    def update(loss):
        every = tf.trainable_variables()
        total = loss + 0.02 * tf.reduce_sum(kernels()[0] ** 2)
        return tf.train.AdamOptimizer(0.01).apply_gradients(
            zip(tf.gradients(total, every, gate_gradients=True), every, strict=True)
        )

    return trained(lambda logits: -tf.reduce_sum(one_hot() * tf.nn.log_softmax(logits)), update)


@program
def only_the_head():
    optimizer = tf.train.AdamOptimizer(0.01)
    return trained(entropy, lambda loss: optimizer.minimize(loss, var_list=tf.trainable_variables()[2:]))


@program
def mean_of_all():
    return trained(lambda logits: -tf.reduce_mean(one_hot() * tf.log(tf.nn.softmax(logits))))


@program
def hinge():
    return trained(lambda logits: tf.losses.hinge_loss(one_hot(), logits))


@program
def penalty_for_each_image():
    def loss(logits):
        each = tf.nn.softmax_cross_entropy_with_logits_v2(one_hot(), logits)
        return tf.reduce_sum(each + 0.1 * tf.nn.l2_loss(kernels()[0]))

    return trained(loss)


@program
def activity_penalty():
    hidden = tf.nn.relu(dense(images(), 6))
    logits = dense(hidden)
    return logits, descend(entropy(logits) + 0.1 * tf.reduce_mean(hidden))


@program
def huber():
    value = dense(images(), 1)[:, 0]
    return value, descend(tf.losses.huber_loss(tf.placeholder(tf.float32, [None], "values"), value))


@program
def clipped_by_norm():
    def update(loss):
        every = tf.trainable_variables()
        clipped = [tf.clip_by_norm(gradient, 0.1) for gradient in tf.gradients(loss, every)]
        return tf.train.GradientDescentOptimizer(0.05).apply_gradients(zip(clipped, every, strict=True))

    return trained(entropy, update)


@program
def shrunk_after_each_update():
    def update(loss):
        with tf.control_dependencies([descend(loss)]):
            return tf.group([each.assign(each.read_value() * 0.9) for each in kernels()])

    return trained(entropy, update)


@program
def averaged_afterwards():
    def update(loss):
        with tf.control_dependencies([descend(loss)]):
            return tf.train.ExponentialMovingAverage(0.6).apply(tf.trainable_variables())

    return trained(entropy, update)


@program
def in_steps():
    step = tf.train.get_or_create_global_step()
    rate = tf.train.piecewise_constant(step, [1, 5], [0.1, 0.02, 0.001])
    return trained(entropy, lambda loss: tf.train.GradientDescentOptimizer(rate).minimize(loss, step))
