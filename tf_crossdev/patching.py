"""Replaces attributes of other libraries for as long as someone needs it."""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tf_crossdev import _tf

Original = Callable[..., Any]


class Patch(NamedTuple):
    owner: Any
    name: str
    replacement: Callable[..., Any]  # Gets the original, and then the caller's arguments.


def definer(owner: Any, name: str) -> Any:
    """The class to patch: `owner`, or the base from which it has the attribute."""
    return next(one for one in getattr(owner, "__mro__", [owner]) if name in vars(one))


def wrap(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return _tf.unconverted(wrapper)


def override(instance: Any, **replacements: Callable[..., Any]) -> None:
    """Wraps methods of one object, unseen by its `__setattr__`.

    A replacement gets the original, the object, and then the caller's arguments.
    """
    for name, replacement in replacements.items():
        # Looked up at each call, since the object's class may still change.
        def original(owner: Any, *args: Any, _name: str = name, **kwargs: Any) -> Any:
            method = inspect.getattr_static(type(owner), _name)
            return method.__get__(owner, type(owner))(*args, **kwargs)

        functools.update_wrapper(original, getattr(type(instance), name))
        vars(instance)[name] = types.MethodType(wrap(original, replacement), instance)


class Patches:
    """In force while any thread is inside `applied()`; then the originals are put back."""

    def __init__(self, patches: Callable[[], Sequence[Patch]]) -> None:
        self._patches = patches
        self._lock = threading.RLock()
        self._users = 0
        self._originals: list[tuple[Any, str, Any]] = []

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                for owner, name, replacement in self._patches():
                    original = vars(owner)[name]
                    self._originals.append((owner, name, original))
                    setattr(owner, name, wrap(original, replacement))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                while self._originals and not self._users:
                    setattr(*self._originals.pop())
