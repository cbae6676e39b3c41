"""Decides which rows each replica gets in a step."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from absl import logging

from tf_crossdev import _tf
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.base import Communicator
from tf_crossdev.transforms import rows
from tf_crossdev.transforms.packing import Count, even_bounds

# Tracing costs about as much as it saves in this many reads.
_READS_BEFORE_TRACING = 32

PER_WORKER_ADVICE = "for data that differs by worker, use distribute_datasets_from_function"


class Feed(NamedTuple):
    exists: Any  # False at the end of the data, on all workers alike.
    batches: list[Any]  # By local replica. Some may be empty.
    # Holds nothing, but has as many rows as all replicas of all workers together. As a shape, that
    # number can be known to a trace or left open.
    global_rows: tf.Tensor
    all_have_rows: Any  # Over the replicas of all workers.

    def per_replica(self) -> Any:
        if len(self.batches) == 1:
            return self.batches[0]
        return tf.nest.map_structure(lambda *parts: _tf.PerReplica(parts), *self.batches)


def make_feed(exists: Any, batches: list[Any], total_rows: Count, all_have_rows: Any) -> Feed:
    return Feed(exists, batches, tf.zeros([total_rows, 0], tf.bool), all_have_rows)


def feed_of_shares(comm: Communicator, taken: list[tuple[Any, Any]], label: str) -> Feed:
    """From what only this worker knows: whether each of its replicas has a batch, and which."""
    counts = []
    for exists, batch in taken:
        own = tf.cast(rows.count_rows(batch), tf.int64)
        counts.append(tf.cast(exists, tf.int64) * tf.stack([1, own, tf.sign(own)]))
    (totals,) = comm.all_reduce([tf.add_n(counts)], label=label)
    existing, total_rows, with_rows = tf.unstack(totals)
    batches = [batch for _, batch in taken]
    return make_feed(existing > 0, batches, total_rows, with_rows >= comm.size * len(taken))


class Reader(abc.ABC):
    def __init__(self, spec: Any, comm: Communicator, devices: Sequence[str]) -> None:
        self.spec, self.comm, self.devices = spec, comm, devices
        self._eager_reads = 0
        self._traced: Any = None

    def read(self, iterator: tf.data.Iterator) -> Feed:
        if not tf.executing_eagerly():
            return self._read(iterator)
        self._eager_reads += 1
        if self._eager_reads <= _READS_BEFORE_TRACING or tf.config.functions_run_eagerly():
            return self._read(iterator)
        if self._traced is None:
            self._traced = tf.function(self._read, autograph=False).get_concrete_function(iterator)
        with self.comm.own_errors():
            return Feed(*_tf.call_trace(self._traced, iterator))

    @abc.abstractmethod
    def _read(self, iterator: tf.data.Iterator) -> Feed: ...

    def _next(self, iterator: tf.data.Iterator) -> tuple[Any, Any]:
        """Whether there was a batch, and the batch or an empty one."""
        if tf.executing_eagerly():
            try:
                return True, iterator.get_next()
            except tf.errors.OutOfRangeError:
                return False, rows.no_rows(self.spec)
        optional = iterator.get_next_as_optional()
        exists = optional.has_value()
        return exists, tf.cond(exists, optional.get_value, lambda: rows.no_rows(self.spec))


class GlobalReader(Reader):
    """Every worker reads the global batch and keeps its replicas' rows.

    The workers compare what they have read. If it differs, as after an unseeded shuffle, all take
    the chief's batch, so each example is still used once.
    """

    def _read(self, iterator: tf.data.Iterator) -> Feed:
        return self.divide(*self._next(iterator))

    def divide(self, exists: Any, batch: Any) -> Feed:
        if self.comm.size > 1:
            batch = self._agreed(exists, batch)
        total, here = rows.count_rows(batch), len(self.devices)
        replicas, shares = self.comm.size * here, [batch]
        if replicas > 1:
            bounds = even_bounds(total, replicas)[self.comm.rank * here :]
            shares = [rows.slice_rows(batch, *bounds[i : i + 2]) for i in range(here)]
        return make_feed(exists, shares, total, total >= replicas)

    def _agreed(self, exists: Any, batch: Any) -> Any:
        # No digest at the end of the data: the shapes then differ on a worker that has more.
        own = tf.cond(exists, lambda: rows.digest(batch), lambda: tf.zeros([0], tf.int64))
        label = f"next batch: datasets must be equally long; {PER_WORKER_ADVICE}"
        (digests,), _ = self.comm.all_gather([tf.expand_dims(own, 0)], label=label)

        def chiefs() -> Any:
            if tf.executing_eagerly() and self.comm.rank == 0:
                logging.log_first_n(logging.WARNING, _DIFFERENT_BATCHES, 1)
            tensors = any_tensor.from_chief(self.comm, rows.tensors_of(batch), "the chief's batch")
            return rows.replace_tensors(batch, tensors)

        return tf.cond(tf.reduce_all(tf.equal(digests, own)), lambda: batch, chiefs)


_DIFFERENT_BATCHES = (
    "tf_crossdev: the workers read different batches, so worker 0 sends its own to all. After an "
    "unseeded shuffle that is right, and seeding it (keras.utils.set_random_seed) saves the "
    f"sending. But {PER_WORKER_ADVICE}, or only worker 0's is used."
)


class PerWorkerReader(Reader):
    """Each replica takes one of its worker's batches, or an empty one when they have run out."""

    def _read(self, iterator: tf.data.Iterator) -> Feed:
        taken = [self._next(iterator) for _ in self.devices]
        return feed_of_shares(self.comm, taken, "next batch of each worker")
