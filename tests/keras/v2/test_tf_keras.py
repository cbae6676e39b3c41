"""Keras 2. It is loaded only by workers of its own, so that no other test meets it."""

import contextlib
import functools
import os

import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.keras.parity import assert_close, assert_identical, data
from tests.marks import exhaustive
from tests.strategy.saving.together import assert_one_writer, saved_by_all
from tests.strategy.saving.ways import OF_TF_KERAS

_pool, _plain = workers.Pool(), workers.Pool()


def legacy():
    import tf_keras

    return tf_keras


def on_workers(work, count=2, devices=1, **options):
    places = [x | {"TF_USE_LEGACY_KERAS": "1"} for x in workers.environments(count)]
    _pool.start(workers.with_strategy(work, devices, options), places)
    return _pool.results()


def assert_equals_one_process(script, count=2, devices=1):
    def seeded(scope):
        keras = legacy()
        keras.utils.set_random_seed(1)
        return script(keras, scope)

    _plain.start(lambda _: seeded(contextlib.nullcontext), [{"TF_USE_LEGACY_KERAS": "1"}])
    try:
        results = on_workers(lambda strategy: seeded(strategy.scope), count, devices)
    finally:
        (expected,) = _plain.results()
    assert_close(results[0], expected)
    assert_identical(results)


def outcome(model, *args, **options):
    history = model.fit(*args, **{"epochs": 2, "shuffle": False, "verbose": 0, **options})
    return model.get_weights(), history.history


@pytest.mark.parametrize(
    "layout", [(3, 1), pytest.param((2, 2), marks=pytest.mark.exhaustive)], ids=str
)
def test_uneven_batches_and_an_empty_replica(layout):
    def script(keras, scope):
        x, y = data(9)
        with scope():
            first = keras.layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1")
            normal = keras.layers.BatchNormalization(synchronized=True)
            model = keras.Sequential([first, normal, keras.layers.Dense(1, "sigmoid")])
            metrics = ["mae", keras.metrics.AUC(name="auc"), keras.metrics.TruePositives(name="n")]
            model.compile(keras.optimizers.SGD(0.1, clipnorm=0.5), "mse", metrics)
        y, weights = (y > 0).astype("float32"), np.arange(9) / 4
        return [
            outcome(model, x, y, 7, sample_weight=weights, validation_data=(x[:8], y[:8])),
            model.evaluate(x, y, batch_size=4, verbose=0),
            model.predict(x, batch_size=4, verbose=0),
            model.train_on_batch(x[:5], y[:5]),
        ]

    assert_equals_one_process(script, *layout)


@pytest.mark.exhaustive
def test_masks_a_summed_loss_and_several_steps_a_call():
    def script(keras, scope):
        ids = np.random.default_rng(0).integers(1, 6, (7, 4)) * np.tri(7, 4, dtype=int)
        with scope():
            given = keras.Input([4], dtype="int64")
            rows = keras.layers.Embedding(6, 3, mask_zero=True)(given)
            heads = [keras.layers.Dense(1, name=name)(rows) for name in "ab"]
            model = keras.Model(given, heads)
            losses = ["mse", keras.losses.MeanAbsoluteError("sum")]
            model.compile(keras.optimizers.Adagrad(0.1), losses, "mae", steps_per_execution=2)
        return outcome(model, ids, [np.cos(ids)[..., None]] * 2, 3)

    assert_equals_one_process(script)


def own_step(keras, scope, eager):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.tracker = keras.layers.Dense(1), keras.metrics.Mean("tracked")

        def call(self, x):
            return self.dense(x)

        @tf.function
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                errors = tf.square(self(batch[0]) - batch[1])[:, 0]
                loss = tf.reduce_mean(errors) + tf.nn.compute_average_loss(errors, None, 3)
            gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, self.dense.weights), 1)
            if self.optimizer.iterations >= 0:  # It needs AutoGraph.
                loss = 2 * loss
            self.optimizer.apply_gradients(zip(gradients, self.dense.weights, strict=True))
            self.tracker.update_state(loss)
            return {"tracked": self.tracker.result(), "last": loss}

    with scope():
        model = Own()
        model.compile("sgd", run_eagerly=eager)
    return outcome(model, *data(7), 3)[1], model.dense.get_weights()


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_step_of_the_users_own(eager):
    assert_equals_one_process(functools.partial(own_step, eager=eager))


