import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.keras.parity import assert_equals_one_process, assert_identical, data, network, trained
from tests.keras.test_losses import Penalty

BatchNormalization = keras.layers.BatchNormalization


def synchronized(scope):
    with scope():
        model = network(BatchNormalization(synchronized=True, momentum=0.5))
        model.compile("sgd", "mse")
    return trained(model, *data(7), batch_size=5)


def test_synchronized_batch_normalization(layout):
    assert_equals_one_process(synchronized, layout)


def test_synchronized_statistics_of_3_1_and_0_rows():
    x, y = data(4)

    def work(strategy):
        with strategy.scope():
            model = keras.Sequential(
                [keras.Input([4]), BatchNormalization(synchronized=True, momentum=0)]
            )
            model.compile("sgd", "mse")
        own = slice(*[(0, 3), (3, 4), (4, 4)][strategy.rank])
        batch = tf.data.Dataset.from_tensors((x[own], y[own]))
        return trained(model, strategy.distribute_datasets_from_function(lambda _: batch))[
            "weights"
        ]

    results = workers.run_strategy(work, 3)
    np.testing.assert_allclose(results[0][2:], [x.mean(0), x.var(0)], rtol=1e-5)
    assert_identical(results)


@pytest.mark.exhaustive
def test_synchronized_batch_normalization_under_a_mask():
    def script(scope):
        ids = np.random.default_rng(0).integers(0, 3, [7, 4])
        with scope():
            layers = [
                keras.layers.Embedding(3, 2, mask_zero=True),
                BatchNormalization(synchronized=True),
            ]
            model = keras.Sequential([keras.Input([4], dtype="int32"), *layers])
            model.compile("sgd", "mse")
        return trained(model, ids, data(7, outputs=8)[1].reshape(7, 4, 2), batch_size=5)

    assert_equals_one_process(script, (3, 1))


def test_plain_batch_normalization_survives_empty_replicas_and_stays_identical():
    x, y = data(9)

    def work(strategy):
        with strategy.scope():
            model = keras.Sequential([keras.Input([4]), BatchNormalization(momentum=0.5)])
            model.compile("sgd", "mse")
        return trained(model, x, y, batch_size=8, epochs=1)["weights"]

    results = workers.run_strategy(work, 2, 2)
    assert np.isfinite(results).all()
    np.testing.assert_allclose(results[0][2], x[:8].mean(0) / 4 + x[8] / 2, rtol=1e-5)
    assert_identical(results)


class Highest(keras.Metric):
    def __init__(self):
        super().__init__(name="highest")
        self.value = self.add_weight(initializer="zeros")

    def update_state(self, y_true, y_pred=None, sample_weight=None):
        self.value.assign(keras.ops.maximum(self.value, keras.ops.max(y_true)))

    def result(self):
        return self.value


class Hits(keras.Metric):
    """Made of one of Keras's."""

    def __init__(self):
        super().__init__(name="hits")
        self.inner = keras.metrics.TruePositives()

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.inner.update_state(y_true, y_pred)

    def result(self):
        return self.inner.result()


def users_metrics(scope):
    y = np.float32([[1], [2], [3], [4]])
    with scope():
        strategy = tf.distribute.get_strategy()
        model, of_rows, of_numbers = network(), Highest(), Highest()
        model.compile(loss="mse", metrics=[Highest()])
    for batch in strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(y)):
        strategy.run(of_rows.update_state, (batch,))
        strategy.run(lambda own: of_numbers.update_state(tf.reduce_max(own)), (batch,))
    logs = model.evaluate(data(4)[0], y, verbose=0, return_dict=True)
    return [logs["highest"], of_rows.result().numpy(), of_numbers.result().numpy()]


def test_a_running_maximum_is_not_summed(layout):
    assert assert_equals_one_process(users_metrics, layout) == [4, 4, 4]


@pytest.mark.exhaustive
def test_metrics_with_much_state_and_metrics_made_of_others():
    def script(scope):
        x, y = data(9)
        with scope():
            model = network(activation="sigmoid")
            built_in = [keras.metrics.AUC(), keras.metrics.R2Score(), keras.metrics.Precision()]
            model.compile(loss="mse", metrics=[Highest(), Hits(), *built_in])
        return model.evaluate(x, y > 0, batch_size=4, verbose=0)

    assert_equals_one_process(script, (2, 2))


@pytest.mark.exhaustive
def test_collectives_do_not_grow_with_variables_or_metrics():
    def work(strategy):
        rounds = []
        for count in (1, 3):
            with strategy.scope():
                layers = [
                    layer
                    for _ in range(count)
                    for layer in (keras.layers.Dense(2), BatchNormalization())
                ]
                model = network(*layers)
                metrics = [
                    m for _ in range(count) for m in (keras.metrics.MeanSquaredError(), Highest())
                ]
                model.compile("adam", "mse", metrics=metrics)
            seen = []
            note = keras.callbacks.LambdaCallback(
                on_train_batch_begin=lambda _, logs, seen=seen: seen.append(
                    strategy.stats()["rounds"]
                )
            )
            trained(model, *data(12), batch_size=4, epochs=1, callbacks=[note])
            rounds.append(seen[2] - seen[1])
        return rounds

    few, many = workers.run_strategy(work, 2, sync_batch_norm=False)[0]
    assert few == many <= 4


