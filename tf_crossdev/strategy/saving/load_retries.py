"""Repeats a load whose files were replaced meanwhile, so that it never mixes two saves."""

from collections.abc import Callable
from typing import Any

from tf_crossdev._util.files import filesystem
from tf_crossdev.errors import CrossDevError

_ATTEMPTS = 100


def until_unchanged(main_file: str, load: Callable[[], Any]) -> Any:
    """Calls `load`, and again if a worker that is ahead has replaced `main_file` meanwhile."""
    main_file = filesystem.strip_file_scheme(main_file)
    for _ in range(_ATTEMPTS):
        before = filesystem.version(main_file)
        try:
            result = load()
        except Exception:
            if filesystem.version(main_file) == before:
                raise
        else:
            if filesystem.version(main_file) == before:
                return result
    raise CrossDevError(
        f"{main_file!r} was replaced during each of {_ATTEMPTS} attempts to load it. Load a copy, "
        "or wait for the process that keeps saving it."
    )
