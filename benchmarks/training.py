"""Whole training steps, in examples a second. Each worker gets the same number of examples."""

import functools
import os
import sys
import tempfile
import time
from typing import Any

import numpy as np

from benchmarks import harness, tables
from benchmarks.harness import Measure, Prepare

_XLA = ", XLA"
_CASES = ["tiny", "dense", "transformer", "convnet", "recommender", "jpegs"]
_COUPLED = ["resnet", "towers"]  # On its own rows, a replica would compute something else.
_COMPILED = ["dense" + _XLA, "transformer" + _XLA]


def _examples_a_second(strategy: Any, shares: int, way: str, case: str) -> Measure:
    import keras
    import tensorflow as tf

    from benchmarks.tasks import TASKS

    task, rng = TASKS[case.removesuffix(_XLA)], np.random.default_rng(0)
    batch, steps = task.batch * shares, task.untimed_steps + task.timed_steps
    x, y = task.examples(rng, batch * steps), rng.integers(10, size=batch * steps)
    with strategy.scope():
        model = task.model()
        loss = task.loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(task.optimizer(), loss, metrics=["accuracy"], jit_compile=_XLA in case)
    ends: list[float] = []

    slices, is_dataset = tf.data.Dataset.from_tensor_slices, isinstance(x, tf.data.Dataset)
    dataset = tf.data.Dataset.zip(x if is_dataset else slices(x), slices(y))
    dataset = dataset.batch(batch, drop_remainder=way == "run").prefetch(2)

    def replica_step(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            mean = tf.reduce_sum(loss.call(y, model(x, training=True))) / batch
        model.optimizer.apply(tape.gradient(mean, model.trainable_weights), model.trainable_weights)
        return mean

    step = tf.function(lambda batches: strategy.run(replica_step, next(batches)), autograph=False)

    def loop() -> Any:
        batches = iter(strategy.experimental_distribute_dataset(dataset))
        for _ in range(steps):
            last = float(step(batches))
            ends.append(time.perf_counter())
        return last

    def whole_step(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            predicted = model(x, training=True)
            mean = loss(y, predicted)
        model.optimizer.apply(tape.gradient(mean, model.trainable_weights), model.trainable_weights)
        accuracy.update_state(y, predicted)
        return mean

    accuracy = keras.metrics.SparseCategoricalAccuracy()
    compiled = strategy.function(whole_step) if way == "function" else whole_step

    def function_loop() -> Any:
        for x, y in dataset:
            last = float(compiled(x, y))
            ends.append(time.perf_counter())
        return last

    def fit() -> Any:
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
        )
        data = (dataset,) if is_dataset else (x, y, batch)
        return model.fit(*data, shuffle=False, verbose=0, callbacks=[clock]).history["loss"][0]

    def measure() -> float:
        assert np.isfinite({"run": loop, "function": function_loop, "fit": fit}[way]())
        return float(batch * task.timed_steps / (ends[-1] - ends[-1 - task.timed_steps]))

    return measure


def train(name: str, shares: int) -> Prepare:
    """A step takes `shares` times one worker's batch."""
    import tensorflow as tf

    import tf_crossdev

    kinds = {
        "plain": tf.distribute.get_strategy,
        "stock": tf.distribute.MultiWorkerMirroredStrategy,  # Its fit fails with Keras 3.
        "ours": tf_crossdev.MultiWorkerStrategy,
        "function": tf_crossdev.MultiWorkerStrategy,
    }
    way = {"stock": "run", "function": "function"}.get(name, "fit")
    return functools.partial(_examples_a_second, kinds[name](), shares, way)


def main(cases: list[str] | None = None) -> None:
    ours, stock = "tf_crossdev, 2 workers", "stock, 2 workers"
    on_half, on_all = "one process, half the cores", "one process, all cores"
    others = [*_COUPLED, *_COMPILED]
    in_a_loop, only_in_fit = "strategy.function, 2 workers", [*_CASES[2:], *others]
    peers = {
        ours: harness.cluster(2, train, "ours", 2),
        in_a_loop: harness.cluster(2, train, "function", 2)._replace(without=only_in_fit),
        on_all: harness.unconnected(1, 1, train, "plain", 2),
        on_half: harness.unconnected(1, 2, train, "plain", 1)._replace(without=others),
        stock: harness.cluster(2, train, "stock", 2)._replace(without=others),
    }
    with tempfile.TemporaryDirectory() as os.environ["BENCHMARK_FOLDER"]:
        results = harness.compare(peers, cases or [*_CASES, *others])
    ratios = {
        f"**ours / {name}**": tables.ratios(results, [ours], name)
        for name in (on_all, on_half, stock, in_a_loop)
    }
    tables.show("examples a second", results, derived=ratios)


if __name__ == "__main__":
    main(sys.argv[1:])
