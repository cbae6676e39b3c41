"""Gradients that leave in buckets while the backward pass goes on."""

import os
import signal
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.keras import parity
from tests.marks import exhaustive
from tf_crossdev.compiler import buckets, execution_order


class Backwards(keras.Model):
    """It uses its layers in the opposite order to that of its weights."""

    def __init__(self, *middle):
        super().__init__()
        self.last, self.table = keras.layers.Dense(1), keras.layers.Embedding(6, 2)
        self.stack = [keras.layers.Dense(3, "tanh"), *middle, keras.layers.Dense(5, "tanh")]

    def call(self, ids):
        x = keras.ops.reshape(self.table(ids), [-1, 6])
        for layer in reversed(self.stack):
            x = layer(x)
        return self.last(x)


class OwnStep(Backwards):
    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*batch, self(batch[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


SGD, IDS = keras.optimizers.SGD, np.random.default_rng(0).integers(0, 6, [13, 3])
VARIANTS = {
    "clipping": lambda: (Backwards(), keras.optimizers.Adam(global_clipnorm=0.1)),
    "scaling and accumulation": lambda: (
        Backwards(),
        keras.optimizers.LossScaleOptimizer(SGD(0.1, 0.9, gradient_accumulation_steps=2)),
    ),
    "collectives in the backward pass": lambda: (
        OwnStep(keras.layers.BatchNormalization(synchronized=True)),
        SGD(0.1),
    ),
}


def script(scope, name, **options):
    keras.utils.set_random_seed(0)
    with scope():
        model, optimizer = VARIANTS[name]()
        model(IDS)
        model.compile(optimizer, "mse")
    return parity.trained(model, IDS, parity.data(13)[1], batch_size=5, **options)


@pytest.mark.parametrize(
    ("placement", "names"),
    [([0, 1], ["clipping"]), *(exhaustive(x, list(VARIANTS)) for x in ([0, 1], [0, 0, 1]))],
)
def test_buckets_equal_one_process_and_are_used_only_between_hosts(hosts, placement, names):
    def work(_):
        buckets.LEAST_BYTES, cut, found = 1, buckets.cut, []
        buckets.cut = lambda *args: found.append(cut(*args)) or found[-1]
        strategy = tf_crossdev.MultiWorkerStrategy(timeout=60)
        return {name: script(strategy.scope, name) for name in names}, found

    results, found = zip(*hosts.run(work, placement), strict=True)
    parity.assert_identical(results)
    for name, result in results[0].items():
        parity.assert_close(result, script(tf.distribute.get_strategy().scope, name), 1e-3, 1e-4)
    assert max(map(len, found[0])) >= 3  # A bucket for each layer, at least.

    def on_one_host(strategy):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(buckets, "cut", None)
            return script(strategy.scope, "clipping", epochs=1)["history"]

    assert workers.run_strategy(on_one_host, 2)[0]["loss"] == pytest.approx(
        results[0]["clipping"]["history"]["loss"][:1], 1e-4
    )


def test_a_layers_gradient_comes_before_the_rest_of_the_backward_pass():
    weights, order = [tf.Variable(tf.eye(2)) for _ in range(3)], []

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            for weight in weights:
                x = tf.tanh(x @ weight)
        gradients = tape.gradient(x, weights)
        order.extend(gradients)
        execution_order.in_turn(
            tf.compat.v1.get_default_graph(), [[x] for x in reversed(gradients)]
        )
        return gradients

    def ancestors(op):
        inputs = [*(x.op for x in op.inputs), *op.control_inputs]
        return {op}.union(*map(ancestors, inputs))

    assert all(np.isfinite(x).all() for x in step(tf.ones([1, 2])))
    first, second, third = (x.op for x in order)
    assert second in ancestors(first.inputs[1].op) and third in ancestors(second.inputs[1].op)


@pytest.mark.parametrize(
    ("sent", "kind", "words"),
    [
        (signal.SIGKILL, "WorkerLostError", ") died"),
        exhaustive(signal.SIGSTOP, "WorkerTimeoutError", "does not answer"),
    ],
)
def test_a_worker_that_is_lost_in_the_middle_of_a_bucket_is_named(hosts, sent, kind, words):
    hosts.shape(50e6)  # A bucket takes a third of a second.

    def work(rank):
        strategy = tf_crossdev.MultiWorkerStrategy(timeout=8)
        comm = strategy.extended.comm
        with strategy.scope():
            model = keras.Sequential([keras.Input([600]), *map(keras.layers.Dense, [600] * 3)])
            model.compile("sgd", "mse")

        def is_sending():
            progress = comm.progress()
            return "a training step" in progress.place and progress.bytes_sent > 1 << 20

        def die():
            time.sleep(0.05)
            os.kill(os.getpid(), sent)

        if rank == 1:
            workers.when(is_sending, die)
        return workers.error_of(parity.trained, model, *parity.data(8, 600, 600), epochs=9)

    with hosts.started(work, [0, 1]) as processes:
        error = processes[0].result()
    assert error[0] == kind and "worker 1 (" in error[1] and words in error[1]
    assert "a training step" in error[1]
