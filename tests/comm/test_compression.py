import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.datasets import load_digits

import tf_crossdev
from tests import workers
from tests.keras.parity import assert_identical
from tests.marks import exhaustive
from tf_crossdev.compression import TwoBit


def steps(compression, gradients, **options):
    """What SGD(1) subtracts in each step, and an ordinary reduction of the same values."""

    def work(strategy):
        with strategy.scope():
            weight, optimizer = (
                tf.Variable(tf.zeros([len(gradients[0])])),
                keras.optimizers.SGD(1.0),
            )
        own = tf.constant(gradients[strategy.rank])
        step = tf.function(lambda: strategy.run(lambda: optimizer.apply([own], [weight])))
        taken = []
        for _ in range(3):
            weight.assign(tf.zeros_like(weight))
            step()
            taken.append(-weight.numpy())
        return taken, strategy.reduce("SUM", own, None).numpy()

    results = workers.run_strategy(work, 2, fresh=True, compression=compression, **options)
    assert_identical(results)
    return results[0]


def test_two_bit_keeps_the_rest_for_the_next_step_and_leaves_other_values_exact():
    taken, exact = steps(TwoBit(0.5), [[0.25, -2.0, 0.0, np.inf], [0.125, 0.5, -0.25, 0.0]])
    np.testing.assert_array_equal(
        taken, [[0, 0, 0, np.nan], [0.5, 0, -0.5, np.nan], [0, 0, 0, np.nan]]
    )
    assert exact.tolist() == [0.375, -1.5, -0.25, np.inf]


@pytest.mark.parametrize(
    ("compression", "dtype", "engine"),
    [
        ("fp16", tf.float16, "auto"),
        ("bf16", tf.bfloat16, "auto"),
        ("fp16", tf.float16, "collective"),
    ],
)
def test_16_bit_compression_rounds_gradients_only(compression, dtype, engine):
    taken, exact = steps(compression, [[0.1], [0.0]], engine=engine, hierarchical=engine == "auto")
    assert taken[0] == np.float32(0.1).astype(dtype.as_numpy_dtype).astype("float32") != exact
    assert exact == np.float32(0.1)


@pytest.mark.parametrize(
    "compression", [exhaustive("fp16"), exhaustive("bf16"), TwoBit(0.01)], ids=str
)
def test_digits_still_reach_95_percent(compression):
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = x[order] / 16, y[order]

    def work(strategy):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = keras.Sequential(
                [keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
            )
            model.compile(
                keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"]
            )
        model.fit(x[360:], y[360:], batch_size=96, epochs=15, verbose=0)
        return model.evaluate(x[:360], y[:360], batch_size=360, verbose=0)[1]

    accuracy = workers.run_strategy(work, 2, compression=compression)[0]
    print(compression, accuracy)
    assert accuracy >= 0.95


@pytest.mark.parametrize("count", [2, exhaustive(3)])
def test_two_bit_thresholds_are_in_units_of_the_true_gradient(count):
    def work(strategy):
        results = []
        for dtype, wrap in [("float32", lambda sgd: sgd), ("mixed_float16", scaled_by_1024)]:
            with strategy.scope():
                layer = keras.layers.Dense(
                    1, use_bias=False, kernel_initializer="zeros", dtype=dtype
                )
                model = keras.Sequential([keras.Input([1]), layer])
                model.compile(
                    wrap(keras.optimizers.SGD(1.0)), keras.losses.MeanAbsoluteError("sum")
                )
            x = np.full([4 * count, 1], 0.375, "float32")
            model.fit(x, 100 * x, batch_size=count, verbose=0)
            results.append(model.get_weights()[0].item())
        return results

    def scaled_by_1024(sgd):
        return keras.optimizers.LossScaleOptimizer(sgd, 1024.0, dynamic_growth_steps=2)

    # Four gradients of -0.375 make three steps of -0.5, on each worker.
    assert workers.run_strategy(work, count, compression=TwoBit(0.5)) == [[1.5 * count] * 2] * count


@pytest.mark.parametrize(
    "make", [lambda: TwoBit(0), lambda: tf_crossdev.MultiWorkerStrategy(compression="zip")]
)
def test_a_bad_compression_is_refused(make):
    with pytest.raises(ValueError, match=r"threshold must be|compression must be"):
        make()