@pytest.mark.exhaustive
def test_a_ranking_model_of_tensorflow_recommenders():
    def script(keras, scope):
        import tensorflow_recommenders as tfrs

        class Ranking(tfrs.Model):
            def __init__(self):
                super().__init__()
                lookup = keras.layers.StringLookup(vocabulary=list("abcd"))
                self.user = keras.Sequential([lookup, keras.layers.Embedding(5, 3)])
                self.film, self.top = keras.layers.Embedding(9, 3), keras.layers.Dense(1)
                error = keras.metrics.RootMeanSquaredError()
                self.task = tfrs.tasks.Ranking(keras.losses.MeanSquaredError(), [error])

            def call(self, x):
                return self.top(tf.concat([self.user(x["user"]), self.film(x["film"])], 1))

            def compute_loss(self, x, training=False):
                return self.task(x["stars"], self(x))

        ratings = {"user": list("abcdabcaa"), "film": np.arange(9) % 5, "stars": np.arange(9.0) % 4}
        dataset = tf.data.Dataset.from_tensor_slices(ratings).shuffle(9, seed=1).batch(4)
        with scope():
            model = Ranking()
            model.compile(keras.optimizers.Adagrad(0.1))
        history = outcome(model, dataset, epochs=3)[1]
        assert history["root_mean_squared_error"][2] < history["root_mean_squared_error"][0]
        return history, [x.numpy() for x in model.trainable_weights]

    assert_equals_one_process(script)


def test_batch_normalization_dropout_and_retrieval():
    def script(keras, scope):
        import tensorflow_recommenders as tfrs

        class Retrieving(tfrs.Model):
            def __init__(self):
                super().__init__()
                self.user, self.film = keras.layers.Embedding(9, 3), keras.layers.Embedding(9, 3)
                self.task = tfrs.tasks.Retrieval()

            def compute_loss(self, x, training=False):
                return self.task(self.user(x["user"]), self.film(x["film"]))

        layers = keras.layers
        with scope():
            middle = (
                layers.Conv2D(2, 2, padding="same"),
                layers.BatchNormalization(),
                layers.Dropout(0.3),
            )
            last = layers.Flatten(), layers.BatchNormalization(), layers.Dense(1)
            model, towers = (
                keras.Sequential([layers.Reshape([2, 2, 1]), *middle, *last]),
                Retrieving(),
            )
            model.compile("sgd", "mse")
            towers.compile(keras.optimizers.Adagrad(0.1))
        pairs = tf.data.Dataset.from_tensor_slices({"user": np.arange(9), "film": np.arange(9) % 5})
        history = outcome(towers, pairs.batch(5))[1]
        return outcome(model, *data(12), 7), history, [x.numpy() for x in towers.trainable_weights]

    assert_equals_one_process(script)


def test_only_the_chief_writes_and_a_stop_reaches_all(tmp_path):
    def work(strategy):
        keras, folder = legacy(), tmp_path / str(strategy.rank)
        folder.mkdir()
        with strategy.scope():
            layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)]
            model = keras.Sequential([*layers, keras.layers.Dense(1)])
            model.compile("adam", "mse", ["mae"])

        def stop(epoch, logs):
            model.stop_training = strategy.rank == epoch == 1

        callbacks = [
            keras.callbacks.ModelCheckpoint(str(folder / "weights"), save_weights_only=True),
            keras.callbacks.CSVLogger(str(folder / "log.csv")),
            keras.callbacks.LambdaCallback(on_epoch_end=stop),
        ]
        with workers.logged() as lines:  # With a shuffle that has no seed.
            weights, history = outcome(
                model, *data(9), 4, epochs=5, shuffle=True, callbacks=callbacks
            )
        if strategy.is_chief:
            model.save(folder / "model.h5")
        return weights, len(history["loss"]), sorted(os.listdir(folder)), "\n".join(lines)

    chief, other = on_workers(work)
    np.testing.assert_equal(chief[:2], other[:2])
    assert chief[1] == 2 and {"weights.index", "log.csv", "model.h5"} <= set(chief[2])
    assert other[2] == []
    assert "is divided" not in chief[3]


