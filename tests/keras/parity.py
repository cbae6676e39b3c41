"""Runs one Keras script in a plain process and on workers, and compares what it returns."""

import contextlib
import os
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.hosts import Hosts
from tf_crossdev._util.patching import Patch, Patches
from tf_crossdev.compiler import owned_rows, rules
from tf_crossdev.compiler.update import sharded_slots, shared_variables
from tf_crossdev.strategy.compiled_step import CompiledStep

# With this variable set, every op takes the compiler's fallback.
WITHOUT_RULES = bool(os.environ.get("WITHOUT_RULES"))
# With this one, worker 0 has a host of its own.
ACROSS_HOSTS = bool(os.environ.get("ACROSS_HOSTS"))
# And with this one, even the smallest weights are shared and updated by rows, and their
# state is sharded between hosts.
ALL_LARGE = bool(os.environ.get("ALL_LARGE"))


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


@contextlib.contextmanager
def explanations():
    """Collects the explanation of each step that is compiled, or run eagerly, in this process."""
    found = []

    def keep(original, step, explanation):
        found.append(original(step, explanation))
        return found[-1]

    with Patches(lambda: [Patch(CompiledStep, "_note", keep)]).applied():
        yield found


def _on_workers(script, strategy):
    with explanations() as found, pytest.MonkeyPatch.context() as patch:
        if WITHOUT_RULES:
            patch.setattr(rules.Signature, "choice", lambda *_: None)
        if ALL_LARGE:
            patch.setattr(shared_variables, "LEAST_BYTES", 8)
            patch.setattr(owned_rows, "LEAST_ROWS_EACH", 1)
            patch.setattr(sharded_slots, "LEAST_STATE_BYTES", 1)
        return _seeded(script, strategy.scope), found


def _on_hosts(work, count):
    with Hosts(2).made() as hosts:
        return hosts.run(work, [min(rank, 1) for rank in range(count)])


def assert_equals_one_process(script, layout, rtol=1e-4, atol=1e-5, divided=0.99, **options):
    """`script(scope)` makes its model under `with scope():`. Returns the chief's result.

    At least the share `divided` of each compiled step must be divided, if its batch allows.
    """
    work = workers.with_strategy(lambda s: _on_workers(script, s), layout[1], options)
    if not ACROSS_HOSTS:
        workers.pool.start(work, workers.environments(layout[0]))
    try:
        if script not in _expected:
            _plain.start(lambda _: _in_one_process(script), [{}])
            (_expected[script],) = _plain.results()
    finally:
        outcomes = _on_hosts(work, layout[0]) if ACROSS_HOSTS else workers.pool.results()
        results, found = zip(*outcomes, strict=True)
    assert_close(results[0], _expected[script], rtol, atol)
    assert_identical(results)
    for explanation in () if WITHOUT_RULES else found[0]:
        is_excused = re.search("fewer rows|eagerly", explanation.reason)
        assert explanation.divided >= divided or is_excused, explanation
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
