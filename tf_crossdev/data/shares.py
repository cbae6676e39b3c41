"""Lets a worker's rows of a batch pass through the user's Python, and finds their batch again.

A distributed dataset yields plain tensors, as `strategy.run` needs. Each carries a mark, by which
`strategy.function` knows it for a part of a global batch. What is computed from it has none.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import checksums, rows
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data import feeds
from tf_crossdev.data.feeds import Feed, GlobalBatch
from tf_crossdev.data.row_shares import RowShares
from tf_crossdev.errors import CrossDevError, MismatchError

_DIFFERENT_ARGUMENTS = (
    "The workers have passed different arguments to {}, which takes the same global batch from "
    "all.\nIf the data is meant to be the same, seed it alike (keras.utils.set_random_seed), or "
    "iterate over strategy.experimental_distribute_dataset(dataset). If each worker has its own, "
    "iterate over strategy.per_worker(dataset). Pass the batches of those two on unchanged."
)


@dataclasses.dataclass(eq=False)
class Origin:
    """The batch that some tensors are this worker's part of."""

    total: int | None  # The rows of a global batch. None for per-worker batches.
    replicas: int
    generation: int
    own_rows: Callable[[], Any] | None  # Returns this worker's part in a later generation.


class _Mark(NamedTuple):
    origin: Origin
    place: int  # Among the batch's leaves.
    padding: Any


def mark(value: Any, origin: Origin, padding: Sequence[Any] | None) -> None:
    """Marks the tensors of this worker's part of a batch, which must be objects of their own."""
    for i, leaf in enumerate(tf.nest.flatten(value)):
        first = _parts_of(leaf)[0]
        if rows.has_rows(first) if origin.total is not None else rows.is_tensor(first):
            leaf.crossdev_mark = _Mark(origin, i, padding[i] if padding else None)


def is_marked(leaf: Any) -> bool:
    return _mark_of(leaf) is not None


def is_empty(leaf: Any) -> bool:
    """Whether it is marked, and leaves one of this worker's replicas without rows."""
    return is_marked(leaf) and any(rows.count_rows(x) == 0 for x in _parts_of(leaf))


def _mark_of(leaf: Any) -> _Mark | None:
    is_tensor = rows.is_tensor(leaf) or isinstance(leaf, _tf.PerReplica)
    return getattr(leaf, "crossdev_mark", None) if is_tensor else None


def _parts_of(leaf: Any) -> Sequence[Any]:
    return leaf.values if isinstance(leaf, _tf.PerReplica) else [leaf]


def require_same(
    comm: Communicator, leaves: Sequence[Any], more: str, name: str, extras: Sequence[int]
) -> list[int]:
    """Compares the tensors that have no mark, and the text `more`, with the other workers'.

    Returns the sums of the `extras`, which share that all-reduce.
    """
    if comm.is_lone:
        return list(extras)
    own = checksums.of_contents([x for x in leaves if not is_marked(x)])
    own += checksums.of_bytes(more.encode()) >> 16
    label = f"a call of {name}; on one worker only, use strategy.alone()"
    total, *sums = comm.count([own, *extras], label)
    if total != comm.size * own:
        raise MismatchError(_DIFFERENT_ARGUMENTS.format(name))
    return sums


def global_batch(comm: Communicator, leaves: Sequence[Any], shares: RowShares) -> GlobalBatch:
    """Returns tensors, of which those without a mark are whole, as one global batch.

    Of several batches, those stay sliced that are shared out as the first is.
    """
    places: dict[object, list[int]] = {}
    for i, leaf in enumerate(leaves):
        if own := _mark_of(leaf):
            places.setdefault(own.origin, []).append(i)
    if not places:
        return _of_whole_tensors(leaves, comm.size * shares.devices, shares)
    joined, has_rows, first = list(leaves), [False] * len(leaves), None
    for chosen in places.values():
        batch = _one_batch(comm, [leaves[i] for i in chosen], shares)
        first = first or batch
        if batch[2:] != first[2:]:
            batch = batch.whole(comm)._replace(has_rows=(False,) * len(chosen))
        for i, leaf, flag in zip(chosen, batch.leaves, batch.has_rows, strict=True):
            joined[i], has_rows[i] = leaf, flag
    assert first is not None
    return first._replace(leaves=joined, has_rows=tuple(has_rows))


def _one_batch(comm: Communicator, leaves: list[Any], shares: RowShares) -> GlobalBatch:
    origin = leaves[0].crossdev_mark.origin
    total, replicas, parts = origin.total, origin.replicas, list(map(_parts_of, leaves))
    if comm.is_elastic and origin.own_rows and origin.generation != comm.generation:
        again = tf.nest.flatten(origin.own_rows())
        parts = [[again[leaf.crossdev_mark.place]] for leaf in leaves]
    elif replicas != comm.size * shares.devices:
        raise CrossDevError(
            f"This batch is shared out among {replicas} replicas, so it cannot be used inside "
            "strategy.alone(), or with another strategy. Take it from the plain dataset."
        )
    if total is None:
        by_replica = [list(own) for own in zip(*parts, strict=True)]
        padding = [leaf.crossdev_mark.padding for leaf in leaves]
        return feeds.global_batch(comm, Feed(by_replica, False, 0, False), shares, padding)
    own = list(map(rows.concat_rows, parts))
    batch = feeds.global_batch(comm, Feed([own], True, total, True, True), shares, None)
    return batch if batch.is_divisible else batch.whole(comm)


def _of_whole_tensors(leaves: Sequence[Any], replicas: int, shares: RowShares) -> GlobalBatch:
    """The batch size is taken to be the first axis of most of the numbers. Any choice is exact."""
    sizes = collections.Counter[int]()
    for leaf in filter(rows.has_rows, leaves):
        sizes[int(rows.count_rows(leaf))] += int(leaf.shape.num_elements() or 1)
    total = max(sizes, key=lambda count: (count >= replicas, sizes[count]), default=0)
    has_rows = tuple(isinstance(x, tf.Tensor) and x.shape[:1] == [total] for x in leaves)
    return GlobalBatch(list(leaves), has_rows, False, shares.bounds(total))
