import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.keras.parity import assert_equals_one_process, data, network, trained
from tests.marks import IS_OLD_KERAS

SGD = keras.optimizers.SGD


def one_weight(dtype=None, start=0.0):
    initializer = keras.initializers.Constant(start)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=initializer, dtype=dtype)
    return keras.Sequential([keras.Input([1]), layer])


def clipping(scope):
    weights = []
    for limit in ("clipnorm", "global_clipnorm", "clipvalue"):
        with scope():
            model = one_weight()
            model.compile(SGD(1.0, **{limit: 1.0}), keras.losses.MeanAbsoluteError("sum"))
        model.train_on_batch(np.float32([[10], [-9]]), np.float32([[-1], [-1]]))
        weights.append(model.get_weights()[0].item())
    return weights


def test_clipping_sees_the_summed_gradient(layout):
    assert assert_equals_one_process(clipping, layout) == [-1, -1, -1]


def overflow_on_one_replica(scope):
    with scope():
        model = one_weight("mixed_float16", 0.5)
        model.compile(keras.optimizers.LossScaleOptimizer(SGD(0.1), initial_scale=1024.0), "mse")
    states = []
    for last in (200.0, 1.0):
        model.train_on_batch(np.float32([[1], [1], [1], [last]]), np.zeros([4, 1], "float32"))
        states.append([model.get_weights()[0].item(), model.optimizer.dynamic_scale.numpy()])
    return states


def test_an_overflow_on_one_replica_skips_the_step_on_all(layout):
    skipped, taken = assert_equals_one_process(overflow_on_one_replica, layout)
    assert skipped == [0.5, 512]
    assert taken == [pytest.approx(0.4), 512]


def accumulation(scope):
    with scope():
        model = network()
        model.compile(
            keras.optimizers.Adam(0.1, gradient_accumulation_steps=4, clipnorm=0.1), "mse"
        )
    return trained(model, *data(40), batch_size=5, epochs=1), int(model.optimizer.iterations)


def test_accumulation_updates_every_fourth_batch(layout):
    assert assert_equals_one_process(accumulation, layout)[1] == 2


def embedding_model():
    layers = [keras.layers.Embedding(6, 2), keras.layers.Flatten(), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input([3], dtype="int32"), *layers])


def repeated_ids(count=9):
    return np.random.default_rng(0).integers(0, 5, [count, 3]), data(count)[1]


def embeddings(scope):
    results = []
    for make in (lambda: SGD(0.1, momentum=0.9), lambda: keras.optimizers.Adam(0.1)):
        with scope():
            model = embedding_model()
            model.compile(make(), "mse")
        results.append(trained(model, *repeated_ids(), batch_size=4))
    return results


def test_sparse_gradients_with_repeated_rows(layout):
    assert_equals_one_process(embeddings, layout)


@pytest.mark.exhaustive
def test_every_built_in_optimizer():
    def script(scope):
        results = {}
        for name, kind in sorted(vars(keras.optimizers).items()):
            is_optimizer = isinstance(kind, type) and issubclass(kind, keras.Optimizer)
            is_optimizer &= not (IS_OLD_KERAS and name == "Muon")
            if is_optimizer and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer"):
                with scope():
                    model = embedding_model()
                    model.compile(
                        kind(learning_rate=0.01, weight_decay=0.1), "mse", run_eagerly=True
                    )
                results[name] = trained(model, *repeated_ids(6), batch_size=5, epochs=1)
        return results

    assert len(assert_equals_one_process(script, (2, 2))) >= 12


@pytest.mark.exhaustive
def test_schedules_averages_constraints_and_subclasses():
    class Normalising(SGD):
        def apply_gradients(self, grads_and_vars):
            return super().apply_gradients([(g / tf.norm(g), v) for g, v in grads_and_vars])

    def script(scope):
        schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
        makers = [
            lambda: keras.optimizers.AdamW(schedule, use_ema=True, ema_overwrite_frequency=2),
            lambda: Normalising(0.1, loss_scale_factor=8.0),
        ]
        results = []
        for make in makers:
            with scope():
                model = network(keras.layers.Dense(3, kernel_constraint="unit_norm"))
                model.compile(make(), "mse")
            results.append(trained(model, *data(11), batch_size=4))
        return results

    assert_equals_one_process(script, (2, 2))


@pytest.mark.parametrize(("merge_rows", "step"), [("auto", 0.134), (False, 0.134), (True, 0.1)])
def test_merge_rows_decides_what_adam_sees(merge_rows, step):
    def work(strategy):
        with strategy.scope():
            table, adam = tf.Variable(tf.zeros([2, 1])), keras.optimizers.Adam(0.1)

        def step(ids):
            row = tf.IndexedSlices(tf.constant([[strategy.rank + 1.0]]), ids, tf.shape(table))
            adam.apply([row], [table])

        batches = tf.data.Dataset.from_tensors([0, 0])
        strategy.run(step, (next(iter(strategy.experimental_distribute_dataset(batches))),))
        return table.numpy()[0, 0]

    assert workers.run_strategy(work, 2, merge_rows=merge_rows) == pytest.approx(
        [-step] * 2, abs=1e-3
    )


def custom_loop(scope):
    x, y = data(11)
    with scope():
        strategy = tf.distribute.get_strategy()
        model, error = network(), keras.metrics.MeanAbsoluteError()
        optimizer = keras.optimizers.Adam(0.1, global_clipnorm=0.1, gradient_accumulation_steps=2)

    def step(x, y):
        with tf.GradientTape() as tape:
            predictions = model(x)
            loss = tf.reduce_sum(tf.square(predictions - y)) / 5
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        error.update_state(y, predictions)

    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(5)
    run = tf.function(lambda batch: strategy.run(step, batch), reduce_retracing=True)
    for batch in strategy.experimental_distribute_dataset(dataset.repeat(2)):
        run(batch)
    return model.get_weights(), error.result().numpy()


def test_a_custom_loop_with_a_keras_optimizer(layout):
    assert_equals_one_process(custom_loop, layout)


def test_a_gradient_that_is_none_on_one_worker_is_a_mismatch():
    def work(strategy):
        with strategy.scope():
            variables, optimizer = [tf.Variable(0.0), tf.Variable(0.0)], SGD()
        gradients = [None if i == strategy.rank else tf.constant(1.0) for i in range(2)]
        return workers.error_of(strategy.run, lambda: optimizer.apply(gradients, variables))

    for kind, message in workers.run_strategy(work, 2):
        assert kind == "MismatchError"
        assert "no gradients at [0]" in message and "no gradients at [1]" in message


def test_a_custom_loop_refuses_what_was_made_outside_the_scope():
    strategy = tf_crossdev.MultiWorkerStrategy()
    outside, foreign = tf.Variable(0.0), SGD()
    with strategy.scope():
        inside, ours = tf.Variable(0.0), SGD()
    foreign.build([outside])
    with pytest.raises(tf_crossdev.CrossDevError, match=r"optimizer .* outside"):
        strategy.run(lambda: foreign.apply([tf.constant(1.0)], [inside]))
    with pytest.raises(tf_crossdev.CrossDevError, match=r"variable .* outside"):
        strategy.run(lambda: ours.apply([tf.constant(1.0)], [outside]))
