"""The kinds of input that Keras's loops take, and batches that do not divide evenly."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.keras.parity import assert_equals_one_process, assert_identical, data, network, trained
from tests.marks import exhaustive
from tf_crossdev.keras import compat


@pytest.fixture(params=[(2, 1), *map(exhaustive, [(3, 1), (2, 2), (1, 4)])], ids=str)
def layout(request):
    """Workers, and devices a worker. The batches here are uneven for two workers too."""
    return request.param


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, size):
        super().__init__()
        self.x, self.y, self.size = x, y, size

    def __len__(self):
        return -(-len(self.x) // self.size)

    def __getitem__(self, i):
        rows = slice(i * self.size, (i + 1) * self.size)
        return self.x[rows], self.y[rows]


def every_kind_of_input(scope):
    x, y = data(22)
    with scope():
        model = network()
        model.compile("sgd", "mse", metrics=["mae"])
        named = {name: keras.Input([2], name=name) for name in "ab"}
        output = keras.layers.Dense(1)(keras.layers.Concatenate()(list(named.values())))
        on_dicts = keras.Model(named, output)
        on_dicts.compile("sgd", "mse")
    generator = ((x[i : i + 11], y[i : i + 11]) for i in [0, 11] * 5)
    return [
        trained(model, x, y, batch_size=11),
        trained(model, tf.data.Dataset.from_tensor_slices((x, y)).batch(11)),
        trained(model, Batches(x, y, 11)),
        trained(model, generator, steps_per_epoch=3),
        trained(on_dicts, {"a": x[:, :2], "b": x[:, 2:]}, y, batch_size=11),
    ]


def test_fit_takes_arrays_datasets_dicts_and_generators(layout):
    assert_equals_one_process(every_kind_of_input, layout)


def short_last_batches(scope):
    with scope():
        model = network()
        model.compile("sgd", "mse", metrics=["mae", keras.metrics.RootMeanSquaredError()])
    return [
        trained(model, *data(9), batch_size=8),
        trained(model, *data(13), batch_size=8),
        model.evaluate(*data(9), batch_size=8, verbose=0),
        model.predict(data(7)[0], batch_size=5, verbose=0),
        model.train_on_batch(*data(7)),
        model.test_on_batch(*data(7)),
        model.predict_on_batch(data(7)[0]),
        model.predict_on_batch(data(1)[0]),
    ]


def test_replicas_with_few_rows_or_none_count_for_just_those(layout):
    result = assert_equals_one_process(short_last_batches, layout)
    assert len(result[3]) == len(result[6]) == 7


def test_only_a_model_with_several_outputs_asks_how_keras_traces_a_step():
    def script(scope):
        x, y = data(7)
        with scope():
            single = network()
            double = keras.Model(single.inputs, [single.outputs[0], 2 * single.outputs[0]])
            single.compile("sgd", "mse")
            double.compile("sgd", ["mse", "mae"])
        with mock.patch.object(compat, "traces_for_first_batch", side_effect=AssertionError):
            single.evaluate(x, y, batch_size=4, verbose=0)
        return [double.evaluate(x[:n], [y[:n]] * 2, batch_size=4, verbose=0) for n in (7, 4)]

    assert_equals_one_process(script, (1, 1))


def convolution_and_pooling():
    layers = keras.layers
    middle = layers.Reshape([3, 1]), layers.Conv1D(2, 2), layers.MaxPool1D(), layers.Flatten()
    return network(*middle)


@pytest.mark.exhaustive
def test_convolution_and_pooling_are_not_given_an_empty_share():
    def script(scope):
        with scope():
            single = convolution_and_pooling()
            model = keras.Model(single.inputs, [single.outputs[0], 2 * single.outputs[0]])
            model.compile("adam", ["mse", "mae"], metrics=[["mae"], []])
        x, y = data(10)
        results = [trained(model, x, [y, y], batch_size=8), model.predict(x, 8, verbose=0)]
        model.run_eagerly = True
        return results, model.train_on_batch(x[:1], [y[:1], y[:1]])

    assert_equals_one_process(script, (2, 2))


def test_a_convolution_goes_on_when_one_worker_has_run_out():
    x, y = data(6)

    def script(scope):
        with scope():
            model, strategy = convolution_and_pooling(), tf.distribute.get_strategy()
            model.compile("sgd", "mse")

        def own(context):
            rows = [[0, 1], [2, 3, 4, 5]][context.input_pipeline_id]
            return tf.data.Dataset.from_tensor_slices((x[rows], y[rows])).batch(2)

        if strategy.num_replicas_in_sync == 1:
            return trained(model, x, y, batch_size=4)
        return trained(model, strategy.distribute_datasets_from_function(own))

    assert_equals_one_process(script, (2, 1))


def loop_options(scope):
    x, y = data(30)
    with scope():
        model = network()
        model.compile("sgd", "mse", steps_per_execution=2)
    repeated = tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(7)
    return [
        trained(model, x, y, batch_size=5, validation_split=0.3),
        trained(model, repeated, steps_per_epoch=4, validation_data=repeated, validation_steps=2),
        trained(model, x, y, batch_size=6, shuffle=True),
        model.predict(x, batch_size=7, verbose=0),
    ]


@pytest.mark.exhaustive
def test_validation_split_and_step_counts():
    assert_equals_one_process(loop_options, (2, 2))


class OnText(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = self.add_weight(shape=[16, 2])
        self.head = keras.layers.Dense(1)

    def call(self, inputs):
        words = tf.gather(self.table, tf.strings.to_hash_bucket_fast(inputs["word"], 16))
        bags = tf.reduce_sum(
            tf.ragged.map_flat_values(tf.gather, self.table.value, inputs["ids"]), 1
        )
        return self.head(words + bags + tf.sparse.sparse_dense_matmul(inputs["hot"], self.table))


def text_features(count):
    return {
        "word": tf.constant([f"wörd {i}" * (i % 3) for i in range(count)]),
        "ids": tf.ragged.constant([list(range(i % 4)) for i in range(count)], ragged_rank=1),
        "hot": tf.sparse.from_dense(np.eye(count, 16, dtype="float32")),
    }


def ragged_sparse_and_strings(scope):
    dataset = tf.data.Dataset.from_tensor_slices((text_features(9), data(9)[1])).batch(4)
    with scope():
        model = OnText()
        model.compile("sgd", "mse")
    return trained(model, dataset), model.predict(dataset, verbose=0)


def test_ragged_sparse_and_string_features():
    assert_equals_one_process(ragged_sparse_and_strings, (2, 2), divided=0.1)


class Tally(keras.Metric):
    """How often each label has been seen."""

    def __init__(self, count):
        super().__init__(name="tally")
        self.seen = self.add_variable([count], "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        labels = tf.cast(tf.reshape(y_true, [-1]), tf.int32)
        self.seen.assign_add(tf.reduce_sum(tf.one_hot(labels, self.seen.shape[0]), 0))

    def result(self):
        return tf.reduce_sum(self.seen)


def counting_model(strategy, count):
    with strategy.scope():
        model, tally = network(), Tally(count)
        model.compile(keras.optimizers.SGD(1e-4), "mse", metrics=[tally])
    return model, tally


class Reshuffled(Batches):
    def on_epoch_end(self):
        order = np.random.default_rng(int(self.y[0, 0])).permutation(len(self.x))
        self.x, self.y = self.x[order], self.y[order]


def test_each_example_is_used_once_however_it_is_shuffled(layout, tmp_path):
    for name, numbers in {"a": range(20), "b": range(20, 21), "c": range(21, 23)}.items():
        (tmp_path / name).write_text("".join(f"{number}\n" for number in numbers))

    def work(strategy):
        keras.utils.set_random_seed(strategy.rank)
        x, y = data(23)[0], np.arange(23, dtype="float32")[:, None]
        model, tally = counting_model(strategy, 23)
        lines = tf.data.TextLineDataset(tf.data.Dataset.list_files(str(tmp_path / "*")))
        inputs = [
            {"x": x, "y": y, "batch_size": 8, "shuffle": True},
            {"x": tf.data.Dataset.from_tensor_slices((x, y)).shuffle(23).batch(8)},
            {"x": lines.map(lambda n: (tf.ones(4), [tf.strings.to_number(n)])).batch(8)},
            {"x": Reshuffled(x, y, 8)},
        ]
        seen = []
        for arguments in inputs:
            trained(model, **arguments)
            seen.append(tally.seen.numpy())
        return seen, model.get_weights()

    results = workers.run_strategy(work, *layout)
    np.testing.assert_array_equal(results[0][0], np.ones([4, 23]))
    assert_identical(results)


def test_workers_with_unequal_numbers_of_batches_finish_together(layout):
    total = 2 * (10 * layout[0] + 1)

    def work(strategy):
        labels = np.arange(total, dtype="float32")[:, None]
        batches = tf.data.Dataset.from_tensor_slices((data(total)[0], labels)).batch(2)
        model, tally = counting_model(strategy, total)
        own = batches.shard(strategy.num_workers, strategy.num_workers - 1 - strategy.rank)
        trained(model, strategy.distribute_datasets_from_function(lambda _: own))
        seen = [tally.seen.numpy()]
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        trained(model, own.with_options(options))
        return [*seen, tally.seen.numpy()], model.get_weights()

    results = workers.run_strategy(work, *layout)
    np.testing.assert_array_equal(results[0][0], np.ones([2, total]))
    assert_identical(results)


@pytest.mark.parametrize("shape", [exhaustive((2, 1)), (3, 1), (2, 2)])
def test_workers_with_different_data_are_told_so(shape):
    def work(strategy):
        with strategy.scope():
            model = network()
            model.compile("sgd", "mse")
        x, y = data(12, seed=int(strategy.rank == 1))
        sharded = tf.data.Dataset.from_tensor_slices(data(12)).shard(shape[0], strategy.rank)
        longer = (data(12) for _ in range(3 + strategy.rank))
        return [
            workers.error_of(trained, model, x, y),
            workers.error_of(trained, model, sharded.batch(2)),
            workers.error_of(trained, model, longer),
        ]

    for arrays, sharded, longer in workers.run_strategy(work, *shape):
        assert arrays[0] == sharded[0] == longer[0] == "MismatchError"
        assert arrays[1].startswith("worker 1 and worker 0 were given different data")
        assert "Seed" in arrays[1] and "strategy.per_worker" in arrays[1]
        assert "equally long" in longer[1]


def test_replicas_draw_different_random_numbers(layout):
    class Noise(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dropout = keras.layers.Dropout(0.5, seed=1)

        def call(self, x):
            draws = [tf.random.normal(tf.shape(x)), keras.random.normal(keras.ops.shape(x))]
            return tf.stack([self.dropout(x, training=True), *draws], 1)

    def work(strategy):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = keras.Sequential([Noise()])
        return model.predict(np.ones([strategy.num_replicas_in_sync, 64], "float32"), verbose=0)

    draws = workers.run_strategy(work, *layout)[0]
    for kind in range(3):
        assert len(np.unique(draws[:, kind], axis=0)) == layout[0] * layout[1]
