"""Each worker updates its rows of a large weight, whatever the optimizer does."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from tests import workers
from tests.compiler.update.test_rules import CLIPPING, COMMON, NAMES, OWN
from tests.keras.parity import assert_equals_one_process, data, trained
from tests.marks import IS_OLD_KERAS, exhaustive
from tf_crossdev.compiler.update import fused

WIDTH = 131  # Its square of floats is large, and its rows do not divide evenly.


class Lars(keras.optimizers.Optimizer):
    def build(self, variables):
        super().build(variables)
        self.momenta = [self.add_variable_from_reference(x, "momentum") for x in variables]

    def update_step(self, gradient, variable, learning_rate):
        momentum = self.momenta[self._get_variable_index(variable)]
        gradient = tf.convert_to_tensor(gradient)
        trust = (tf.norm(variable) + 0.1) / (tf.norm(gradient) + 0.1)
        centred = gradient - tf.reduce_mean(gradient, 0, keepdims=True) / 2
        self.assign(momentum, 0.9 * momentum + trust * centred)
        self.assign_sub(variable, 0.1 * learning_rate * ops.tanh(momentum))


class Skipping(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        gradient = tf.convert_to_tensor(gradient)
        step = tf.cond(tf.reduce_any(gradient > 0.05), lambda: gradient * 0, lambda: gradient)
        self.assign_sub(variable, learning_rate * step)


class Noisy(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        noise = tf.random.normal(variable.shape, stddev=0.01)
        self.assign_sub(variable, learning_rate * (tf.convert_to_tensor(gradient) + noise))


class Remembering(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        self.norms.append(tf.linalg.global_norm([gradient]))
        super().update_step(gradient, variable, learning_rate)

    def apply(self, grads, variables=None):
        self.norms = []
        super().apply(grads, variables)
        variables[-1].assign_add(tf.add_n(self.norms)[None] / 10)


class Slowing(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        self.learning_rate.assign(self.learning_rate * 0.9)
        super().update_step(gradient, variable, self.learning_rate)


class WithRoots(keras.optimizers.Adagrad):
    def update_step(self, gradient, variable, learning_rate):
        total, g = (
            self._accumulators[self._get_variable_index(variable)],
            tf.convert_to_tensor(gradient),
        )
        self.assign_add(total, g * g)
        self.assign_sub(variable, learning_rate * g * tf.math.rsqrt(total + 1e-3))


class Lazy(keras.optimizers.Adagrad):
    """Divides only where there is a gradient; elsewhere the divisor is 0."""

    def update_step(self, gradient, variable, learning_rate):
        if not isinstance(gradient, tf.IndexedSlices):
            return self.assign_sub(variable, learning_rate * gradient)
        counts, ids = self._accumulators[self._get_variable_index(variable)], gradient.indices
        self.assign_add(counts, tf.IndexedSlices(tf.ones_like(gradient.values), ids))
        rows = gradient.values / tf.gather(tf.sqrt(counts), ids)
        return self.assign_sub(variable, tf.IndexedSlices(rows, ids))


def text_model(dtype=None):
    """It has a sparse gradient, one that is larger than its factors, and one that is smaller."""
    layers = keras.layers
    ids = keras.Input([40], dtype="int32")
    x = layers.Embedding(150, WIDTH, mask_zero=True, dtype=dtype)(ids)
    x = layers.GlobalAveragePooling1D(dtype=dtype)(layers.Dense(WIDTH, "tanh", dtype=dtype)(x))
    x = layers.Dense(2 * WIDTH, "tanh", kernel_regularizer=None if dtype else "l2", dtype=dtype)(x)
    return keras.Model(ids, layers.Dense(1)(x))


def texts(count=18):
    return np.random.default_rng(0).integers(0, 100, [count, 40]), data(count)[1]


def training_with(make, dtype=None, **options):
    def script(scope):
        with scope():
            model = text_model(dtype)
            model.compile(make(), "mse", **options)
            model.optimizer.build(model.trainable_weights)  # Keras drops what a traced one assigns.
        result = trained(model, *texts(), batch_size=6, epochs=1)
        return [np.float64(x) for x in [*result["weights"], *result["optimizer"]]]

    return script


def built_in(name, options):
    def make():
        own = {"learning_rate": 0.01, **options}
        is_scaled = own.pop("scaled", False)
        if name not in ("SGD", "Ftrl", "Lion", "Adafactor"):  # Or rounding would decide signs.
            own.setdefault("epsilon", 1e-3)
        optimizer = getattr(keras.optimizers, name)(**own)
        return keras.optimizers.LossScaleOptimizer(optimizer, 2.0) if is_scaled else optimizer

    return make


@pytest.mark.parametrize(
    ("make", "count"),
    [
        pytest.param(built_in("Lamb", {"global_clipnorm": 0.1}), 3, id="Lamb"),
        exhaustive(built_in("Adafactor", {}), 2, id="Adafactor"),
        exhaustive(lambda: Lars(0.1), 2, id="Lars"),
        pytest.param(lambda: WithRoots(0.1), 2, id="an op without an instruction"),
        exhaustive(lambda: Lazy(0.1, 0.0, weight_decay=0.1), 2, id="a divisor of 0"),
        exhaustive(lambda: Skipping(0.1), 2, id="a condition"),
        exhaustive(lambda: Noisy(0.1), 3, id="noise"),
        exhaustive(lambda: Remembering(0.1), 2, id="tensors that it keeps"),
        exhaustive(lambda: Slowing(0.1), 2, id="a rate that it sets"),
    ],
)
def test_an_optimizer_that_needs_whole_weights_equals_one_process(make, count):
    assert_equals_one_process(training_with(make), (count, 1))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, x) for name in NAMES for x in [{}, *CLIPPING, *COMMON, *OWN.get(name, [])]],
    ids=lambda x: x if isinstance(x, str) else "+".join(x),
)
def test_each_built_in_optimizer_with_each_option_equals_one_process(name, options):
    if "loss_scale_factor" in options or (IS_OLD_KERAS and name == "Muon"):
        pytest.skip("Keras cannot apply it to a sparse gradient.")
    assert_equals_one_process(training_with(built_in(name, options)), (2, 1))


@pytest.mark.exhaustive
def test_under_xla_too():
    script = training_with(built_in("AdamW", {"global_clipnorm": 0.1}), jit_compile=True)
    assert_equals_one_process(script, (3, 1))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        ("bfloat16", 1e-2),
        *map(lambda x: exhaustive(x, 1e-2), ["float16", "mixed_bfloat16", "mixed_float16"]),
        exhaustive("float64", 1e-6),
    ],
)
def test_each_policy_equals_one_process(dtype, tolerance):
    script = training_with(lambda: keras.optimizers.SGD(0.1, 0.9), dtype)
    assert_equals_one_process(script, (2, 1), tolerance, tolerance)


def tasks_of(model, *arrays):
    """Trains on one batch, and returns how each weight was updated."""
    found, run = [], fused.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "run", lambda *x: (found.extend(x[1]), run(*x))[1])
        model.train_on_batch(*arrays)
    return [task for task in found if task.program.instructions]


@pytest.mark.parametrize(("rows", "is_factored"), [(4, True), (400, False)])
def test_a_gradient_travels_only_if_it_is_smaller_than_its_factors(rows, is_factored):
    def work(strategy):
        model = keras.Sequential([keras.Input([256]), keras.layers.Dense(256, use_bias=False)])
        model.compile("adam", "mse")
        (task,) = tasks_of(model, *data(rows, 256, 256))
        report = strategy.explain(model)
        return bool(task.even_rows), task.sums, report.bytes // 1024, report.gathers

    kibibytes = 2 * rows if is_factored else 256
    assert workers.run_strategy(work, 2) == [(is_factored, not is_factored, kibibytes, ())] * 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adagrad", CLIPPING[0]),
        *(exhaustive("Adagrad", x) for x in ({}, CLIPPING[1], CLIPPING[2], {"scaled": True})),
        *(exhaustive("SGD", x) for x in ({}, *CLIPPING)),
    ],
    ids=lambda x: x if isinstance(x, str) else "+".join(x),
)
def test_only_touched_rows_are_visited_under_masks_clipping_and_several_lookups(name, options):
    def model_with_two_lookups():
        ids, table = (
            keras.Input([40], dtype="int32"),
            keras.layers.Embedding(999, 32, mask_zero=True),
        )
        parts = [keras.layers.GlobalAveragePooling1D()(table(x)) for x in (ids, ids[:, :5] * 2)]
        model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.concatenate(parts)))
        model.compile(built_in(name, options)(), "mse")
        return model

    def work(strategy):
        model = model_with_two_lookups()
        task = tasks_of(model, *texts(6))[0]
        (step,) = model.train_function.step._compiled.values()
        graph = step.function.trace.graph.as_graph_def()
        nodes = [*graph.node, *(x for f in graph.library.function for x in f.node_def)]
        return task.program.by_rows, any(x.op == "UnsortedSegmentSum" for x in nodes)

    def script(scope):
        with scope():
            return trained(model_with_two_lookups(), *texts(), batch_size=6, epochs=1)

    assert workers.run_strategy(work, 2) == [(True, False)] * 2
    assert_equals_one_process(script, (2, 1))
