import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.keras.parity import data


def test_tf_keras_runs_custom_loops_and_is_refused_fit():
    pytest.importorskip("tf_keras")
    x, y = data(6)

    def work(strategy):
        import tf_keras

        with strategy.scope():
            model = tf_keras.Sequential(
                [tf_keras.layers.Dense(1, kernel_initializer="zeros", input_shape=[4])]
            )
            optimizer = tf_keras.optimizers.SGD(0.5)
            model.compile("sgd", "mse")

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(x) * y)
            optimizer.apply_gradients(
                zip(tape.gradient(loss, model.weights), model.weights, strict=True)
            )

        for batch in strategy.experimental_distribute_dataset(
            tf.data.Dataset.from_tensors((x, y)).repeat(2)
        ):
            tf.function(lambda batch=batch: strategy.run(step, batch))()
        return (
            model.get_weights()[0],
            optimizer.iterations.numpy(),
            workers.error_of(model.fit, x, y),
        )

    for kernel, iterations, (kind, message) in workers.run_strategy(work, 2, 2, fresh=True):
        np.testing.assert_allclose(kernel, -x.T @ y, rtol=1e-5)
        assert iterations == 2
        assert kind == "CrossDevError" and "Use Keras 3" in message
