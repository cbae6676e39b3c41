"""Steps that mix the examples of a batch, as they are written for one process."""

import keras
import numpy as np
import tensorflow as tf

from tests import workers
from tests.keras.parity import assert_equals_one_process, data, network, trained
from tf_crossdev.data.feeds import Feed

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


def test_in_batch_negatives_are_exact_and_divided(cluster):
    assert_equals_one_process(two_towers, cluster, divided=0.95)


def test_mixing_in_code_that_needs_a_static_batch_size():
    def script(scope):
        return two_towers(scope, size_of=lambda x: int(x.shape[0]), count=14)

    assert_equals_one_process(script, (2, 1), divided=0.95)


def test_centring_over_the_batch():
    def script(scope):
        with scope():
            centre = keras.layers.Lambda(lambda x: x - keras.ops.mean(x, 0), name="centre")
            model = network(centre, keras.layers.Dense(2, kernel_initializer="zeros"))
            model.compile(SGD(0.1), "mse")
        return trained(model, *data(12), batch_size=7), model.predict(data(8)[0], 8, verbose=0)

    assert_equals_one_process(script, (2, 1))


class Reducing(keras.Sequential):
    reduce = staticmethod(tf.reduce_sum)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return self.reduce(tf.square(y - y_pred))


def test_a_loss_that_is_a_sum():
    def script(scope):
        with scope():
            model = Reducing(network().layers)
            model.compile(SGD(0.01))
        return trained(model, *data(12), batch_size=7)

    assert_equals_one_process(script, (2, 1))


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

    assert_equals_one_process(script, (2, 1))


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
    assert_equals_one_process(texts_of_any_length, layout, divided=0)


def test_python_code_and_state_in_a_step_run_as_often_as_in_one_process():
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


def test_eager_code_of_the_users_runs_once_a_step_on_the_whole_batch():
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
        return seen, sum("running it eagerly" in line for line in lines)

    assert workers.run_strategy(work, 2) == [([4, 4], 1)] * 2


def test_a_logged_value_that_is_no_mean():
    class Logging(keras.Sequential):
        def test_step(self, batch):
            return {"rows": tf.shape(batch[0])[0], "peak": tf.reduce_max(self(batch[0]))}

    def script(scope):
        with scope():
            model = Logging(network().layers)
            model.compile()
        return model.test_on_batch(*data(8), return_dict=True)

    assert assert_equals_one_process(script, (2, 1))["rows"] == np.int32(8)


def test_halves_of_the_batch_that_are_subtracted():
    def differences(x):
        a, b = tf.split(x, 2)
        return tf.concat([a - b, b - a], 0)

    def script(scope):
        with scope():
            model = keras.Sequential([keras.layers.Lambda(differences, output_shape=(1,))])
            model.compile(loss="mse")
        x = np.arange(64, dtype="float32")[:, None]
        return model.evaluate(x, 0 * x, batch_size=64, verbose=0)

    assert assert_equals_one_process(script, (2, 1), divided=0) == 1024


def similarities(x):
    return tf.reduce_mean(tf.reduce_logsumexp(tf.matmul(x, x, transpose_b=True), 1))


def sim_clr(model, x, y):
    views = tf.math.l2_normalize(model(tf.concat([x, x + 0.1 * y], 0)), 1)
    first, second = tf.split(views, 2)
    return similarities(views) - tf.reduce_mean(tf.reduce_sum(first * second, 1))


def barlow_twins(model, x, y):
    def standardized(z):
        return (z - tf.reduce_mean(z, 0)) / tf.math.reduce_std(z, 0)

    a, b = standardized(model(x)), standardized(model(x + 0.1 * y))
    correlation = tf.matmul(a, b, transpose_a=True) / tf.cast(tf.shape(x)[0], tf.float32)
    return tf.reduce_sum(tf.square(correlation - tf.eye(8)))


def mix_up(model, x, y):
    order = tf.random.shuffle(tf.range(tf.shape(x)[0]))
    return tf.reduce_mean(tf.square(model(0.7 * x + 0.3 * tf.gather(x, order)) - y))


def masked_mean(model, x, y):
    mask = tf.cast(y > 0, tf.float32)
    return tf.reduce_sum(model(x) ** 2 * mask) / tf.maximum(tf.reduce_sum(mask), 1)


LOSSES = {
    "SimCLR": sim_clr,
    "Barlow Twins": barlow_twins,
    "MixUp": mix_up,
    "a masked mean": masked_mean,
    "zero at first": lambda model, x, y: (
        similarities(model(x)) * tf.cast(model.optimizer.iterations, tf.float32)
    ),
    "compute_average_loss": lambda model, x, y: (
        tf.nn.compute_average_loss(model(x)[:, 0])
        + tf.nn.compute_average_loss(model(x)[:, 1] ** 2, global_batch_size=7)
    ),
}


class OwnLoss(keras.Sequential):
    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = self.loss_of(self, *batch)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"own": loss}


def test_losses_that_couple_the_examples(cluster):
    def script(scope):
        results = {}
        for name, loss in LOSSES.items():
            with scope():
                model = OwnLoss(
                    [keras.Input([4]), *map(keras.layers.Dense, [32, 8], ["tanh", None])]
                )
                model.loss_of = loss
                model.compile(SGD(0.01))
            results[name] = trained(model, *data(14), batch_size=7)
        return results

    assert_equals_one_process(script, cluster, divided=0.95)


def test_explain_names_the_op_that_needs_all_rows_and_one_notice_does_too():
    def in_order(x):
        return tf.sort(tf.tile(x, [1, 50]), 0)[:, :3]

    def work(strategy):
        with strategy.scope(), workers.logged() as lines:
            plain, mixing = network(), network(keras.layers.Lambda(in_order, output_shape=(3,)))
            unused = workers.error_of(strategy.explain, plain)
            for model in (plain, mixing):
                model.compile("sgd", "mse")
                trained(model, *data(12), batch_size=7)
            feed = Feed([tuple(map(tf.constant, data(7)))], True, 7, True)
            plain.train_function.step([feed])
            before = strategy.stats()["rounds"]
            plain.train_function.step([feed])
        made = strategy.stats()["rounds"] - before
        return unused, strategy.explain(plain), strategy.explain(mixing), made, lines

    unused, plain, mixing, made, (notice,) = workers.run_strategy(work, 2)[0]
    assert unused[0] == "CrossDevError" and "no step" in unused[1]
    assert (plain.divided, plain.collectives, plain.gathers, made) == (1, 1, (), 1)
    assert 4 * (15 + 4) <= plain.bytes < 200
    line = f":{in_order.__code__.co_firstlineno + 1}"
    assert mixing.divided < 0.9 and mixing.gathers[0].op == "TopKV2"
    assert mixing.gathers[0].line.endswith(line)
    assert all("TopKV2" in text and line in text for text in (notice, str(mixing)))
