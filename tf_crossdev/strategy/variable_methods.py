"""The methods of a plain `tf.Variable` that TensorFlow's distributed variables lack."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf


def _as_number(kind: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda variable: kind(variable.value())


def _reading(name: str) -> Callable[..., Any]:
    return lambda variable, indices, **_: getattr(tf, name)(variable.value(), indices)


def _updating(name: str) -> Callable[..., Any]:
    def method(variable: Any, *args: Any, **kwargs: Any) -> Any:
        *where, value = args
        return variable._update(lambda part, x: getattr(part, name)(*where, x, **kwargs), value)

    return method


class VariableMethods:
    """A mixin, which must precede `DistributedVariable` among a class's bases."""

    __int__, __float__, __complex__ = map(_as_number, (int, float, complex))
    sparse_read, gather_nd = _reading("gather"), _reading("gather_nd")
    scatter_nd_add, scatter_nd_sub = _updating("scatter_nd_add"), _updating("scatter_nd_sub")
    scatter_nd_max, scatter_nd_min = _updating("scatter_nd_max"), _updating("scatter_nd_min")
    scatter_nd_update = _updating("scatter_nd_update")
    batch_scatter_update = _updating("batch_scatter_update")

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __getitem__(self: Any, where: Any) -> tf.Tensor:
        def assign(value: Any, name: Any = None) -> Any:
            return self._update(lambda part, x: part[where].assign(x, name), value)

        result = tf.convert_to_tensor(self)[where]
        result.assign = assign
        return result

    def __copy__(self) -> Any:
        return self

    def __reduce__(self: Any) -> Any:
        """Pickles it as a plain variable, which loads without a strategy."""
        name = self.name.split(":")[0]
        return _tf.ResourceVariable(self.value(), self.trainable, name=name).__reduce__()

    def __repr__(self: Any) -> str:
        """Shows this replica's copy, since printing must not run a collective."""
        return repr(self._get_on_device_or_primary())

    __str__ = __repr__

    # An optimizer of the default strategy gives a variable where a replica's number belongs.

    def _get_replica(self: Any, replica_id: Any) -> Any:
        number = 0 if isinstance(replica_id, tf.Variable) else replica_id
        return super()._get_replica(number)  # type: ignore[misc]

    def _update(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_for_all = isinstance(_tf.get_update_replica_id(), tf.Variable)
        with _tf.UpdateContext(None) if is_for_all else contextlib.nullcontext():
            return super()._update(*args, **kwargs)  # type: ignore[misc]

    def _update_cross_replica(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = super()._update_cross_replica(*args, **kwargs)  # type: ignore[misc]
        return self if tf.executing_eagerly() and result is not None else result
