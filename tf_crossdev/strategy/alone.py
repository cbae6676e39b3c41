"""Tracks the strategies that the current thread uses without the other workers."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, Patch, Patches

_owners: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar(
    "alone", default=frozenset()
)


def is_alone(owner: object) -> bool:
    return id(owner) in _owners.get()


@contextlib.contextmanager
def alone(owner: object) -> Iterator[None]:
    token = _owners.set(_owners.get() | {id(owner)})
    try:
        with _traced_apart():
            yield
    finally:
        _owners.reset(token)


def _cache_key(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Keys a `tf.function`'s traces by who takes part, since a trace holds its collectives."""
    key, owners = original(*args, **kwargs), _owners.get()
    return key._replace(context=(key.context, owners)) if owners else key


_traced_apart = Patches(
    lambda: [Patch(_tf.function_context, "make_function_context", _cache_key)]
).applied
