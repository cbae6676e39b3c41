"""Replaces attributes of other libraries for as long as someone needs it."""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tf_crossdev._util import _tf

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


class _Site(NamedTuple):
    original: Any
    replacements: list[Callable[..., Any]]  # A later one goes around the earlier ones.


_lock = threading.RLock()
_sites: dict[tuple[Any, str], _Site] = {}


def _rebuild(owner: Any, name: str) -> None:
    original, replacements = _sites[owner, name]
    setattr(owner, name, functools.reduce(wrap, replacements, original))
    if not replacements:
        del _sites[owner, name]


class Patches:
    """In force while any thread is inside `applied()`. Several may come and go in any order."""

    def __init__(self, patches: Callable[[], Sequence[Patch]]) -> None:
        self._patches = patches
        self._users = 0
        self._made: list[Patch] = []

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with _lock:
            if not self._users:
                self._made = []
                self._add_missing()
            self._users += 1
        try:
            yield
        finally:
            with _lock:
                self._users -= 1
                for owner, name, replacement in () if self._users else self._made:
                    _sites[owner, name].replacements.remove(replacement)
                    _rebuild(owner, name)

    def refresh(self) -> None:
        """Adds the patches for what has been imported or defined since they came into force."""
        with _lock:
            if self._users:
                self._add_missing()

    def _add_missing(self) -> None:
        made = {(owner, name) for owner, name, _ in self._made}
        for patch in [x for x in self._patches() if (x.owner, x.name) not in made]:
            owner, name, replacement = patch
            site = _sites.setdefault((owner, name), _Site(vars(owner)[name], []))
            site.replacements.append(replacement)
            self._made.append(patch)
            _rebuild(owner, name)
