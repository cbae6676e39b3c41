"""Puts tables into a `tf.train.Checkpoint`, each piece as a data file of its own."""

import contextlib
import contextvars
import functools
import glob
import math
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.errors import CrossDevError
from tf_crossdev.tables import archive
from tf_crossdev.tables.table import Table

SAVER = "tf_crossdev.Table"  # The name is part of the checkpoint's format.
_checked: contextvars.ContextVar[set[Table] | None] = contextvars.ContextVar("", default=None)


@functools.cache
def register() -> None:
    package, name = SAVER.split(".")
    _tf.register_checkpoint_saver(package, name, lambda x: isinstance(x, Table), _save, _restore)


def _save(trackables: Mapping[str, Table], file_prefix: Any) -> list[tf.Tensor]:
    if not tf.executing_eagerly():
        raise CrossDevError("A sharded table must be saved outside of tf.function.")
    files = list[str]()
    for path, table in sorted(trackables.items()):
        for part in archive.arrays(table):
            files.append(f"{file_prefix.numpy().decode()}-{len(files)}")
            tf.raw_ops.SaveV2(
                prefix=files[-1],
                tensor_names=[f"{path}/{name}" for name in part],
                shape_and_slices=[""] * len(part),
                tensors=list(part.values()),
            )
    return [tf.constant(name) for name in files]


def send_rows_to_writer(registered: Mapping[str, Mapping[str, Table]]) -> None:
    """Sends this worker's rows to the writer. `registered` has the objects by saver and path."""
    for _, table in sorted(registered.get(SAVER, {}).items()):
        for _part in archive.arrays(table):
            pass


@contextlib.contextmanager
def checking_once() -> Iterator[None]:
    """Keeps a restore inside from checking again the tables that have passed `check`."""
    token = _checked.set(set())
    try:
        yield
    finally:
        _checked.reset(token)


def check(table: Table, reader: Any, prefix: str, path: str) -> None:
    """Raises if the table that a checkpoint holds under `path` is damaged or does not fit."""
    archive.check(table, functools.partial(_read, reader, prefix, path), repr(prefix))
    if (checked := _checked.get()) is not None:
        checked.add(table)


def _restore(trackables: Mapping[str, Table], merged_prefix: Any) -> None:
    prefix = tf.convert_to_tensor(merged_prefix).numpy().decode()
    reader = tf.compat.v1.train.NewCheckpointReader(prefix)
    for path, table in sorted(trackables.items()):
        load = archive.load_checked if table in (_checked.get() or ()) else archive.load
        load(table, functools.partial(_read, reader, prefix, path), repr(prefix))


def _read(reader: Any, prefix: str, path: str, name: str) -> Any:
    try:
        return reader.get_tensor(f"{path}/{name}")
    except (IndexError, tf.errors.DataLossError) as error:  # TensorFlow does not say where.
        raise OSError(f"{_file_with(reader, prefix, path, name)!r} is damaged: {error}") from error


def _file_with(reader: Any, prefix: str, path: str, name: str) -> str:
    """Returns the data file with an array. They are numbered in the order that `_save` writes."""

    def part(path: str, name: str) -> tuple[str, float]:
        number = name.partition(".")[0]
        return path, int(number) if number.isdigit() else math.inf

    keys = [key.rpartition("/")[::2] for key in reader.get_variable_to_shape_map()]
    tables = {path for path, name in keys if name == "manifest"}
    parts = sorted({part(*key) for key in keys if key[0] in tables})
    (found,) = tf.io.gfile.glob(f"{glob.escape(prefix)}.data-{parts.index(part(path, name)):05}-*")
    return str(found)
