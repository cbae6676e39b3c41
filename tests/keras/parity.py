"""Runs one Keras script in a plain process and on workers, and compares what it returns."""

import contextlib

import keras
import numpy as np
import tensorflow as tf

from tests import workers


def data(count, features=4, outputs=1, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(count, features)).astype("float32")
    return x, generator.normal(size=(count, outputs)).astype("float32")


def network(*middle, features=4, outputs=1, activation=None):
    layers = [keras.layers.Dense(3, "tanh"), *middle, keras.layers.Dense(outputs, activation)]
    return keras.Sequential([keras.Input([features]), *layers])


def trained(model, *args, **options):
    history = model.fit(*args, **{"epochs": 2, "shuffle": False, "verbose": 0, **options})
    slots = [variable.numpy() for variable in model.optimizer.variables]
    return {"weights": model.get_weights(), "history": history.history, "optimizer": slots}


def _seeded(script, scope):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(1)
    return script(scope)


def _in_one_process(script):
    # Grappler now and then lets a loss read a weight after the step has updated it.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    return _seeded(script, contextlib.nullcontext)


_expected = {}
_plain = workers.Pool()


def assert_equals_one_process(script, layout, rtol=1e-4, atol=1e-5, **options):
    """`script(scope)` makes its model under `with scope():`. Returns the chief's result."""
    work = workers.with_strategy(lambda s: _seeded(script, s.scope), layout[1], options)
    workers.pool.start(work, workers.environments(layout[0]))
    try:
        if script not in _expected:
            _plain.start(lambda _: _in_one_process(script), [{}])
            (_expected[script],) = _plain.results()
    finally:
        results = workers.pool.results()
    assert_close(results[0], _expected[script], rtol, atol)
    assert_identical(results)
    return results[0]


def assert_close(actual, expected, rtol=1e-4, atol=1e-5):
    keras.tree.assert_same_structure(actual, expected)
    flat = zip(keras.tree.flatten_with_path(actual), keras.tree.flatten(expected), strict=True)
    for (path, ours), theirs in flat:
        assert np.shape(ours) == np.shape(theirs), path
        np.testing.assert_allclose(ours, theirs, rtol, atol, equal_nan=False, err_msg=str(path))


def assert_identical(results):
    for other in results[1:]:
        np.testing.assert_equal(other, results[0])
