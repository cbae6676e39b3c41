"""Built-in optimizers on given gradients, against plain Keras on the sums of those."""

import hypothesis
import hypothesis.strategies as st
import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.keras.parity import assert_close, assert_identical
from tests.marks import exhaustive

NAMES = sorted(
    name
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type)
    and issubclass(kind, keras.Optimizer)
    and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
)
CLIPPING = [{"clipnorm": 0.5}, {"global_clipnorm": 0.5}, {"clipvalue": 0.3}]
COMMON = [
    {"learning_rate": keras.optimizers.schedules.CosineDecay(0.05, 15, alpha=0.1)},
    {"weight_decay": 0.2},
    {"use_ema": True, "ema_momentum": 0.8},
    {"use_ema": True, "ema_momentum": 0.8, "ema_overwrite_frequency": 3},
    {"loss_scale_factor": 8.0},
    {"gradient_accumulation_steps": 3},
    {"scaled": True},
]
OWN = {
    "Adam": [{"amsgrad": True}],
    "AdamW": [{"amsgrad": True}],
    "Ftrl": [
        {"l1_regularization_strength": 0.1, "l2_regularization_strength": 0.1, "beta": 0.1},
        {"l2_shrinkage_regularization_strength": 0.1, "learning_rate_power": -0.3},
    ],
    "RMSprop": [{"momentum": 0.5}, {"centered": True, "epsilon": 0.1}],
    "SGD": [{"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}],
}
SHAPES = [(), (1,), (2,), (1, 1, 3), (5, 7)]
TABLE = (9, 3)


def gradients(shapes, step, rank):
    """Ids repeat within and between workers, and the table's last row has none."""
    generator = np.random.default_rng([step, rank])
    dense = [generator.normal(size=shape).astype("float32") for shape in shapes]
    rows = generator.normal(size=(3, TABLE[1])).astype("float32")
    return dense, rows, generator.integers(0, TABLE[0] - 1, 3)


def summed(shapes, step, count):
    dense, rows, ids = zip(*(gradients(shapes, step, rank) for rank in range(count)), strict=True)
    return [sum(x) for x in zip(*dense, strict=True)], np.concatenate(rows), np.concatenate(ids)


def optimized(strategy, name, options, shapes, given, steps):
    """The weights and the state after all steps, and whether one kernel made the update."""
    options, generator = {"learning_rate": 0.05, **options}, np.random.default_rng(0)
    with strategy.scope():
        starts = [np.float32(generator.normal(size=shape)) for shape in [*shapes, TABLE]]
        weights = [keras.Variable(x, name=f"w{i}") for i, x in enumerate(starts)]
        is_scaled = options.pop("scaled", False)
        optimizer = getattr(keras.optimizers, name)(**options)
        if is_scaled:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 2.0, dynamic_growth_steps=8)
        optimizer.build(weights)

    def apply(dense, rows, ids):
        sparse = tf.IndexedSlices(rows, ids, tf.constant(TABLE, tf.int64))
        if "loss_scale_factor" in options:  # Keras cannot divide a sparse gradient by it.
            sparse = tf.convert_to_tensor(sparse)
        optimizer.apply([*dense, sparse], weights)

    batches = [tf.nest.map_structure(tf.constant, given(i)) for i in range(steps)]
    step = tf.function(lambda *batch: strategy.run(apply, batch), autograph=False)
    if not hasattr(strategy, "rank"):
        step = apply
    for batch in batches:
        step(*batch)
    values = [variable.numpy() for variable in [*weights, *optimizer.variables]]
    if step is apply:
        return values
    graph = step.get_concrete_function(*batches[0]).graph.as_graph_def()
    return values, b"CrossDevShmUpdate" in graph.SerializeToString()


def assert_equals_plain_keras(name, options, count, steps, shapes=SHAPES):
    def work(strategy):
        return optimized(
            strategy, name, options, shapes, lambda i: gradients(shapes, i, strategy.rank), steps
        )

    results = workers.run_strategy(work, count)
    plain = tf.distribute.get_strategy()
    expected = optimized(plain, name, options, shapes, lambda i: summed(shapes, i, count), steps)
    assert_close(results[0][0], expected)
    assert_identical(results)
    assert results[0][1] or name == "Muon", "the update was not fused"


@pytest.mark.parametrize(("count", "steps"), [(2, 5), exhaustive(3, 20)])
@pytest.mark.parametrize("name", NAMES)
def test_an_optimizer_equals_plain_keras(name, count, steps):
    assert_equals_plain_keras(name, {}, count, steps)


@pytest.mark.exhaustive
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, x) for name in NAMES for x in [*CLIPPING, *COMMON, *OWN.get(name, [])]],
    ids=lambda x: x if isinstance(x, str) else "+".join(x),
)
def test_each_option_equals_plain_keras(name, options, count):
    assert_equals_plain_keras(name, options, count, 20)


@hypothesis.settings(max_examples=3, phases=[hypothesis.Phase.generate])
@hypothesis.given(st.data())
def test_drawn_options_and_shapes_equal_plain_keras(data):
    name = data.draw(st.sampled_from([x for x in NAMES if x not in ("Adafactor", "Lamb", "Muon")]))
    chosen = data.draw(st.lists(st.sampled_from(COMMON + OWN.get(name, [])), max_size=4))
    options = data.draw(st.sampled_from([{}, *CLIPPING])) | {
        key: value for one in chosen for key, value in one.items()
    }
    shape = st.lists(st.sampled_from([1, 2, 3, 43]), max_size=3).map(tuple)
    shapes = data.draw(st.lists(shape, min_size=1, max_size=3))
    assert_equals_plain_keras(name, options, data.draw(st.integers(2, 3)), 10, shapes)


def test_weights_of_several_chunks_equal_plain_keras():
    assert_equals_plain_keras("Adam", {}, 3, 3, [(701, 1013), (3,), (300_001,)])
