"""Thread-local modes that are part of `tf.function`'s cache key.

A trace holds its collectives, so one that was made for other workers, or for the compiler, must
not be used again outside of that mode.
"""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator
from typing import Any

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, Patch, Patches

_modes: contextvars.ContextVar[frozenset[Hashable]] = contextvars.ContextVar(
    "modes", default=frozenset()
)


def is_in(mode: Hashable) -> bool:
    return mode in _modes.get()


@contextlib.contextmanager
def entered(mode: Hashable) -> Iterator[None]:
    token = _modes.set(_modes.get() | {mode})
    try:
        with _keyed_by_modes():
            yield
    finally:
        _modes.reset(token)


def _cache_key(original: Original, *args: Any, **kwargs: Any) -> Any:
    key, modes = original(*args, **kwargs), _modes.get()
    return key._replace(context=(key.context, modes)) if modes else key


_keyed_by_modes = Patches(
    lambda: [Patch(_tf.function_context, "make_function_context", _cache_key)]
).applied
