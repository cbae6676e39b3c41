"""Loops on `strategy.run`, and loops that have left it out: exact, or stopped."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.marks import exhaustive

LAYOUTS = [exhaustive((2, 1)), (3, 1), exhaustive((2, 2))]
MODES = (lambda function: function), tf.function


def first_batch(strategy, *arrays):
    dataset = tf.data.Dataset.from_tensors(tuple(np.float32(x) for x in arrays))
    return next(iter(strategy.experimental_distribute_dataset(dataset)))


def total(strategy, step, arguments, mode):
    run = mode(lambda: strategy.reduce("SUM", strategy.run(step, arguments), None))
    return float(run())


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_mean_loss_is_that_of_the_global_batch_on_uneven_shares(layout):
    losses = (
        lambda y, z: tf.nn.compute_average_loss(tf.square(y - z)[:, 0]),
        keras.losses.MeanSquaredError(),
    )

    def work(strategy):
        def train(loss_of, labels, mode):
            with strategy.scope():
                weight, optimizer = tf.Variable(0.0), keras.optimizers.SGD(0.1)

            def step(x, y):
                with tf.GradientTape() as tape:
                    loss = loss_of(y, x * weight)
                optimizer.apply([tape.gradient(loss, weight)], [weight])
                return loss

            batch = first_batch(strategy, np.ones([len(labels), 1]), np.array(labels)[:, None])
            return total(strategy, step, batch, mode), float(weight)

        labels = [0, 0, 3], [0, 0, 0, 4], [1]
        return [[train(x, y, mode) for y in labels] for x in losses for mode in MODES]

    for result in workers.run_strategy(work, *layout):
        np.testing.assert_allclose(result, [[(3, 0.2), (4, 0.2), (1, 0.2)]] * 4, 1e-6)


def test_masks_and_sample_weights_count_over_all_replicas():
    rng = np.random.default_rng(0)
    y, weights, mask = rng.normal(size=(5, 3)), rng.random((5, 3)), rng.random((5, 3)) > 0.4

    def work(strategy):
        def loss(reduction, is_masked):
            def step(y, weights, mask):
                z = tf.zeros_like(y)[..., None]
                z._keras_mask = mask > 0 if is_masked else None
                return keras.losses.MeanSquaredError(reduction)(y[..., None], z, weights)

            return total(strategy, step, first_batch(strategy, y, weights, mask), MODES[0])

        return [loss(x, y) for x in ("mean", "mean_with_sample_weight", "sum") for y in (0, 1)]

    sums = [(y**2 * weights * x).sum() for x in (1, mask)]
    divisors = y.size, mask.sum(), weights.sum(), (weights * mask).sum(), 1, 1
    for result in workers.run_strategy(work, 3):
        np.testing.assert_allclose(result, np.divide(sums * 3, divisors), 1e-5)


def test_under_xla_a_mean_loss_needs_even_shares():
    def work(strategy):
        mean = tf.function(tf.nn.compute_average_loss, jit_compile=True)

        def step(_, x):
            return mean(x)

        even, uneven = ((tf.ones(3), *first_batch(strategy, x)) for x in ([1, 2, 3, 6], [1, 2, 6]))
        return total(strategy, step, even, MODES[0]), workers.error_of(strategy.run, step, uneven)

    for mean, (kind, message) in workers.run_strategy(work, 2):
        assert (mean, kind) == (3, "MismatchError") and "drop_remainder=True" in message


LOOKUPS = {
    "positions": lambda x: tf.range(3),
    "from a function": lambda x: tf.function(lambda: tf.range(3))(),
    "by the batch's width": lambda x: tf.range(tf.shape(x)[1])[None],
    "tiled positions": lambda x: tf.tile(tf.range(3)[None], [tf.shape(x)[0], 1]),
    "data that is the same on all": lambda x: tf.cast(x, tf.int32) * [[1, 1, 1]],
}


def adam_step(embedding, optimizer, ids_of, rows):
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((x[..., None] + 1) * embedding(ids_of(x))) / rows
        weights = embedding.trainable_weights
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    return step


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_gradient_of_a_position_embedding_is_that_of_one_process(layout):
    replicas = layout[0] * layout[1]

    def work(strategy):
        def update(name, mode):
            rows = replicas * (1 if "data" in name else 2)
            with strategy.scope():
                embedding = keras.layers.Embedding(3, 1, "zeros")
                optimizer = keras.optimizers.Adam(0.1)
                embedding.build()
            step = adam_step(embedding, optimizer, LOOKUPS[name], rows)
            total(strategy, step, first_batch(strategy, [[0, 1, 2]] * rows), mode)
            return -embedding.get_weights()[0].mean()

        return [[update(name, mode) for name in LOOKUPS] for mode in MODES]

    # Adam's first step is the rate times the sum of the rows, over the root of their squares.
    expected = 0.1 * np.sqrt([1, 1, 1, 2 * replicas, replicas])
    for result in workers.run_strategy(work, *layout):
        np.testing.assert_allclose(result, [expected] * 2, 1e-3)


@pytest.mark.parametrize("count", [2, 3])
def test_an_optimizer_that_is_applied_outside_of_any_step_to_own_data_is_stopped(count):
    def work(strategy):
        def train(mode, scope, differs=1):
            with scope():
                weight, optimizer = tf.Variable(0.0, name="gain"), keras.optimizers.SGD(0.1)
            step = mode(lambda x: optimizer.apply([x], [weight]))
            step(tf.constant(1.0 + differs * strategy.rank))
            return float(weight)

        errors = [workers.error_of(train, x, strategy.scope) for x in MODES]
        errors.append(workers.error_of(train, MODES[0], lambda: tf.name_scope("no_scope")))
        with strategy.alone():
            apart = train(MODES[0], strategy.scope) if strategy.is_chief else None
        return errors, apart, train(MODES[1], strategy.scope, 0)

    results = workers.run_strategy(work, count)
    for errors, _, alike in results:
        for kind, message in errors:
            assert "MismatchError" in kind + message and "gain" in message, message
            assert "@strategy.function" in message and "strategy.per_worker" in message
        assert alike == pytest.approx(-0.1)
    assert results[0][1] == pytest.approx(-0.1)


@pytest.mark.parametrize("layout", LAYOUTS[::2], ids=str)
def test_weights_that_are_updated_by_hand_and_drift_apart_are_an_error(layout):
    def work(strategy):
        def train(outer, inner):
            with strategy.scope():
                weight = tf.Variable(0.0, name="gain")

            def step(x):
                weight.assign_sub(tf.distribute.get_replica_context().all_reduce("MEAN", x))

            step = inner(step)
            run = outer(lambda: strategy.run(step, (tf.constant(1.0),)))
            run(), run()
            value = float(weight)
            weight.assign_add(float(strategy.rank))
            return value, workers.error_of(run)

        return [train(*modes) for modes in (MODES, MODES[::-1], MODES[:1] * 2)]

    for result in workers.run_strategy(work, *layout):
        for value, (kind, message) in result:
            assert value == -2 and "MismatchError" in kind + message and "gain" in message
