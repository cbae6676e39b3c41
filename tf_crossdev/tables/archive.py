"""Writes a table as named arrays, a piece at a time, and reads it on any number of workers.

In format 1, the array "manifest" is the JSON text

    {"format": 1, "workers": N, "columns": [names], "has_texts": bool, "pieces": [ranks]}

Piece k holds rows of the worker `pieces[k]` of N: their ids in "k.ids", and column i in "k.i". If
the ids stand for strings, those are in "k.lengths" and "k.letters". "blank.i" is one row, which
column i holds where it has not been written. 16-bit floats are saved as float32.
"""

import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev.comm import any_tensor
from tf_crossdev.errors import CrossDevError
from tf_crossdev.tables import exchange
from tf_crossdev.tables.shard import VALUES, may_overlap
from tf_crossdev.tables.table import Table
from tf_crossdev.transforms.numbers import widen

FORMAT = 1
PIECE_BYTES = 16 << 20

Arrays = dict[str, tf.Tensor]
Fetch = Callable[[str], Any]  # The array of that name.


class TableFileError(CrossDevError, ValueError):
    """What was saved of a table is damaged, or does not fit."""


def is_first_at(table: Table, path: Any) -> bool:
    """Whether no worker of this host with a lower rank saves to that path. All call it."""
    table.meet("saving")
    own = [table.comm.leader, os.path.realpath(path)]
    return any_tensor.share(table.comm, own, "where a table is saved").index(own) == table.comm.rank


def pieces(table: Table, names: list[str]) -> tuple[list[int], Iterator[Arrays]]:
    """The rank that holds each piece, and the pieces. Every worker gets all, and must take all."""
    comm, shard = table.comm, table.shard
    own = tf.constant([[len(shard), table.has_texts]], tf.int64)
    counts, has_texts = comm.all_gather([own], label=f"{len(names)} columns").tensors[0].numpy().T
    row_bytes = 8 + sum(shard.columns[name].blank.numpy().nbytes for name in names)
    step = max(1, PIECE_BYTES // row_bytes)
    starts = [(rank, first) for rank, count in enumerate(counts) for first in range(0, count, step)]

    def piece(rank: int, first: int) -> Arrays:
        ids = shard.ids(first, step if rank == comm.rank else 0)
        own = {"ids": ids, **{str(i): shard.read(name, ids) for i, name in enumerate(names)}}
        if has_texts.any():
            own["lengths"], own["letters"] = exchange.split_texts(table.texts.lookup(ids))
        theirs, _ = comm.all_gather(list(own.values()), label="rows of a sharded table")
        return dict(zip(own, theirs, strict=True))

    return [rank for rank, _ in starts], (piece(*start) for start in starts)


def arrays(table: Table) -> Iterator[Arrays]:
    """All that there is to save, in parts that fit any worker's memory. See `pieces`."""
    table.meet("saving")
    names = list(table.shard.columns)
    ranks, parts = pieces(table, names)
    has_texts = False
    for k, part in enumerate(parts):
        has_texts = "letters" in part
        yield {f"{k}.{name}": widen(x) for name, x in part.items()}
    manifest = {
        "format": FORMAT,
        "workers": table.comm.size,
        "columns": names,
        "has_texts": has_texts,
        "pieces": ranks,
    }
    blanks = {f"blank.{i}": widen(x.blank) for i, x in enumerate(table.shard.columns.values())}
    yield blanks | {"manifest": tf.constant(np.frombuffer(json.dumps(manifest).encode(), np.uint8))}


def load(table: Table, fetch: Fetch, where: str) -> None:
    """Replaces the table's rows. A worker reads only the pieces that can hold some of its own."""
    table.meet("loading")
    try:
        _load(table, fetch)
    except (OSError, LookupError, ValueError, tf.errors.OpError) as error:
        cause = " ".join(str(error).split())[:500]
        raise TableFileError(f"{table.name} cannot be read from {where}: {cause}") from error
    table.meet("loading")


def _load(table: Table, fetch: Fetch) -> None:
    comm, shard = table.comm, table.shard
    manifest = json.loads(np.asarray(fetch("manifest")).tobytes())
    if manifest["format"] != FORMAT:
        raise ValueError(f"it has format {manifest['format']}, not {FORMAT}. Upgrade tf_crossdev.")
    like, names = shard.columns[VALUES].blank, manifest["columns"]

    def rows(name: str) -> tf.Tensor:
        found = tf.cast(np.asarray(fetch(name)), like.dtype)
        if found.shape[1:] != like.shape[1:]:
            raise ValueError(f"its rows have the shape {found.shape[1:]}, not {like.shape[1:]}.")
        return found

    blanks = {name: rows(f"blank.{i}") for i, name in enumerate(names)}
    shard.clear()
    for name in (name for name in names if name not in shard.columns):
        shard.add_column(name, blanks[name])
        table.has_loaded_state = True
    for k, rank in enumerate(manifest["pieces"]):
        if may_overlap(rank, manifest["workers"], comm.rank, comm.size):
            ids = tf.constant(np.asarray(fetch(f"{k}.ids")))
            if table.height is not None and not 0 <= np.min(ids) <= np.max(ids) < table.height:
                raise ValueError(
                    f"it has ids from {np.min(ids)} to {np.max(ids)}, which do not fit."
                )
            own = exchange.owned(comm, ids)
            ids = tf.gather(ids, own)
            for i, name in enumerate(names):
                shard.write(name, ids, tf.gather(rows(f"{k}.{i}"), own))
            if manifest["has_texts"]:
                parts = (tf.constant(np.asarray(fetch(f"{k}.{x}"))) for x in ("lengths", "letters"))
                table.texts.insert(ids, tf.gather(exchange.joined_texts(*parts), own))
