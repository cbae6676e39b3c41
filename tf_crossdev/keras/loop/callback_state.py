"""Finds what a callback has learned during a `fit`, so that a worker that joins can take it."""

import collections
import contextlib
from collections.abc import Collection
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf, log
from tf_crossdev._util.tensors import checksums
from tf_crossdev.keras import compat
from tf_crossdev.keras.loop.backup.storage import pack

_SEQUENCES = {x.__name__: x for x in (list, tuple, set, frozenset)}
_MAPPINGS = {x.__name__: x for x in (dict, collections.OrderedDict, collections.Counter)}
_NOT_SENT = (
    "the callback {} starts anew on a worker that joins, since its attribute {!r} cannot be sent. "
    "Keep its state in numbers, text, arrays, variables, and containers of them."
)


class CallbackState:
    def __init__(self, callback: Any) -> None:
        """Its attributes as they are now, such as a rank or a path, count as each worker's own."""
        self._callback, self._before = callback, _marks(callback)

    def changed(self) -> list[str]:
        now = _marks(self._callback)
        names = (x for x in now if now[x] != self._before.get(x))
        return [x for x in names if x not in compat.SET_AT_FIRST_USE]

    def learned(self, newcomers: Collection[str]) -> dict[str, Any]:
        """Returns the attributes that have changed, here or on the `newcomers`.

        If they lack one that cannot be sent, the rest might not work without it. Then it returns
        only the state of Keras's own callbacks.
        """
        own, changed, found = vars(self._callback), self.changed(), {}
        for name in {*changed, *newcomers}.intersection(own):
            with contextlib.suppress(TypeError):
                found[name] = _encoded(own[name])
        if lacking := [x for x in changed if x not in found and x not in newcomers]:
            log.warning(_NOT_SENT.format(type(self._callback).__name__, lacking[0]))
            stock = [
                name
                for kind, names in compat.CALLBACK_STATE.items()
                if isinstance(self._callback, getattr(keras.callbacks, kind))
                for name in names
            ]
            return {name: x for name, x in found.items() if name in stock}
        return found

    def take(self, learned: dict[str, Any]) -> None:
        own = vars(self._callback)
        own.update({name: _decoded(x, own.get(name)) for name, x in learned.items()})


def _marks(callback: Any) -> dict[str, int]:
    """Returns a number for each attribute that changes when that does, or is replaced."""
    marks = {name: id(value) for name, value in vars(callback).items()}
    for name, value in vars(callback).items():
        with contextlib.suppress(TypeError):
            marks[name] = checksums.of_array(pack(_encoded(value)))
    return marks


def _encoded(value: Any, depth: int = 0) -> list[Any]:
    """Returns a kind and what `pack` can hold of the value. Raises `TypeError` for any other."""
    kind: Any = type(value)
    if value is None or kind in (bool, int, float, str):
        return ["plain", value]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["plain", value]
    if isinstance(value, tf.Tensor | tf.Variable | keras.Variable) and hasattr(value, "numpy"):
        kind = "tensor" if isinstance(value, tf.Tensor) else "variable"
        return [kind, _encoded(value.numpy())[1]]
    is_mapping = kind in _MAPPINGS.values() or kind is collections.defaultdict
    if depth > 16 or not (is_mapping or kind in (*_SEQUENCES.values(), collections.deque)):
        raise TypeError(kind)
    items = [_encoded(x, depth + 1) for x in (value.items() if is_mapping else value)]
    return [kind.__name__, items, getattr(value, "maxlen", None)]


def _decoded(encoded: list[Any], own: Any) -> Any:
    """`own` is what this worker has in the same place. Its variables are assigned."""
    kind, content, *more = encoded
    if kind == "variable" and isinstance(own, tf.Variable | keras.Variable):
        own.assign(content)
        return own
    if not more:
        plain = _tf.ResourceVariable
        return {"plain": lambda x: x, "tensor": tf.constant, "variable": plain}[kind](content)
    owns = [*own.items()] if isinstance(own, dict) else own if isinstance(own, list | tuple) else []
    items = [_decoded(x, owns[i] if i < len(owns) else None) for i, x in enumerate(content)]
    if kind == "defaultdict":
        return collections.defaultdict(getattr(own, "default_factory", None), items)
    if kind == "deque":
        return collections.deque(items, *more)
    return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _SEQUENCES[kind](items)
