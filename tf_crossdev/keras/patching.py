"""Replaces attributes of other libraries for as long as someone needs it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tf_crossdev import _tf


class Patch(NamedTuple):
    owner: Any
    name: str
    replacement: Callable[..., Any]  # Gets the original, and then the caller's arguments.


def wrap(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return _tf.unconverted(wrapper)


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
