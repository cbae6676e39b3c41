"""Whole training steps, in examples a second. Each worker gets the same number of examples."""

import os
import sys
import tempfile
import time
from typing import Any

import numpy as np

from benchmarks import harness, tables
from benchmarks.harness import Measure, Prepare

_CASES = ["tiny", "dense", "dense, bfloat16", "transformer", "convnet", "recommender", "reviews"]
_COUPLED = ["resnet", "towers"]  # On its own rows, a replica would compute something else.
_FILES = ["jpegs"]
_START = ", first step"


def _examples_a_second(strategy: Any, shares: int, way: str, in_xla: bool, case: str) -> Measure:
    import keras
    import tensorflow as tf

    from benchmarks.tasks import TASKS

    task, rng = TASKS[case], np.random.default_rng(0)
    batch, steps = task.batch * shares, task.untimed_steps + task.timed_steps
    x, y = task.examples(rng, batch * steps), rng.integers(10, size=batch * steps)
    with strategy.scope():
        model = task.model()
        loss = task.loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(task.optimizer(), loss, metrics=["accuracy"], jit_compile=in_xla)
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

    def under_torch() -> Any:
        """As in Keras's guide to several processes on PyTorch."""
        import torch

        rank, weights = torch.distributed.get_rank(), model.trainable_weights
        for i in range(steps):
            own = slice(i * batch + rank * task.batch, i * batch + (rank + 1) * task.batch)
            mean = loss(y[own], replicated(keras.ops.convert_to_tensor(x[own]), training=True))
            model.zero_grad()
            mean.backward()
            with torch.no_grad():
                model.optimizer.apply([weight.value.grad for weight in weights], weights)
            ends.append(time.perf_counter())
        return mean.item()

    if way == "torch":
        replicated = sys.modules["torch"].nn.parallel.DistributedDataParallel(model)

    def note_end(_: int, logs: Any) -> None:
        float(logs["loss"])  # JAX returns before the step has run.
        ends.append(time.perf_counter())

    def fit() -> Any:
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=note_end)
        data = (dataset,) if is_dataset else (x, y, batch)
        return model.fit(*data, shuffle=False, verbose=0, callbacks=[clock]).history["loss"][0]

    def measure() -> float:
        start = time.perf_counter()
        ways = {"run": loop, "function": function_loop, "fit": fit, "torch": under_torch}
        assert np.isfinite(ways[way]())
        _first_steps.setdefault(case, ends[0] - start)
        return float(batch * task.timed_steps / (ends[-1] - ends[-1 - task.timed_steps]))

    return measure


_first_steps: dict[str, float] = {}  # The seconds until each case's first step had ended.


def train(name: str, shares: int, in_xla: bool = False) -> Prepare:
    """A step takes `shares` times one worker's batch."""
    if name in ("jax", "torch"):
        os.environ["KERAS_BACKEND"] = name
    if name == "torch":
        import torch

        torch.distributed.init_process_group("gloo")
    import tensorflow as tf

    import tf_crossdev

    kinds = {
        "stock": tf.distribute.MultiWorkerMirroredStrategy,  # Its fit fails with Keras 3.
        "ours": tf_crossdev.MultiWorkerStrategy,
        "function": tf_crossdev.MultiWorkerStrategy,
    }
    strategy = kinds.get(name, tf.distribute.get_strategy)()
    way = {"stock": "run", "function": "function", "torch": "torch"}.get(name, "fit")

    def prepare(case: str) -> Measure:
        if case.endswith(_START):
            return lambda: _first_steps[case.removesuffix(_START)]
        return _examples_a_second(strategy, shares, way, in_xla, case)

    return prepare


def main(cases: list[str] | None = None) -> None:
    cases = cases or [*_CASES, *_COUPLED, *_FILES]
    slow_in_xla = ["convnet", "resnet", *_FILES]

    def without(peer: harness.Peer, *names: str) -> harness.Peer:
        return peer._replace(without=[x + end for x in names for end in ("", _START)])

    ours = {
        "tf_crossdev": harness.cluster(2, train, "ours", 2),
        "tf_crossdev, XLA": without(harness.cluster(2, train, "ours", 2, True), *slow_in_xla),
    }
    single = {
        "one process": harness.unconnected(1, 1, train, "plain", 2),
        "one process, XLA": without(
            harness.unconnected(1, 1, train, "plain", 2, True), *slow_in_xla
        ),
        "one process, JAX": without(harness.unconnected(1, 1, train, "jax", 2, True), *_FILES),
    }
    others = {
        "stock": without(harness.cluster(2, train, "stock", 2), *_COUPLED),
        "PyTorch": without(harness.cluster(2, train, "torch", 2), *_COUPLED, *_FILES),
        "strategy.function": without(
            harness.cluster(2, train, "function", 2), *_CASES[:1], *_CASES[2:], *_COUPLED, *_FILES
        ),
    }
    with tempfile.TemporaryDirectory() as os.environ["BENCHMARK_FOLDER"]:
        both = harness.compare(ours | single | others, [*cases, *(x + _START for x in cases)])
    results = {name: {x: own[x] for x in cases if x in own} for name, own in both.items()}
    best = results | {"ours": tables.best(results, ours), "single": tables.best(results, single)}
    ratios = {
        "**our best / the best single process**": tables.ratios(best, ["ours"], "single"),
        **{
            f"**tf_crossdev / {name}**": tables.ratios(results, ["tf_crossdev"], name)
            for name in ("one process", *others)
        },
    }
    tables.show("examples a second", results, derived=ratios)
    starts = {
        name: {x: own[x + _START][:1] for x in cases if x in own} for name, own in both.items()
    }
    tables.show("seconds until the first step has ended", starts)


if __name__ == "__main__":
    main(sys.argv[1:])
