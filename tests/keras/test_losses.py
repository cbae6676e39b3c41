import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.keras.parity import assert_equals_one_process, data, network, trained
from tests.marks import exhaustive

SGD = keras.optimizers.SGD


def weights_and_regularizers(scope):
    x, y = data(9)
    labels = (y > 0).astype("int32")
    with scope():
        penalised = keras.layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1")
        model = network(penalised, activation="sigmoid")
        model.compile("sgd", "binary_crossentropy", weighted_metrics=["accuracy"])
    return [
        trained(model, x, labels, batch_size=4, sample_weight=np.arange(9.0, dtype="float32")),
        trained(model, x, labels, batch_size=4, class_weight={0: 1.0, 1: 5.0}),
    ]


def test_sample_weights_class_weights_and_regularizers(layout):
    assert_equals_one_process(weights_and_regularizers, layout)


def masked_outputs(scope):
    generator = np.random.default_rng(0)
    ids = generator.integers(1, 5, [9, 4]) * (np.arange(4) < generator.integers(0, 5, [9, 1]))
    y, weights = generator.normal(size=[9, 4, 1]), generator.random([9, 4])
    reductions = ["sum_over_batch_size", "sum", "mean_with_sample_weight"]
    with scope():
        inputs = keras.Input([4], dtype="int32")
        hidden = keras.layers.Embedding(5, 2, mask_zero=True)(inputs)
        model = keras.Model(
            inputs, [keras.layers.Dense(1, name=name)(hidden) for name in reductions]
        )
        losses = [keras.losses.MeanSquaredError(reduction) for reduction in reductions]
        model.compile(SGD(0.01), losses, [1.0, 0.1, 2.0], metrics=[["mae"]] * 3)
    return trained(model, ids, [y] * 3, sample_weight=[weights] * 3, batch_size=4)


@pytest.mark.exhaustive
def test_several_outputs_with_masks_and_every_reduction():
    assert_equals_one_process(masked_outputs, (2, 2))


def test_a_loss_that_is_not_reduced():
    def script(scope):
        with scope():
            model = network()
            model.compile(SGD(0.01), keras.losses.MeanSquaredError(None))
        return trained(model, *data(9), batch_size=4)

    assert_equals_one_process(script, (3, 1))


def correlation(y_true, y_pred):
    centred = y_pred - keras.ops.mean(y_pred)
    return -keras.ops.mean(centred * y_true) / keras.ops.sqrt(keras.ops.mean(centred**2) + 1.0)


def coupled_losses(scope):
    x, y = data(9)
    same = np.float32([[1], [1], [0], [0]])
    with scope():
        identity = keras.Sequential([keras.Input([1]), keras.layers.Identity()])
        identity.compile(loss=keras.losses.Dice())
        model = network(activation="sigmoid")
        model.compile(SGD(0.5), keras.losses.Dice(), metrics=[correlation])
    results = [
        identity.evaluate(same, same, verbose=0),
        trained(model, x, 1.0 * (y > 0), batch_size=4),
    ]
    model.compile(SGD(0.5), correlation)
    return [*results, trained(model, x, y, batch_size=4)]


@pytest.mark.exhaustive
def test_losses_that_couple_examples_see_the_whole_batch(layout):
    assert assert_equals_one_process(coupled_losses, layout)[0] == pytest.approx(0, abs=1e-6)


