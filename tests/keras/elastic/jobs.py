"""A job that loses workers. benchmarks/elastic.py kills it at random too."""

import contextlib
import functools
import os
import signal

import keras
import numpy as np
import tensorflow as tf

from tests import workers
from tests.keras.parity import assert_close, assert_identical, data

callbacks = keras.callbacks
INPUTS = {
    "arrays": lambda x, y: {"x": x, "y": y, "batch_size": 12},
    "a pipeline": lambda x, y: {"x": pipeline(x, y).shuffle(len(x)).batch(12)},
    "a generator": lambda x, y: {
        "x": ((x[:12] + i / 99, y[:12]) for i in range(9999)),
        "steps_per_epoch": 4,
    },
}


def pipeline(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).map(lambda x, y: (tf.tanh(x), y))


class Traced(keras.Layer):
    traces = 0

    def call(self, x):
        Traced.traces += not tf.executing_eagerly()
        return x


def model_under(scope, width=8, **compiling):
    """With a `width` of 128 or more, a weight and its state lie in shared memory."""
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    layers = keras.layers
    with scope():
        hidden = [
            layers.Dense(width, "tanh"),
            layers.Dense(width, "tanh"),
            layers.BatchNormalization(),
        ]
        model = keras.Sequential(
            [keras.Input([4]), *hidden, layers.Dropout(0.2), Traced(), layers.Dense(1)]
        )
        optimizer = keras.optimizers.Adam(1e-3, epsilon=1e-3)
        model.compile(optimizer, "mse", metrics=["mae"], **compiling)
    return model


def fitted(model, more=(), kind="arrays", epochs=3):
    """Runs epochs of 4 steps, with validation. Returns the state and the history."""
    slowing = callbacks.ReduceLROnPlateau("val_loss", 0.9, 1, min_delta=9, cooldown=1)
    validation = pipeline(*data(20, seed=1)).batch(10)
    given = INPUTS[kind](*data(48)) | {"validation_data": validation, "epochs": epochs}
    history = model.fit(**given, verbose=0, callbacks=[slowing, *more]).history
    return [x.numpy() for x in [*model.weights, *model.optimizer.variables]], history


def at(hook, count, action):
    """Returns a callback that calls `action` at the hook's call with that number, from 1."""
    calls = iter(range(1, 10**9))
    return callbacks.LambdaCallback(**{hook: lambda *_, **__: next(calls) == count and action()})


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def dying(plan, strategy):
    """`plan` has the hook and the count at which a worker dies, by its first rank."""
    return [at(*plan[strategy.rank], die)] if strategy and strategy.rank in plan else []


def scope_of(strategy):
    return strategy.scope if strategy else contextlib.nullcontext


def work_for(script, devices=1, **options):
    return workers.with_strategy(script, devices, {"min_workers": 1, **options})


@functools.cache
def _plain():
    return workers.Pool()


def in_one_process(script):
    _plain().start(lambda _: script(None), [{}])
    return _plain().results()[0]


def assert_survivors_equal_one_process(script, processes, dead, rtol=1e-4, atol=1e-5):
    """`script` gets a strategy, or None."""
    expected = in_one_process(script)
    results = workers.results([x for rank, x in enumerate(processes) if rank not in dead])
    for rank in dead:
        assert processes[rank].outcome(5) == (None, "it died with exit code -9")
    assert_close(results[0], expected, rtol, atol)
    assert_identical(results)
    return results[0]


def csv_rows(path):
    return np.genfromtxt(path, delimiter=",", skip_header=1)
