"""Rounds for tensors that an engine cannot move as they are: ragged, sparse, or of strings."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev.comm.base import Communicator
from tf_crossdev.transforms import wire
from tf_crossdev.transforms.rows import concat_rows


def gather(comm: Communicator, tensors: Sequence[Any], label: str) -> list[Any]:
    """Each tensor's rows from all workers, in rank order and in one round."""
    if comm.size == 1 or not tensors:
        return list(tensors)
    pieces = [[x] if wire.is_plain(x) else wire.encode(x) for x in tensors]
    gathered, rows = comm.all_gather([piece for own in pieces for piece in own], label=label)
    results, start = [], 0
    for tensor, own in zip(tensors, pieces, strict=True):
        if wire.is_plain(tensor):
            results.append(gathered[start])
        else:
            places = range(start, start + len(own))
            vectors = [tf.split(gathered[i], rows[i], num=comm.size) for i in places]
            parts = [wire.decode(iter(theirs), tensor) for theirs in zip(*vectors, strict=True)]
            results.append(concat_rows(parts))
        start += len(own)
    return results


def from_chief(comm: Communicator, tensors: Sequence[Any], label: str) -> list[Any]:
    """Worker 0's tensors, whatever the shapes of the others', in one round."""
    vectors = [vector for tensor in tensors for vector in wire.encode(tensor)]
    offered = vectors if comm.rank == 0 else [vector[:0] for vector in vectors]
    received = iter(comm.all_gather(offered, label=label).tensors)
    return [wire.decode(received, tensor) for tensor in tensors]


def broadcast(comm: Communicator, tensors: Sequence[tf.Tensor], label: str) -> list[tf.Tensor]:
    """Worker 0's dense tensors, of numbers or strings. Shapes must agree."""
    if comm.size == 1 or not tensors:
        return list(tensors)
    numbers = [x if wire.is_plain(x) else tf.strings.length(x) for x in tensors]
    results = comm.broadcast(numbers, label=label)
    if places := [i for i, x in enumerate(tensors) if not wire.is_plain(x)]:
        strings = from_chief(comm, [tensors[i] for i in places], label)
        for i, result in zip(places, strings, strict=True):
            results[i] = tf.ensure_shape(result, tensors[i].shape)
    return results
