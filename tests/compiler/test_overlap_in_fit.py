"""Buckets leave `fit` exact, also where control flow or replicas order its backward pass."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.keras import parity
from tf_crossdev.compiler import buckets

pytestmark = pytest.mark.exhaustive
X = np.random.default_rng(0).normal(size=[16, 3, 2]).astype("float32")


def script(scope):
    keras.utils.set_random_seed(0)
    with scope():
        layers = [keras.layers.Dense(3), keras.layers.GRU(3), keras.layers.Dense(4, "tanh")]
        layers += [keras.layers.BatchNormalization(synchronized=True), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input([3, 2]), *layers])
        model.compile(
            keras.optimizers.SGD(0.01, 0.9), "mse", metrics=["mae"], steps_per_execution=2
        )
    return parity.trained(model, X, X.sum((1, 2)), batch_size=8)


@pytest.mark.parametrize(
    ("placement", "devices", "compression"),
    [([0, 1], 2, None), ([0, 0, 1], 1, None), ([0, 0, 1], 1, "2bit")],
)
def test_fit_in_buckets_on_one_thread(hosts, placement, devices, compression):
    def work(_):
        strategy = tf_crossdev.MultiWorkerStrategy(
            devices=workers.cpus(devices), compression=compression, timeout=60
        )
        buckets.LEAST_BYTES = 1
        return script(strategy.scope)

    with hosts.started(work, placement, TF_NUM_INTEROP_THREADS="1") as processes:
        results = workers.results(processes, 300)
    parity.assert_identical(results)
    if compression is None:
        parity.assert_close(results[0], script(tf.distribute.get_strategy().scope), 1e-3, 1e-4)
