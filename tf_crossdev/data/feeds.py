"""The input of one step, and collectives that fetch the rows that a worker does not hold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util.tensors import rows
from tf_crossdev._util.tensors.packing import Count
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator


class Feed(NamedTuple):
    batches: list[Any]  # With `is_global` the global batch; else a batch for each local replica.
    is_global: bool
    total: Count  # The rows of all replicas of all workers together.
    all_have_rows: Any  # Whether no replica of any worker is left without rows.
    is_sliced: Any = False  # Whether it holds only this worker's rows of the global batch.
    iterator: Any = None  # A weak reference to the `FeedIterator` that has yielded it.


def global_batch_of(comm: Communicator, feed: Feed) -> Any:
    """Returns the whole batch of a global feed, by a gather if that is sliced."""
    return gather_batches(comm, feed.batches, [False]) if feed.is_sliced else feed.batches[0]


def first_batch_with_rows(comm: Communicator, batches: list[Any]) -> Any:
    """Returns, on all workers, the batch of the first replica that has rows."""
    own = next((batch for batch in batches if rows.count_rows(batch)), batches[0])
    has_rows = tf.cast([rows.count_rows(own)], tf.bool)
    (have_rows,), _ = comm.all_gather([has_rows], label="finding a worker with input left")
    is_sender = comm.rank == int(have_rows.numpy().argmax())
    return any_tensor.batch_from_one(comm, own, "sending a sample input batch", is_sender)


def gather_batches(comm: Communicator, batches: list[Any], idle: Sequence[bool]) -> Any:
    """Gathers all replicas' batches into one. An idle replica's only gives the shapes."""
    pairs = zip(batches, idle, strict=True)
    own = [rows.tensors_of(rows.slice_rows(x, 0, 0) if is_idle else x) for x, is_idle in pairs]
    local = [rows.concat_rows(parts) for parts in zip(*own, strict=True)]
    return rows.replace_tensors(batches[0], any_tensor.gather(comm, local, "the whole input batch"))
