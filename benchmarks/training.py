"""Whole training steps, in examples a second. Each worker gets the same number of examples."""

import functools
import time
from typing import Any

import numpy as np

from benchmarks import harness, tables
from benchmarks.harness import Measure, Prepare

# The steps of a turn: those before the clock starts, and those that are timed.
_STEPS = {"dense": (2, 8), "Fashion-MNIST": (36, 30), "embedding": (36, 60)}


def _task(case: str) -> tuple[Any, str, Any, int]:
    """What builds the model, its loss, its data, and the examples a worker takes in a step."""
    import keras
    from absl.testing import flagsaver

    with flagsaver.flagsaver():  # Both examples define flags of the same names.
        from examples import fashion_mnist
    with flagsaver.flagsaver():
        from examples import word_embeddings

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


def _examples_a_second(strategy: Any, own_loop: bool, case: str) -> Measure:
    import keras
    import tensorflow as tf

    build, loss_name, arrays, batch = _task(case)
    batch *= strategy.num_replicas_in_sync
    untimed, steps = _STEPS[case]
    x, y = (array[: batch * (untimed + steps)] for array in arrays)
    with strategy.scope():
        model = build()
        model.compile(keras.optimizers.SGD(0.01), loss_name)
    ends: list[float] = []

    def replica_step(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(keras.losses.get(loss_name)(y, model(x, training=True))) / batch
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    step = tf.function(lambda batches: strategy.run(replica_step, next(batches)), autograph=False)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(batch, True).prefetch(2)
    divided = strategy.experimental_distribute_dataset(dataset)

    def loop() -> Any:
        batches = iter(divided)
        for _ in range(untimed + steps):
            loss = float(step(batches))
            ends.append(time.perf_counter())
        return loss

    def fit() -> Any:
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
        )
        return model.fit(x, y, batch, verbose=0, callbacks=[clock]).history["loss"][0]

    def measure() -> float:
        assert np.isfinite(loop() if own_loop else fit())
        return float(batch * steps / (ends[-1] - ends[-1 - steps]))

    return measure


def train(name: str) -> Prepare:
    import tensorflow as tf

    import tf_crossdev

    kinds = {
        "plain": tf.distribute.get_strategy,
        "stock": tf.distribute.MultiWorkerMirroredStrategy,  # Its fit fails with Keras 3.
        "ours": tf_crossdev.MultiWorkerStrategy,
    }
    return functools.partial(_examples_a_second, kinds[name](), name == "stock")


def main() -> None:
    ours, stock = "tf_crossdev, 2 workers", "stock, 2 workers"
    one, on_all = "one process, half the cores", "one process, all cores"
    peers = {
        one: harness.unconnected(1, 2, train, "plain"),
        ours: harness.cluster(2, train, "ours"),
        "each of two unconnected processes": harness.unconnected(2, 2, train, "plain"),
        on_all: harness.unconnected(1, 1, train, "plain"),
        stock: harness.cluster(2, train, "stock"),
    }
    results = harness.compare(peers, list(_STEPS))
    ratios = {
        f"**ours / {name}**": tables.ratios(results, [ours], name) for name in (stock, one, on_all)
    }
    tables.show("examples a second", results, derived=ratios)


if __name__ == "__main__":
    main()
