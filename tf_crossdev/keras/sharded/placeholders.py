"""Finds a sharded table by its placeholder, the variable that stands for it among the weights."""

import contextvars
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import checksums
from tf_crossdev.comm import any_tensor
from tf_crossdev.errors import CrossDevError, MismatchError
from tf_crossdev.keras import compat
from tf_crossdev.tables import archive
from tf_crossdev.tables.table import Table

_tables: weakref.WeakValueDictionary[str, Table] = weakref.WeakValueDictionary()
# Whether a layer that is saved or loaded includes its rows, which takes all workers.
includes_rows = contextvars.ContextVar("includes_rows", default=True)
# How a layer loads its rows from a file. `load_weights` checks all layers before any loads.
row_loader: contextvars.ContextVar[Callable[..., None]]
row_loader = contextvars.ContextVar("row_loader", default=archive.load)


def register(placeholder: Any, table: Table) -> None:
    _tables[_tf.key_of(compat.tf_variable(placeholder))] = table


def table_of(variable: Any) -> Table | None:
    """Returns the table for which a Keras variable or a `tf.Variable` is the placeholder."""
    own = compat.tf_variable(variable) if isinstance(variable, keras.Variable) else variable
    return _tables.get(_tf.key_of(own)) if _tables and isinstance(own, tf.Variable) else None


def tables_in(model: Any) -> list[Table]:
    may_have_any = _tables and isinstance(model, keras.Layer)
    return list(filter(None, map(table_of, model.weights))) if may_have_any else []


def refuse_tables(model: Any, what: str, advice: str) -> None:
    for table in tables_in(model):
        raise CrossDevError(f"{what} would leave out the rows of {table.name}. {advice}")


def share_out(table: Table, extended: Any) -> None:
    """Divides among the workers a table that each holds whole, as when it was made or loaded."""
    if table.workers == extended.comm.size:
        return
    saved = {name: x.numpy() for part in archive.arrays(table) for name, x in part.items()}
    own = checksums.of_array(list(map(checksums.of_array, saved.values())))
    if len(set(any_tensor.share(extended.comm, own, "comparing the rows of a table"))) > 1:
        raise MismatchError(
            f"The workers hold different rows of {table.name}, which was made outside of "
            "strategy.scope(). Give it the same rows on all, or create it under the scope."
        )
    table.move_to(lambda: extended.comm)
    archive.load(table, saved.__getitem__, "the worker's own copy")
