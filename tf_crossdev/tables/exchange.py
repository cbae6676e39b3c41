"""Takes ids and rows to their owners. However many tables there are, they share the rounds."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_crossdev._util.tensors import encoding, sparse
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.tables.shard import by_owner
from tf_crossdev.tables.table import Table


class Request(NamedTuple):
    table: Table
    ids: tf.Tensor  # A vector of int64.
    texts: tf.Tensor | None = None  # What the ids stand for, if their owners should note that.


class Rows(NamedTuple):
    ids: tf.Tensor
    values: tf.Tensor


def look_up(requests: Sequence[Request]) -> list[tf.Tensor]:
    """A row for each id, in two rounds. Each distinct id of a table travels once."""
    comm, tables = requests[0].table.comm, list(dict.fromkeys(one.table for one in requests))
    by_table = [[i for i, one in enumerate(requests) if one.table is table] for table in tables]
    found = [
        sparse.sorted_unique(tf.concat([requests[i].ids for i in own], 0), native=True)
        for own in by_table
    ]
    routes = [by_owner(distinct, comm.size) for distinct, _ in found]
    asked = [
        tf.gather(distinct, order) for (distinct, _), (order, _) in zip(found, routes, strict=True)
    ]
    noted = [_noting(comm, one.ids, one.texts) for one in requests if one.texts is not None]
    parcels = [
        *zip(asked, (counts for _, counts in routes), strict=True),
        _to_all(comm, _strays(tables, [distinct for distinct, _ in found])),
        *(parcel for own in noted for parcel in own),
    ]
    label = f"ids of {len(tables)} sharded table(s), which every worker must look up"
    came, counts = comm.all_to_all(*_apart(parcels), label=label)
    rest = iter(came[len(tables) :])
    with tf.control_dependencies(_refuse(tables, next(rest))):
        for table in (one.table for one in requests if one.texts is not None):
            table.texts.insert(next(rest), joined_texts(next(rest), next(rest)))
        answers = [table.values(ids) for table, ids in zip(tables, came, strict=False)]
    rows, _ = comm.all_to_all(answers, counts[: len(tables)], label="rows of sharded tables")

    results: dict[int, tf.Tensor] = {}
    for own, (_, positions), (order, _), theirs in zip(by_table, found, routes, rows, strict=True):
        places = tf.gather(tf.math.invert_permutation(order), positions)
        sizes = tf.stack([tf.size(requests[i].ids, tf.int64) for i in own])
        for i, part in zip(own, tf.split(places, sizes, num=len(own)), strict=True):
            results[i] = tf.gather(theirs, part)
    return [results[i] for i in range(len(requests))]


def to_owners(comm: Communicator, rows: Sequence[Rows], label: str) -> list[Rows]:
    """What all workers give for the ids that this one owns, in rank order. One round."""
    if comm.size == 1:
        return list(rows)
    parcels = []
    for ids, values in rows:
        order, counts = by_owner(ids, comm.size)
        parcels += [(tf.gather(ids, order), counts), (tf.gather(values, order), counts)]
    came, _ = comm.all_to_all(*_apart(parcels), label=label)
    return [Rows(*came[i : i + 2]) for i in range(0, len(came), 2)]


def owned(comm: Communicator, ids: tf.Tensor) -> tf.Tensor:
    """The positions of the ids that this worker owns."""
    order, counts = by_owner(ids, comm.size)
    start = tf.reduce_sum(counts[: comm.rank])
    return order[start : start + counts[comm.rank]]


def split_texts(texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Their lengths, and all their bytes."""
    letters = tf.io.decode_raw(tf.strings.reduce_join(texts), tf.uint8)
    return tf.strings.length(texts), tf.reshape(letters, [-1])


def joined_texts(lengths: tf.Tensor, letters: tf.Tensor) -> tf.Tensor:
    text = encoding.to_string(letters)
    return tf.strings.substr(text, tf.cumsum(lengths, exclusive=True), lengths)


# Rows in the order of their receivers, and how many for each.
_Parcel = tuple[tf.Tensor, tf.Tensor]


def _apart(parcels: Sequence[_Parcel]) -> tuple[list[tf.Tensor], tf.Tensor]:
    return [rows for rows, _ in parcels], tf.stack([counts for _, counts in parcels])


def _to_all(comm: Communicator, rows: tf.Tensor) -> _Parcel:
    return tf.tile(rows, [comm.size, 1]), tf.fill([comm.size], tf.shape(rows, tf.int64)[0])


def _noting(comm: Communicator, ids: tf.Tensor, texts: tf.Tensor) -> list[_Parcel]:
    ids, positions = tf.unique(ids)
    texts = tf.gather(
        texts, tf.math.unsorted_segment_max(tf.range(tf.size(texts)), positions, tf.size(ids))
    )
    order, counts = by_owner(ids, comm.size)
    lengths, letters = split_texts(tf.gather(texts, order))
    sizes = tf.reduce_sum(
        tf.RaggedTensor.from_row_lengths(tf.cast(lengths, tf.int64), counts, validate=False), 1
    )
    return [(tf.gather(ids, order), counts), (lengths, counts), (letters, sizes)]


def _strays(tables: Sequence[Table], distinct: Sequence[tf.Tensor]) -> tf.Tensor:
    """Pairs of a table's position and an id that is outside of it. The ids are sorted."""
    found = [tf.zeros([0, 2], tf.int64)]
    for i, (table, ids) in enumerate(zip(tables, distinct, strict=True)):
        if table.height is not None:
            ends = tf.concat([ids[:1], ids[-1:]], 0)
            ends = tf.gather(ends, tf.where((ends < 0) | (ends >= table.height))[:, 0])
            found.append(tf.stack([tf.zeros_like(ends) + i, ends], 1))
    return tf.concat(found, 0)


def _refuse(tables: Sequence[Table], strays: tf.Tensor) -> list[tf.Operation]:
    """All workers have heard of them, so all raise the same error."""
    endings = [
        f" is outside of {x.name}, whose ids go from 0 to {(x.height or 0) - 1}." for x in tables
    ]
    words = "The id " + tf.strings.as_string(strays[:1, 1]) + tf.gather(endings, strays[:1, 0])
    if not tf.executing_eagerly():
        words = tf.strings.regex_replace(words, "'", "`")  # Assert would escape them.
        return [
            tf.raw_ops.Assert(
                condition=tf.equal(tf.size(strays), 0), data=[tf.strings.reduce_join(words)]
            )
        ]
    if words.shape[0]:
        raise ValueError(words[0].numpy().decode())
    return []
