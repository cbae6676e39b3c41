"""The backward pass and the network work at the same time, even if TensorFlow has one thread."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tf_crossdev.compiler import buckets

LAYERS = 4


def calling(action, x):
    """`x`, but the backward pass calls `action` when it comes by."""

    def act(gradient):
        action()
        return gradient

    def backward(gradient):
        return tf.reshape(tf.numpy_function(act, [gradient], x.dtype, stateful=False), x.shape)

    return tf.custom_gradient(lambda x: (tf.identity(x), backward))(x)


@pytest.mark.parametrize(("placement", "compression"), [([0, 1], "fp16"), ([0, 0, 1], None)])
def test_a_waiting_all_reduce_holds_no_thread_of_tensorflow(
    hosts, placement, compression, tmp_path
):
    reached = tmp_path / "reached"

    def work(rank):
        buckets.LEAST_BYTES = 1
        strategy = tf_crossdev.MultiWorkerStrategy(timeout=60, compression=compression)
        network = getattr(strategy.extended.comm, "_network", strategy.extended.comm)
        with strategy.scope():
            weights = [keras.Variable(np.ones(2), dtype="float32") for _ in range(LAYERS)]
            optimizer = keras.optimizers.SGD(1.0)
            optimizer.build(weights)

        def at_the_start():  # The other host holds back, so the first all-reduce has to wait.
            if placement[rank] == 1:
                workers.wait_for(reached.exists, 30)

        def at_the_end():  # The only thread is in here, and yet the earlier buckets must arrive.
            if rank == 0:
                reached.touch()
                workers.wait_for(lambda: network.progress().collectives - before == LAYERS - 1, 30)

        def step():
            with tf.GradientTape() as tape:
                x = calling(at_the_end, tf.constant([1.0, 2.0]) * (rank + 1) * weights[0])
                for i, weight in enumerate(weights[1:]):
                    x = 2 * x * weight + i
                loss = tf.reduce_sum(calling(at_the_start, x))
            optimizer.apply(tape.gradient(loss, weights), weights)

        traced = tf.function(lambda: strategy.run(step), autograph=False).get_concrete_function()
        before = network and network.progress().collectives
        traced()
        return [weight.numpy() for weight in weights]

    # The loss is 8 x w0 w1 w2 w3 + 2 w3 + 2, for each element x of each worker.
    count = len(placement)
    sums = 8 * np.array([1.0, 2.0]) * sum(range(1, count + 1))
    expected = 1 - np.array([sums, sums, sums, sums + 2 * count])
    for weights in hosts.run(work, placement, TF_NUM_INTEROP_THREADS="1"):
        np.testing.assert_array_equal(weights, expected)
