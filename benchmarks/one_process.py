"""The in-process ops on 4 logical CPU devices, and the KVStore's sparse paths."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from benchmarks import all_reduce, harness
from benchmarks.harness import Figures, median_seconds


def _in_turns(calls: Mapping[str, Callable[[], Any]], repeats: int) -> Figures:
    times: dict[str, list[float]] = {name: [] for name in calls}
    names, generator = list(calls), np.random.default_rng(0)
    for _ in range(3 + repeats):
        for name in generator.permutation(names):
            start = time.perf_counter()
            calls[name]()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own[3:]) for name, own in times.items()}


def ops_by_size() -> dict[str, Figures]:
    import tensorflow as tf

    import tf_crossdev

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
    devices = [f"/cpu:{i}" for i in range(4)]
    peers = {
        "choose_the_best": tf_crossdev.choose_the_best(devices),
        "stock ReductionToOneDevice": tf.distribute.ReductionToOneDevice(),
        "stock default (collectives)": None,
        'AllReduce("ring")': tf_crossdev.AllReduce("ring"),
    }

    strategies = {name: tf.distribute.MirroredStrategy(devices, ops) for name, ops in peers.items()}

    def reducer(strategy: Any, sizes: list[int]) -> Callable[[], Any]:
        values = [strategy.run(lambda n=size: tf.ones([n]) + 0) for size in sizes]

        @tf.function(autograph=False)
        def call() -> list[Any]:
            sums = strategy.extended.batch_reduce_to("SUM", [(value, value) for value in values])
            return [strategy.experimental_local_results(total) for total in sums]

        assert all((np.asarray(copy) == 4).all() for copies in call() for copy in copies)
        return lambda: call()

    # The values are constants of the function, which TensorFlow would otherwise add up only once.
    tf.config.optimizer.set_experimental_options({"constant_folding": False})
    return {
        case: _in_turns(
            {name: reducer(strategy, sizes) for name, strategy in strategies.items()},
            9 if sum(sizes) > 1 << 22 else 200,
        )
        for case, sizes in all_reduce.DENSE.items()
    }


def kvstore() -> Figures:
    import keras
    import tensorflow as tf

    import tf_crossdev

    def measure(height: int) -> Figures:
        store = tf_crossdev.kvstore.create()
        store.init(0, tf.zeros([height, 16]))
        store.set_optimizer(keras.optimizers.SGD(1.0))
        ids = tf.constant(np.random.default_rng(0).choice(height, 1000, replace=False))
        gradient, everything = tf.IndexedSlices(tf.ones([1000, 16]), ids), tf.range(height)
        calls = {
            "push 1,000": (functools.partial(store.push, 0, gradient), 100),
            "pull 1,000": (functools.partial(store.row_sparse_pull, 0, row_ids=ids), 100),
            "pull all rows": (functools.partial(store.row_sparse_pull, 0, row_ids=everything), 5),
            "dense pull": (functools.partial(store.pull, 0), 5),
        }
        figures = {f"{name} of {height:,}": median_seconds(*call) for name, call in calls.items()}
        assert tf.reduce_sum(store.pull(0)) == -103 * 16_000
        return figures

    return measure(100_000) | measure(10_000_000)


def main() -> None:
    results: harness.Results = {}
    for _ in range(harness.PASSES):
        for case, figures in harness.run(1, ops_by_size, of=1).items():
            for name, figure in figures.items():
                results.setdefault(name, {}).setdefault(case, []).append(figure)
    harness.show("4 CPU devices of one process, µs a call", results, 1e6)
    stores = harness.interleaved({"local, SGD": lambda: harness.run(1, kvstore, of=1)})
    harness.show("KVStore with rows of 16 floats, ms a call", stores, 1e3)


if __name__ == "__main__":
    main()
