"""Whole training steps, in examples a second. Each worker gets the same number of examples."""

import functools
import statistics
import time
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures

STEPS, WARM_UP = 40, 8


def _task(case: str) -> tuple[Any, str, Any, int]:
    """What builds the model, its loss, its data, and the examples a worker takes in a step."""
    import keras

    from examples import fashion_mnist, word_embeddings

    if case == "embedding":
        words, pairs, labels = word_embeddings.load_pairs()
        build = functools.partial(word_embeddings.build_model, len(words))
        return build, "binary_crossentropy", (pairs, labels[:, None]), 1024

    def dense() -> Any:  # 10 million weights.
        hidden = [keras.layers.Dense(2048, "relu") for _ in range(3)]
        first = [keras.Input([28, 28]), keras.layers.Rescaling(1 / 255), keras.layers.Flatten()]
        return keras.Sequential([*first, *hidden, keras.layers.Dense(10, "softmax")])

    make = dense if case == "dense" else fashion_mnist.build_model
    return make, "sparse_categorical_crossentropy", fashion_mnist.load_data()[0], 64


def _examples_a_second(strategy: Any, case: str, own_loop: bool) -> float:
    import keras
    import tensorflow as tf

    build, loss_name, arrays, batch = _task(case)
    batch *= strategy.num_replicas_in_sync
    x, y = (array[: batch * (WARM_UP + STEPS)] for array in arrays)
    with strategy.scope():
        model = build()
        model.compile(keras.optimizers.SGD(0.01), loss_name)
    ends = []
    if own_loop:
        loss_of = keras.losses.get(loss_name)

        def replica_step(x: Any, y: Any) -> Any:
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(loss_of(y, model(x, training=True))) / batch
            model.optimizer.apply(
                tape.gradient(loss, model.trainable_weights), model.trainable_weights
            )
            return loss

        step = tf.function(lambda own: strategy.run(replica_step, own), autograph=False)
        dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(batch).prefetch(2)
        for own in strategy.experimental_distribute_dataset(dataset):
            loss = float(step(own))
            ends.append(time.perf_counter())
    else:
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
        )
        loss = model.fit(x, y, batch, verbose=0, callbacks=[clock]).history["loss"][0]
    assert np.isfinite(loss)
    return float(batch / statistics.median(np.diff(ends[WARM_UP:])))


def train(name: str) -> Figures:
    import tensorflow as tf

    import tf_crossdev

    kinds = {
        "plain": tf.distribute.get_strategy,
        "stock": tf.distribute.MultiWorkerMirroredStrategy,  # Its fit fails with Keras 3.
        "ours": tf_crossdev.MultiWorkerStrategy,
    }
    strategy = kinds[name]()
    cases = ("dense", "Fashion-MNIST", "embedding")
    return {case: _examples_a_second(strategy, case, name == "stock") for case in cases}


def main() -> None:
    peers = {
        "one process, a worker's cores": lambda: harness.run(1, train, "plain", of=2),
        "two such processes, unconnected (each)": lambda: harness.run(2, train, "plain", of=2),
        "one process, all cores": lambda: harness.run(1, train, "plain", of=1),
        "stock, 2 workers (own loop)": lambda: harness.run(2, train, "stock"),
        "tf_crossdev, 2 workers": lambda: harness.run(2, train, "ours"),
    }
    harness.show("Training, examples a second", harness.interleaved(peers))


if __name__ == "__main__":
    main()
