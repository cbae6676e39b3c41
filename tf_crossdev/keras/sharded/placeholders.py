"""Which variables and layers stand for a sharded table."""

import contextvars
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import compat
from tf_crossdev.tables import archive
from tf_crossdev.tables.table import Table

_by_stand_in: weakref.WeakValueDictionary[str, Table] = weakref.WeakValueDictionary()
# Whether a layer that is saved or loaded brings its rows along, for which all workers must meet.
takes_rows = contextvars.ContextVar("takes_rows", default=True)
# What a layer does with its rows in a file. `load_weights` checks all layers before any loads.
row_loader: contextvars.ContextVar[Callable[..., None]]
row_loader = contextvars.ContextVar("row_loader", default=archive.load)


def add(stand_in: Any, table: Table) -> None:
    _by_stand_in[_tf.key_of(compat.inner(stand_in))] = table


def table_of(variable: Any) -> Table | None:
    """The one whose gradients a Keras variable or a `tf.Variable` receives."""
    own = compat.inner(variable) if isinstance(variable, keras.Variable) else variable
    return (
        _by_stand_in.get(_tf.key_of(own)) if _by_stand_in and isinstance(own, tf.Variable) else None
    )


def tables_in(model: Any) -> list[Table]:
    is_possible = _by_stand_in and isinstance(model, keras.Layer)
    return list(filter(None, map(table_of, model.weights))) if is_possible else []


def refuse_tables(model: Any, what: str, advice: str) -> None:
    for table in tables_in(model):
        raise CrossDevError(f"{what} would leave out the rows of {table.name}. {advice}")
