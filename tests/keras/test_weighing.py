"""Losses and gradients that reach the optimizer by other roads than `compile(loss=...)`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.keras.drawn_scripts import Subclassed
from tests.keras.parity import assert_equals_one_process, data, network, trained

SGD = keras.optimizers.SGD
MSE = keras.losses.MeanSquaredError


class Endpoint(keras.Layer):
    def call(self, targets, logits):
        self.add_loss(keras.losses.BinaryCrossentropy(from_logits=True)(targets, logits))
        self.add_loss(0.1 * MSE("sum")(targets, logits))
        return logits


def endpoint(scope):
    x, y = data(12)
    with scope():
        inputs, targets = keras.Input([4]), keras.Input([1])
        model = keras.Model([inputs, targets], Endpoint()(targets, network()(inputs)))
        model.compile(SGD(0.1))
    return trained(model, [x, (y > 0).astype("float32")], batch_size=7)


def test_keras_losses_given_to_add_loss(layout):
    assert_equals_one_process(endpoint, layout)


class OwnCall(keras.Loss):
    def __call__(self, y_true, y_pred, sample_weight=None):
        return keras.ops.mean(keras.ops.abs(y_true - y_pred))


def own_call(scope):
    with scope():
        model = network()
        model.compile(SGD(0.1), OwnCall())
    return trained(model, *data(12), batch_size=7)


def test_a_loss_with_its_own_dunder_call(cluster):
    assert_equals_one_process(own_call, cluster)


class WithHelpers(keras.Sequential):
    @tf.function(input_signature=[tf.TensorSpec([None, 1]), tf.TensorSpec([None, 1])])
    def loss_of(self, y, outputs):
        return MSE()(y, outputs)

    @tf.function
    def clipped(self, x, y):
        with tf.GradientTape() as tape:
            loss = self.loss_of(y, self(x))
        return tf.clip_by_global_norm(tape.gradient(loss, self.weights), 0.3)[0]

    def train_step(self, batch):
        gradients = self.clipped(*batch)
        loss = self.doubled_later(self.loss_of(batch[1], self(batch[0])))
        self.optimizer.apply(gradients, self.weights)
        return {"own": loss}

    @tf.function
    def doubled_later(self, loss):
        if self.optimizer.iterations > 1:  # Only AutoGraph can trace this.
            loss = 2 * loss
        return loss


def helpers(scope):
    x, y = data(12)
    with scope():
        model = WithHelpers(network().layers)
        model.compile(SGD(0.5))
    model.loss_of(y, model(x))  # A trace from outside of the step must not be used in it.
    return trained(model, x, y, batch_size=7)


def test_tapes_and_losses_in_helpers_under_tf_function(layout):
    assert_equals_one_process(helpers, layout)


class Adversarial(keras.Sequential):
    def train_step(self, batch):
        x, y = batch
        with tf.GradientTape() as outer:
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(x)
                outputs = self(x)
                targets = [MSE()(y, outputs), tf.reduce_mean(outputs**2), tf.reduce_sum(outputs)]
            slopes = [tape.gradient(target, x) for target in [*targets, outputs]]
            penalty = sum(tf.reduce_mean(tf.square(slope)) for slope in slopes)
            loss = MSE()(y, self(x + 3 * tf.stop_gradient(slopes[0]))) + penalty
        self.optimizer.apply(outer.gradient(loss, self.weights), self.weights)
        return {"own": loss}


def adversarial(scope):
    with scope():
        model = Adversarial(network().layers)
        model.compile(SGD(0.1))
    return trained(model, *data(12), batch_size=7)


def test_gradients_with_respect_to_the_inputs(layout):
    assert_equals_one_process(adversarial, layout)


class Rematerialized(keras.Sequential):
    """Takes gradients inside its backward pass, and each example's in a loop."""

    def train_step(self, batch):
        def of_example(example):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(example[0][None]) - example[1]))
            return tf.clip_by_norm(tape.gradient(loss, self.weights[-1]), 0.5)

        with tf.GradientTape() as tape:
            loss = MSE()(batch[1], tf.recompute_grad(self.call)(batch[0]))
        gradients = tape.gradient(loss, self.weights[:-1])
        clipped = tf.map_fn(of_example, batch, fn_output_signature=tf.float32)
        self.optimizer.apply([*gradients, tf.reduce_mean(clipped, 0)], self.weights)
        return {"own": loss}


@pytest.mark.exhaustive
def test_gradients_inside_of_gradients_and_loops():
    def script(scope):
        with scope():
            model = Rematerialized(network().layers)
            model.compile(SGD(0.1))
        return trained(model, *data(12), batch_size=7)

    assert_equals_one_process(script, (3, 1))


class WithPositions(keras.Layer):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = keras.layers.Embedding(5, 2), keras.layers.Embedding(2, 2)

    def build(self, shape):
        self.tokens.build(shape)
        self.positions.build(shape)

    def call(self, ids):
        return tf.tanh(self.tokens(ids) + self.positions(tf.range(tf.shape(ids)[-1]) // 2))


def rows_that_are_sums(scope):
    x, y = data(12, features=6)
    with scope():
        layers = [WithPositions(), keras.layers.Flatten(), keras.layers.Dense(1)]
        positional = Subclassed(layers)  # Its weights are made during the first trace.
        positional.compile(keras.optimizers.Adam(0.1), "mse")
        sparse = keras.Sequential([keras.Input([6], sparse=True), keras.layers.Dense(1)])
        sparse.compile(keras.optimizers.Adagrad(0.1), "mse")
    features = tf.data.Dataset.from_tensor_slices((tf.sparse.from_dense(x * (x > 0)), y))
    return [
        trained(positional, np.random.default_rng(0).integers(0, 5, [12, 3]), y, batch_size=7),
        trained(sparse, features.batch(7)),
    ]


def test_sparse_gradients_of_positions_and_of_sparse_input(layout):
    assert_equals_one_process(rows_that_are_sums, layout, divided=0)
