"""Runs one Keras script in a plain process and on workers, and compares what it returns."""

import contextlib
import re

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


class OnEachDevice:
    """The bytes of some variables on each of a worker's devices. Equal only if all are."""

    def __init__(self, variables):
        parts = [getattr(v.value, "values", [v.value]) for v in variables]
        self.copies = {
            b"".join(x.numpy().tobytes() for x in own) for own in zip(*parts, strict=True)
        }

    def __eq__(self, other):
        return len(self.copies | other.copies) <= 1


def trained(model, *args, **options):
    history = model.fit(*args, **{"epochs": 2, "shuffle": False, "verbose": 0, **options})
    return {
        "weights": model.get_weights(),
        "history": history.history,
        "optimizer": [variable.numpy() for variable in model.optimizer.variables],
        "devices": OnEachDevice([*model.weights, *model.optimizer.variables]),
    }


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


def _on_workers(script, strategy):
    with workers.logged() as lines:
        return _seeded(script, strategy.scope), lines


def assert_equals_one_process(script, layout, rtol=1e-4, atol=1e-5, undivided=(), **options):
    """`script(scope)` makes its model under `with scope():`. Returns the chief's result.

    The work must be divided, but for one warning to the contrary for each text in `undivided`.
    None allows any.
    """
    work = workers.with_strategy(lambda s: _on_workers(script, s), layout[1], options)
    workers.pool.start(work, workers.environments(layout[0]))
    try:
        if script not in _expected:
            _plain.start(lambda _: _in_one_process(script), [{}])
            (_expected[script],) = _plain.results()
    finally:
        results, lines = zip(*workers.pool.results(), strict=True)
    assert_close(results[0], _expected[script], rtol, atol)
    assert_identical(results)
    if undivided is not None:
        doubts = [
            x
            for x in lines[0]
            if re.search("no faster|may not be|different models|draws its own", x)
        ]
        assert len(doubts) == len(undivided), doubts
        assert all(text in line for text, line in zip(undivided, doubts, strict=True)), doubts
    return results[0]


def assert_close(actual, expected, rtol=1e-4, atol=1e-5):
    keras.tree.assert_same_structure(actual, expected)
    flat = zip(keras.tree.flatten_with_path(actual), keras.tree.flatten(expected), strict=True)
    for (path, ours), theirs in flat:
        if isinstance(ours, OnEachDevice):
            continue
        assert np.shape(ours) == np.shape(theirs), path
        np.testing.assert_allclose(ours, theirs, rtol, atol, equal_nan=False, err_msg=str(path))


def assert_identical(results):
    for result in results:
        np.testing.assert_equal(result, results[0])
    for leaves in zip(*map(keras.tree.flatten, results), strict=True):
        assert all(x == leaves[0] for x in leaves if isinstance(x, OnEachDevice)), "devices differ"
