"""Writes a table as named arrays, a piece at a time, and reads it on any number of workers.

In format 2, the array "manifest" is the JSON text

    {"format": 2, "workers": N, "columns": [names], "has_texts": bool, "pieces": [ranks],
     "checksums": {array's name: CRC-32}}

and "checksum" is the CRC-32 of the manifest. Format 1 has no checksums.

Piece k holds rows of the worker `pieces[k]` of N: their ids in "k.ids", and column i in "k.i". If
the ids stand for strings, those are in "k.lengths" and "k.letters". "blank.i" is one row, which
column i holds where it has not been written. 16-bit floats are saved as float32.
"""

import contextlib
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util.tensors.arithmetic import widen
from tf_crossdev.comm import shared_errors
from tf_crossdev.errors import CrossDevError
from tf_crossdev.tables import exchange
from tf_crossdev.tables.shard import VALUES, by_owner, may_overlap
from tf_crossdev.tables.table import Table

FORMAT = 2
PIECE_BYTES = 16 << 20

Arrays = dict[str, tf.Tensor]
Fetch = Callable[[str], Any]  # Returns the saved array of that name.


class TableFileError(CrossDevError, ValueError):
    """What was saved of a table is damaged, or does not fit."""


def pieces(table: Table, names: list[str]) -> tuple[list[int], Iterator[Arrays]]:
    """Returns each piece's rank, and the pieces. Every worker must iterate over all of them."""
    comm, shard = table.comm, table.shard
    own = tf.constant([[len(shard), table.has_texts]], tf.int64)
    label = f"gathering the rows of a sharded table\t{len(names)} columns"
    counts, has_texts = comm.all_gather([own], label=label).tensors[0].numpy().T
    row_bytes = 8 + sum(shard.columns[name].blank.numpy().nbytes for name in names)
    step = max(1, PIECE_BYTES // row_bytes)
    starts = [(rank, first) for rank, count in enumerate(counts) for first in range(0, count, step)]

    def piece(rank: int, first: int) -> Arrays:
        ids = shard.ids(first, step if rank == comm.rank else 0)
        own = {"ids": ids, **{str(i): shard.read(name, ids) for i, name in enumerate(names)}}
        if has_texts.any():
            own["lengths"], own["letters"] = exchange.encode_texts(table.texts.lookup(ids))
        theirs, _ = comm.all_gather(list(own.values()), label=label)
        return dict(zip(own, theirs, strict=True))

    return [rank for rank, _ in starts], (piece(*start) for start in starts)


def arrays(table: Table, extra: Mapping[str, Any] | None = None) -> Iterator[Arrays]:
    """Yields the arrays to save, in parts that fit a worker's memory. All workers must call it.

    `extra` are arrays that the caller saves beside them, and that get checksums too. A worker that
    cannot write a part may stop, inside `raising_on_all`.
    """
    shared_errors.raise_on_all(table.comm)
    names = list(table.shard.columns)
    ranks, parts = pieces(table, names)
    checksums = {name: _checksum(x) for name, x in (extra or {}).items()}
    for k, part in enumerate(parts):
        named = {f"{k}.{name}": widen(x) for name, x in part.items()}
        checksums.update((name, _checksum(x)) for name, x in named.items())
        yield named
        shared_errors.raise_on_all(table.comm)
    blanks = {f"blank.{i}": widen(x.blank) for i, x in enumerate(table.shard.columns.values())}
    manifest = {
        "format": FORMAT,
        "workers": table.comm.size,
        "columns": names,
        "has_texts": "0.letters" in checksums,
        "pieces": ranks,
        "checksums": checksums | {name: _checksum(x) for name, x in blanks.items()},
    }
    text = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    checksum = tf.constant([_checksum(text)], tf.int64)
    yield blanks | {"manifest": tf.constant(text), "checksum": checksum}


def _checksum(value: Any) -> int:
    array = np.asarray(value)
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return zlib.crc32(data.data, zlib.crc32(str(array.shape).encode()))


def load(table: Table, fetch: Fetch, where: str, extra: Mapping[str, Any] | None = None) -> None:
    """Replaces the table's rows on all workers, or raises the same error on all and keeps them."""
    with shared_errors.raising_on_all(table.comm):
        check(table, fetch, where, extra)
    load_checked(table, fetch, where)


def check(table: Table, fetch: Fetch, where: str, extra: Mapping[str, Any] | None = None) -> None:
    """Reads this worker's part of a file, and raises if it is damaged or does not fit.

    The file must also have arrays like those in `extra`. This runs no collective.
    """
    with _naming_the_file(table, where):
        reader = _ArchiveReader(table, fetch)
        for name, like in (extra or {}).items():
            reader.array(name, like.shape)
        for _ in reader.pieces():
            pass


def load_checked(table: Table, fetch: Fetch, where: str) -> None:
    """Loads this worker's rows from a file that has passed `check`, with no collective."""
    with _naming_the_file(table, where):
        reader, shard = _ArchiveReader(table, fetch), table.shard
        shard.clear()
        for name, blank in reader.blanks.items():
            if name not in shard.columns:
                shard.add_column(name, blank)
                shard.has_loaded_state = True
        for ids, columns, texts in reader.pieces():
            own = exchange.owned(table.comm, ids)
            ids = tf.gather(ids, own)
            for name, rows in columns.items():
                shard.write(name, ids, tf.gather(rows, own))
            if texts is not None:
                table.texts.insert(ids, tf.gather(texts, own))


@contextlib.contextmanager
def _naming_the_file(table: Table, where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damage takes many forms in HDF5, ZIP and JSON.
        cause = " ".join(str(error).split())[:500]
        raise TableFileError(f"{table.name} cannot be read from {where}: {cause}") from error


class _ArchiveReader:
    """Reads a saved table, and verifies the checksum and shape of each array."""

    def __init__(self, table: Table, fetch: Fetch) -> None:
        self._table, self._fetch, self._blank = table, fetch, table.shard.blank
        text = np.asarray(fetch("manifest"))
        self._manifest = manifest = json.loads(text.tobytes())
        if manifest["format"] not in (1, FORMAT):
            raise ValueError(f"it has the format {manifest['format']}. Upgrade tf_crossdev.")
        self._has_checksums = manifest["format"] > 1 or "checksums" in manifest
        if self._has_checksums and np.asarray(fetch("checksum")).tolist() != [_checksum(text)]:
            raise ValueError("its manifest is damaged.")
        if VALUES not in manifest["columns"]:
            raise ValueError("it has no values.")
        if not all(0 <= rank < manifest["workers"] for rank in manifest["pieces"]):
            raise ValueError("its manifest names a rank that does not exist.")
        self.blanks = {x: self._rows(f"blank.{i}", 1) for i, x in enumerate(manifest["columns"])}

    def array(self, name: str, shape: Any) -> np.ndarray:
        found = np.asarray(self._fetch(name))
        if self._has_checksums and _checksum(found) != self._manifest["checksums"][name]:
            raise ValueError(f"its array {name!r} is damaged: the checksum differs.")
        if not tf.TensorShape(shape).is_compatible_with(found.shape):
            raise ValueError(f"its array {name!r} has the shape {found.shape}, not {tuple(shape)}.")
        return found

    def _rows(self, name: str, count: int) -> tf.Tensor:
        return tf.cast(self.array(name, (count, *self._blank.shape[1:])), self._blank.dtype)

    def pieces(self) -> Iterator[tuple[tf.Tensor, Arrays, tf.Tensor | None]]:
        """Yields the ids, columns and texts of the pieces that can hold rows of this worker."""
        comm, manifest = self._table.comm, self._manifest
        for k, rank in enumerate(manifest["pieces"]):
            if may_overlap(rank, manifest["workers"], comm.rank, comm.size):
                ids = self._ids(k, rank)
                columns = {x: self._rows(f"{k}.{i}", len(ids)) for i, x in enumerate(self.blanks)}
                yield ids, columns, self._texts(k, len(ids)) if manifest["has_texts"] else None

    def _ids(self, k: int, rank: int) -> tf.Tensor:
        found, height = self.array(f"{k}.ids", [None]), self._table.height
        if height is not None and not 0 <= found.min() <= found.max() < height:
            raise ValueError(f"it has ids from {found.min()} to {found.max()}, which do not fit.")
        ids = tf.constant(found, tf.int64)
        if not self._has_checksums:
            owned_count = int(by_owner(ids, self._manifest["workers"])[1][rank])
            if not len(found) == len(np.unique(found)) == owned_count:
                raise ValueError(f"the ids of its piece {k} are damaged.")
        return ids

    def _texts(self, k: int, count: int) -> tf.Tensor:
        lengths = self.array(f"{k}.lengths", [count])
        letters = self.array(f"{k}.letters", [int(lengths.sum())])
        return exchange.decode_texts(tf.constant(lengths), tf.constant(letters))
