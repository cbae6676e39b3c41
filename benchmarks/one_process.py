"""The in-process ops on 4 logical CPU devices, and the KVStore's sparse paths."""

import functools
from typing import Any

import numpy as np

from benchmarks import all_reduce, harness, tables
from benchmarks.harness import Measure, Prepare, timed

_OPS = (
    "`choose_the_best`",
    "stock `ReductionToOneDevice`",
    "stock default (collectives)",
    '`AllReduce("ring")`',
)
_STORE_CALLS = ("push 1,000 rows", "pull 1,000 rows", "pull all rows", "dense pull")


def on_four_devices(name: str) -> Prepare:
    import tensorflow as tf

    import tf_crossdev

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
    # The values are constants of the function, which TensorFlow would otherwise add up only once.
    tf.config.optimizer.set_experimental_options({"constant_folding": False})
    devices = [f"/cpu:{i}" for i in range(4)]
    ops = [
        tf_crossdev.choose_the_best(devices),
        tf.distribute.ReductionToOneDevice(),
        None,
        tf_crossdev.AllReduce("ring"),
    ]
    strategy = tf.distribute.MirroredStrategy(devices, ops[_OPS.index(name)])

    def prepare(case: str) -> Measure:
        sizes = all_reduce.DENSE[case]
        values = [strategy.run(lambda n=size: tf.ones([n]) + 0) for size in sizes]

        @tf.function(autograph=False)
        def call() -> list[Any]:
            sums = strategy.extended.batch_reduce_to("SUM", [(value, value) for value in values])
            return [strategy.experimental_local_results(total) for total in sums]

        assert all((np.asarray(copy) == 4).all() for copies in call() for copy in copies)
        return timed(call, all_reduce.repeats(sizes))

    return prepare


def kvstore(height: int) -> Prepare:
    import keras
    import tensorflow as tf

    import tf_crossdev

    store = tf_crossdev.kvstore.create()
    store.init(0, tf.zeros([height, 16]))
    store.set_optimizer(keras.optimizers.SGD(1.0))
    ids = tf.constant(np.random.default_rng(0).choice(height, 1000, replace=False))
    push = functools.partial(store.push, 0, tf.IndexedSlices(tf.ones([1000, 16]), ids))
    push()
    assert tf.reduce_sum(store.pull(0)) == -16_000
    measures = [
        timed(push, 30),
        timed(functools.partial(store.row_sparse_pull, 0, row_ids=ids), 30),
        timed(functools.partial(store.row_sparse_pull, 0, row_ids=tf.range(height)), 1),
        timed(functools.partial(store.pull, 0), 1),
    ]
    return lambda case: measures[_STORE_CALLS.index(case)]


def main() -> None:
    peers = {name: harness.unconnected(1, 1, on_four_devices, name) for name in _OPS}
    tables.show("4 devices, µs a call", harness.compare(peers, list(all_reduce.DENSE)), 1e6)
    stores = {f"{n:,} rows": harness.unconnected(1, 1, kvstore, n) for n in (100_000, 10_000_000)}
    tables.show("KVStore, ms a call", harness.compare(stores, _STORE_CALLS), 1e3)


if __name__ == "__main__":
    main()
