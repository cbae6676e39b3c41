"""Workers that are pinned to one core each, against a process that is not."""

import contextlib
import os
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.data import files
from tests.data.divided.test_pipelines import passes, put_together
from tests.marks import exhaustive
from tf_crossdev.cluster.cores import usable_cpus
from tf_crossdev.data.tf_data import interleaving

Dataset, AUTOTUNE = tf.data.Dataset, tf.data.AUTOTUNE
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not 1 < len(usable_cpus()) == interleaving.unpinned_cores(),
    reason="needs several cores, and not to be pinned itself",
)


def mixed(length=None, calls=None):
    return Dataset.range(0, 24, 4).interleave(lambda x: Dataset.range(x, x + 4), length, 1, calls)


@contextlib.contextmanager
def pinned(rank):
    """Pins all threads, for any of them may build a nested dataset."""
    cores = os.sched_getaffinity(0)

    def allow(these):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), these)

    allow([sorted(cores)[rank % len(cores)]])
    try:
        yield
    finally:
        allow(cores)


def on_pinned_workers(function):
    def work(strategy):
        with pinned(strategy.rank):
            tf.random.set_seed(1)
            return function(strategy)

    return workers.run_strategy(work, 2)


@pytest.mark.parametrize("calls", [None, AUTOTUNE, 2])
def test_the_default_length_of_a_cycle_is_tensorflows(calls):
    numbers = Dataset.range(9999).interleave(
        lambda x: Dataset.from_tensors(x).repeat(), num_parallel_calls=calls
    )
    cores = len(usable_cpus())
    length = [int(x) for x in numbers.take(cores + 1)].index(0, 1)
    assert interleaving.default_cycle_length(cores, calls) == length


def summed(total, x):
    return total + x, total


PIPELINES = {
    "plain": lambda _: mixed().map(tf.as_string).shuffle(5).batch(5),
    "two calls": lambda _: mixed(calls=2).batch(5),
    "nested": lambda _: Dataset.range(2).flat_map(lambda _: mixed()).batch(5),
    "cached": lambda _: mixed().map(tf.negative).cache().shuffle(5).batch(5),
    "nested, two calls": lambda _: Dataset.range(2).flat_map(lambda _: mixed(calls=2)).batch(5),
    "cached in a file": lambda folder: mixed().cache(f"{folder}/cache").batch(5),
    "snapshot": lambda folder: mixed().snapshot(f"{folder}/snapshot").batch(5),
    "windows": lambda _: mixed().window(3, 2, 1, True).flat_map(lambda w: w.batch(3)).batch(4),
    "scan": lambda _: mixed().scan(np.int64(0), summed).unique().batch(5).unbatch().batch(4),
    "buckets": lambda _: mixed().map(tf.range).bucket_by_sequence_length(tf.size, [9], [3, 4]),
    "ragged": lambda _: mixed().map(tf.range).ragged_batch(5).unbatch().ragged_batch(4),
    "sparse": lambda _: mixed().take_while(lambda x: x < 20).map(tf.range).sparse_batch(4, [20]),
    "sampled": lambda _: Dataset.sample_from_datasets([mixed(), mixed()]).batch(6).rebatch(4),
}
QUICK = [*PIPELINES][:4]


@pytest.mark.parametrize("name", [x if x in QUICK else exhaustive(x) for x in PIPELINES])
def test_pinning_does_not_change_the_batches(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")

    def work(strategy):
        return passes(strategy.experimental_distribute_dataset(PIPELINES[name](folder)))

    tf.random.set_seed(1)
    expected = passes(PIPELINES[name](tmp_path_factory.mktemp("alone")))
    assert put_together(on_pinned_workers(work)) == expected


def test_a_saved_order_restores_the_cycle_length_of_the_host_that_saved_it(tmp_path):
    names = [str(tmp_path / str(i)) for i in range(5)]
    for i, name in enumerate(names):
        files.write_records(name, [b"%d %d" % (i, k) for k in range(3)])

    def make(reads):
        return tf.data.TFRecordDataset(names, num_parallel_reads=reads).batch(4)

    def work(strategy):
        dataset = strategy.experimental_distribute_dataset(make(AUTOTUNE))
        order, found = dataset.order(), []
        without_cores = {key: order[key] for key in ("seeds", "tokens", "listing")}
        for record in (order | {"cores": 8}, without_cores):
            dataset.restore_order(record)
            found.append(passes(dataset, 1))
        return order["cores"], *found

    cores, on_eight, as_pinned = zip(*on_pinned_workers(work), strict=True)
    assert cores == (len(usable_cpus()),) * 2
    assert put_together(on_eight) == passes(make(3), 1)
    assert put_together(as_pinned) == passes(make(1), 1)


def test_a_pipeline_that_cannot_be_given_a_cycle_length_is_refused():
    def work(strategy):
        fused = tf.data.experimental.map_and_batch(tf.negative, 4)
        return workers.error_of(strategy.experimental_distribute_dataset, mixed().apply(fused))

    for kind, message in on_pinned_workers(work):
        assert kind == "ValueError" and "Pass a cycle_length" in message