class Total(keras.Layer):
    """Keeps state from batch to batch."""

    def __init__(self, of=tf.reduce_sum, aggregation="none"):
        super().__init__()
        self.of = of
        self.total = self.add_weight(
            shape=[], initializer="zeros", trainable=False, aggregation=aggregation
        )

    def call(self, x):
        self.total.assign_add(tf.cast(self.of(x), tf.float32))
        return x + 0.01 * self.total


class ByHand(keras.Sequential):
    def train_step(self, batch):
        with tf.GradientTape() as tape:
            outputs = self(batch[0])
            loss = self.compute_loss(*batch, outputs)
        for weight, gradient in zip(self.weights, tape.gradient(loss, self.weights), strict=True):
            weight.assign(0.99 * weight - 0.1 * gradient)
        return {**self.compute_metrics(*batch, outputs), "own": loss}


def state_and_assignments(scope):
    results = []
    for make in (lambda: network(Total()), lambda: ByHand(network().layers)):
        with scope():
            model = make()
            model.compile("sgd", "mse", metrics=["mae"])
        results.append(trained(model, *data(9), batch_size=4))
    return results


def test_steps_that_assign_and_layers_that_keep_state(layout):
    assert_equals_one_process(state_and_assignments, layout)


@pytest.mark.exhaustive
def test_a_stateful_rnn_a_row_counter_and_a_running_mean():
    def script(scope):
        x, y = data(8)
        with scope():
            inputs = keras.Input(batch_shape=[4, 4, 1])
            recurrent = keras.Sequential([inputs, keras.layers.SimpleRNN(1, stateful=True)])
            others = [
                network(Total(lambda x: tf.shape(x)[0])),
                network(Total(tf.reduce_mean, "mean")),
            ]
            for model in (recurrent, *others):
                model.compile("sgd", "mse")
        return [
            trained(recurrent, x[..., None], y, batch_size=4),
            recurrent.predict(x[..., None], batch_size=4, verbose=0),
            *(trained(model, x, y, batch_size=4) for model in others),
        ]

    assert_equals_one_process(script, (3, 1))


def test_code_that_needs_a_static_batch_size():
    class Static(keras.Layer):
        def call(self, x):
            return x + tf.ones([x.shape[0], 3])

        def compute_output_shape(self, shape):
            return shape

    def script(scope):
        with scope():
            model = network(Static())
            model.compile("sgd", "mse")
        return trained(model, *data(10), batch_size=5)

    assert_equals_one_process(script, (2, 1))


def compiled(scope):
    with scope():
        model = network(Penalty(keras.ops.mean), keras.layers.Masking())
        model.compile("adam", "mse", jit_compile=True)
    x, y = data(9)
    return trained(model, x, y, batch_size=8), model.predict(x, verbose=0)


@pytest.mark.exhaustive
def test_jit_compile(layout):
    assert_equals_one_process(compiled, layout)


def test_xla_compiles_the_segments_between_collectives():
    def work(strategy):
        def uncompiled_products(make, *arrays):
            with strategy.scope():
                model = make()
                model.compile("sgd", "mse", jit_compile=True)
                trained(model, *arrays, batch_size=4, epochs=1)
            (compiled,) = model.train_function.step._compiled.values()
            ops = compiled.function.trace.graph.get_operations()
            calls = sum("_XlaMustCompile" in op.node_def.attr for op in ops)
            return calls > 1, sum(op.type == "MatMul" for op in ops)

        return [
            uncompiled_products(lambda: network(BatchNormalization()), *data(8)),
            uncompiled_products(lambda: ByHand(network().layers), *data(8)),
        ]

    assert workers.run_strategy(work, 2) == [[(True, 0)] * 2] * 2


def test_the_default_of_jit_compile_on_a_host_with_a_gpu_is_that_of_one_process():
    def script(scope):
        with pytest.MonkeyPatch.context() as patch, scope():
            model = network(keras.layers.Dropout(0.5))
            gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
            patch.setattr(tf.config, "list_physical_devices", lambda *_: [gpu])
            model.compile("sgd", "mse")
        return model.jit_compile, trained(model, *data(8), batch_size=4, epochs=1)

    assert assert_equals_one_process(script, (2, 1))[0]


def test_a_lone_worker_is_plain_keras():
    assert_equals_one_process(compiled, (1, 1))
    assert_equals_one_process(users_metrics, (1, 1))
