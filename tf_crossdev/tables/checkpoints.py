"""Puts tables into a `tf.train.Checkpoint`, each piece as a data file of its own."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from tf_crossdev import _tf
from tf_crossdev.errors import CrossDevError
from tf_crossdev.tables import archive
from tf_crossdev.tables.table import Table

_taken_part: contextvars.ContextVar[list[Table] | None] = contextvars.ContextVar("", default=None)


@functools.cache
def register() -> None:
    """The name is part of the checkpoint's format."""
    _tf.register_checkpoint_saver(
        "tf_crossdev", "Table", lambda x: isinstance(x, Table), _save, _restore
    )


@contextlib.contextmanager
def left_to_the_chief() -> Iterator[list[Table]]:
    """Inside, only worker 0's checkpoint gets the rows. Gives the tables that have been saved."""
    token = _taken_part.set(tables := [])
    try:
        yield tables
    finally:
        _taken_part.reset(token)


def _save(trackables: Mapping[str, Table], file_prefix: Any) -> list[tf.Tensor]:
    if not tf.executing_eagerly():
        raise CrossDevError("A sharded table must be saved outside of tf.function.")
    files, noted = list[str](), _taken_part.get()
    for path, table in sorted(trackables.items()):
        for part in archive.arrays(table):
            if noted is None or table.comm.rank == 0:
                files.append(f"{file_prefix.numpy().decode()}-{len(files)}")
                tf.raw_ops.SaveV2(
                    prefix=files[-1],
                    tensor_names=[f"{path}/{name}" for name in part],
                    shape_and_slices=[""] * len(part),
                    tensors=list(part.values()),
                )
        if noted is not None:
            noted.append(table)
    return [tf.constant(name) for name in files]


def _restore(trackables: Mapping[str, Table], merged_prefix: Any) -> None:
    prefix = tf.convert_to_tensor(merged_prefix).numpy().decode()
    reader = tf.train.load_checkpoint(prefix)
    for path, table in sorted(trackables.items()):
        archive.load(table, functools.partial(_read, reader, path), repr(prefix))


def _read(reader: Any, path: str, name: str) -> Any:
    return reader.get_tensor(f"{path}/{name}")
