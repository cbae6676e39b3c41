"""Graphs that mix the rows of a batch freely, put together from seeded choices."""

import functools

import numpy as np
import tensorflow as tf


@functools.cache
def weight(*shape):
    with tf.init_scope():
        return tf.Variable(np.random.default_rng(0).normal(size=shape) / 2, dtype=tf.float32)


def size(x, axis):
    return tf.shape(x)[axis]


def any_axis(rng, x):
    return int(rng.integers(x.shape.rank))


def like(x, y):
    """Makes y fit x, whatever their shapes, by repeating its elements."""
    flat = tf.concat([tf.reshape(y, [-1]), [0.5]], 0)
    return tf.ensure_shape(
        tf.reshape(tf.gather(flat, tf.range(tf.size(x)) % tf.size(flat)), tf.shape(x)), x.shape
    )


def combined(rng, x, y):
    """`y` is used as it is if it is known to fit."""
    operation = [tf.add, tf.multiply, tf.subtract][rng.integers(3)]
    return operation(x, y if x.shape == y.shape and x.shape.is_fully_defined() else like(x, y))


def reduced(rng, x, _):
    axes = [axis for axis in range(x.shape.rank) if rng.random() < 0.5] or [0]
    result = [tf.reduce_sum, tf.reduce_mean, tf.reduce_logsumexp][rng.integers(3)](x, axes, True)
    return [result, x - result, x * tf.tanh(result)][rng.integers(3)]


def normalized(rng, x, _):
    mean, variance = tf.nn.moments(x, sorted({0, any_axis(rng, x)}), keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 0.1)


def product(rng, x, _):
    if x.shape[-1] is None or rng.random() < 0.3:
        matrix = tf.reshape(x, [size(x, 0), -1])
        return tf.matmul(matrix, matrix, *[(False, True), (True, False)][rng.integers(2)]) / 8
    return (
        tf.tensordot(x, weight(x.shape[-1], 3), 1)
        if x.shape.rank != 2
        else x @ weight(x.shape[-1], 4)
    )


def reshaped(rng, x, _):
    sizes, axis = tf.unstack(tf.shape(x)), any_axis(rng, x)
    if x.shape.rank == 1 or rng.random() < 0.3:
        return tf.reshape(x, [*sizes[:axis], -1, 1, *sizes[axis + 1 :]]) if x.shape.rank < 4 else x
    merged = tf.tanh(tf.reshape(x, [*sizes[: max(axis - 1, 0)], -1, *sizes[max(axis, 1) + 1 :]]))
    return [merged, tf.reshape(merged, sizes), tf.reshape(merged, sizes[::-1])][rng.integers(3)]


def sliced(rng, x, _):
    options = [
        slice(None),
        slice(None, 2),
        slice(None, None, -1),
        slice(None, None, 2),
        slice(-1, None),
    ]
    index = [options[rng.integers(5)] for _ in range(x.shape.rank)]
    if x.shape.rank > 1 and rng.random() < 0.3:
        index[any_axis(rng, x)] = int(rng.integers(-1, 1))
    return x[tuple(index)]


def joined(rng, x, _):
    axis = any_axis(rng, x)
    both = [tf.concat([x, tf.cos(x)], axis), tf.tile(x, 1 + np.eye(x.shape.rank, dtype=int)[axis])]
    longer = tf.sin(both[rng.integers(2)])
    return tf.subtract(*tf.split(longer, 2, axis)) + x if rng.random() < 0.5 else longer


def along_an_axis(rng, x, _):
    axis = any_axis(rng, x)
    padded = lambda: tf.pad(x, np.eye(x.shape.rank, dtype=int)[axis][:, None] * [1, 2])  # noqa: E731
    options = [
        lambda: tf.cumsum(x, axis) / 4,
        lambda: tf.nn.softmax(x, axis),
        lambda: tf.roll(x, 1, axis),
        lambda: tf.gather(x, tf.range(size(x, axis)) // 2, axis=axis),
        lambda: tf.transpose(x, rng.permutation(x.shape.rank)),
        padded,
    ]
    return options[rng.integers(len(options))]()


def masked(rng, x, keys):
    """It decides by the input, which rounding cannot change."""
    mask = like(x, keys) > 0
    if rng.random() < 0.5:
        return tf.where(mask, x, 0.25)
    by_row = like(tf.zeros(size(x, 0)), keys) > 0
    return tf.concat([tf.boolean_mask(x, by_row), x[:1]], 0)


def sorted_rows(rng, x, keys):
    return tf.gather(x, tf.argsort(like(tf.zeros(size(x, 0)), keys), stable=True))


def noisy(rng, x, _):
    draw = [tf.random.stateless_uniform, tf.random.stateless_normal][rng.integers(2)]
    return x * draw(tf.shape(x), [int(rng.integers(9)), 1])


def branching(rng, x, keys):
    first, second = (SAME_SHAPE[i] for i in rng.integers(len(SAME_SHAPE), size=2))
    seeds = map(np.random.default_rng, rng.integers(99, size=2))
    branches = [
        functools.partial(f, seed, x, keys) for f, seed in zip((first, second), seeds, strict=True)
    ]
    return tf.ensure_shape(tf.cond(tf.reduce_max(keys) > 1.8, *branches), x.shape)


def looping(rng, x, keys):
    step, seed = SAME_SHAPE[rng.integers(len(SAME_SHAPE))], rng.integers(99)

    def body(i, y, total):
        y = tf.ensure_shape(tf.tanh(step(np.random.default_rng(seed), y, keys)), x.shape)
        return i + 1, y, total + tf.reduce_mean(y)

    first = 0, tf.ones_like(x) * 0.3 + x if rng.random() < 0.7 else tf.ones_like(x), 0.0
    _, y, total = tf.while_loop(lambda i, *_: i < 2, body, first)
    return y * total + x


SAME_SHAPE = [normalized, noisy, sorted_rows, lambda rng, x, _: x * tf.reduce_mean(tf.sin(x), 0)]
STEPS = [reduced, product, reshaped, sliced, joined, along_an_axis] * 2
STEPS += [normalized, masked, sorted_rows, noisy, branching, looping]


def function_for(seed):
    def function(x, y):
        rng, values, keys = np.random.default_rng(seed), [x, y], tf.stop_gradient(x)
        for _ in range(rng.integers(2, 7)):
            a, b = (values[-1 - min(int(i), len(values) - 1)] for i in rng.geometric(0.6, 2) - 1)
            step = STEPS[rng.integers(len(STEPS))]
            values.append(
                combined(rng, a, b) if rng.random() < 0.15 else tf.tanh(step(rng, a, keys))
            )
        return values[-2:]

    return function
