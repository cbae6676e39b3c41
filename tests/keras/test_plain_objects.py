"""What is made under our scope behaves as it does in plain Keras."""

import contextlib
import copy
import math
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.keras.parity import assert_equals_one_process, data, network, trained

EXPRESSIONS = """
float(v); int(v); complex(v); round(v); "%.3f" % v; math.log(v); str(v); repr(v); list(v)
np.array(v); np.mean(v); np.ones(1) * v; keras.ops.convert_to_numpy(v); tf.constant(v)
v + 1; 1 - v; v * v; 2 / v; v // 2; v % 2; v ** 2; -v; abs(v); v @ v; v < 1; v == v
v[0]; v[:1]; v[-1, 0]; v[None]; v.sparse_read([0]); v.gather_nd([[0]]); tf.gather(v, [0])
copy.copy(v); copy.deepcopy(v); pickle.loads(pickle.dumps(v)); tf.Variable(v); tf.stack([v, v])
float(v.assign_add(v - v)); v.assign(v).assign_sub(v - v); v[:1].assign(2 * v[:1])
v.scatter_nd_add([[0]], v[:1]); v.scatter_nd_update([[1]], v[:1]); slope(v); v.numpy()
"""


def slope(v):
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(v * v)
    return tape.gradient(total, v) if v.trainable else None


def outcomes(scope, around):
    """What each expression gives for each variable, or the type of its error."""
    keras.backend.clear_session(free_memory=False)
    with scope():
        model = keras.Sequential(
            [keras.Input([2]), keras.layers.Dense(2, kernel_initializer="ones")]
        )
        model.compile("sgd", "mse")
    model.optimizer.iterations.assign(3)
    variables = [model.optimizer.learning_rate, model.optimizer.iterations, model.weights[0]]
    names = {"copy": copy, "math": math, "pickle": pickle, **globals()}
    results = {}
    for i, v in enumerate([*variables, *(variable.value for variable in variables)]):
        for expression in EXPRESSIONS.strip().replace("\n", ";").split(";"):
            try:
                with around():
                    value = eval(expression.strip(), names | {"v": v})
                results[i, expression] = (
                    value if isinstance(value, str) else np.array(value).tolist()
                )
            except (TypeError, ValueError, AttributeError, tf.errors.OpError):
                continue
    parts = [getattr(v.value, "values", [v.value]) for v in variables]
    return results, [np.array_equal(own[0], own[-1]) for own in parts]


@pytest.mark.parametrize(("devices", "in_scope"), [(1, False), (2, False), (2, True)])
def test_expressions_on_our_variables_give_what_they_give_on_plain_ones(devices, in_scope):
    strategy = tf_crossdev.MultiWorkerStrategy(devices=workers.cpus(devices))
    expected, _ = outcomes(contextlib.nullcontext, contextlib.nullcontext)
    actual, alike = outcomes(strategy.scope, strategy.scope if in_scope else contextlib.nullcontext)
    assert len(expected) > 150
    assert {key: actual.get(key) for key in expected} == expected
    assert all(alike)


def test_a_callback_reads_the_rate_and_the_steps_as_numbers(cluster):
    def script(scope):
        with scope():
            model = network()
            model.compile(keras.optimizers.SGD(0.25), "mse")
        optimizer, seen = model.optimizer, []
        note = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: seen.append(
                [float(optimizer.learning_rate), int(optimizer.iterations)]
            )
        )
        trained(model, *data(12), batch_size=7, callbacks=[note])
        return seen, pickle.loads(pickle.dumps(model)).get_weights()

    assert assert_equals_one_process(script, cluster)[0] == [[0.25, 2], [0.25, 4]]


@pytest.fixture(scope="module")
def on_a_saved_model(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("exported"))
    network(outputs=2).export(folder, verbose=False)

    def script(scope):
        x, y = data(12)
        with scope():
            loaded = tf.saved_model.load(folder)
            layers = [keras.layers.TFSMLayer(folder), keras.layers.Dense(1)]
            model = keras.Sequential([keras.Input([4]), *layers])
            model.compile(keras.optimizers.SGD(0.1), "mse")
        return loaded.serve(x).numpy(), trained(model, x, y, batch_size=7)

    return script


def test_a_saved_model_loads_under_the_scope_and_trains(layout, on_a_saved_model):
    assert_equals_one_process(on_a_saved_model, layout)
