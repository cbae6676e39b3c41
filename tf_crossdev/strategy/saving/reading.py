"""Keeps a load from mixing the files of two saves."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from tf_crossdev._util.files import filesystem
from tf_crossdev.errors import CrossDevError

_T = TypeVar("_T")
_ATTEMPTS = 100


def consistently(anchor: str, load: Callable[[], _T]) -> _T:
    """Calls `load`, and again if a worker that is ahead has replaced the `anchor` meanwhile."""
    anchor = filesystem.plain(anchor)
    for _ in range(_ATTEMPTS):
        before = _version(anchor)
        try:
            result = load()
        except Exception:
            if _version(anchor) == before:
                raise
        else:
            if _version(anchor) == before:
                return result
    raise CrossDevError(
        f"{anchor!r} was replaced during each of {_ATTEMPTS} attempts to load it. Load a copy, or "
        "wait for the process that keeps saving it."
    )


def _version(path: str) -> object:
    with contextlib.suppress(OSError):  # The load raises it in its own way.
        return filesystem.version(path)
    return None