@pytest.mark.parametrize(
    "names", [["save to m.h5", "save_weights to m"], exhaustive(list(OF_TF_KERAS))]
)
def test_all_save_to_one_path_and_one_writes(names, tmp_path):
    chosen = {key: way for key, way in OF_TF_KERAS.items() if key.endswith(tuple(names))}
    assert_one_writer(on_workers(lambda s: saved_by_all(s, chosen, tmp_path)), tmp_path)


def test_a_load_that_fails_changes_nothing(tmp_path):
    def work(strategy):
        keras = legacy()
        with strategy.scope():
            saved, model = (
                keras.Sequential([keras.Input([2]), *map(keras.layers.Dense, [2, last])])
                for last in (1, 3)
            )
        saved.save_weights(path := str(tmp_path / "m.weights.h5"))
        before = model.get_weights()
        assert workers.error_of(model.load_weights, path)[0] == "ValueError"
        np.testing.assert_equal(model.get_weights(), before)

    on_workers(work)


def test_a_weight_that_one_worker_sets_is_named():
    def work(strategy):
        keras = legacy()
        with strategy.scope():
            model = keras.Sequential([keras.layers.Dense(1)])
            model.compile("sgd", "mse", jit_compile=True)

        def drift(*_):
            model.weights[1].assign([strategy.rank])

        hooks = [keras.callbacks.LambdaCallback(on_epoch_end=drift)]
        return workers.error_of(outcome, model, *data(4), callbacks=hooks)[1]

    for message in on_workers(work):
        assert "no longer hold the same variables" in message and "bias" in message


def test_a_loop_of_the_users_own():
    x, y = data(6)

    def work(strategy):
        keras = legacy()
        with strategy.scope():
            dense = keras.layers.Dense(1, kernel_initializer="zeros", input_shape=[4])
            model, optimizer = keras.Sequential([dense]), keras.optimizers.SGD(0.5)

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(x) * y)
            optimizer.apply_gradients(
                zip(tape.gradient(loss, model.weights), model.weights, strict=True)
            )

        dataset = tf.data.Dataset.from_tensors((x, y)).repeat(2)
        for batch in strategy.experimental_distribute_dataset(dataset):
            tf.function(lambda batch=batch: strategy.run(step, batch))()
        return model.get_weights()[0], optimizer.iterations.numpy()

    for kernel, iterations in on_workers(work, 2, 2):
        np.testing.assert_allclose(kernel, -x.T @ y, rtol=1e-5)
        assert iterations == 2


def test_a_sequence_is_shuffled_alike_and_refused_if_it_differs_by_worker():
    def work(strategy):
        keras = legacy()

        class Batches(keras.utils.Sequence):
            def __init__(self, seed):
                self.seed = seed

            def __len__(self):
                return 5

            def __getitem__(self, i):
                return data(4, seed=self.seed + i)

        keras.utils.set_random_seed(strategy.rank)
        with strategy.scope():
            model = keras.Sequential([keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        result = outcome(model, Batches(0), shuffle=True)
        return result, workers.error_of(outcome, model, Batches(9 * strategy.rank))[1]

    results, messages = zip(*on_workers(work), strict=True)
    assert_identical(results)
    assert all("divide_input=False" in message for message in messages)


@pytest.mark.exhaustive
def test_per_worker_arrays_of_unequal_lengths_are_joined_in_rank_order():
    def script(keras, scope):
        (x, y), strategy = data(8), getattr(scope, "__self__", None)
        model = keras.Sequential([keras.layers.Dense(1, input_shape=[4])])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        if strategy is None:
            batches = [(x[rows], y[rows]) for rows in ([0, 1, 5, 6], [2, 3, 7], [4])]
            specs = tf.TensorSpec([None, 4]), tf.TensorSpec([None, 1])
            return outcome(
                model, tf.data.Dataset.from_generator(lambda: batches, None, None, None, specs)
            )
        own = slice(5, None) if strategy.rank else slice(5)
        return outcome(model, strategy.per_worker(x[own]), strategy.per_worker(y[own]), 2)

    assert_equals_one_process(script)
