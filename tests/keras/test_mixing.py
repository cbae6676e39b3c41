"""Code that mixes the examples of a batch is found, and the search leaves no trace."""

import keras
import numpy as np
import tensorflow as tf

from tests import workers
from tests.keras.parity import assert_equals_one_process, data, network, trained

SGD = keras.optimizers.SGD


class TwoTowers(keras.Model):
    def __init__(self, size_of=lambda x: tf.shape(x)[0]):
        super().__init__()
        self.size_of, self.dropout = size_of, keras.layers.Dropout(1e-9)
        self.towers = [keras.layers.Dense(3), keras.layers.Dense(3)]

    def call(self, pair, training=False):
        vectors = [tower(x) for tower, x in zip(self.towers, pair, strict=True)]
        return [self.dropout(x, training=training) for x in vectors]

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        scores = tf.matmul(*y_pred, transpose_b=True)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return loss(tf.range(self.size_of(scores)), scores)


def two_towers(scope, count=12, **options):
    with scope():
        model = TwoTowers(**options)
        model.compile(SGD(0.1))
    return trained(model, data(count, outputs=2), batch_size=7)


def test_in_batch_negatives_get_the_whole_batch_and_advice(cluster):
    assert_equals_one_process(two_towers, cluster, undivided=["all_gather"])


def test_mixing_is_found_in_code_that_needs_a_static_batch_size():
    def script(scope):
        return two_towers(scope, size_of=lambda x: int(x.shape[0]), count=14)

    assert_equals_one_process(script, (3, 1), undivided=["all_gather"])


def test_the_layer_that_mixes_is_named_even_before_a_kernel_of_zeros():
    def script(scope):
        with scope():
            centre = keras.layers.Lambda(lambda x: x - keras.ops.mean(x, 0), name="centre")
            model = network(centre, keras.layers.Dense(2, kernel_initializer="zeros"))
            model.compile(SGD(0.1), "mse")
        return trained(model, *data(12), batch_size=7), model.predict(data(8)[0], 8, verbose=0)

    assert_equals_one_process(script, (3, 1), undivided=["the layer 'centre'"])


class Reducing(keras.Sequential):
    reduce = staticmethod(tf.reduce_sum)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return self.reduce(tf.square(y - y_pred))


def test_a_sum_that_is_taken_for_a_mean_is_found():
    def script(scope):
        with scope():
            model = Reducing(network().layers)
            model.compile(SGD(0.01))
        return trained(model, *data(12), batch_size=7)

    assert_equals_one_process(script, (2, 1), undivided=['pass own_loss="sum"'])


def test_a_mean_that_is_said_to_be_a_sum_is_found_unless_it_allows_for_the_replicas():
    def work(strategy):
        counts = []
        for reduce in (lambda x: tf.nn.compute_average_loss(x[:, 0]), tf.reduce_mean):
            with strategy.scope(), workers.logged() as lines:
                model = Reducing(network().layers)
                model.reduce = reduce
                model.compile(SGD(0.01))
                model.test_on_batch(*data(8))
            counts.append(sum('pass own_loss="mean"' in line for line in lines))
        return counts

    assert workers.run_strategy(work, 2, own_loss="sum") == [[0, 1]] * 2


class Gathering(TwoTowers):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        everyones = tf.distribute.get_replica_context().all_gather(y_pred, axis=0)
        return tf.reduce_mean(tf.reduce_logsumexp(tf.matmul(*everyones, transpose_b=True), 1))


def test_code_that_gathers_the_rows_itself_stays_divided():
    def script(scope):
        with scope():
            model = Gathering()
            model.compile(SGD(0.1))
        return trained(model, data(9, outputs=2), batch_size=7)

    assert_equals_one_process(script, (3, 1))


def texts_of_any_length(scope):
    texts = tf.constant(
        [" ".join("abc"[i * j % 3] for j in range(1 + i * i % 7)) for i in range(12)]
    )
    dataset = tf.data.Dataset.from_tensor_slices((texts, data(12)[1])).batch(7)
    with scope():
        inputs = keras.Input([], dtype="string")
        ids = keras.layers.TextVectorization(vocabulary=list("abc"))(inputs)
        pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(5, 2)(ids))
        model, to_ids = keras.Model(inputs, keras.layers.Dense(1)(pooled)), keras.Model(inputs, ids)
        model.compile(SGD(0.5), "mse")
    return trained(model, dataset), to_ids.predict(dataset.take(1), verbose=0)


def test_texts_are_padded_as_in_one_process(layout):
    assert_equals_one_process(texts_of_any_length, layout)


def test_the_rehearsal_leaves_no_trace():
    def script(scope):
        calls, noise = [], iter(tf.data.Dataset.range(100, output_type=tf.float32))

        class Busy(keras.Layer):
            def build(self, _):
                self.steps = self.add_weight(shape=[], initializer="zeros", trainable=False)
                self.seeds = keras.random.SeedGenerator(0)

            def call(self, x):
                self.steps.assign_add(1.0)
                tf.py_function(lambda: calls.append(1), [], [])
                return x + 0.01 * next(noise) + 0 * keras.random.normal([], seed=self.seeds)

            def compute_output_shape(self, shape):
                return shape

        with scope():
            model = network(Busy())
            model.compile(SGD(0.1), "mse", metrics=["mae"])
        result = trained(model, *data(12), batch_size=7)
        return result, len(calls), model.layers[1].seeds.state.numpy()

    assert assert_equals_one_process(script, (2, 1))[1] == 4


def test_eager_code_of_the_users_runs_once_a_step_and_is_said_to_be_unchecked():
    def work(strategy):
        seen = []

        class Noting(keras.Layer):
            def call(self, x):
                seen.append(len(x))
                return x

            def compute_output_shape(self, shape):
                return shape

        with strategy.scope(), workers.logged() as lines:
            model = network(Noting())
            model.compile("sgd", "mse", run_eagerly=True)
            trained(model, *data(8), batch_size=4, epochs=1)
        return seen, sum("nothing checks" in line for line in lines)

    assert workers.run_strategy(work, 2) == [([2, 2], 1)] * 2


def test_a_logged_value_that_is_no_mean_is_found():
    class Logging(keras.Sequential):
        def test_step(self, batch):
            return {"rows": tf.shape(batch[0])[0], "peak": tf.reduce_max(self(batch[0]))}

    def script(scope):
        with scope():
            model = Logging(network().layers)
            model.compile()
        return model.test_on_batch(*data(8), return_dict=True)

    assert assert_equals_one_process(script, (3, 1), undivided=["peak"])["rows"] == np.int32(8)
