"""Traces a user's `tf.function` into the graph of its caller."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf


def is_users(function: Any) -> bool:
    """Whether it has Python code, and not TensorFlow's or Keras's. A loaded one has none."""
    module = getattr(function.python_function, "__module__", None) or ""
    return module.partition(".")[0] not in ("tensorflow", "keras", "tf_keras", "tf_crossdev")


def call_inline(call: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    """As `call(function, *args, **kwargs)`, but no trace is kept and no earlier one is used."""
    if _tf.is_compiled(function):  # XLA needs a function; eager mode cannot afford a new one.
        return call(function if tf.executing_eagerly() else _tf.untraced(function), *args, **kwargs)
    args, kwargs = _tf.arguments_for(function, args, kwargs)
    args, kwargs = tf.nest.map_structure(_as_argument, (args, kwargs))
    return tf.nest.map_structure(_as_result, _tf.body_of(function)(*args, **kwargs))


def _as_argument(leaf: Any) -> Any:
    """A new tensor, as a function makes: attributes, such as Keras's masks, do not pass."""
    return tf.identity(leaf) if isinstance(leaf, tf.Tensor | np.ndarray | np.generic) else leaf


def _as_result(leaf: Any) -> Any:
    is_value = isinstance(leaf, bool | int | float | str | tf.Variable)
    return tf.convert_to_tensor(leaf) if is_value else _as_argument(leaf)
