"""Batches that leave a replica without rows, or that cannot be cut into rows."""

import functools
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.keras.parity import assert_equals_one_process, data, trained
from tf_crossdev.data import feeds


class NeedsRows(keras.Layer):
    def call(self, x):
        tf.debugging.assert_positive(tf.shape(x)[0], "a layer was given no rows")
        return x


def ctc(scope):
    generator = np.random.default_rng(0)
    x, labels = generator.normal(size=[17, 6, 4]), generator.integers(1, 4, [17, 2])
    with scope():
        model = keras.Sequential([keras.Input([6, 4]), NeedsRows(), keras.layers.Dense(4)])
        model.compile(keras.optimizers.SGD(0.1), keras.losses.CTC())
    return trained(model, x, labels, batch_size=8, epochs=1)


def test_no_replica_runs_on_no_rows(cluster):
    assert_equals_one_process(ctc, cluster, divided=0.95)


@pytest.mark.exhaustive
def test_a_worker_that_has_run_out_adds_nothing_whatever_the_others_shapes():
    generator = np.random.default_rng(0)
    ids = generator.integers(1, 5, [8, 5]) * (np.arange(5) < np.repeat([2, 3, 5, 4], 2)[:, None])
    y = data(8)[1]

    def script(scope):
        with scope():
            layers = [
                keras.layers.Embedding(5, 2, mask_zero=True),
                keras.layers.GlobalAveragePooling1D(),
                NeedsRows(),
                keras.layers.BatchNormalization(synchronized=True),
            ]
            model = keras.Sequential([*layers, keras.layers.Dense(1)])
            model.compile("adam", lambda y, outputs: (y - outputs) ** 2, metrics=["mae"])
            strategy = tf.distribute.get_strategy()
        if strategy.num_replicas_in_sync == 1:
            return trained(model, ids, y, batch_size=4)

        def batches():  # Worker 0 has none at all.
            for start in [[], [0, 4], [2, 6]][strategy.rank]:
                own = ids[start : start + 2]
                yield own[:, own.any(0)], y[start : start + 2]

        specs = tf.TensorSpec([None, None], tf.int64), tf.TensorSpec([None, 1])
        dataset = tf.data.Dataset.from_generator(batches, output_signature=specs)
        return trained(model, strategy.distribute_datasets_from_function(lambda _: dataset))

    assert_equals_one_process(script, (3, 1), rtol=1e-3)


def with_a_table(count=17):
    """The last batch has as many rows as the table."""
    x, y = data(count, outputs=5)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(12)
    return dataset.map(lambda x, y: ({"rows": x, "weights": tf.range(5.0)}, y))


class Weighing(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(5)

    def call(self, inputs):
        return self.dense(inputs["rows"]) * inputs["weights"]


def table_beside_rows(scope):
    with scope():
        model = Weighing()
        model.compile("sgd", "mse")
    return trained(model, with_a_table())


def test_a_tensor_without_rows_is_not_cut(cluster):
    assert_equals_one_process(table_beside_rows, cluster, divided=0)


def count_batches(strategy, batches):
    count = 0
    for batch in batches:
        strategy.run(tf.nest.flatten, (batch,))
        count += 1
    return count


def test_a_loop_of_the_users_own_is_told_of_such_a_tensor_and_of_an_empty_share(cluster):
    def work(strategy):
        results = []
        run = functools.partial(count_batches, strategy)
        for loop in (run, tf.function(run)):
            short = tf.data.Dataset.range(4).batch(3)
            with workers.logged() as lines:
                assert loop(strategy.experimental_distribute_dataset(short)) == 2
            error = workers.error_of(loop, strategy.experimental_distribute_dataset(with_a_table()))
            results.append((sum("empty share" in line for line in lines), error[1]))
        return results

    for rank, results in enumerate(workers.run_strategy(work, *cluster)):
        for warnings, message in results:
            assert warnings == (rank > 0)
            assert re.search(r"rows\W+ has 12, .*weights\W+ has 5", message)


def per_worker_batch(strategy, dataset):
    iterator = iter(strategy.distribute_datasets_from_function(lambda _: dataset))
    feed = iterator.next_feed()
    padding = iterator.source.padding or [None] * len(tf.nest.flatten(feed.batches[0]))
    comm = strategy.extended.comm
    return [
        x.numpy().tolist() for x in feeds.global_batch(comm, feed, 1, padding).whole(comm).leaves
    ]


def test_per_worker_batches_are_padded_as_their_pipeline_pads_or_are_refused():
    def work(strategy):
        rank, once = strategy.rank, tf.data.Dataset.from_tensors
        texts = tf.data.Dataset.range(1 + rank, 3 + rank).map(lambda n: tf.range(n))
        return [
            per_worker_batch(
                strategy, texts.padded_batch(2, padding_values=np.int64(-1)).prefetch(1)
            ),
            per_worker_batch(strategy, once((tf.fill([1 + rank], rank), 7))),
            workers.error_of(per_worker_batch, strategy, once(tf.ones([2, 1 + rank]))),
            workers.error_of(per_worker_batch, strategy, once((tf.ones([2]), rank))),
        ]

    for padded, with_scalar, widths, scalars in workers.run_strategy(work, 2):
        assert padded == [[[0, -1, -1], [0, 1, -1], [0, 1, -1], [0, 1, 2]]]
        assert with_scalar == [[0, 1, 1], 7]
        assert widths[0] == scalars[0] == "MismatchError"
        assert "(1,), (2,)" in widths[1] and "padded_batch" in widths[1]
        assert "no row for each example" in scalars[1]