class Penalty(keras.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce
        self.strength = self.add_weight(shape=[1], initializer="ones")

    def call(self, x):
        self.add_loss(self.strength[0] * self.reduce(x**2))
        self.add_loss(0.1 * x**2)  # Keras sums it.
        self.add_loss(keras.ops.square(self.strength))
        return x


@pytest.mark.parametrize("reduction", ["mean", exhaustive("sum")])
def test_added_and_computed_losses(reduction):
    reduce = getattr(keras.ops, reduction)

    class Computing(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred, sample_weight) + reduce(abs(y - y_pred))

    def script(scope):
        results = []
        for kind in (keras.Sequential, Computing):
            with scope():
                model = kind(network(Penalty(reduce)).layers)
                model.compile(SGD(0.01), "mse")
            results.append(trained(model, *data(9), batch_size=4, validation_data=data(5)))
        return results

    assert_equals_one_process(script, (2, 2))


class OwnStep(keras.Model):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce
        self.w = self.add_weight(shape=[], initializer="zeros")
        self.tracker = keras.metrics.Mean("tracked")

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = self.reduce(self.w * x)
        self.optimizer.apply(tape.gradient(loss, [self.w]), [self.w])
        self.tracker.update_state(self.reduce(x))
        return {"tracked": self.tracker.result(), "raw": self.reduce(x * x)}


def own_step(scope, reduce):
    with scope():
        model = OwnStep(reduce)
        model.compile(SGD(1.0))
    first = trained(model, np.float32([1, 2, 3, 4]), epochs=1)
    return first, trained(model, np.float32([1, 2, 3, 4, 7]), batch_size=4)


def own_mean(scope):
    return own_step(scope, tf.reduce_mean)


def own_sum(scope):
    return own_step(scope, tf.reduce_sum)


def test_a_hand_written_mean(layout):
    assert assert_equals_one_process(own_mean, layout)[0]["weights"][0] == pytest.approx(-2.5)


def test_a_hand_written_sum(layout):
    assert assert_equals_one_process(own_sum, layout)[0]["weights"] == [-10]


def test_eager_sums_and_penalties_as_wide_as_the_batch():
    class Penalized(keras.layers.Dense):
        def call(self, x):
            self.add_loss(tf.square(self.kernel))
            return super().call(x)

    def script(scope):
        with scope():
            summing, penalized = OwnStep(tf.reduce_sum), keras.Sequential([Penalized(3)])
            summing.compile(SGD(1.0), run_eagerly=True)
            penalized.compile(SGD(0.1), "mse", run_eagerly=True)
        return [
            trained(summing, np.float32([1, 2, 3, 4])),
            trained(penalized, *data(8, 8, 3), batch_size=8),
        ]

    assert_equals_one_process(script, (2, 1))


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        normalised = keras.layers.BatchNormalization(synchronized=True)
        self.generator, self.critic = network(normalised, outputs=4), network()
        self.trackers = [keras.metrics.Mean(name) for name in ("critic", "generator")]

    def compile(self, critic_optimizer, generator_optimizer, loss):
        super().compile()
        self.optimizers, self.loss_fn = [critic_optimizer, generator_optimizer], loss

    def train_step(self, batch):
        real, noise = batch
        with tf.GradientTape(persistent=True) as tape:
            fake = self.critic(self.generator(noise, training=True))
            with tf.GradientTape() as inner:
                inner.watch(real)
                scores = self.critic(real)
            slope = tf.reduce_mean(tf.square(inner.gradient(scores, real)))
            losses = [
                self.loss_fn(tf.ones_like(scores), scores) + tf.reduce_mean(fake) + slope,
                tf.sqrt(self.loss_fn(tf.ones_like(fake), fake)),
            ]
        for i, part in enumerate([self.critic, self.generator]):
            gradients, _ = tf.clip_by_global_norm(
                tape.gradient(losses[i], part.trainable_weights), 0.2
            )
            self.optimizers[i].apply(gradients, part.trainable_weights)
            self.trackers[i].update_state(losses[i])
        return {tracker.name: tracker.result() for tracker in self.trackers}


def gan(scope):
    with scope():
        model = Gan()
    model.compile(SGD(0.1), SGD(0.1, 0.9), keras.losses.BinaryCrossentropy(from_logits=True))
    return trained(model, *data(11, outputs=4), batch_size=8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [exhaustive((3, 1)), (2, 2)])
def test_a_gan_that_clips_its_own_gradients(shape):
    assert_equals_one_process(gan, shape)
