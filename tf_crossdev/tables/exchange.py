"""Sends ids and rows to the workers that own them. All tables share the same collectives."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_crossdev._util.tensors import encoding, sparse
from tf_crossdev.comm.communicator import Communicator, Gathered
from tf_crossdev.tables.shard import VALUES, by_owner
from tf_crossdev.tables.table import Table


class LookupRequest(NamedTuple):
    table: Table
    ids: tf.Tensor  # A vector of int64.
    texts: tf.Tensor | None = None  # The strings behind the ids, if their owners should keep them.


# A tensor whose rows are sorted by the worker that receives them, and how many each receives.
_Outgoing = tuple[tf.Tensor, tf.Tensor]


def look_up(requests: Sequence[LookupRequest]) -> list[tf.Tensor]:
    """Returns a row for each id, in two all-to-alls. Each distinct id of a table travels once."""
    comm, tables = requests[0].table.comm, list(dict.fromkeys(one.table for one in requests))
    outgoing, out_of_range = [], [tf.zeros([0, 2], tf.int64)]
    positions: dict[int, tf.Tensor] = {}  # Of each request's ids among its table's answers.
    for t, table in enumerate(tables):
        own = {i: one.ids for i, one in enumerate(requests) if one.table is table}
        distinct, places = sparse.sorted_unique(tf.concat([*own.values()], 0), native=True)
        order, counts = by_owner(distinct, comm.size)
        outgoing.append((tf.gather(distinct, order), counts))
        places = tf.gather(tf.math.invert_permutation(order), places)
        sizes = tf.stack([tf.size(ids, tf.int64) for ids in own.values()])
        positions |= dict(zip(own, tf.split(places, sizes, num=len(own)), strict=True))
        if table.height is not None:
            ends = tf.concat([distinct[:1], distinct[-1:]], 0)
            ends = tf.gather(ends, tf.where((ends < 0) | (ends >= table.height))[:, 0])
            out_of_range.append(tf.stack([tf.zeros_like(ends) + t, ends], 1))
    bad = tf.concat(out_of_range, 0)  # Every worker gets these, so that all raise the same error.
    outgoing += [(tf.tile(bad, [comm.size, 1]), tf.repeat(tf.shape(bad, tf.int64)[0], comm.size))]
    with_texts = [one for one in requests if one.texts is not None]
    outgoing += [x for one in with_texts for x in _texts_to_owners(comm, one.ids, one.texts)]

    label = f"a lookup in {len(tables)} sharded table(s), which every worker must make"
    received, counts = _all_to_all(comm, outgoing, label)
    rest = iter(received[len(tables) :])
    with tf.control_dependencies(_require_in_range(tables, next(rest))):
        for one in with_texts:
            one.table.texts.insert(next(rest), decode_texts(next(rest), next(rest)))
        answers = [x.shard.read(VALUES, ids) for x, ids in zip(tables, received, strict=False)]
    rows, _ = comm.all_to_all(answers, counts[: len(tables)], label="the rows of sharded tables")
    return [tf.gather(rows[tables.index(x.table)], positions[i]) for i, x in enumerate(requests)]


def to_owners(
    comm: Communicator, slices: Sequence[tf.IndexedSlices], label: str
) -> list[tf.IndexedSlices]:
    """Returns all workers' rows for the ids that this one owns, in rank order. One all-to-all."""
    if comm.size == 1:
        return list(slices)
    outgoing = []
    for x in slices:
        order, counts = by_owner(x.indices, comm.size)
        outgoing += [(tf.gather(x.values, order), counts), (tf.gather(x.indices, order), counts)]
    received = iter(_all_to_all(comm, outgoing, label).tensors)
    return [tf.IndexedSlices(next(received), next(received), x.dense_shape) for x in slices]


def owned(comm: Communicator, ids: tf.Tensor) -> tf.Tensor:
    """Returns the positions of the ids that this worker owns."""
    order, counts = by_owner(ids, comm.size)
    start = tf.reduce_sum(counts[: comm.rank])
    return order[start : start + counts[comm.rank]]


def encode_texts(texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the lengths of some strings, and all their bytes end to end."""
    data = tf.io.decode_raw(tf.strings.reduce_join(texts), tf.uint8)
    return tf.strings.length(texts), tf.reshape(data, [-1])


def decode_texts(lengths: tf.Tensor, data: tf.Tensor) -> tf.Tensor:
    text = encoding.to_string(data)
    return tf.strings.substr(text, tf.cumsum(lengths, exclusive=True), lengths)


def _all_to_all(comm: Communicator, outgoing: Sequence[_Outgoing], label: str) -> Gathered:
    tensors, counts = zip(*outgoing, strict=True)
    return comm.all_to_all(tensors, tf.stack(counts), label=label)


def _texts_to_owners(comm: Communicator, ids: tf.Tensor, texts: tf.Tensor) -> list[_Outgoing]:
    ids, positions = tf.unique(ids)
    one_of_each = tf.math.unsorted_segment_max(tf.range(tf.size(texts)), positions, tf.size(ids))
    order, counts = by_owner(ids, comm.size)
    lengths, data = encode_texts(tf.gather(texts, tf.gather(one_of_each, order)))
    by_worker = tf.RaggedTensor.from_row_lengths(tf.cast(lengths, tf.int64), counts, validate=False)
    return [(tf.gather(ids, order), counts), (lengths, counts), (data, tf.reduce_sum(by_worker, 1))]


def _require_in_range(tables: Sequence[Table], bad: tf.Tensor) -> list[tf.Operation]:
    """Raises for the first row of `bad`, which has a table's position and an id outside of it."""
    endings = [
        f" is outside of {x.name}, whose ids go from 0 to {(x.height or 0) - 1}." for x in tables
    ]
    messages = "The id " + tf.strings.as_string(bad[:1, 1]) + tf.gather(endings, bad[:1, 0])
    if not tf.executing_eagerly():
        # Assert would escape the quotes.
        message = tf.strings.reduce_join(tf.strings.regex_replace(messages, "'", "`"))
        return [tf.raw_ops.Assert(condition=tf.equal(tf.size(bad), 0), data=[message])]
    if messages.shape[0]:
        raise ValueError(messages[0].numpy().decode())
    return []
