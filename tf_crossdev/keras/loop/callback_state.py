"""Finds what a callback has learned during a `fit`, so that a worker that joins can take it."""

import pickle
from typing import Any

import keras
import numpy as np

from tf_crossdev._util.tensors import checksums
from tf_crossdev.keras import compat


class CallbackState:
    def __init__(self, callback: Any) -> None:
        """Its attributes as they are now, such as a rank or a path, count as each worker's own."""
        self.callback, self._before = callback, _marks(callback)

    def learned(self) -> dict[str, Any]:
        """Returns the attributes that have changed since.

        If one of them cannot be sent, the rest might not work without it. Then it returns only the
        state of Keras's own callbacks.
        """
        own, now = vars(self.callback), _marks(self.callback)
        names = [
            x for x in now if now[x] != self._before.get(x) and x not in compat.SET_AT_FIRST_USE
        ]
        if not all(_is_plain(own[name]) for name in names):
            kinds = (
                x
                for x in compat.CALLBACK_STATE
                if isinstance(self.callback, getattr(keras.callbacks, x))
            )
            names = [name for kind in kinds for name in compat.CALLBACK_STATE[kind] if name in own]
        return {name: own[name] for name in names}


def _marks(callback: Any) -> dict[str, int]:
    """Returns a number for each attribute that changes when that does, or is replaced."""
    return {
        name: checksums.of_bytes(pickle.dumps(value)) if _is_plain(value) else id(value)
        for name, value in vars(callback).items()
    }


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(x) for key, x in value.items())
    if type(value) is list:
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (bool, int, float, str)
