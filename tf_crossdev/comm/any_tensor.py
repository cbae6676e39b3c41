"""Collectives for tensors that an engine cannot move as they are: ragged, sparse, or of strings."""

import json
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util.tensors import encoding
from tf_crossdev._util.tensors.rows import concat_rows, replace_tensors, tensors_of
from tf_crossdev.comm import size_checks
from tf_crossdev.comm.communicator import Communicator


def gather(comm: Communicator, tensors: Sequence[Any], label: str) -> list[Any]:
    """Returns each tensor's rows from all workers, in rank order, with one collective."""
    if comm.is_lone or not tensors:
        return list(tensors)
    pieces = [[x] if encoding.is_plain(x) else encoding.encode(x) for x in tensors]
    gathered, rows = comm.all_gather([piece for own in pieces for piece in own], label=label)
    results, start = [], 0
    for tensor, own in zip(tensors, pieces, strict=True):
        if encoding.is_plain(tensor):
            results.append(gathered[start])
        else:
            places = range(start, start + len(own))
            vectors = [tf.split(gathered[i], rows[i], num=comm.size) for i in places]
            parts = [_decoded(theirs, tensor) for theirs in zip(*vectors, strict=True)]
            results.append(concat_rows(parts))
        start += len(own)
    return results


def share(comm: Communicator, value: Any, label: str) -> list[Any]:
    """Returns every worker's value, by rank. It travels as JSON."""
    own = tf.constant([json.dumps(value)])
    (texts,) = comm.transact(lambda: gather(comm, [own], label))
    return [json.loads(text) for text in texts.numpy()]


def from_worker(comm: Communicator, tensors: Sequence[Any], label: str, root: int = 0) -> list[Any]:
    """Returns worker `root`'s tensors, whatever their shapes elsewhere, with one collective."""
    return from_one(comm, tensors, label, comm.rank == root)


def batch_from_one(comm: Communicator, batch: Any, label: str, gives: Any) -> Any:
    return replace_tensors(batch, from_one(comm, tensors_of(batch), label, gives))


def from_one(comm: Communicator, tensors: Sequence[Any], label: str, gives: Any) -> list[Any]:
    """Returns the tensors of the one worker on which `gives`, a bool or a tensor, is true."""
    pieces = [encoding.encode(tensor) for tensor in tensors]
    vectors = [vector for own in pieces for vector in own]
    if tf.is_tensor(gives):
        vectors = [x[: tf.size(x, tf.int64) * tf.cast(gives, tf.int64)] for x in vectors]
    elif not gives:
        vectors = [x[:0] for x in vectors]
    received = iter(comm.all_gather(vectors, label=label).tensors)
    return [
        _decoded([next(received) for _ in own], tensor)
        for own, tensor in zip(pieces, tensors, strict=True)
    ]


def _decoded(vectors: Sequence[tf.Tensor], like: Any) -> Any:
    """Decodes another worker's tensor, after checking the lengths that TensorFlow would trust."""
    lengths_and_totals = []
    if like.dtype == tf.string:
        lengths_and_totals.append((vectors[-2], tf.size(vectors[-1], tf.int64)))
    if isinstance(like, tf.RaggedTensor):
        *splits, shape = vectors[: like.ragged_rank + 1]
        totals = [*(tf.size(x, tf.int64) - 1 for x in splits[1:]), tf.reduce_sum(shape[:1])]
        for own, total in zip(splits, totals, strict=True):
            lengths_and_totals += [(own[1:] - own[:-1], total), (own[:1], 0), (own[-1:], total)]
    if lengths_and_totals:
        fit = tf.stack([size_checks.add_up(*pair) for pair in lengths_and_totals])
        vectors = size_checks.required(fit, "lengths that do not fit its values", vectors)
    return encoding.decode(iter(vectors), like)


def broadcast(comm: Communicator, tensors: Sequence[tf.Tensor], label: str) -> list[tf.Tensor]:
    """Returns worker 0's dense tensors, of numbers or strings. Shapes must agree."""
    if comm.is_lone or not tensors:
        return list(tensors)
    numbers = [x if encoding.is_plain(x) else tf.strings.length(x) for x in tensors]
    results = comm.broadcast(numbers, label=label)
    if places := [i for i, x in enumerate(tensors) if not encoding.is_plain(x)]:
        strings = from_worker(comm, [tensors[i] for i in places], label)
        for i, result in zip(places, strings, strict=True):
            results[i] = tf.ensure_shape(result, tensors[i].shape)
    return results
