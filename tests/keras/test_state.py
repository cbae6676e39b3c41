"""All workers hold the same state, in variables and outside of them, or are told otherwise."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.keras.parity import assert_equals_one_process, assert_identical, data, network, trained

SGD = keras.optimizers.SGD


class MeanTeacher(keras.Model):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = (network(keras.layers.BatchNormalization()) for _ in "st")

    def train_step(self, batch):
        weights = self.student.trainable_weights
        with tf.GradientTape() as tape:
            loss = keras.losses.MeanSquaredError()(batch[1], self.student(batch[0], training=True))
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        for mean, weight in zip(self.teacher.weights, self.student.weights, strict=True):
            mean.assign(0.5 * mean + 0.5 * weight)
        return {"own": loss}


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.exhaustive
def test_a_mean_teacher_copies_the_averaged_statistics(cluster, eager):
    def work(strategy):
        with strategy.scope():
            model = MeanTeacher()
            model.compile(SGD(0.1), run_eagerly=eager)
            result = trained(model, *data(12), batch_size=7, epochs=1)
        assert eager or strategy.explain(model).divided == 1
        return result, model.teacher.layers[1].moving_mean.numpy()

    results = workers.run_strategy(work, *cluster)
    assert_identical(results)
    assert np.all(results[0][1] != 0)


class Writing(keras.Layer):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.kept = self.add_weight(shape=[3], initializer="zeros", trainable=False, name="kept")

    def call(self, x):
        self.write(self.kept, x)
        return x

    def compute_output_shape(self, shape):
        return shape


def slice_of_rows(scope):
    with scope():
        model = network(Writing(lambda kept, x: kept[:2].assign(x[0, :2] + x[-1, :2])))
        model.compile("sgd", "mse")
    return trained(model, *data(12), batch_size=7)


def test_a_slice_that_is_set_from_the_rows(layout):
    assert_equals_one_process(slice_of_rows, layout, divided=0.9)


@pytest.mark.exhaustive
def test_a_weight_that_is_set_at_random_in_a_nested_function(cluster):
    def work(strategy):
        draw = tf.function(lambda: tf.random.normal([3]))
        with strategy.scope():
            model = network(Writing(lambda kept, _: kept.assign(draw())))
            model.compile("sgd", "mse")
        return trained(model, *data(12), batch_size=7), model.layers[1].kept.numpy()

    results = workers.run_strategy(work, *cluster)
    assert_identical(results)
    assert np.all(results[0][1] != 0)


def test_variables_that_drift_apart_are_named_without_a_collective_of_their_own(cluster):
    def work(strategy):
        last = strategy.rank == strategy.num_workers - 1
        with strategy.scope():
            drifting = network(Writing(lambda kept, _: kept.assign_add(tf.ones(3))))
            model = network(keras.layers.Dropout(0.5))
            for one in (drifting, model):
                one.compile("adam", "mse")
        rounds = []

        def meddle(epoch, _):
            if last and epoch == 1:
                model.optimizer.variables[-1].assign([7.0])
            elif last:  # A generator's state may differ.
                model(data(1)[0], training=True)

        meddling = keras.callbacks.LambdaCallback(
            on_epoch_end=meddle,
            on_train_batch_end=lambda *_, **__: rounds.append(strategy.stats()["rounds"]),
        )
        nudging = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: drifting.layers[1].kept.assign([float(last)] * 3)
        )
        errors = [
            workers.error_of(trained, drifting, *data(12), batch_size=4, callbacks=[nudging]),
            workers.error_of(trained, model, *data(12), batch_size=4, callbacks=[meddling]),
        ]
        return errors, np.diff(rounds[:3]).tolist()

    for (stepped, meddled), rounds in workers.run_strategy(work, *cluster):
        assert stepped[0] == meddled[0] == "MismatchError"
        assert stepped[1].startswith("After the first step") and "kept'" in stepped[1]
        assert meddled[1].startswith("After epoch 2") and "bias_velocity'" in meddled[1]
        assert f"worker {cluster[0] - 1}" in meddled[1] and meddled[1].count("copies differ") == 1
        assert rounds[0] == rounds[1]


def test_a_second_device_that_differs_is_named():
    def work(strategy):
        with strategy.scope():
            model = network()
            model.compile("sgd", "mse")
        part = model.weights[-1].value.values[1]
        meddling = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: part.assign([7.0]))
        return workers.error_of(trained, model, *data(4), callbacks=[meddling])

    ((kind, message),) = workers.run_strategy(work, 1, 2)
    assert kind == "MismatchError" and "bias'" in message


def test_tables_and_constants_that_differ_are_named(cluster):
    def work(strategy):
        def error(dtype, make, **options):
            with strategy.scope():
                model = keras.Sequential([keras.Input([1], dtype=dtype), *make()])
                model.compile("sgd", "mse", **options)
            x = tf.constant([["a"]] * 8) if dtype == "string" else tf.ones([8, 1])
            return workers.error_of(trained, model, x, data(8)[1])

        def lookup():
            names = list("abc" if strategy.rank != 1 else "acb")
            layer = keras.layers.StringLookup(
                vocabulary=names, output_mode="multi_hot", name="names"
            )
            return [layer, keras.layers.Dense(1)]

        def projection():
            matrix = np.random.default_rng(strategy.rank).normal(size=[1, 200]).astype("float32")
            return [keras.layers.Lambda(lambda x: x @ matrix, name="fixed"), keras.layers.Dense(1)]

        return [
            error("string", lookup),
            error("string", lookup, run_eagerly=True),
            error("float32", projection),
        ]

    for errors in workers.run_strategy(work, *cluster):
        assert [kind for kind, _ in errors] == ["MismatchError"] * 3
        assert all("lookup table" in text and "names" in text for _, text in errors[:2])
        assert "(1, 200)" in errors[2][1] and "fixed" in errors[2][1]


def test_what_a_layer_caches_comes_from_the_chief(cluster, tmp_path):
    x, y = data(12)
    x, path = 10 * x + 50, tmp_path / "model.weights.h5"

    def build():
        return keras.Sequential([keras.Input([4]), keras.layers.Normalization(), network()])

    def script(scope):
        with scope():
            model, strategy = build(), tf.distribute.get_strategy()
            model.compile("sgd", "mse")
        if getattr(strategy, "is_chief", True):
            model.load_weights(path)
        return trained(model, x, y, batch_size=7)

    adapted = build()
    adapted.layers[0].adapt(x)
    adapted.save_weights(path)
    assert_equals_one_process(script, cluster)


def test_a_model_that_is_dropped_is_freed(cluster):
    def work(strategy):
        gc.freeze()  # What earlier tests have left would take long to look through.
        with strategy.scope():
            model = network(keras.layers.BatchNormalization(synchronized=True))
            model.compile("adam", lambda y, outputs: (y - outputs) ** 2)
        trained(model, *data(9), batch_size=7, epochs=1)
        held = [weakref.ref(x) for x in (model, model.weights[0].value, model.optimizer)]
        del model
        keras.backend.clear_session(free_memory=False)
        gc.collect()
        return [reference() is None for reference in held]

    assert workers.run_strategy(work, *cluster) == [[True] * 3] * cluster[0]


def test_a_number_that_the_step_captures_must_be_the_same_on_all_workers():
    def work(strategy):
        errors, loose = [], tf.Variable(float(strategy.rank))
        generator = tf.random.Generator.from_seed(strategy.rank)
        numbers = float(strategy.rank), tf.constant(float(strategy.rank))
        for number in [
            *(lambda x=x: x for x in numbers),
            lambda: loose.assign_add(1),
            lambda: generator.normal([]),
        ]:
            with strategy.scope():
                model = network(
                    Writing(lambda kept, _, number=number: kept.assign_add(tf.ones(3) * number()))
                )
                model.compile("sgd", "mse")
            errors.append(workers.error_of(trained, model, *data(4)))
        return errors

    for errors in workers.run_strategy(work, 2):
        for (kind, message), what in zip(errors, ["constant"] * 2 + ["variable"] * 2, strict=True):
            assert kind == "MismatchError" and f"the {what} " in message and "worker 1" in message


def test_generated_names_and_a_print_on_the_chief_only_are_no_difference():
    def script(scope):
        with scope():
            is_chief = tf.distribute.get_strategy().extended.should_checkpoint
        for _ in range(0 if is_chief else 8):
            keras.metrics.AUC()
        with scope():
            model = network(activation="sigmoid")
            model.compile("sgd", "mse", metrics=[keras.metrics.AUC(3 + i) for i in range(3)])
            talking = network(Writing(lambda _, x: is_chief and tf.print(tf.reduce_sum(x))))
            talking.compile("sgd", "mse")
        x, y = data(9)
        results = model.evaluate(x, y > 0, batch_size=5, verbose=0, return_dict=True)
        return sorted(results.values()), trained(talking, x, y, batch_size=5)

    assert_equals_one_process(script, (2, 1), divided=0)
