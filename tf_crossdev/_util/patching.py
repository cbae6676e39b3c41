"""Temporarily wraps other libraries' functions and methods."""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tf_crossdev._util import _tf, tracebacks

Original = Callable[..., Any]


class Patch(NamedTuple):
    owner: Any
    name: str
    replacement: Callable[..., Any]  # Gets the original, and then the caller's arguments.


def defining_class(owner: Any, name: str) -> Any:
    """Returns the class to patch: `owner`, or the base class that defines the attribute."""
    return next(one for one in getattr(owner, "__mro__", [owner]) if name in vars(one))


def wrap(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls `replacement(original, ...)`, and hides our frames."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return replacement(original, *args, **kwargs)
        except Exception as error:
            tracebacks.hide_our_frames(error)
            raise

    return _tf.unconverted(wrapper)


def override(instance: Any, **replacements: Callable[..., Any]) -> None:
    """Wraps methods of one object, without calling its `__setattr__`.

    A replacement gets the original, the object, and then the caller's arguments.
    """
    for name, replacement in replacements.items():
        # Looked up at each call, since the object's class may still change.
        def original(owner: Any, *args: Any, _name: str = name, **kwargs: Any) -> Any:
            method = inspect.getattr_static(type(owner), _name)
            return method.__get__(owner, type(owner))(*args, **kwargs)

        functools.update_wrapper(original, getattr(type(instance), name))
        vars(instance)[name] = types.MethodType(wrap(original, replacement), instance)


_lock = threading.RLock()
# The original and the replacements of each patched attribute. A later one wraps the earlier ones.
_patched: dict[tuple[Any, str], tuple[Any, list[Callable[..., Any]]]] = {}


def _rebuild(owner: Any, name: str) -> None:
    original, replacements = _patched[owner, name]
    setattr(owner, name, functools.reduce(wrap, replacements, original))
    if not replacements:
        del _patched[owner, name]


class Patches:
    """Patches that are active while any thread is inside `applied()`. Sets may overlap freely."""

    def __init__(self, patches: Callable[[], Sequence[Patch]]) -> None:
        self._patches = patches
        self._users = 0
        self._active: list[Patch] = []

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with _lock:
            if not self._users:
                self._active = []
                self._add_missing()
            self._users += 1
        try:
            yield
        finally:
            with _lock:
                self._users -= 1
                for owner, name, replacement in () if self._users else self._active:
                    _patched[owner, name][1].remove(replacement)
                    _rebuild(owner, name)

    def refresh(self) -> None:
        """Adds the patches for what has been imported or defined since they became active."""
        with _lock:
            if self._users:
                self._add_missing()

    def _add_missing(self) -> None:
        active = {(owner, name) for owner, name, _ in self._active}
        for patch in [x for x in self._patches() if (x.owner, x.name) not in active]:
            owner, name, replacement = patch
            _, replacements = _patched.setdefault((owner, name), (vars(owner)[name], []))
            replacements.append(replacement)
            self._active.append(patch)
            _rebuild(owner, name)
