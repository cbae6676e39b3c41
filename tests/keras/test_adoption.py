"""Models that were made outside of the scope, while a strategy of several workers is open."""

import concurrent.futures

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.keras import parity
from tests.marks import exhaustive

X, Y = parity.data(20)


def compiled(*middle):
    model = parity.network(*middle)
    model.compile(keras.optimizers.Adam(0.05, epsilon=1e-3), "mse", metrics=["mae"])
    return model


def without_scope(_):
    model = compiled(keras.layers.BatchNormalization(), keras.layers.Dropout(0.2))
    traced_before = tf.function(lambda: model(X))
    traced_before()
    result = parity.trained(model, X, Y, batch_size=8, validation_split=0.2)
    return result, traced_before().numpy(), model.predict(X, verbose=0)


@pytest.mark.parametrize("layout", [(3, 1), *map(exhaustive, [(2, 1), (2, 2)])], ids=str)
def test_a_model_without_a_scope_equals_one_process_and_earlier_traces_follow_it(layout):
    _, traced, predicted = parity.assert_equals_one_process(without_scope, layout)
    np.testing.assert_allclose(traced, predicted, 1e-5, 1e-6)


def test_a_loaded_model_goes_on_with_its_optimizer_divided_and_the_chiefs_weights(tmp_path):
    path, model = tmp_path / "model.keras", compiled()
    model.fit(X, Y, verbose=0)
    model.save(path)
    expected = parity.trained(model, X, Y, batch_size=8)

    def work(strategy):
        model = keras.saving.load_model(path)
        model.weights[0].assign_add(tf.fill([4, 3], float(strategy.rank)))
        result = parity.trained(model, X, Y, batch_size=8)
        is_shared = model.optimizer.variables[-1].value.values[0].crossdev_region is not None
        return result, strategy.explain(model).divided, is_shared

    for result, *facts in workers.run_strategy(work, 2):
        parity.assert_close(result, expected)
        assert facts == [1, True]


def test_models_stay_local_inside_alone_in_callbacks_and_in_other_threads():
    def work(strategy):
        keras.utils.set_random_seed(0)
        model, apart, probe, threaded = (compiled() for _ in range(4))
        own = X[: 1 + strategy.rank]
        with strategy.alone():
            apart.fit(own, Y[: len(own)], verbose=0)
        monitor = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: probe.predict(own, verbose=0)
        )
        model.fit(X, Y, callbacks=[monitor], verbose=0)
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            rows = [
                len(thread.submit(x.predict, own, verbose=0).result()) for x in (threaded, model)
            ]
        return [x.distribute_strategy is strategy for x in (model, apart, probe, threaded)], rows

    for rank, result in enumerate(workers.run_strategy(work, 2)):
        assert result == ([True, False, False, False], [1 + rank] * 2)


@pytest.mark.exhaustive
def test_a_table_that_every_worker_holds_whole_is_divided_at_the_first_loop():
    ids = np.arange(40).reshape(20, 2) * 1000

    def script(_):
        table = tf_crossdev.ShardedEmbedding(None, 2, combiner="sum")
        table.set_rows(ids[:5], np.ones([5, 2, 2]))
        model = keras.Sequential([keras.Input([2], dtype="int64"), table])
        model.compile(keras.optimizers.Adagrad(0.1), "mse")
        model.fit(ids, X[:, :2], batch_size=8, shuffle=False, verbose=0)
        known = np.sort(np.concatenate(list(table.ids())))
        return table.get_rows(ids), known, len(table.table.shard) < 40 or table.table.workers == 1

    _, known, is_divided = parity.assert_equals_one_process(script, (2, 1), divided=0.9)
    assert known.tolist() == ids.ravel().tolist() and is_divided


@pytest.mark.parametrize("devices", [1, exhaustive(2)])
def test_after_adoption_a_plain_optimizer_and_an_earlier_trace_of_a_metric_still_work(devices):
    def script(_):
        model, metric, optimizer = parity.network(), keras.metrics.Sum(), keras.optimizers.Adam()
        model.counted = metric
        count = tf.function(lambda: metric.update_state(3.0))
        count()
        model.predict(X, verbose=0)
        count()

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(X))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        step(), tf.function(step)()
        return model.get_weights(), metric.result().numpy(), parity.OnEachDevice(model.weights)

    assert parity.assert_equals_one_process(script, (2, devices))[1] == 6
